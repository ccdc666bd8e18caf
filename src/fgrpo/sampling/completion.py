"""A completion, wherever it came from, and how it is put to a verifier."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from fgrpo.tasks.problem import Problem
from fgrpo.verifiers.verdict import Attempt


@dataclass(frozen=True)
class Completion:
    text: str
    finished: bool = True  # it ended by itself, not at the token limit
    # Only a local model gives the rest.
    tokens: list[int] = field(default_factory=list)  # with the stop token, if it was reached
    logprob: float = 0.0
    entropy: float = 0.0  # summed over its tokens


def attempt(
    problem: Problem,
    completion: Completion | None = None,
    rendered: str = "",
    source: str = "",
    step: int = 0,
) -> Attempt:
    """`rendered` is the prompt as the model saw it. Without a completion, the attempt is a blank."""
    completion = completion or Completion("")
    return Attempt(
        completion=completion.text,
        answer=problem.answer,
        finished=completion.finished,
        thinking=rendered.rstrip().endswith("<think>"),
        prompt=problem.prompt,
        row=problem.row,
        tokens=completion.tokens,
        verifier=problem.verifier,
        tolerance=problem.tolerance,
        absolute_tolerance=problem.absolute_tolerance,
        source=source,
        step=step,
    )


def before_stop(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.find(stop) for stop in stops if stop in text), default=len(text))]
