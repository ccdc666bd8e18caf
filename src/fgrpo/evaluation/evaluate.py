"""One evaluation: sample each problem n times, grade the samples and stream them to disk."""

import logging
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from fgrpo.data.manifest import digest, trained_on
from fgrpo.data.problem import Problem, distinct
from fgrpo.data.settings import ReadSettings
from fgrpo.errors import InputError
from fgrpo.evaluation import resume, store
from fgrpo.evaluation.engines import Engines
from fgrpo.evaluation.health import VerifierHealth
from fgrpo.evaluation.regrade import regrade
from fgrpo.evaluation.requests import missing, sample_request
from fgrpo.evaluation.sampling import sample_and_grade
from fgrpo.evaluation.settings import EvalSettings
from fgrpo.evaluation.sharding import collect_sharded
from fgrpo.evaluation.summary import write_summary
from fgrpo.model.conversation import conversation
from fgrpo.model.source import weights_fingerprint
from fgrpo.rollout.collector import Group, GroupRequest
from fgrpo.rollout.settings import DEFAULT_NEW_TOKENS, ToolSettings
from fgrpo.rollout.tools.toolbox import Toolbox, graded_by, open_toolbox
from fgrpo.runtime.callbacks import Callbacks
from fgrpo.runtime.distributed import SINGLE_PROCESS, Distributed
from fgrpo.runtime.fingerprints import code_fingerprint
from fgrpo.runtime.progress import progress
from fgrpo.runtime.user_code import is_user_function
from fgrpo.storage.files import append_rows, truncate, write_rows
from fgrpo.storage.folders import lock_output_dir, write_config
from fgrpo.tasks.registry import create_verifier
from fgrpo.tasks.sources import load_benchmarks
from fgrpo.verifiers.settings import stored_extract_gold
from fgrpo.verifiers.verdict import GRADER_VERSION, MISSING_ANSWER
from fgrpo.verifiers.verifier import Verifier

log = logging.getLogger(__name__)

Benchmarks = Mapping[str, Sequence[Problem]]


class Problems(NamedTuple):
    benchmarks: Benchmarks
    max_new_tokens: int  # the default for them


@dataclass
class Evaluator:
    engines: Engines
    callbacks: Callbacks = field(default_factory=Callbacks)
    distributed: Distributed = SINGLE_PROCESS
    temperatures: Sequence[float] = ()  # those that will follow, which exact scoring computes in one pass
    _scored: tuple[str, Benchmarks, dict[float, list[dict[str, Any]]]] = ("", {}, {})

    def run(self, settings: EvalSettings, problems: Problems | None = None) -> dict[str, Any]:
        """Make or continue an evaluation, and return its summary. `problems` replace its `data`."""
        distributed = self.distributed
        if distributed.is_main:
            folder = Path(settings.out).expanduser()
            with lock_output_dir(folder, store.KIND):
                prepared = _prepare(folder, settings, problems)
                measure = _score_exactly if settings.exact else _sample
                return distributed.broadcast(measure(self, folder, *prepared))
        # The other ranks sample and grade what the main process requests, and never touch the folder.
        if not settings.exact:
            settings = settings.model_copy(update=distributed.broadcast({}))
            with _graders(settings) as (verifier, toolbox):
                for _ in _collect(self, settings, verifier, toolbox, []):
                    pass
        return distributed.broadcast({})

    def reuse(self, model: str, benchmarks: Benchmarks, rows: dict[float, list[dict[str, Any]]]) -> None:
        """Accept exact rows that are already known, by temperature."""
        self._scored = model, benchmarks, rows

    def exact_rows(self, settings: EvalSettings, benchmarks: Benchmarks) -> list[dict[str, Any]]:
        from fgrpo.evaluation.exact import exact_rows

        model, scored, rows = self._scored
        if model != settings.model or scored is not benchmarks or settings.temperature not in rows:
            temperatures = sorted({settings.temperature, *filter(None, self.temperatures)})
            rows = exact_rows(settings, benchmarks, self.engines, temperatures)
            self._scored = settings.model, benchmarks, rows
        return rows[settings.temperature]


