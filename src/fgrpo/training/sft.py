"""The supervised warm-up: its demonstrations, its loop, and the loss that it shares with DPH-RL."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np

from fgrpo.data.columns import Columns, cell
from fgrpo.data.problem import Problem, ProblemSet
from fgrpo.data.stop_tokens import end_of_turn
from fgrpo.errors import InputError, explain_out_of_memory
from fgrpo.model.attention import PromptGroup
from fgrpo.model.kernels import training_kernels
from fgrpo.model.logprobs import micro_batches, token_logprobs
from fgrpo.model.policy import Policy
from fgrpo.model.prompts import PromptRenderer
from fgrpo.rollout.settings import SeedPurpose
from fgrpo.runtime.distributed import Distributed
from fgrpo.runtime.progress import progress
from fgrpo.runtime.signals import defer_signals
from fgrpo.tasks.solutions import listed_solutions
from fgrpo.training.checkpoint import Checkpoints, TrainerState
from fgrpo.training.curriculum import ShuffledEpochs
from fgrpo.training.optimizer import Optimizer
from fgrpo.training.settings import SFTSettings
from fgrpo.verifiers.gold import as_text, parse_literal
from fgrpo.verifiers.verifier import Verifier

log = logging.getLogger(__name__)
_USUAL_COLUMNS = ("solution", "solutions", "completion", "response", "canonical_solution", "messages")
_GRADED = 32  # how many solutions the verifier checks before the first step


def backward_nll(
    policy: Policy,
    batch: Sequence[PromptGroup],
    distributed: Distributed,
    micro_batch_tokens: int | None,
    activation_checkpointing: bool,
    weight: float = 1.0,
    temperature: float = 1.0,
) -> float:
    """Back-propagate `weight` times the batch's mean NLL per token, and return this rank's part of it."""
    tokens = sum(len(completion) for _, completions in batch for completion in completions)
    shard = batch[distributed.rank :: distributed.world_size]
    total = 0.0
    with training_kernels(policy):
        for part in micro_batches(policy, shard, micro_batch_tokens):
            oversized = part.tokens > policy.token_budget(micro_batch_tokens)
            with policy.activation_checkpointing(activation_checkpointing or oversized):
                loss = -weight * token_logprobs(policy, part.batch, temperature).logprobs.sum() / tokens
            loss.backward()
            total += loss.item()
    return total


class Demonstrations:
    def __init__(
        self,
        data: ProblemSet,
        column: str | None,
        verifier: str | None,
        policy: Policy,
        render: PromptRenderer,
        grader: Verifier | None,
    ) -> None:
        """Find the solutions' column, and leave out the problems that have no solution that fits.

        `grader` checks each solution before it is trained on. With tools or an environment, none can.
        """
        self._render, self._context = render, policy.context_length
        turn_end = end_of_turn(render.tokenizer) if render.uses_chat else []
        self._stop = turn_end[0] if turn_end else render.tokenizer.eos_token_id
        checked = data.problems_to_check
        self._verifier = verifier if listed_solutions(checked[0], verifier) else None
        self._listed = column is None and bool(listed_solutions(checked[0], self._verifier))
        self._grader = None if self._listed else grader
        columns = Columns([problem.row for problem in checked])
        self._column = None if self._listed else columns.find(_USUAL_COLUMNS, column)
        lengths = [len(p) + max(map(len, found)) if found else 0 for p, found in map(self.tokenize, checked)]
        self.longest = max(lengths)
        self.problems = data.problems
        if not any(lengths) or (data.generated and not all(lengths)):
            raise InputError(
                f"sft_steps needs solutions that fit the model's context, and {data.source} has none "
                f"{f'in {self._column!r}' if self._column else 'that we can find'}. Set solution_column."
            )
        if missing := [problem.id for problem, length in zip(checked, lengths, strict=True) if not length]:
            log.warning(
                "The warm-up leaves out %d of %d problems, whose solution is missing or exceeds the model's "
                "context (first: id %s).",
                *(len(missing), len(checked), missing[0]),
            )
            self.problems = [problem for problem, length in zip(checked, lengths, strict=True) if length]

    def tokenize(self, problem: Problem) -> PromptGroup:
        """Return the problem's prompt with each of its solutions, which ends in the stop token."""
        prompt, solutions = self._solutions(problem)
        return PromptGroup(prompt, [tokens for _, tokens in solutions])

    def draw(self, problems: Sequence[Problem], rng: np.random.Generator) -> list[PromptGroup]:
        """Choose a solution of each problem, and leave out those that the verifier rejects."""
        batch, attempts = [], []
        for problem in problems:
            prompt, solutions = self._solutions(problem)
            text, tokens = solutions[int(rng.integers(len(solutions)))]
            batch.append(PromptGroup(prompt, [tokens]))
            attempts.append([problem.attempt(text, tokens=tokens)] if self._grader else [])
        if not self._grader:
            return batch
        return list(compress(batch, (verdict.correct for (verdict,) in self._grader.grade(attempts))))

    def check(self) -> None:
        """Say where the solutions come from, and refuse them if the verifier rejects most."""
        if self._listed:
            return
        origin, first = (
            f"the column {self._column!r}" if self._column else "the answers",
            self.problems[:_GRADED],
        )
        if 2 * (wrong := len(first) - len(self.draw(first, np.random.default_rng(0)))) > len(first):
            raise InputError(
                f"The warm-up would train on {origin}, but the verifier rejects {wrong} of the first "
                f"{len(first)}. Set solution_column to a column with whole, correct completions."
            )
        log.info(
            "The warm-up trains on %s%s.",
            origin,
            ", except where the verifier rejects one" * bool(self._grader),
        )

    def _solutions(self, problem: Problem) -> tuple[list[int], list[tuple[str, list[int]]]]:
        prompt, encode = self._render(problem).tokens, self._render.tokenizer.encode
        found = [
            (text, [*encode(text, add_special_tokens=False, verbose=False), self._stop])
            for text in self._texts(problem)
        ]
        return prompt, [s for s in found if not self._context or len(prompt + s[1]) <= self._context]

    def _texts(self, problem: Problem) -> list[str]:
        if self._listed:
            return [spellings[0] for spellings in listed_solutions(problem, self._verifier)]
        gold = problem.answer if problem.verifier == "choice" else problem.attempt().answer
        return _completions(cell(problem.row, self._column) if self._column else gold)


