"""Our verifier for the rows of TRL and verl."""

import logging
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from fgrpo.data.columns import Columns, last_question
from fgrpo.data.detection import detect_layout
from fgrpo.data.layouts import Layout
from fgrpo.data.manifest import digest
from fgrpo.data.problem import Problem
from fgrpo.data.settings import ReadSettings
from fgrpo.errors import InputError
from fgrpo.tasks.registry import create_verifier, row_verifiers
from fgrpo.verifiers.code.tests import TEST_COLUMNS
from fgrpo.verifiers.extraction.letters import listed
from fgrpo.verifiers.math.grader import is_not_math
from fgrpo.verifiers.settings import RewardSettings, VerifierSettings
from fgrpo.verifiers.shaping import ShapedVerifier
from fgrpo.verifiers.verdict import Attempt, Verdict

log = logging.getLogger(__name__)

_NOT_MATH_ROWS = 64  # more than one odd problem's group, before a host's run is stopped


class HostVerifier:
    """Reads a host's rows as problems and calls `Verifier`, whose workers end when this object is freed."""

    def __init__(self, settings: Mapping[str, Any], rewards: Sequence[str] = ()) -> None:
        """`rewards` are shaping rewards, as in a recipe."""
        values = dict(settings)
        self._columns = ReadSettings.from_values({"answer_column": values.pop("answer_column", None)})
        function = values["verifier"] if callable(values.get("verifier")) else None
        # The default is small, because a host creates one of these in each of its many processes.
        resolved = VerifierSettings.from_values({"verifier_workers": 2, **values})
        self._verifier, self._row_verifiers = (
            create_verifier(resolved, function),
            row_verifiers(resolved.verifier),
        )
        terms = RewardSettings.from_values({"rewards": rewards}).rewards
        self._shaped = ShapedVerifier(self._verifier, terms, resolved)
        self._warned: set[str] = set()
        self._by_math, self._golds = resolved.verifier in (None, "math"), Counter[bool]()
        self._by_code = resolved.verifier == "code"
        self._faults: dict[str, str | None] = {}
        self.lowest_reward = 0.0  # the minimum of 0 and all rewards so far
        weakref.finalize(self, self._verifier.close)
        weakref.finalize(self, self._shaped.__exit__)

    def problem(self, row: Mapping[str, Any]) -> Problem:
        # The host wrote the prompt, so we must not add options or other columns to it.
        prompt = _as_text(row.get("prompt") or "")
        layout = detect_layout(Columns([row]), self._columns)
        lettered = layout.options and not layout.options.shuffled and listed(last_question(prompt))
        layout = Layout(
            "prompt" if prompt else None,
            layout.answer,
            layout.id,
            options=layout.options if lettered else None,
        )
        problem = replace(
            layout.read({**row, "prompt": prompt}, 0, self._row_verifiers), prompt=prompt, row=row
        )
        if layout.answer is None and self._verifier.needs_answer(problem.verifier):
            raise InputError(f"None of {Columns([row])} is known to hold the gold answer. Set answer_column.")
        if self._by_math and problem.verifier == "math":
            self._golds[is_not_math(problem.answer or "")] += 1
            if self._golds[True] > max(_NOT_MATH_ROWS, self._golds[False]):
                raise InputError(
                    f"The math verifier cannot grade answers such as {problem.answer!r:.60}. "
                    "Name another verifier."
                )
        return problem

    def grade(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        """Grade each attempt on its own, since a host's batch may hold only part of a group."""
        faults = self._code_faults(attempts) if self._by_code else [None] * len(attempts)
        pending = iter(
            [self._shaped.submit([a]) for a, fault in zip(attempts, faults, strict=True) if not fault]
        )
        # All completions of a problem that is left out get the same reward, so they teach nothing.
        verdicts = [Verdict(0.0, False, f"left out: {f}") if f else next(pending)()[0] for f in faults]
        for verdict in verdicts:
            self.lowest_reward = min(self.lowest_reward, (verdict.reward or 0) + verdict.shaping)
            if verdict.failure and (kind := verdict.failure.partition(":")[0]) not in self._warned:
                self._warned.add(kind)
                log.warning("The verifier failed on a completion: %s", verdict.failure)
        return verdicts

    def _code_faults(self, attempts: Sequence[Attempt]) -> list[str | None]:
        """Check each problem's tests once, when it is first met."""
        keys = [digest([a.prompt, *map(a.row.get, TEST_COLUMNS)]) for a in attempts]
        new = {key: attempt for key, attempt in zip(keys, attempts, strict=True) if key not in self._faults}
        self._faults.update(zip(new, self._verifier.faults(list(new.values())), strict=True))
        return [self._faults[key] for key in keys]


def _as_text(prompt: Any) -> Any:
    """Flatten message contents that are lists of text and image parts."""

    def text(content: Any) -> str:
        return (
            content
            if isinstance(content, str)
            else " ".join(part.get("text") or "" for part in content or ())
        )

    return prompt if isinstance(prompt, str) else [{**m, "content": text(m.get("content"))} for m in prompt]