@contextmanager
def _graders(settings: EvalSettings) -> Iterator[tuple[Verifier, Toolbox | None]]:
    with (
        open_toolbox(settings.section(ToolSettings)) as toolbox,
        create_verifier(
            settings.model_copy(update={"verifier": graded_by(settings.verifier, toolbox)})
        ) as verifier,
    ):
        yield verifier, toolbox


def _score_exactly(
    evaluator: Evaluator,
    folder: Path,
    settings: EvalSettings,
    config: dict[str, Any],
    benchmarks: Benchmarks,
) -> dict[str, Any]:
    if not resume.stored_config(folder):
        rows = evaluator.exact_rows(settings, benchmarks)
        write_config(folder, store.KIND, config)
        write_rows(folder / store.PROBLEMS, rows)
    return write_summary(store.read_evaluation(folder))


def _sample(
    evaluator: Evaluator,
    folder: Path,
    settings: EvalSettings,
    config: dict[str, Any],
    benchmarks: Benchmarks,
) -> dict[str, Any]:
    callbacks, distributed = evaluator.callbacks, evaluator.distributed
    if resume.verifier_changed(folder, config):
        with create_verifier(settings) as verifier:
            moved = config["extended_at"] = regrade(folder, benchmarks, verifier, config["extended_at"])
        write_config(folder, store.KIND, config | {"extended_at": moved or 0})
    listed = [(name, problem) for name, problems in benchmarks.items() for problem in problems]
    problem_rows = [store.problem_row(name, p, conversation(p, settings)) for name, p in listed]
    counter = store.SampleCounter(problem_rows)
    stored = resume.read_stored_samples(folder, config["extended_at"], counter)
    if config["extended_at"] is None:
        config["extended_at"] = stored.size
    # Rebuild the original requests, so that a resumed evaluation decodes the same batches.
    requests = [
        sample_request(
            name,
            problem,
            [i for i in range(config["samples"]) if i not in stored.before_extension[name, problem.id]],
            stored.indices[name, problem.id],
            settings.seed,
        )
        for name, problem in listed
    ]
    distributed.broadcast(settings.model_dump(include={"max_new_tokens", "extract_gold"}))
    with _graders(settings) as (verifier, toolbox):
        requests, ungradable = _drop_ungradable(requests, verifier)
        if any(map(missing, requests)):
            config["grader_version"] = resume.extended_grader_version(folder, config["grader_version"])
        with closing(_collect(evaluator, settings, verifier, toolbox, requests)) as batches:
            checked = _checked(batches, VerifierHealth(has_worked=stored.size > 0))
            first = next(checked, [])  # nothing is written before the model or server has responded
            write_config(folder, store.KIND, config)
            write_rows(folder / store.PROBLEMS, problem_rows)
            write_rows(folder / store.FAILURES, ungradable)
            counter.add_failures(ungradable)
            truncate(folder / store.SAMPLES, stored.size)
            done, needed = sum(map(len, stored.indices.values())), sum(len(missing(r)) for r in requests)
            with progress("samples", done, done + needed) as advance:
                for batch in filter(None, chain([first], checked)):
                    _store(folder, batch, counter)
                    advance(batch[-1].source, sum(len(group.indices) for group in batch))
                    if callbacks:
                        callbacks.log(logs := counter.progress() | {"total": done + needed}, logs["samples"])
                    if callbacks.should_stop:
                        log.warning("A callback stopped the evaluation. The same call continues it.")
                        break
    return write_summary(store.Evaluation(folder, config, counter.benchmarks()))


