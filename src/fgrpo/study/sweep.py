"""`fgrpo sweep`: prepare the starting model, train the runs that are missing, and write the summary."""

import logging
from collections.abc import Mapping
from itertools import product
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from fgrpo.data.problem import ProblemSet
from fgrpo.data.settings import ReadSettings
from fgrpo.errors import FgrpoError, InputError, error_location
from fgrpo.evaluation.store import SUMMARY, Benchmark
from fgrpo.evaluation.summary import is_complete
from fgrpo.runtime.distributed import distributed_from_env
from fgrpo.runtime.machine import available_cores, threads_for_each, visible_gpu
from fgrpo.runtime.progress import progress
from fgrpo.storage.folders import (
    CONFIG,
    config_if,
    open_output_dir,
    read_config,
    write_config,
)
from fgrpo.study.settings import BASE, KIND, Study, read_study
from fgrpo.study.summary import read_held_out, split_problems, summarise_study
from fgrpo.study.workers import StudyWorkers
from fgrpo.tasks.sources import load_benchmarks
from fgrpo.training.folder import RunFolder
from fgrpo.training.recipe import check_resumable, user_code_fingerprint
from fgrpo.training.settings import TrainSettings
from fgrpo.verifiers.verdict import GRADER_VERSION

log = logging.getLogger(__name__)

RARE = "rare"


class Job(NamedTuple):
    values: Mapping[str, Any]  # the run's settings
    temperatures: list[float]
    sources: list[str]


def sweep(
    study: str | PathLike[str] | None = None, *, dry_run: bool = False, **settings: Any
) -> dict[str, Any]:
    """Train several arms over several seeds and compare them, as `fgrpo sweep` does.

    Args:
        study: A YAML file with `arms` or a `grid`.
        dry_run: Only check the settings, data and verifier, and return the most `samples` and `tokens`.
        **settings: Any key of a study, such as `arms` and `seeds`, and anything that `fgrpo.train` takes.

    Returns:
        What `summary.json` holds, such as `summary["arms"][ARM]["pass_at_k"]["1"]`.
    """
    return run_study(read_study(None if study is None else Path(study), settings), dry_run)


def run_study(study: Study, dry_run: bool = False) -> dict[str, Any]:
    if distributed_from_env().world_size > 1:
        raise InputError("A sweep starts its own processes, one per GPU. Run it without a launcher.")
    from fgrpo.study.budget import announce_study  # which loads torch

    extra = _extra_sources(study)
    _check_arms_problems(study)
    budget = announce_study(study, extra, dry_run)
    if dry_run:
        for seed, arm in product(study.seeds, study.arms):
            _finished(f"{arm}, seed {seed}", study.run(arm, seed))
        return budget
    folder, base = study.folder, RunFolder(study.folder / BASE)
    with open_output_dir(folder, KIND, study.shared, config_if(lambda _: base.begun), fixed=["eval_samples"]):
        runs = {f"{arm}, seed {seed}": study.run(arm, seed) for seed in study.seeds for arm in study.arms}
        # A different number of threads rounds differently, so a study keeps the one that it began with.
        stored = read_config(folder) if (folder / CONFIG).exists() else {}
        gpus = _worker_gpus(study, stored.get("threads", 1))[: len(runs)]
        threads = stored.get("threads") or threads_for_each(len(gpus))
        for arm, changes in study.arms.items():
            log.info("Arm %s: %s", arm, TrainSettings.from_values(study.given | changes).describe())
        record = {"threads": threads, "eval_samples": study.shared.eval_samples, "written": study.written}
        start_finished = _finished(BASE, study.start())
        write_config(folder, KIND, {"study": study.name, **record})
        with StudyWorkers(gpus, threads) as workers:
            # This also runs if the starting model exists, to check that the problems have not changed.
            log.info("Preparing and evaluating the starting model.")
            _raise_first(
                dict(workers.map(_train_and_evaluate, {BASE: _job(study, study.start(), start_finished)}))
            )
            start = read_held_out(base)
            validation, reported = split_problems(start, study.design)
            if rare := _rare_trajectories(study, start, workers):
                runs = {name: values | {"rare_trajectories": rare} for name, values in runs.items()}
            missing = {
                name: job for name, values in runs.items() if (job := _missing_work(study, name, values))
            }
            failures = {}
            with progress(study.name, len(runs) - len(missing), len(runs)) as advance:
                for name, error in workers.map(_train_and_evaluate, missing):
                    if error:
                        failures[name] = error
                        log.warning("%s failed: %s", name, error)
                    advance(name)
            _raise_first(failures, f"{len(failures)} of {len(runs)} runs failed, and the others are kept. ")
        return summarise_study(study, start, validation, reported)


def _extra_sources(study: Study) -> list[ProblemSet]:
    """Read them now, so that a mistake does not surface after the training."""
    columns, verifier = study.shared.section(ReadSettings), study.shared.verifier
    sources = study.design.extra_eval_data
    found = [
        item for source in sources for item in load_benchmarks(source, columns, "test", verifier).items()
    ]
    if len(dict(found)) < len(found):
        raise InputError("Two sources in extra_eval_data have the same name. Rename one, as in NAME=SOURCE.")
    return [problems for _, problems in found]


