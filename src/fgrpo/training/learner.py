"""Update the policy on one batch: its advantages, and an optimizer step for each mini-batch."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress, groupby

import numpy as np
import torch
from torch import Tensor

from fgrpo.errors import explain_out_of_memory
from fgrpo.model.attention import PromptGroup
from fgrpo.model.kernels import scoring_kernels, training_kernels
from fgrpo.model.logprobs import micro_batches, token_logprobs
from fgrpo.model.policy import Policy
from fgrpo.model.prefix import Prefix
from fgrpo.objective.advantage import Outcomes, Rule, compute_advantages, overlong_penalties
from fgrpo.objective.loss import loss_weights, policy_loss, truncated_importance_weights
from fgrpo.objective.settings import ObjectiveSettings
from fgrpo.objective.terms import LossInputs, LossTerm
from fgrpo.rollout.collector import Group
from fgrpo.rollout.mismatch import check_gap, logprob_gap
from fgrpo.rollout.rollout import Rollout
from fgrpo.runtime.distributed import SINGLE_PROCESS, Distributed
from fgrpo.training.optimizer import Optimizer
from fgrpo.training.settings import OptimizerSettings
from fgrpo.verifiers.verdict import Verdict

_SUMMED = ("loss", "kl", "clipped", "with_advantage")
_GAP_TOKENS = 64  # how many to compare with the sampler's when a step trains on none


@dataclass(frozen=True)
class ScoredGroup:
    group: Group
    advantages: list[float]  # with the focal weight applied
    weight: float
    silenced: bool  # its rewards differ, but a focal weight of 0 has removed the signal

    @property
    def active(self) -> bool:
        return any(self.advantages)


@dataclass(frozen=True)
class AdvantageEstimator:
    settings: ObjectiveSettings
    rule: Rule
    max_new_tokens: int

    def add_advantages(self, groups: Sequence[Group], step: int) -> list[ScoredGroup]:
        """Apply the shaping rewards and the length penalty, the advantage rule, and the focal weight."""
        settings = self.settings

        def table(value: Callable[[Rollout, Verdict], float], dtype: torch.dtype) -> Tensor:
            return torch.tensor(
                [[*map(value, group.rollouts, group.verdicts)] for group in groups], dtype=dtype
            )

        rewards = table(lambda _, v: math.nan if v.reward is None else v.reward + v.shaping, torch.float64)
        correct = table(lambda _, verdict: bool(verdict.correct), torch.bool)
        failed = table(lambda _, verdict: verdict.failure is not None, torch.bool)
        lengths = table(lambda rollout, _: sum(rollout.loss_mask), torch.int64)
        logprobs = table(lambda rollout, _: sum(compress(rollout.logprobs, rollout.loss_mask)), torch.float64)
        if settings.overlong_buffer:
            limits = torch.tensor([[group.problem.limit(self.max_new_tokens)] for group in groups])
            penalties = overlong_penalties(lengths, limits, settings.overlong_buffer)
            rewards -= settings.overlong_penalty * penalties
        found = compute_advantages(
            Outcomes(rewards, correct, logprobs, lengths, step), self.rule, settings, failed
        )
        rows = zip(found.weighted.tolist(), found.weights.tolist(), found.plain.any(1).tolist(), strict=True)
        return [
            ScoredGroup(group, advantages, weight, weight == 0 and differ)
            for group, (advantages, weight, differ) in zip(groups, rows, strict=True)
        ]


def russian_roulette(
    batch: Sequence[ScoredGroup], share: float, rng: np.random.Generator
) -> list[ScoredGroup]:
    """Keep a light group with a chance that follows its weight, and scale it up to keep the mean."""
    weights = [sum(map(abs, item.advantages)) for item in batch]
    least, kept = share * max(weights, default=0), []
    for item, weight, chance in zip(batch, weights, rng.random(len(batch)).tolist(), strict=True):
        scale = least / weight * (chance < weight / least) if 0 < weight < least else 1
        kept.append(replace(item, advantages=[scale * advantage for advantage in item.advantages]))
    return kept


@dataclass(frozen=True)
class SamplerCorrection:
    """How to treat rollouts from a server, whose log-probabilities differ from the trainer's."""

    max_gap: float
    cap: float | None  # of the importance weights; None turns them off


@dataclass
class _MicroBatch:
    """The input of one forward and backward pass. Each tensor has a value per completion token."""

    batch: list[PromptGroup]
    oversized: bool  # it exceeds the token budget, so it needs activation checkpointing
    split_prompt: Sequence[int] | None  # set if its group is split over several micro-batches
    advantages: Tensor
    loss_weights: Tensor
    sampler_logprobs: Tensor | None
    old_logprobs: Tensor | None = None
    reference_logprobs: Tensor | None = None


