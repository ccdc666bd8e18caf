from collections.abc import Sequence

from fgrpo.verifiers.verdict import Attempt, Grader, Verdict


class MazeGrader(Grader):
    """A completion is correct if it is one of the paths that the answer lists, followed by the stop token."""

    whole_groups = True
    isolated = False

    def grade(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        return [
            Verdict.binary(
                a.finished and a.completion.strip() in (a.answer or "").split(), a.completion.strip()
            )
            for a in attempts
        ]
