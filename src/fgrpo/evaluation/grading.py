"""`fgrpo score`: make an evaluation out of completions that were sampled elsewhere."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from fgrpo.disk import CONFIG, append_rows, claimed, cut, read_config, write_config, write_rows
from fgrpo.errors import InputError
from fgrpo.evaluation import store
from fgrpo.evaluation.settings import ScoreSettings
from fgrpo.evaluation.summary import conclude
from fgrpo.progress import progress
from fgrpo.sampling.completion import Completion, attempt
from fgrpo.settings import anchored
from fgrpo.tasks.generations import Generation, read_generations
from fgrpo.tasks.problem import Problem, pooled
from fgrpo.tasks.settings import ColumnSettings
from fgrpo.tasks.sources import load_benchmarks, source_name
from fgrpo.verifiers.verdict import Verdict
from fgrpo.verifiers.verifier import Verifier

log = logging.getLogger(__name__)

_UNMATCHED = "no problem in the data matches it"
_EMPTY = "its completion is null"
_BATCH = 512  # completions with the verifier at once


def score(generations: Path, **values: Any) -> dict[str, Any]:
    settings = ScoreSettings.from_values(anchored(values, Path.cwd()))
    folder = Path(settings.out).expanduser()
    with claimed(folder, store.KIND):
        killed = (folder / CONFIG).exists() and "generations" in read_config(folder)
        if (folder / store.SUMMARY).exists() or ((folder / CONFIG).exists() and not killed):
            raise InputError(f"{folder} already holds an evaluation. Choose another out.")
        name, data = _data(settings) if settings.data else (source_name(generations.name), None)
        rows = read_generations(generations, settings, settings.completion_column, data)
        if unmatched := [row.place for row in rows if row.problem is None]:
            log.warning(
                "%s: %d rows match no problem in the data (first: %s).",
                generations,
                len(unmatched),
                unmatched[0],
            )
        problems = pooled([row.problem or row.own for row in rows])
        distinct = {problem.id: problem for problem in problems}
        matched = {problem.id for problem, row in zip(problems, rows, strict=True) if row.problem}
        with Verifier(settings) as verifier:
            unusable = verifier.unusable([attempt(problem) for problem in distinct.values()])
            errors = {id: store.UNGRADABLE for id, bad in zip(distinct, unusable, strict=True) if bad}
            errors |= {id: _UNMATCHED for id in distinct if id not in matched}
            if len(errors) == len(distinct):
                raise InputError(
                    f"No row of {generations} can be graded: {next(iter(errors.values()))}. "
                    "Pass the problems as --data, or name the column of gold answers with --answer-column."
                )
            write_config(
                folder, store.KIND, {"generations": str(generations.resolve()), **settings.model_dump()}
            )
            cut(folder / store.SAMPLES, 0)
            try:
                with progress("samples", 0, sum(len(row.completions) for row in rows)) as advance:
                    for graded in _graded(name, rows, problems, errors, verifier):
                        append_rows(folder / store.SAMPLES, graded)
                        advance(name, len(graded))
            except BaseException:
                (folder / store.SAMPLES).unlink()  # half a grading would only block the folder
                (folder / CONFIG).unlink()
                raise
        write_rows(folder / store.PROBLEMS, [store.problem_row(name, p) for p in distinct.values()])
        return conclude(folder)


def _data(settings: ScoreSettings) -> tuple[str, Sequence[Problem]]:
    # The column flags describe the generations; the data is read by its own layout.
    found = load_benchmarks(str(settings.data), ColumnSettings(encoding=settings.encoding), "test")
    if len(found) > 1:
        raise InputError(f"Score one benchmark at a time: {', '.join(found)}.")
    ((name, problems),) = found.items()
    problems.warn(name)
    return name, problems.first()


def _graded(
    name: str,
    rows: Sequence[Generation],
    problems: Sequence[Problem],
    errors: dict[str, str],
    verifier: Verifier,
) -> Iterator[list[dict[str, Any]]]:
    """Rows for samples.jsonl, in the input's order."""
    seen: Counter[str] = Counter()
    step = max(1, _BATCH // len(rows[0].completions))
    for start in range(0, len(rows), step):
        batch = list(zip(rows[start : start + step], problems[start : start + step], strict=True))
        attempts = [
            [
                attempt(problem, Completion(text, finished), _opening(row), name)
                for text, finished in row.completions
                if text is not None
            ]
            for row, problem in batch
            if problem.id not in errors
        ]
        verdicts = chain.from_iterable(verifier.grade_or_stop(attempts))
        graded = []
        for row, problem in batch:
            for text, finished in row.completions:
                error = errors.get(problem.id) or (_EMPTY if text is None else None)
                verdict = Verdict(None) if error else next(verdicts)
                sample = store.sample_row(
                    name, problem, seen[problem.id], Completion(text or "", finished), verdict
                )
                graded.append({**sample, "error": error} if error else sample)
                seen[problem.id] += 1
        yield graded


def _opening(row: Generation) -> str:
    """Where the prompt was stored with its template, its end tells whether reasoning was opened."""
    prompt = row.own.prompt
    return prompt if isinstance(prompt, str) else prompt[-1]["content"]
