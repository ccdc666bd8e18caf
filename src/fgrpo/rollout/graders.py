"""Open what grades rollouts, and try it out before any is sampled."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from fgrpo.config import PythonObject
from fgrpo.data.problem import Problem
from fgrpo.errors import InputError
from fgrpo.rollout.settings import ToolSettings
from fgrpo.rollout.tools.toolbox import Toolbox, graded_by, open_toolbox
from fgrpo.tasks.registry import create_verifier
from fgrpo.verifiers.shaping import ShapedVerifier
from fgrpo.verifiers.verifier import Verifier

_TRIED = 3  # problems


@contextmanager
def open_graders(settings: Any, seed: int) -> Iterator[tuple[Verifier, Toolbox | None]]:
    """`settings` are a run's or an evaluation's. An environment may be the verifier."""
    with (
        open_toolbox(settings.section(ToolSettings), seed) as toolbox,
        create_verifier(
            settings.model_copy(update={"verifier": graded_by(settings.verifier, toolbox)})
        ) as verifier,
    ):
        yield verifier, toolbox


def shaped_verifier(settings: Any, verifier: Verifier, toolbox: Toolbox | None) -> ShapedVerifier:
    """Add a run's rewards. Beside a verifier that the user has named, an environment's is one more."""

    def terms(own: Any) -> list[str]:
        reward = toolbox.reward if toolbox and own.verifier else None
        return [*own.rewards, *([PythonObject(f"{reward}=1", reward.value)] if reward else [])]

    by_source = {name: terms(settings.for_source(name)) for name in settings.sources}
    differing = {name: own for name, own in by_source.items() if own != terms(settings)}
    return ShapedVerifier(verifier, terms(settings), settings, differing)


def try_graders(
    source: str, problems: Sequence[Problem], verifier: Verifier | ShapedVerifier, toolbox: Toolbox | None
) -> None:
    """Refuse a verifier that fails on made-up completions of each of a few problems."""
    if toolbox:  # its verifier may read an environment or a conversation, which only sampling makes
        toolbox.check(problems)
        return
    groups = [
        [problem.attempt(text, source=source) for text in ("I do not know.", str(problem.answer))]
        for problem in problems[:_TRIED]
    ]
    verdicts = [verdict for group in [verifier.submit(group) for group in groups] for verdict in group()]
    if verdicts and all(verdict.failure for verdict in verdicts):
        source = problems[0].source or source
        raise InputError(f"The verifier failed on every trial completion of {source}: {verdicts[0].failure}")