def _completions(value: object) -> list[str]:
    """Read a text, a list of texts, or messages that end with the assistant's."""
    parsed = parse_literal(value)
    items: Sequence[object] = parsed if isinstance(parsed, list) else [value]
    if items and isinstance(last := items[-1], Mapping):
        items = [last.get("content")] if last.get("role") == "assistant" else []
    elif isinstance(value, str) and not all(isinstance(item, str) for item in items):
        items = [value]  # such as the interval [0, 1]
    # A leading space stays, since a model without a chat template continues the prompt directly.
    texts = [
        item.rstrip().replace("\r\n", "\n") if isinstance(item, str) else as_text(item) for item in items
    ]
    return [text for text in texts if text]


@dataclass
class SFTTrainer:
    settings: SFTSettings
    demonstrations: Demonstrations
    policy: Policy
    optimizer: Optimizer
    seed: int
    save_every: int
    micro_batch_tokens: int | None
    activation_checkpointing: bool
    distributed: Distributed

    def run(self, checkpoint_folder: Path) -> None:
        """Train to the last step, from the newest checkpoint if there is one."""
        settings, distributed = self.settings, self.distributed
        checkpoints = Checkpoints(checkpoint_folder, self.policy, self.optimizer, distributed, keep=1)
        start = done = restored.step if (restored := checkpoints.restore()) else 0
        drawn = start * settings.sft_batch_size
        order = ShuffledEpochs(self.demonstrations.problems, (self.seed, SeedPurpose.SFT), drawn)
        try:
            with progress("warm-up", start, settings.sft_steps, distributed.is_main) as advance:
                while done < settings.sft_steps:
                    with defer_signals():
                        loss = self._backward(order.draw(settings.sft_batch_size), done)
                        self.optimizer.apply(settings.sft_lr, loss)
                        done += 1
                        due = self.save_every and done % self.save_every == 0 and done < settings.sft_steps
                        if due and distributed.is_main:
                            checkpoints.save(TrainerState(done, order.state_dict()))
                    advance(f"loss {sum(distributed.all_gather(loss)):.3f}")
        except KeyboardInterrupt:
            if distributed.is_main and self.optimizer.updates == done - start > 0:
                with defer_signals():
                    checkpoints.save(TrainerState(done, order.state_dict()))
            raise

    @explain_out_of_memory("running supervised fine-tuning", "Lower micro_batch_tokens.")
    def _backward(self, problems: Sequence[Problem], step: int) -> float:
        """Back-propagate the mean NLL of one random solution per problem, and return this rank's part."""
        rng = np.random.default_rng((self.seed, SeedPurpose.DEMONSTRATIONS, step))
        batch = self.demonstrations.draw(problems, rng)
        return backward_nll(
            self.policy, batch, self.distributed, self.micro_batch_tokens, self.activation_checkpointing
        )