@dataclass
class Learner:
    """Create it before restoring a checkpoint, because it takes the current weights as the KL reference."""

    policy: Policy
    objective: ObjectiveSettings
    optimization: OptimizerSettings
    max_new_tokens: int
    temperature: float = 1.0
    updates_per_step: int = 1
    micro_batch_tokens: int | None = None
    activation_checkpointing: bool = False
    distributed: Distributed = SINGLE_PROCESS
    terms: Sequence[LossTerm] = ()
    correction: SamplerCorrection | None = None
    steps: int = 1  # of the whole run, for the learning rate's schedule

    def __post_init__(self) -> None:
        self.optimizer, weights = (
            Optimizer(self.policy, self.optimization, self.distributed),
            self.policy.trainable(),
        )
        self._reference = (
            {n: w.detach().clone() for n, w in weights.items()} if self.objective.kl_coef else None
        )

    @explain_out_of_memory(
        "computing the gradient", "Lower micro_batch_tokens, or set activation_checkpointing."
    )
    def update(self, batch: Sequence[ScoredGroup], step: int) -> dict[str, float]:
        for term in self.terms:
            term.on_batch([item.group for item in batch], step)
        # Mini-batches are formed before any rollout is skipped, so that skipping changes no update.
        cuts = np.array_split(np.arange(len(batch)), self.updates_per_step)
        mini_batches = [self._plan([batch[index] for index in cut]) for cut in cuts if len(cut)]
        self._add_old_and_reference_logprobs(mini_batches)

        lr = self.optimizer.rate(step, self.steps)
        sums: Counter[str] = Counter()
        norms: list[float] = []
        mismatch: dict[str, float] = {}
        for number, parts in enumerate(mini_batches):
            with training_kernels(self.policy):
                grouped = groupby(parts, lambda part: part.split_prompt)
                found = [
                    values for prompt, same in grouped for values in self._backward_all(list(same), prompt)
                ]
            if found:  # the only wait for the device, so that the host can queue the next micro-batch
                sums.update(dict(zip(_SUMMED, torch.stack(found).sum(0).tolist(), strict=True)))
            for term in self.terms:
                sums.update({"loss": term.backward(step, number, len(mini_batches))})
            if self.correction and not mismatch:  # before the weights change
                mismatch = self._mismatch(batch, [*chain.from_iterable(mini_batches)], step, self.correction)
            norms.append(self.optimizer.apply(lr, sums["loss"]))
        totals: Counter[str] = Counter()
        for rank_sums in self.distributed.all_gather(sums):
            totals.update(rank_sums)
        totals.update({"grad_norm": math.fsum(norms)})
        means = ("loss", "grad_norm", "kl") if self._reference else ("loss", "grad_norm")
        return {
            **{name: totals[name] / max(1, len(mini_batches)) for name in means},
            "clip_share": totals["clipped"] / max(1, totals["with_advantage"]),
            "lr": lr,
            **mismatch,
        }

    def _mismatch(
        self,
        batch: Sequence[ScoredGroup],
        parts: Sequence[_MicroBatch],
        step: int,
        correction: SamplerCorrection,
    ) -> dict[str, float]:
        """Measure the gap to the sampler's log-probabilities, and stop if it shows other weights."""
        gaps = [
            (part.old_logprobs - part.sampler_logprobs).abs().where(part.loss_weights > 0, math.nan)
            for part in parts
            if part.old_logprobs is not None and part.sampler_logprobs is not None
        ]
        own_gaps = torch.cat(gaps).cpu() if gaps else torch.empty(0)
        shards = self.distributed.all_gather((own_gaps.nansum().item(), int((~own_gaps.isnan()).sum())))
        total, count = map(sum, zip(*shards, strict=True))
        groups = [item.group for item in batch]
        if count >= _GAP_TOKENS:
            gap = total / count
        else:
            rollouts, length = groups[0].rollouts, max(2, _GAP_TOKENS // len(groups[0].rollouts))
            starts = [rollout.truncated(rollout.loss_mask.index(True) + length) for rollout in rollouts]
            own = logprob_gap(self.policy, groups[0].prompt.tokens, starts, self.temperature)
            gap = self.distributed.broadcast(own)
        staleness = max(step - 1 - (r.policy_version or 0) for group in groups for r in group.rollouts)
        if not staleness:  # otherwise the gap includes what was learned since, and the sampler checks itself
            check_gap(gap, correction.max_gap)
        return {"sampler_logprob_gap": gap, "staleness": staleness}

    def _plan(self, groups: Sequence[ScoredGroup]) -> list[_MicroBatch]:
        """Choose this rank's rollouts of a mini-batch, and cut them into micro-batches."""
        objective, rollouts = self.objective, [item.group.rollouts for item in groups]
        trained = torch.tensor(
            [
                [sum(r.loss_mask) * (r.finished or not objective.mask_truncated) for r in row]
                for row in rollouts
            ]
        )
        weights = loss_weights(trained.flatten(), objective.parts.aggregation, self.max_new_tokens)
        advantages = torch.tensor([item.advantages for item in groups])
        needed = trained > 0
        if not (objective.kl_coef or objective.entropy_coef):
            needed &= advantages != 0  # the others only add to the loss's denominator
        needed &= torch.tensor(self.distributed.balanced_shard((trained * needed).sum(1).tolist()))[:, None]

        kept = [list(compress(row, keep)) for row, keep in zip(rollouts, needed.tolist(), strict=True)]
        batch = [
            PromptGroup(item.group.prompt.tokens, [rollout.tokens for rollout in row])
            for item, row in zip(groups, kept, strict=True)
        ]
        flat = [*chain.from_iterable(kept)]
        masks = [rollout.loss_mask for rollout in flat]

        def per_token(values: Tensor, part: slice) -> Tensor:
            """Repeat each rollout's value over its tokens, with 0 for tokens outside the loss mask."""
            lengths = torch.tensor([len(mask) for mask in masks[part]])
            mask = torch.from_numpy(np.fromiter(chain.from_iterable(masks[part]), bool))
            return (values[part].repeat_interleave(lengths) * mask).to(self.policy.device, non_blocking=True)

        def sampled(part: slice) -> Tensor:
            values = chain.from_iterable(rollout.logprobs for rollout in flat[part])
            return self.policy.tensor(np.fromiter(values, np.float32))

        advantages, weights = advantages[needed], weights[needed.flatten()]
        return [
            _MicroBatch(
                part.batch,
                part.tokens > self.policy.token_budget(self.micro_batch_tokens),
                part.batch[0].prompt if part.split else None,
                per_token(advantages, part.rollouts),
                per_token(weights, part.rollouts),
                sampled(part.rollouts) if self.correction else None,
            )
            for part in micro_batches(self.policy, batch, self.micro_batch_tokens)
        ]

    @torch.no_grad()
    def _add_old_and_reference_logprobs(self, mini_batches: list[list[_MicroBatch]]) -> None:
        # The first mini-batch needs no pass for the old policy, since the weights have not changed yet.
        with scoring_kernels(self.policy):
            for part in chain.from_iterable(mini_batches[1:]):
                part.old_logprobs = token_logprobs(self.policy, part.batch, self.temperature).logprobs
        if self._reference:
            with self.policy.swapped_weights(self._reference), scoring_kernels(self.policy):
                for part in chain.from_iterable(mini_batches):
                    part.reference_logprobs = token_logprobs(
                        self.policy, part.batch, self.temperature
                    ).logprobs

    def _rollout_index(self, batch: Sequence[PromptGroup]) -> Tensor:
        lengths = [len(tokens) for _, completions in batch for tokens in completions]
        return self.policy.tensor(np.repeat(np.arange(len(lengths)), lengths))

    def _backward_all(self, parts: list[_MicroBatch], prompt: Sequence[int] | None) -> list[Tensor]:
        """Back-propagate micro-batches. If they are parts of one group, its `prompt` is computed once."""
        policy, prefix = self.policy, None
        if prompt and len(prompt) > 1 and policy.shares_prefix:
            recompute = self.activation_checkpointing or any(part.oversized for part in parts)
            with policy.activation_checkpointing(recompute):
                prefix = Prefix(policy, prompt)
        found = [self._backward(part, prefix) for part in parts]
        if prefix:
            prefix.backward()
        return found

    def _backward(self, part: _MicroBatch, prefix: Prefix | None) -> Tensor:
        """Return the values that `_SUMMED` names."""
        objective = self.objective
        top_k = max((term.top_k for term in self.terms), default=0)
        entropy = bool(objective.entropy_coef) or any(term.needs_entropy for term in self.terms)
        with self.policy.activation_checkpointing(self.activation_checkpointing or part.oversized):
            new = token_logprobs(self.policy, part.batch, self.temperature, entropy, prefix, top_k)
        old = part.old_logprobs = new.logprobs.detach() if part.old_logprobs is None else part.old_logprobs
        importance = None
        if self.correction and self.correction.cap and part.sampler_logprobs is not None:
            importance = truncated_importance_weights(old, part.sampler_logprobs, self.correction.cap)
        tokens = LossInputs(
            new.logprobs,
            old,
            part.advantages,
            part.loss_weights,
            part.reference_logprobs,
            new.entropy,
            importance,
            self._rollout_index(part.batch)
            if self.terms or objective.parts.importance_sampling_level == "sequence"
            else None,
            new.top_logprobs,
        )
        loss = policy_loss(tokens, objective, self.terms)
        loss.value.backward()
        values = loss.value, loss.kl, loss.clipped_tokens, part.advantages.count_nonzero()
        return torch.stack([value.detach().double() for value in values])
