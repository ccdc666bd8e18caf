"""A run's held-out evaluations. They are stored in the format of `fgrpo eval`, so reports read both alike."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from fgrpo.analysis.passk import powers_of_two_up_to
from fgrpo.analysis.retention import retention
from fgrpo.analysis.statistics import paired_bootstrap
from fgrpo.config import Affects, as_list
from fgrpo.data.problem import Problem
from fgrpo.data.stored import READ_AS, stored_fault
from fgrpo.errors import InputError
from fgrpo.evaluation import store
from fgrpo.evaluation.evaluate import Evaluator
from fgrpo.evaluation.exact import ExactScorer, exact_obstacle
from fgrpo.evaluation.health import LimitHealth, checked
from fgrpo.evaluation.problems import Problems, load_evaluated, thinking_prompts, without_trained
from fgrpo.evaluation.resume import grading_record, regrade, stale_verdicts
from fgrpo.evaluation.sampling import record, sample_request
from fgrpo.evaluation.settings import EvalSettings
from fgrpo.evaluation.summary import is_complete, write_summary
from fgrpo.model.loading import read_model_files
from fgrpo.model.settings import PromptSettings
from fgrpo.rollout.collector import Group, RolloutCollector
from fgrpo.rollout.settings import DEFAULT_NEW_TOKENS
from fgrpo.storage.files import append_rows, atomic_directory, read_rows, write_rows
from fgrpo.storage.folders import read_config, write_config
from fgrpo.tasks.registry import create_verifier
from fgrpo.training.data import load_data
from fgrpo.training.folder import RunFolder
from fgrpo.training.settings import TrainSettings

log = logging.getLogger(__name__)

_NOTABLE_FALL = 0.01  # exact scores can make a trifling fall significant


@dataclass
class HeldOutEvaluator:
    folder: RunFolder
    benchmarks: Mapping[str, Sequence[Problem]]
    collector: RolloutCollector
    samples: int
    max_successes: int | None
    seed: int
    source: str  # the data's name for the verifier
    exact: ExactScorer | None  # replaces sampling where the task allows it
    conditions: Mapping[str, Any]  # the settings that the stored evaluation records
    watched_k: int | None = None  # a k to log and to warn about, in place of 256 or the largest
    check_limit: bool = False  # nobody chose max_new_tokens
    temperatures: Sequence[float] = ()  # others at which exact scores are stored

    def __post_init__(self) -> None:
        self._named = [(name, problem) for name, listed in self.benchmarks.items() for problem in listed]
        self._rows = [store.problem_row(n, p, self.collector.render(p).messages) for n, p in self._named]
        self._rows_at_start = read_rows(self.folder.first_evaluation / store.PROBLEMS)  # if resuming
        self._start: dict[str, store.Benchmark] = {}  # without those that have been warned of
        if self._rows_at_start:
            self._start = store.read_evaluation(self.folder.first_evaluation).benchmarks

    def evaluate(self, step: int) -> dict[str, Any] | None:
        """Store an evaluation and return its row for evals.jsonl. Other ranks sample and return None."""
        batches = None if self.exact else iter(self._sample(step))
        if not self.collector.distributed.is_main:
            return None
        rows, config = self._rows, {"step": step, **self.conditions}
        if self.max_successes and not self.exact:
            config |= {"samples": self.samples, "max_successes": self.max_successes}
        tempered = []
        if self.exact:
            rows, *tempered = (
                [row | own for row, own in zip(self._rows, scores, strict=True)]
                for scores in self.exact.score([self.conditions["temperature"], *self.temperatures])
            )
        with atomic_directory(
            self.folder.latest_evaluation if step else self.folder.first_evaluation
        ) as draft:
            found = record(draft, config, rows, batches).benchmarks
            for temperature, own in zip(self.temperatures, tempered, strict=False):
                (folder := draft / self.folder.evaluation_at(temperature).name).mkdir()
                write_summary(record(folder, config | {"temperature": temperature}, own), warn=False)
        if step == 0:
            self._rows_at_start, self._start = rows, dict(found)
        for name in found.keys() & self._start.keys() if step else ():
            subject = f" on {name}" * (len(found) > 1)
            if _warn_of_fall(self._start[name], found[name], self.watched_k or 256, step, subject):
                del self._start[name]
        retained = retention(self._rows_at_start, rows) if step and len(found) == 1 else {}
        return _evals_row(found, self.watched_k) | retained

    def _sample(self, step: int) -> list[list[Group]]:
        """Every evaluation of a run uses the same random numbers, so any change is due to the model."""
        named = [(name, problem) for name, problem in self._named if not problem.fault]
        requests = [
            sample_request(p.source or self.source, p, self.samples, self.seed, self.max_successes)
            for _, p in named
        ]
        limit = None
        if self.check_limit and step == 0:  # a start that is cut off would make brevity look like a gain
            limit = LimitHealth(
                self.conditions["max_new_tokens"],
                requests,
                min(self.samples, self.max_successes or self.samples),
            )
        batches = checked([self.collector.collect(requests, step)], step > 0, limit)
        groups = [group for batch in batches for group in batch]
        return [[replace(group, source=name) for (name, _), group in zip(named, groups, strict=True)]]


def conditions(settings: TrainSettings) -> dict[str, Any]:
    """Return what a held-out evaluation records about how it was made."""
    keys = settings.tagged(Affects.PROMPTS, Affects.LENGTH, Affects.SAMPLING, Affects.GRADING)
    keys += ["sources"] * bool(settings.sources)
    return settings.model_dump(include=set(keys)) | grading_record(settings.verifier, settings.sources)


def update_stored_scores(folder: RunFolder, settings: TrainSettings, held_out: Sequence[Problem]) -> None:
    """Bring a run's stored scores up to date with its verifier, so that later ones are comparable."""

    def supersede() -> None:
        if folder.best.exists():
            raise InputError(
                f"Cannot resume {folder.path}: its held-out scores change under today's grading, and "
                "best/ was chosen by the old ones. Move best/ elsewhere to choose anew among later steps, "
                "or undo any edit of the verifier."
            )
        append_rows(folder.superseded_evals, read_rows(folder.evals))
        write_rows(folder.evals, [])

    now, faults = conditions(settings), {store.problem_key(p): p.fault for p in held_out if p.fault}
    paths = [path for path in (folder.first_evaluation, folder.latest_evaluation) if path.exists()]
    for path in paths:
        stored, rows = read_config(path), read_rows(path / store.PROBLEMS)
        if newly := [row for row in rows if row["key"] in faults and not stored_fault(row)]:
            supersede()
            for row in newly:
                row[READ_AS] = row.get(READ_AS, {}) | {"fault": faults[row["key"]]}
            write_rows(path / store.PROBLEMS, rows)
        if (stale := stale_verdicts(stored, now, folder.path)) and (path / store.SAMPLES).exists():
            problems = [(problem.source or rows[0]["benchmark"], problem) for problem in held_out]
            opens = thinking_prompts(
                settings.model, settings.section(PromptSettings), settings.trust_remote_code
            )
            with create_verifier(settings) as verifier:
                regrade(
                    path,
                    problems,
                    verifier,
                    stale,
                    thinking=opens,
                    source=settings.data_source,
                    before_change=supersede,
                )
        if stale or stored["grader_version"] != now["grader_version"]:
            write_config(path, store.KIND, stored | now | {"max_new_tokens": stored["max_new_tokens"]})
    if folder.superseded_evals.exists() and not read_rows(folder.evals):
        write_rows(folder.evals, [_stored_row(path, settings.best_k) for path in paths])


