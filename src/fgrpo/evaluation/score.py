"""`fgrpo score`: make an evaluation out of completions that were sampled elsewhere."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain, islice
from os import PathLike
from pathlib import Path
from typing import Any

from fgrpo.config import PythonObject
from fgrpo.data.generations import Generation, GenerationsFile, Pool
from fgrpo.data.problem import ProblemIds, ProblemSet
from fgrpo.data.settings import ReadSettings
from fgrpo.data.sources import source_name
from fgrpo.errors import InputError
from fgrpo.evaluation import store
from fgrpo.evaluation.health import VerifierHealth
from fgrpo.evaluation.resume import Stale, grading_record, isolation_record, stale_verdicts, with_verdict
from fgrpo.evaluation.settings import ScoreSettings
from fgrpo.evaluation.summary import write_summary
from fgrpo.rollout.rollout import Rollout
from fgrpo.runtime.progress import progress
from fgrpo.runtime.python_objects import name_data
from fgrpo.storage.files import append_rows, atomic_file, scan_rows, truncate
from fgrpo.storage.folders import CONFIG, open_output_dir, read_config, write_config
from fgrpo.tasks.paths import resolve_paths
from fgrpo.tasks.registry import create_verifier, row_verifiers
from fgrpo.tasks.sources import load_benchmarks
from fgrpo.verifiers.extraction.reply import without_end_tokens
from fgrpo.verifiers.verdict import MISSING_ANSWER, Verdict
from fgrpo.verifiers.verifier import Verifier, refuse_not_math

_UNMATCHED = "no problem in the data matches it"
_BATCH = 512  # completions submitted to the verifier at once
_CHECKED_ROWS = 2000

log = logging.getLogger(__name__)


def score(generations: Any, *more: Any, **values: Any) -> dict[str, Any]:
    """Grade completions that another tool made, as `fgrpo score` does.

    Args:
        generations: A file, or a `Dataset`, a DataFrame or a list of dicts, with completions in each row.
        *more: Further samples of the same problems.
        **values: Any of the command's flags, such as `out` and `data`. `verifier` may be a function.

    Returns:
        What `summary.json` holds.
    """
    settings = ScoreSettings.from_values(resolve_paths(values, Path.cwd(), ScoreSettings))
    paths = list(map(_generations, (generations, *more)))
    named = [str(path.resolve() if isinstance(path, Path) else path) for path in paths]
    folder = Path(settings.out).expanduser()
    config = {"generations": named[0], **settings.model_dump(), **grading_record(settings.verifier)}
    if more:
        config["more_generations"] = named[1:]
    with open_output_dir(
        folder, store.KIND, settings, _stored_config, free=["data"]
    ) as stored:  # rows are compared
        config |= isolation_record(settings, folder)
        name, data = source_name(getattr(paths[0], "name", named[0])), None
        if settings.data:
            name, data = _load_data(settings.data, settings)
        # With --data, the problems decide how a row is graded, and its own columns do not.
        allowed, pool = row_verifiers(settings.verifier, joined=data is not None), Pool()
        columns = ReadSettings(**settings.model_dump(include=set(ReadSettings.model_fields)))
        files = [
            GenerationsFile(
                path, columns, settings.completion_column, data, allowed, pool, settings.match_by_position
            )
            for path in paths
        ]
        with create_verifier(settings) as verifier:
            _check_first_problems(str(paths[0]), chain.from_iterable(files), verifier)
            stale = stored and stale_verdicts(stored, config, folder)
            try:
                counter = _grade(folder, name, files, verifier, config, bool(stored), stale or None)
            except BaseException:
                for part in () if _has_verdicts(folder) else (store.SAMPLES, store.PROBLEMS, CONFIG):
                    (folder / part).unlink(missing_ok=True)
                raise
        return write_summary(store.Evaluation(folder, config, counter.benchmarks()))


def _stored_config(folder: Path) -> dict[str, Any] | None:
    """Return the config of the work that is being continued, or None if no sample has been graded."""
    if not (folder / CONFIG).exists():
        return None
    if "generations" not in (stored := read_config(folder)):
        raise InputError(f"{folder} already holds an evaluation. Choose another out.")
    return stored if _has_verdicts(folder) else None


def _has_verdicts(folder: Path) -> bool:
    return any(row["correct"] is not None for _, row in scan_rows(folder / store.SAMPLES))


def _check_first_problems(source: str, rows: Iterable[Generation], verifier: Verifier) -> None:
    firsts = {row.problem.id: row.problem for row in islice(rows, _CHECKED_ROWS) if row.matched}
    blanks = [problem.attempt() for problem in firsts.values()]
    if verifier.describe(blanks) != "code":  # whose checks run programs, and are not worth repeating
        refuse_not_math(source, verifier.faults(blanks))
    log.info("Verifier: %s", verifier.describe(blanks))


def _grade(
    folder: Path,
    name: str,
    files: Sequence[GenerationsFile],
    verifier: Verifier,
    config: Mapping[str, Any],
    begun: bool,
    stale: Stale | None,
) -> store.SampleCounter:
    """New rows are appended as they are graded. To change stored verdicts, the files are replaced."""
    paths = [folder / store.PROBLEMS, folder / store.SAMPLES]
    with ExitStack() as stack:
        targets = [stack.enter_context(atomic_file(path)) for path in paths] if stale else paths
        for target in targets:
            whole_rows = max((span.stop for span, _ in scan_rows(target)), default=0)
            truncate(target, whole_rows if begun and not stale else 0)
        if not begun:
            write_config(folder, store.KIND, config)
        problems, samples = (_Log(path, target) for path, target in zip(paths, targets, strict=True))
        scorer = _Scorer(name, verifier, problems, samples, stale)
        with progress("samples", 0, sum(file.samples for file in files)) as advance:
            for batch in _batches(chain.from_iterable(files)):
                advance(name, scorer.add(batch))
        scorer.check(str(config["generations"]))
    write_config(folder, store.KIND, config)
    return scorer.counter


def _generations(given: Any) -> Path | PythonObject:
    named = name_data(given, "generations")
    if not isinstance(named, str | PathLike):
        raise InputError("generations must be a file, a Dataset, a DataFrame or a list of dicts.")
    return named if isinstance(named, PythonObject) else Path(named).expanduser()


def _load_data(source: str, settings: ScoreSettings) -> tuple[str, ProblemSet]:
    # The flags that name columns describe the generations; the data is read by its own layout.
    shared = ReadSettings(**settings.model_dump(include={"encoding", "answer_format"}))
    found = load_benchmarks(source, shared, "test", settings.verifier)
    if len(found) > 1:
        raise InputError(f"Score one benchmark at a time: {', '.join(found)}.")
    ((name, problems),) = found.items()
    problems.warn(name)  # no prompt is sent, so an unread column cannot change a score
    return name, problems


def _batches(rows: Iterable[Generation]) -> Iterator[list[Generation]]:
    batch: list[Generation] = []
    count = 0
    for row in rows:
        batch.append(row)
        if (count := count + len(row.completions)) >= _BATCH:
            yield batch
            batch, count = [], 0
    yield batch


class _Log:
    """A JSON Lines file whose stored rows are met again in their order, as the generations are read."""

    def __init__(self, path: Path, target: Path) -> None:
        self.path, self._target = path, target
        self._stored = (row for _, row in scan_rows(path))

    def stored(self, row: Mapping[str, Any], keys: Sequence[str]) -> dict[str, Any] | None:
        """Return the next stored row, which must agree with this one in the keys, or None past the last."""
        if (found := next(self._stored, None)) and any(found[key] != row[key] for key in keys):
            raise self._others()
        return found

    def write(self, rows: Sequence[Mapping[str, Any]], stored: Sequence[object]) -> None:
        copies = self._target != self.path
        append_rows(self._target, [row for row, old in zip(rows, stored, strict=True) if copies or not old])

    def finish(self) -> None:
        if next(self._stored, None):
            raise self._others()

    def _others(self) -> InputError:
        return InputError(
            f"{self.path.parent} already holds an evaluation of other rows. Choose another out."
        )


class _Scorer:
    """Grades rows and writes them in their order. It keeps only counts in memory."""

    def __init__(
        self, name: str, verifier: Verifier, problems: _Log, samples: _Log, stale: Stale | None
    ) -> None:
        self._name, self._verifier, self._problems, self._samples = name, verifier, problems, samples
        self._stale = stale or (lambda row: False)
        self.counter = store.SampleCounter()
        self._ids, self._health = ProblemIds(), VerifierHealth()
        self._errors: dict[str, str | None] = {}  # for each problem, why it cannot be graded
        self._seen: Counter[str] = Counter()
        self._held: list[dict[str, Any]] = []
        self._held_stored: list[object] = []

    def add(self, batch: Sequence[Generation]) -> int:
        """Grade the rows, and return the number of their samples."""
        # A row without a match stays apart from any problem that it resembles.
        ids = [self._ids(row.problem, row.variant if row.matched else _UNMATCHED) for row in batch]
        batch = [
            replace(row, problem=replace(row.problem, id=id)) for row, id in zip(batch, ids, strict=True)
        ]
        self._add_problems(batch)
        samples: list[dict[str, Any]] = []
        stored, pending = [], []
        for row in batch:
            problem, attempts = row.problem, {}
            for text, finished, missing in row.completions:
                rollout = Rollout(text, "stop" if finished else "length")
                sample = store.sample_row(self._name, problem, self._seen[problem.id], rollout, Verdict(None))
                self._seen[problem.id] += 1
                stored.append(old := self._samples.stored(sample, ("problem_id", "completion", "finished")))
                if old and not self._stale(old):
                    sample = old
                    self._health.has_worked |= old["correct"] is not None and "failure" not in old
                elif error := self._errors[problem.id] or missing:
                    sample["error"] = error
                else:
                    context = {"thinking": row.thinking, "source": self._name}
                    attempts[len(samples)] = problem.attempt(without_end_tokens(text), finished, **context)
                samples.append(sample)
            pending.append((problem, attempts, self._verifier.submit(list(attempts.values()))))
        for problem, attempts, wait in pending:
            self._health.check(problem.id, verdicts := wait())
            for place, verdict in zip(attempts, verdicts, strict=True):
                samples[place] = with_verdict(samples[place], problem, verdict)
        for sample in samples:
            self.counter.add_sample(sample)
        self._held += samples
        self._held_stored += stored
        if self._health.has_worked:  # so that a verifier that never works leaves nothing to continue
            self._flush()
        return len(samples)

    def _flush(self) -> None:
        self._samples.write(self._held, self._held_stored)
        self._held, self._held_stored = [], []

    def check(self, path: str) -> None:
        self._health.finish()
        self._samples.finish()
        self._flush()
        if all(self._errors.values()):
            reason = next(iter(self._errors.values()))
            advice = " Pass the problems as --data, or name the column of gold answers with --answer-column."
            raise InputError(
                f"No row of {path} can be graded: {reason}.{advice if reason == MISSING_ANSWER else ''}"
            )

    def _add_problems(self, batch: Sequence[Generation]) -> None:
        new: dict[str, Generation] = {}
        for row in batch:
            if row.problem.id not in self._errors:
                new.setdefault(row.problem.id, row)
        faults = self._verifier.faults([row.problem.attempt() for row in new.values()])
        for (id, row), fault in zip(new.items(), faults, strict=True):
            self._errors[id] = fault if row.matched else _UNMATCHED
        rows = [store.problem_row(self._name, row.problem) for row in new.values()]
        self._problems.write(
            rows, [self._problems.stored(row, ("problem_id", "key", "answer")) for row in rows]
        )
        for stored in rows:
            self.counter.add_problem(stored)
