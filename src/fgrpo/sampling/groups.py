"""The unit that is passed along: one prompt, its completions and their verdicts."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from fgrpo.policy.prompts import Prompt, Renderer
from fgrpo.sampling.local import Completion, LocalSampler, Request
from fgrpo.tasks.problem import Problem
from fgrpo.verifiers.verdict import Attempt, Verdict
from fgrpo.verifiers.verifier import Verifier


class Purpose(IntEnum):
    """Follows the seed in every random stream, so that no two uses share numbers."""

    ROLLOUTS = 1
    EVALUATION = 2
    DATA_ORDER = 3
    WARM_UP = 4


@dataclass(frozen=True)
class Group:
    problem: Problem
    prompt: Prompt
    completions: list[Completion]
    texts: list[str]
    verdicts: list[Verdict]

    @property
    def scored(self) -> int:
        return sum(verdict.reward is not None for verdict in self.verdicts)

    @property
    def successes(self) -> int:
        return sum(bool(verdict.correct) for verdict in self.verdicts)

    @property
    def mixed(self) -> bool:
        return 0 < self.successes < self.scored


@dataclass(frozen=True)
class Roller:
    """Renders, samples and grades."""

    render: Renderer
    sampler: LocalSampler
    verifier: Verifier
    source: str = ""

    def roll(
        self, problems: Sequence[Problem], size: int, streams: Sequence[tuple[int, ...]], step: int
    ) -> list[Group]:
        prompts = [self.render(problem.prompt) for problem in problems]
        sampled = self.sampler.sample(
            [Request(p.tokens, size, s) for p, s in zip(prompts, streams, strict=True)]
        )
        attempts = [
            [self._attempt(problem, prompt, completion, step) for completion in completions]
            for problem, prompt, completions in zip(problems, prompts, sampled, strict=True)
        ]
        texts = [[attempt.completion for attempt in group] for group in attempts]
        verdicts = self.verifier.grade(attempts)
        return [Group(*parts) for parts in zip(problems, prompts, sampled, texts, verdicts, strict=True)]

    def _attempt(self, problem: Problem, prompt: Prompt, completion: Completion, step: int) -> Attempt:
        # Other special tokens stay in the text: in some tokenizers </think> is one.
        spoken = completion.tokens[:-1] if completion.finished else completion.tokens
        return Attempt(
            completion=self.sampler.policy.tokenizer.decode(spoken, clean_up_tokenization_spaces=False),
            answer=problem.answer,
            finished=completion.finished,
            thinking=prompt.text.rstrip().endswith("<think>"),
            prompt=problem.prompt,
            row=problem.row,
            tokens=completion.tokens,
            source=self.source,
            step=step,
        )
