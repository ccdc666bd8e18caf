"""Shaping rewards, which add to the verifier's reward in training and never decide what is correct."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Self

from fgrpo.verifiers.settings import VerifierSettings, reward_terms
from fgrpo.verifiers.verdict import Attempt, Verdict
from fgrpo.verifiers.verifier import PendingVerdicts, Verifier

_WORKERS = 2  # for each term, unless the user has set a number


class ShapedVerifier:
    """Adds each term's value to the verdicts of a `Verifier`. A term runs as the user's own verifier does."""

    def __init__(
        self,
        verifier: Verifier,
        rewards: Sequence[str],
        settings: VerifierSettings,
        by_source: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        """A source in `by_source` has those terms in place of `rewards`."""
        self._verifier, self._stack = verifier, ExitStack()
        workers = _WORKERS if settings.verifier_workers is None else settings.verifier_workers

        def start(specs: Sequence[str]) -> list[tuple[str, float, Verifier]]:
            terms = []
            for name, function, weight in reward_terms(specs):
                own = {"verifier": function, "success_threshold": 0, "verifier_workers": workers}
                term = Verifier(settings.model_copy(update=own), {}, role="reward")
                terms.append((name, weight, self._stack.enter_context(term)))
            return terms

        self._terms = start(rewards)
        self._by_source = {source: start(specs) for source, specs in (by_source or {}).items()}

    @property
    def concurrency(self) -> int:
        terms = [term for own in (self._terms, *self._by_source.values()) for _, _, term in own]
        return max(verifier.concurrency for verifier in (self._verifier, *terms))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def submit(self, group: Sequence[Attempt]) -> PendingVerdicts:
        graded = self._verifier.submit(group)
        terms = self._by_source.get(group[0].source if group else "", self._terms)
        pending = [(name, weight, term.submit(group)) for name, weight, term in terms]

        def wait() -> list[Verdict]:
            verdicts = graded()
            for name, weight, values in pending:
                verdicts = [_add(v, name, weight, term) for v, term in zip(verdicts, values(), strict=True)]
            return verdicts

        return wait


def _add(verdict: Verdict, name: str, weight: float, term: Verdict) -> Verdict:
    """As in TRL, a term that returns None does not apply to the rollout."""
    return replace(
        verdict,
        terms={**verdict.terms, name: term.reward},
        shaping=verdict.shaping + weight * (term.reward or 0),
        failed_terms={**verdict.failed_terms, **({name: term.failure} if term.failure else {})},
        failure=verdict.failure or (term.failure and f"reward {name}: {term.failure}"),
    )