def _stored_row(path: Path, watched_k: int | None) -> dict[str, Any]:
    evaluation = store.read_evaluation(path)
    return {"step": evaluation.config["step"], **_evals_row(evaluation.benchmarks, watched_k)}


def _evals_row(benchmarks: Mapping[str, store.Benchmark], watched_k: int | None) -> dict[str, Any]:
    """With several sources, the scores are their means, and each has its own under `sources`."""
    rows = {name: _scores(benchmark, watched_k) for name, benchmark in benchmarks.items()}
    first, *others = listed = list(rows.values())
    if not others:
        return first
    counts = dict.fromkeys(key for row in listed for key in row if key not in ("samples", "pass_at_k"))
    ks = [k for k in first["pass_at_k"] if all(k in row["pass_at_k"] for row in others)]
    means = {k: fmean(row["pass_at_k"][k] for row in listed) for k in ks}
    totals = {key: sum(row.get(key, 0) for row in listed) for key in counts}
    return first | totals | {"pass_at_k": means, "sources": rows}


def _scores(benchmark: store.Benchmark, watched_k: int | None) -> dict[str, Any]:
    passes = benchmark.curves(benchmark.largest_k).mean(0)
    ks = sorted({*powers_of_two_up_to(benchmark.largest_k), min(watched_k or 1, benchmark.largest_k)})
    return {
        "problems": len(benchmark.tallies),
        "samples": None if benchmark.exact else benchmark.largest_k,
        "pass_at_k": {str(k): float(passes[k - 1]) for k in ks},
        **{count: benchmark.totals[count] for count in ("truncated", "verifier_failures")},
        **{
            count: benchmark.totals[count]
            for count in ("left_out", "lower_bounds")
            if benchmark.totals[count]
        },
    }


