"""Grade a mix of sources, each with its own verifier."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import groupby
from typing import cast

from fgrpo.verifiers.settings import GRADING_BY_SOURCE, VerifierSettings
from fgrpo.verifiers.verdict import Attempt, Grader
from fgrpo.verifiers.verifier import PendingVerdicts, Verifier


class RoutingVerifier(Verifier):
    """Passes an attempt to the verifier of its source, and grades those of other sources itself."""

    def __init__(
        self,
        settings: VerifierSettings,
        graders: Mapping[str, type[Grader]],
        sources: Mapping[str, Mapping[str, object]],
    ) -> None:
        with ExitStack() as stack:
            self._routes = {
                name: stack.enter_context(Verifier(settings.model_copy(update=own), graders))
                for name, own in sources.items()
                if not own.keys().isdisjoint(GRADING_BY_SOURCE)
            }
            super().__init__(settings, graders)
            self._stack = stack.pop_all()

    @property
    def concurrency(self) -> int:
        return max([super().concurrency, *(verifier.concurrency for verifier in self._routes.values())])

    def close(self) -> None:
        self._stack.close()
        super().close()

    def _of(self, source: str) -> Verifier:
        return self._routes.get(source) or cast(Verifier, super())

    def submit(self, group: Sequence[Attempt]) -> PendingVerdicts:
        return self._of(group[0].source if group else "").submit(group)

    def faults(self, blanks: Sequence[Attempt]) -> list[str | None]:
        faults: list[str | None] = []
        for source, own in groupby(blanks, lambda blank: blank.source):
            faults += self._of(source).faults(list(own))
        return faults

    def describe(self, blanks: Sequence[Attempt]) -> str:
        parts = []
        for source in dict.fromkeys(blank.source for blank in blanks):
            name = self._of(source).describe([b for b in blanks if b.source == source])
            parts.append(f"{name} for {source or 'the other problems'}")
        return "; ".join(parts)
