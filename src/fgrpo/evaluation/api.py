"""`fgrpo.evaluate`: one evaluation, or one for each model and temperature."""

import logging
from collections.abc import Mapping
from contextlib import closing, nullcontext
from itertools import product
from os import PathLike
from pathlib import Path
from typing import Any

from fgrpo.errors import InputError
from fgrpo.evaluation import grid
from fgrpo.evaluation.checkpoints import Listed, list_models
from fgrpo.evaluation.engines import Engines
from fgrpo.evaluation.evaluate import Evaluator, load_evaluated
from fgrpo.evaluation.inheritance import run_chat_template, with_inherited
from fgrpo.evaluation.selection import nearest_first, split_keys
from fgrpo.evaluation.settings import EvalSettings, GridSettings, is_text_only
from fgrpo.evaluation.store import SUMMARY
from fgrpo.model.borrowing import borrowed
from fgrpo.model.source import owning_run
from fgrpo.runtime.callbacks import Callbacks
from fgrpo.runtime.distributed import init_distributed
from fgrpo.runtime.python_objects import name_data
from fgrpo.runtime.signals import handle_sigterm
from fgrpo.storage.files import write_json
from fgrpo.storage.folders import CONFIG, is_of_kind, lock_output_dir, read_config, write_config
from fgrpo.tasks.paths import resolve_paths

log = logging.getLogger(__name__)


@handle_sigterm()
def evaluate(*, callbacks: Any = (), **settings: Any) -> dict[str, Any]:
    """Sample and grade, as `fgrpo eval` does. An evaluation already in `out` is continued or extended.

    Args:
        callbacks: Functions or `TrainerCallback`s, which receive the counts so far and may stop the sampling.
        **settings: Any of the command's flags, such as `model`, `data`, `samples` and `out`. `model` may be
            a list, or a loaded model with its `tokenizer`; `data` a `Dataset`, a DataFrame or a list of
            dicts; and `verifier`, `tools` and `environment_factory` the functions themselves.

    Returns:
        What `summary.json` holds, such as `summary["benchmarks"][NAME]["pass_at_k"]["1"]`. With several
        models or temperatures, each such summary is under `summary["models"][MODEL]["temperatures"][T]`.
    """
    options = GridSettings.from_values(
        {k: settings.pop(k) for k in GridSettings.model_fields if k in settings}
    )
    several = isinstance(settings.get("model"), list | tuple) and settings["model"]
    if several and len(several) > 1 and not all(isinstance(model, str | PathLike) for model in several):
        raise InputError("Several models must be folders or hub names. Evaluate a loaded model on its own.")
    if several and "data" in settings:
        settings["data"] = name_data(settings["data"], "data")  # an iterator can be read only once
    each = [_resolved(settings | {"model": model}) for model in several] if several else [_resolved(settings)]
    models = [EvalSettings.from_values(values).model for values in each]
    # All models get the same prompts and verifier, or they could not be compared.
    values = next((values for model, values in zip(models, each, strict=True) if owning_run(model)), each[0])
    resolved = with_inherited(EvalSettings.from_values(values), values)
    watching = Callbacks(callbacks, resolved.model_dump())
    with (
        init_distributed(resolved.device) as distributed,
        borrowed(resolved.model),
        closing(Engines()) as engines,
    ):
        if watching and distributed.world_size > 1:
            raise InputError("An evaluation takes callbacks only in a single process.")
        evaluator = Evaluator(engines, watching, distributed, options.temperatures)
        if len(models) > 1 or options.temperatures or options.checkpoints or options.temporal_sampling:
            return _run_grid(evaluator, resolved, models, options)
        if options.validation:
            raise InputError("validation applies to a choice among --temperatures or --checkpoints.")
        return evaluator.run(resolved)


def _resolved(settings: Mapping[str, Any]) -> dict[str, Any]:
    values = resolve_paths(settings, Path.cwd())
    if is_text_only(settings) and isinstance(settings.get("model"), str | PathLike):
        values["model"] = settings["model"]  # the server's name for it, even if a local folder has that name
    return values


def _run_grid(
    evaluator: Evaluator, settings: EvalSettings, models: list[str], options: GridSettings
) -> dict[str, Any]:
    folder, distributed = Path(settings.out).expanduser(), evaluator.distributed
    checkpoints = options.checkpoints or options.temporal_sampling
    if checkpoints and settings.text_only:
        raise InputError("A server cannot be given checkpoints, unless it is vLLM: add --engine vllm.")
    stored = read_config(folder) if is_of_kind(folder, grid.KIND) else {}
    earlier = {label: Listed(**entry) for label, entry in stored.get("models", {}).items()}
    earlier = {label: entry for label, entry in earlier.items() if any((folder / entry.folder).glob("*"))}
    listed = list_models(models, checkpoints, earlier)
    if settings.inherit and len(models) > 1 and not (settings.chat_template or settings.text_only):
        settings = settings.model_copy(update={"chat_template": run_chat_template(settings.model)})
    if options.temporal_sampling and len(listed) == len(models):
        raise InputError("Temporal sampling needs several checkpoints. Train with a higher keep_checkpoints.")
    temperatures = nearest_first([settings.temperature, *options.temperatures], settings.temperature)
    config = options.model_dump() | {
        "temperature": settings.temperature,
        "temperatures": sorted({*temperatures, *stored.get("temperatures", ())}),
        "models": {label: entry._asdict() for label, entry in (earlier | listed).items()},
    }
    problems = load_evaluated(settings)
    for found in problems.benchmarks.values() if options.validation else ():
        split_keys([problem.id for problem in found], options.validation)  # refuses too large a number now
    if len(listed) > 1 and not settings.text_only:
        from fgrpo.model.loading import read_model_files

        for entry in listed.values():  # a mistyped name is refused now, and not hours later
            read_model_files(entry.model, settings.trust_remote_code)
    with lock_output_dir(folder, grid.KIND) if distributed.is_main else nullcontext():
        if distributed.is_main and not (folder / CONFIG).exists():
            write_config(folder, grid.KIND, config)
        for (label, entry), temperature in product(listed.items(), temperatures):
            log.info("Evaluating %s at temperature %g.", label, temperature)
            own = {
                "model": entry.model,
                "temperature": temperature,
                "out": str(grid.evaluation_folder(folder, entry.folder, temperature)),
                # Temporal sampling's estimate needs the checkpoints' samples to be independent.
                "seed": (settings.seed + entry.step) % 2**32,
            }
            evaluator.run(settings.model_copy(update=own), problems)
            if distributed.is_main:  # only now, so that a refused command changes nothing
                write_config(folder, grid.KIND, config)
            if evaluator.callbacks.should_stop:
                break
        if not distributed.is_main:
            return distributed.broadcast({})
        write_json(folder / SUMMARY, summary := grid.summarise_grid(folder))
        return distributed.broadcast(summary)