def _check_arms_problems(study: Study) -> None:
    """A template that names columns is part of a problem's identity, and so of the held-out split."""
    own = {name: changes for name, changes in study.arms.items() if "prompt_template" in changes}

    def held_out(changes: Mapping[str, Any]) -> list[str]:
        from fgrpo.training.data import load_data

        data = load_data(TrainSettings.from_values({**study.given, **changes}), begun=True)
        return [problem.key for problem in data.held_out_problems]

    shared = held_out({}) if own else []
    for name, changes in own.items():
        if held_out(changes) != shared:
            raise InputError(
                f"arm {name}: its prompt_template would give it other held-out problems than the base has, "
                "because it or the shared template names columns. Compare such templates in separate studies."
            )


def _worker_gpus(study: Study, threads: int) -> list[str | None]:
    """Return each worker's GPU, or None for a worker on the CPU."""
    gpus: list[str | None] = []
    if study.shared.device in ("auto", "cuda"):
        import torch

        gpus = [visible_gpu(index) for index in range(torch.cuda.device_count())]
    every = [study.given | changes for changes in study.arms.values()]
    if any(values.get("endpoint") or values.get("vllm_devices") is not None for values in every):
        # A server holds one run's weights at a time.
        if (study.design.workers or 1) > 1:
            raise InputError("With endpoint or vllm_devices, runs take turns, so workers must be 1.")
        taken = (study.shared.vllm_devices or "").split(",")
        return [next((gpu for gpu in gpus if gpu not in taken), gpus[0] if gpus else None)]
    # On a CPU, each vLLM server takes much of the machine's memory.
    alone = ":" in study.shared.device or any(values.get("engine") == "vllm" for values in every)
    count = study.design.workers or len(gpus) or (1 if alone else max(1, available_cores() // threads))
    return [gpus[place % len(gpus)] if gpus else None for place in range(count)]


def _finished(name: str, values: Mapping[str, Any]) -> bool:
    """Return whether a run is finished. One with changed settings is refused here, before any run starts."""
    with error_location(name):
        settings = TrainSettings.from_values(values)
        if not (run := RunFolder(settings.out)).begun:
            return False
        check_resumable(settings, run)
        if read_config(run.path)["code"] not in (None, user_code_fingerprint(settings)):
            raise InputError(
                "the code of its verifier, rule, rewards or tools has been edited, so new runs could not be "
                "compared with the stored ones. Undo the edit, or choose another out."
            )
    # Resuming a finished run grades its held-out samples again, if our own verifiers have changed.
    stored = read_config(run.path) if settings.epochs and run.config.exists() else {}
    steps = stored["steps"] if stored else settings.steps
    finished = run.finished(steps) and stored.get("epochs") == settings.epochs
    return finished and read_config(run.last_evaluation)["grader_version"] == GRADER_VERSION


def _rare_trajectories(study: Study, start: Benchmark, workers: StudyWorkers) -> str | None:
    """Choose the rarest of the starting model's correct samples, if it has any, and return their folder."""
    base, out = RunFolder(study.folder.absolute() / BASE), study.folder.absolute() / RARE
    if (
        study.shared.rare_trajectories
        or study.shared.multi_turn
        or start.max_successes  # hard problems would have too large a share of the trajectories
        or not any(tally.successes for tally in start.tallies.values())
    ):
        return None
    if (out / SUMMARY).exists():
        return str(out)
    runtime = study.shared.model_dump(include={"device", "dtype", "trust_remote_code", "micro_batch_tokens"})
    values = {"base_model": str(base.model), "out": str(out), "rare_share": study.design.rare_share}
    _raise_first(dict(workers.map(_choose_rare, {RARE: (base.first_evaluation, values | runtime)})))
    return str(out)


def _missing_work(study: Study, name: str, values: Mapping[str, Any]) -> Job | None:
    finished = _finished(name, values)
    job = _job(study, values, finished)
    return None if finished and not (job.temperatures or job.sources) else job


def _job(study: Study, values: Mapping[str, Any], finished: bool) -> Job:
    """Return a run's settings, with the further evaluations that it still lacks."""
    run = RunFolder(values["out"])
    return Job(
        values,
        [t for t in study.other_temperatures if not (finished and is_complete(run.evaluation_at(t)))],
        [s for s in study.design.extra_eval_data if not (finished and is_complete(run.evaluation_of(s)))],
    )


def _raise_first(failures: Mapping[str, FgrpoError | None], lead: str = "") -> None:
    for name, error in failures.items():
        if error:
            kind = InputError if isinstance(error, InputError) else FgrpoError
            raise kind(f"{lead}{name}: {error}")


def _train_and_evaluate(job: Job) -> None:
    from fgrpo.training.heldout import evaluate_more
    from fgrpo.training.run import run_training

    settings = TrainSettings.from_values(job.values)
    run_training(settings, resume=True, temperatures=job.temperatures)
    evaluate_more(settings, job.temperatures, job.sources)


def _choose_rare(job: tuple[Path, Mapping[str, Any]]) -> None:
    from fgrpo.evaluation.forgetting import forgetting

    forgetting(job[0], **job[1])