def _prepare(
    folder: Path, settings: EvalSettings, problems: Problems | None
) -> tuple[EvalSettings, dict[str, Any], Benchmarks]:
    """Load the problems, fill in the defaults that depend on them, and check any stored evaluation."""
    stored = resume.stored_config(folder)
    if stored and "layout_version" not in settings.model_fields_set:
        settings = settings.model_copy(update={"layout_version": stored.get("layout_version", 1)})
    benchmarks, default_length = problems or load_evaluated(settings)
    defaults: dict[str, Any] = {"max_new_tokens": settings.max_new_tokens or default_length}
    if stored and "extract_gold" not in settings.model_fields_set:
        defaults["extract_gold"] = stored_extract_gold(stored)
    settings = settings.model_copy(update=defaults)
    raw_gold = not settings.extract_gold and is_user_function(settings.verifier or "")
    config = {
        **settings.model_dump(),
        "benchmarks": {
            name: resume.describe_problems(problems, raw_gold) for name, problems in benchmarks.items()
        },
        "weights": None if settings.text_only else weights_fingerprint(settings.model),
        "verifier_code": code_fingerprint(settings.verifier),
        "tools_code": code_fingerprint(*settings.tools, settings.environment_factory),
        "extended_at": 0,
        "grader_version": GRADER_VERSION,
    }
    if stored:
        graded_with = {"exact": False, **stored, "extract_gold": stored_extract_gold(stored)}
        settings.check_unchanged(graded_with, resume.MAY_CHANGE, f"continue {settings.out}")
        config = resume.continued_config(folder, config, stored, benchmarks)
    if not settings.text_only:
        _warn_of_overlap(settings.model, benchmarks)
    return settings, config, benchmarks


def load_evaluated(settings: EvalSettings) -> Problems:
    columns, verifier, limit = settings.section(ReadSettings), settings.verifier, settings.limit
    benchmarks: dict[str, list[Problem]] = {}
    length = 0
    for source in settings.data:
        for name, found in load_benchmarks(source, columns, "test", verifier).items():
            if name in benchmarks:
                raise InputError(f"Two sources are called {name!r}. Rename them, as in --data a=FILE b=FILE.")
            found.warn(name)
            problems = found.first(limit) if found.generated else found.problems
            benchmarks[name] = distinct(problems)[:limit]
            length = max(length, found.longest_completion or DEFAULT_NEW_TOKENS)
    return Problems(benchmarks, length)


def _warn_of_overlap(model: str, benchmarks: Benchmarks) -> None:
    keys = trained_on(model)
    for name, problems in benchmarks.items():
        if shared := [problem.id for problem in problems if keys and digest(problem.key) in keys]:
            log.warning(
                "%s: %d of its %d prompts are in the model's training data (first: id %s).",
                *(name, len(shared), len(problems), shared[0]),
            )


def _drop_ungradable(
    requests: Sequence[GroupRequest], verifier: Verifier
) -> tuple[list[GroupRequest], list[dict[str, Any]]]:
    """Return the requests that are worth sampling, and rows of failures.jsonl for the ungradable ones."""
    faults = verifier.faults([request.problem.attempt() for request in requests])
    if all(faults) and faults[0] != MISSING_ANSWER:
        raise InputError(f"No problem can be graded. The first reason: {faults[0]}.")
    if all(faults):
        raise InputError(
            "The data has no answers that the verifier can check. "
            "Name their column with --answer-column, or pass --verifier FILE.py:FUNCTION."
        )
    pairs = list(zip(requests, faults, strict=True))
    rows = [store.failure_row(r.source, r.problem, len(missing(r)), fault) for r, fault in pairs if fault]
    return [request for request, bad in pairs if request.indices and not bad], rows


def _collect(
    evaluator: Evaluator,
    settings: EvalSettings,
    verifier: Verifier,
    toolbox: Toolbox | None,
    requests: Sequence[GroupRequest],
) -> Generator[list[Group], None, None]:
    collect = partial(sample_and_grade, settings, evaluator.engines, verifier, toolbox)
    # One vLLM server samples everything, so the other ranks have no work.
    distributed = SINGLE_PROCESS if settings.engine == "vllm" else evaluator.distributed
    yield from collect_sharded(collect, requests, settings.sampling_batch_size, distributed)


def _checked(batches: Iterator[list[Group]], health: VerifierHealth) -> Iterator[list[Group]]:
    for batch in batches:
        health.check([group.verdicts for group in batch])
        yield batch
    health.finish()


def _store(folder: Path, groups: Sequence[Group], counter: store.SampleCounter) -> None:
    failures = [store.failure_row(g.source, g.problem, len(g.indices), g.error) for g in groups if g.error]
    samples = [row for group in groups for row in store.sample_rows(group.source, group)]
    append_rows(folder / store.FAILURES, failures)
    append_rows(folder / store.SAMPLES, samples)
    counter.add_failures(failures)
    for row in samples:
        counter.add_sample(row)
