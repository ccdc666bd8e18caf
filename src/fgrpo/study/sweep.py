"""`fgrpo sweep`: make the starting model, run what is missing, and sum up."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from loky import cpu_count

from fgrpo.disk import CONFIG, claimed, read_config, write_config
from fgrpo.errors import FgrpoError, InputError, located
from fgrpo.evaluation.store import read_evaluation
from fgrpo.progress import progress
from fgrpo.study.crew import Crew
from fgrpo.study.settings import BASE, Study
from fgrpo.study.summary import KIND, split, summarise_study
from fgrpo.team import launched
from fgrpo.training.folder import RunFolder
from fgrpo.training.recipe import resolve_settings

log = logging.getLogger(__name__)

RARE = "rare"


def sweep(study: Study) -> dict[str, Any]:
    if launched().size > 1:
        raise InputError("A sweep starts its own processes, one a GPU. Run it without a launcher.")
    folder = study.folder
    with claimed(folder, KIND):
        runs = {f"{arm}, seed {seed}": study.run(arm, seed) for seed in study.seeds for arm in study.arms}
        # Another number of threads rounds differently, so a study keeps the one that it began with.
        stored = read_config(folder) if (folder / CONFIG).exists() else {}
        gpus = _places(study, stored.get("threads", 1))[: len(runs)]
        threads = stored.get("threads") or max(1, cpu_count() // len(gpus))
        if RunFolder(folder / BASE).begun:
            study.shared.check_unchanged(stored, (), f"continue {folder}")
        write_config(
            folder, KIND, {"study": study.name, "threads": threads, "eval_samples": study.shared.eval_samples}
        )
        with Crew(gpus, threads) as crew:
            # Also when it is there, since that finds out whether the problems have changed.
            log.info("Preparing and evaluating the starting model.")
            _raise_first(dict(crew.map(_train, {BASE: study.start()})))
            split(study)
            if rare := _rare_trajectories(study, crew):
                runs = {name: values | {"rare_trajectories": rare} for name, values in runs.items()}
            missing = {name: values for name, values in runs.items() if not _finished(name, values)}
            failures = {}
            with progress(study.name, len(runs) - len(missing), len(runs)) as advance:
                for name, error in crew.map(_train, missing):
                    if error:
                        failures[name] = error
                        log.warning("%s failed: %s", name, error)
                    advance(name)
        _raise_first(failures, f"{len(failures)} of {len(runs)} runs failed, and the others are kept. ")
        return summarise_study(study)


def _places(study: Study, threads: int) -> list[str | None]:
    """For each worker, its GPU."""
    gpus: list[str | None] = []
    if study.shared.device in ("auto", "cuda"):
        import torch

        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = [visible.split(",")[i] if visible else str(i) for i in range(torch.cuda.device_count())]
    count = (
        study.design.workers
        or len(gpus)
        or (1 if ":" in study.shared.device else max(1, cpu_count() // threads))
    )
    return [gpus[place % len(gpus)] if gpus else None for place in range(count)]


def _finished(name: str, values: Mapping[str, Any]) -> bool:
    """A run with other settings is refused here, before any other starts."""
    with located(name):
        settings = resolve_settings(None, values, resume=True, inherit=False)
    return RunFolder(settings.out).finished(settings.steps)


def _rare_trajectories(study: Study, crew: Crew) -> str | None:
    """Where evaluation samples, the rare ones among the starting model's correct samples."""
    base, out = RunFolder(study.folder.absolute() / BASE), study.folder.absolute() / RARE
    (benchmark,) = read_evaluation(base.first_evaluation).benchmarks.values()
    if study.shared.rare_trajectories or not any(tally.successes for tally in benchmark.tallies.values()):
        return None
    runtime = study.shared.model_dump(include={"device", "dtype", "trust_remote_code", "micro_batch_tokens"})
    values = {"base_model": str(base.model), "out": str(out), "rare_share": study.design.rare_share}
    _raise_first(dict(crew.map(_choose_rare, {RARE: (base.first_evaluation, values | runtime)})))
    return str(out)


def _raise_first(failures: Mapping[str, Exception | None], lead: str = "") -> None:
    for name, error in failures.items():
        if error:
            kind = InputError if isinstance(error, InputError | OSError) else FgrpoError
            raise kind(f"{lead}{name}: {error}")


def _train(values: Mapping[str, Any]) -> None:
    from fgrpo.training.run import train

    train(resume=True, **resolve_settings(None, values, resume=True, inherit=False).model_dump())


def _choose_rare(job: tuple[Path, Mapping[str, Any]]) -> None:
    from fgrpo.evaluation.forgetting import forgetting

    forgetting(job[0], **job[1])