def _warn_of_fall(start: store.Benchmark, now: store.Benchmark, k: int, step: int, subject: str) -> bool:
    """Warn, and return True, if the 95% interval of the change in pass@k lies below 0."""
    k, keys = min(k, start.largest_k, now.largest_k), [key for key in now.tallies if key in start.tallies]
    if not keys:
        return False
    change = paired_bootstrap([(now.curves(k, keys) - start.curves(k, keys))[:, -1:]])
    if fell := bool(change.high[0] < 0 and change.value[0] <= -_NOTABLE_FALL):
        log.warning(
            "At step %d, held-out pass@%d%s is %.1f points below its start (95%% interval: %.1f to %.1f). "
            "A lower lr or a higher gamma slows that, and `fgrpo recover` may get some of it back.",
            *(step, k, subject, *(-100 * part[0] for part in (change.value, change.high, change.low))),
        )
    return fell


def held_out_problems(run: RunFolder, settings: TrainSettings) -> Problems:
    """Return the problems of the run's last held-out evaluation, with those that it left out marked."""
    if not run.last_evaluation.exists() or not (data := load_data(settings, begun=True)).held_out:
        raise InputError(f"{run.path} has no held-out problems. Name some with --data.")
    rows = read_rows(run.last_evaluation / store.PROBLEMS)
    loaded = {(p.source, store.problem_key(p), p.answer): p for p in reversed(data.held_out_problems)}
    keys = [(row["benchmark"] * settings.mixed, row["key"], row["answer"]) for row in rows]
    if not loaded.keys() >= set(keys):
        why = read_config(run.path).get("if_problems_differ", "")
        raise InputError(f"The held-out problems of {run.path} have changed since it was trained.{why}")
    benchmarks: dict[str, list[Problem]] = {}
    for row, key in zip(rows, keys, strict=True):
        problem = replace(loaded[key], id=row["problem_id"], fault=stored_fault(row) or loaded[key].fault)
        benchmarks.setdefault(row["benchmark"], []).append(problem)
    return Problems(benchmarks, data.longest_completion)


def evaluate_more(settings: TrainSettings, temperatures: Sequence[float], sources: Sequence[str]) -> None:
    """Evaluate a finished run's model at other temperatures and on other problems, as the run would."""
    run = RunFolder(settings.out)
    shared = {key: value for key, value in vars(settings).items() if key in EvalSettings.model_fields}
    shared |= {"model": str(run.model), "data": list(map(str, as_list(settings.eval_data or settings.data)))}
    job = EvalSettings.from_values(
        shared | {"samples": settings.eval_samples, "max_successes": settings.eval_max_successes}
    )

    def evaluate(job: EvalSettings, problems: Problems, out: Path, **changes: Any) -> None:
        limit = settings.max_new_tokens or problems.longest_completion or DEFAULT_NEW_TOKENS
        evaluator.run(job, problems, max_new_tokens=limit, out=str(out), **changes)
        if not is_complete(out):
            raise InputError(f"Some samples in {out} are missing. The same command requests them again.")

    temperatures = [t for t in temperatures if not is_complete(run.evaluation_at(t))]
    if not (temperatures or sources):
        return
    (benchmark,) = store.read_evaluation(run.last_evaluation).benchmarks.values()
    held_out = held_out_problems(run, settings)
    with Evaluator(temperatures) as evaluator:
        for temperature in temperatures:
            evaluate(
                job, held_out, run.evaluation_at(temperature), temperature=temperature, exact=benchmark.exact
            )
        for source in sources:
            own = job.model_copy(update={"data": [source], "limit": settings.eval_limit})
            problems = without_trained(load_evaluated(own, begun=True), [own.model])
            tokenizer = read_model_files(own.model, own.trust_remote_code).tokenizer
            exact = not exact_obstacle(own, problems.benchmarks, tokenizer)
            evaluate(own, problems, run.evaluation_of(source), exact=exact)
