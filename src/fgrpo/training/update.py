"""Learn from one batch: mini-batch updates, each summed over micro-batches."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from fgrpo.errors import Diverged, needing_memory
from fgrpo.objective.loss import Tokens, policy_loss, token_shares
from fgrpo.policy.linears import accumulating
from fgrpo.policy.packing import Branches
from fgrpo.policy.policy import Policy
from fgrpo.policy.prefix import Prefix
from fgrpo.policy.scoring import micro_batches, score
from fgrpo.team import ALONE, Team
from fgrpo.training.credit import Credited
from fgrpo.training.settings import TrainSettings


class Optimizer(torch.optim.AdamW):
    """AdamW with gradient clipping, which also steps when nothing was back-propagated."""

    def __init__(
        self, policy: Policy, lr: float, weight_decay: float, max_grad_norm: float, team: Team = ALONE
    ) -> None:
        self._weights = list(policy.trainable().values())
        self._max_grad_norm = max_grad_norm
        self._team = team
        self.updates = 0  # begun, so the weights are untouched for as long as it stands
        team.copy_leaders(weight.data for weight in self._weights)
        super().__init__(self._weights, lr=lr, weight_decay=weight_decay, fused=True)

    @needing_memory("updating the weights", "Set lora_rank, or use a smaller model.")
    def apply(self, lr: float, loss: float) -> float:
        """Take a step and clear the gradient. Returns its norm before clipping."""
        for weight in self._weights:
            # AdamW passes over a weight with no gradient; on a zero one, momentum and decay go on.
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        gradients = [weight.grad for weight in self._weights if weight.grad is not None]
        self._team.add_up(gradients)  # each token already has its share of the whole mini-batch's loss
        norm = torch.nn.utils.get_total_norm(gradients)
        if not (norm.isfinite() and all(map(math.isfinite, self._team.gather(loss)))):
            raise Diverged(
                "The loss or its gradient is not finite, so the run stops before it reaches the weights. "
                "Lower lr, or check the size of the rewards."
            )
        if norm > self._max_grad_norm:
            torch.nn.utils.clip_grads_with_norm_(self._weights, self._max_grad_norm, norm)
        self.param_groups[0]["lr"] = lr
        self.updates += 1
        self.step()
        # A GPU needs the room for sampling. On a CPU, fresh memory costs a page fault every 4 kB.
        self.zero_grad(set_to_none=norm.is_cuda)
        return float(norm)


@dataclass
class _Pass:
    """A micro-batch. Its tensors have a value for each token."""

    batch: list[Branches]
    oversized: bool
    split_prompt: Sequence[int] | None  # if its group takes several passes
    advantages: Tensor
    shares: Tensor
    old_logprobs: Tensor | None = None
    reference_logprobs: Tensor | None = None


class Learner:
    def __init__(
        self, policy: Policy, settings: TrainSettings, max_new_tokens: int, team: Team = ALONE
    ) -> None:
        self._policy = policy
        self._settings = settings
        self._team = team
        self._max_new_tokens = max_new_tokens
        self.optimizer = Optimizer(policy, settings.lr, settings.weight_decay, settings.max_grad_norm, team)
        self._reference = (
            {n: w.detach().clone() for n, w in policy.trainable().items()} if settings.kl_coef else None
        )

    @needing_memory("computing the gradient", "Lower micro_batch_tokens, or set activation_checkpointing.")
    def update(self, batch: Sequence[Credited], step: int) -> dict[str, float]:
        settings = self._settings
        # Mini-batches are formed before anything is skipped, so that skipping changes no update.
        cuts = np.array_split(np.arange(len(batch)), settings.updates_per_step)
        mini_batches = [self._plan([batch[index] for index in cut]) for cut in cuts if len(cut)]
        self._score_fixed_policies(mini_batches)

        lr = settings.peak_lr * min(1, step / max(1, settings.lr_warmup_steps))
        sums: Counter[str] = Counter()
        norms: list[float] = []
        for passes in mini_batches:
            with accumulating(self._policy):
                for prompt, alike in groupby(passes, lambda one: one.split_prompt):
                    sums.update(self._backward_all(list(alike), prompt))
            norms.append(self.optimizer.apply(lr, sums["loss"]))
        totals: Counter[str] = Counter()
        for theirs in self._team.gather(sums):
            totals.update(theirs)
        totals.update({"grad_norm": math.fsum(norms)})
        means = ("loss", "grad_norm", "kl") if self._reference else ("loss", "grad_norm")
        return {
            **{name: totals[name] / max(1, len(mini_batches)) for name in means},
            "clip_share": totals["clipped"] / max(1, totals["credited"]),
            "lr": lr,
        }

    def _plan(self, groups: Sequence[Credited]) -> list[_Pass]:
        settings, device = self._settings, self._policy.device
        lengths = torch.tensor(
            [
                [
                    len(c.tokens) if c.finished or not settings.mask_truncated else 0
                    for c in item.group.completions
                ]
                for item in groups
            ]
        )
        shares = token_shares(lengths.flatten(), settings.parts.aggregation, self._max_new_tokens).view_as(
            lengths
        )
        advantages = torch.tensor([item.advantages for item in groups])
        needed = lengths > 0
        if not (settings.kl_coef or settings.entropy_coef):
            needed &= advantages != 0  # the rest add to the denominator and nothing else
        needed &= torch.tensor(self._team.mine((lengths * needed).sum(1).tolist()))[:, None]
        batch = [
            Branches(
                item.group.prompt.tokens,
                [c.tokens for c, k in zip(item.group.completions, keep, strict=True) if k],
            )
            for item, keep in zip(groups, needed.tolist(), strict=True)
        ]
        lengths, advantages, shares = lengths[needed], advantages[needed], shares[needed]
        return [
            _Pass(
                part.batch,
                part.tokens > self._policy.token_budget(settings.micro_batch_tokens),
                part.batch[0].prompt if part.split else None,
                advantages[part.rollouts].repeat_interleave(lengths[part.rollouts]).to(device),
                shares[part.rollouts].repeat_interleave(lengths[part.rollouts]).to(device),
            )
            for part in micro_batches(self._policy, batch, settings.micro_batch_tokens)
        ]

    @torch.no_grad()
    def _score_fixed_policies(self, mini_batches: list[list[_Pass]]) -> None:
        # The first mini-batch meets the policy that sampled it, so it is its own old policy.
        for one in (one for passes in mini_batches[1:] for one in passes):
            one.old_logprobs = score(self._policy, one.batch, self._settings.temperature).logprobs
        if self._reference:
            with self._policy.using(self._reference):
                for one in (one for passes in mini_batches for one in passes):
                    one.reference_logprobs = score(
                        self._policy, one.batch, self._settings.temperature
                    ).logprobs

    def _backward_all(self, passes: list[_Pass], prompt: Sequence[int] | None) -> Counter[str]:
        policy, prefix = self._policy, None
        if prompt and len(prompt) > 1 and policy.shares_prefix:
            with policy.recomputing(
                self._settings.activation_checkpointing or any(p.oversized for p in passes)
            ):
                prefix = Prefix(policy, prompt)
        sums: Counter[str] = Counter()
        for one in passes:
            sums.update(self._backward(one, prefix))
        if prefix:
            prefix.backward()
        return sums

    def _backward(self, one: _Pass, prefix: Prefix | None) -> dict[str, float]:
        settings = self._settings
        with self._policy.recomputing(settings.activation_checkpointing or one.oversized):
            scores = score(self._policy, one.batch, settings.temperature, settings.entropy_coef > 0, prefix)
        old = scores.logprobs.detach() if one.old_logprobs is None else one.old_logprobs
        tokens = Tokens(
            scores.logprobs, old, one.advantages, one.shares, one.reference_logprobs, scores.entropy
        )
        loss = policy_loss(tokens, settings)
        loss.value.backward()
        return {
            "loss": loss.value.item(),
            "kl": loss.kl.item(),
            "clipped": loss.clipped_tokens.item(),
            "credited": one.advantages.count_nonzero().item(),
        }
