"""`fgrpo.evaluate`: one evaluation, or one for each model and temperature."""

import logging
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from fgrpo.errors import InputError
from fgrpo.evaluation import grid, store
from fgrpo.evaluation.budget import check_evaluation, describe_savings, evaluation_item
from fgrpo.evaluation.evaluate import Evaluator
from fgrpo.evaluation.grid_search import GridSearch
from fgrpo.evaluation.inheritance import chosen_temperature, inherited, kept
from fgrpo.evaluation.problems import limit_is_a_guess, load_evaluated, with_limit, without_trained
from fgrpo.evaluation.resume import stored_config
from fgrpo.evaluation.settings import EvalSettings, GateSettings, GridSettings, is_text_only
from fgrpo.evaluation.summary import summarise_evaluation
from fgrpo.model.borrowing import borrowed
from fgrpo.model.source import owning_run
from fgrpo.runtime.budget import announce, counted
from fgrpo.runtime.callbacks import Callbacks
from fgrpo.runtime.distributed import init_distributed
from fgrpo.runtime.machine import releasing_gpu_memory
from fgrpo.runtime.python_objects import name_data
from fgrpo.runtime.signals import handle_sigterm
from fgrpo.storage.folders import CONFIG, check_kind, is_of_kind, read_config
from fgrpo.tasks.paths import resolve_paths

log = logging.getLogger(__name__)


@handle_sigterm()
@releasing_gpu_memory()
def evaluate(*, callbacks: Any = (), dry_run: bool = False, **settings: Any) -> dict[str, Any]:
    """Sample and grade, as `fgrpo eval` does. An evaluation already in `out` is continued or extended.

    Args:
        callbacks: Functions or `TrainerCallback`s, which receive the counts so far and may stop the sampling.
        dry_run: Only check the settings, data and verifier, and return the most `samples` and `tokens`.
        **settings: Any of the command's flags, such as `model`, `data`, `samples` and `out`. `model` may be
            a list, or a loaded model with its `tokenizer`; `data` a `Dataset`, a DataFrame or a list of
            dicts; and `verifier`, `tools` and `environment_factory` the functions themselves.

    Returns:
        What `summary.json` holds, such as `summary["benchmarks"][NAME]["pass_at_k"]["1"]`. With several
        models or temperatures, each such summary is under `summary["models"][MODEL]["temperatures"][T]`,
        and the results of `max_drop` are under `summary["gate"]`.
    """
    options = GridSettings.taken_from(settings)
    gate = GateSettings.taken_from(settings)
    several = isinstance(settings.get("model"), list | tuple) and settings["model"]
    if several and len(several) > 1 and not all(isinstance(model, str | PathLike) for model in several):
        raise InputError("Several models must be folders or hub names. Evaluate a loaded model on its own.")
    if several and "data" in settings:
        settings["data"] = name_data(settings["data"], "data")  # an iterator can be read only once
    each = [_resolved(settings | {"model": model}) for model in several] if several else [_resolved(settings)]
    given = {key: value for key, value in each[0].items() if value is not None}
    models = [EvalSettings.from_values(values).model for values in each]
    resolved, begun = _with_inherited(given, models)
    ours = [] if resolved.text_only else models  # a server's name for a model is not a folder
    problems = without_trained(load_evaluated(resolved, begun), ours)
    watching = Callbacks(callbacks, resolved.model_dump())
    resolved, check_limit = with_limit(resolved, problems, models), limit_is_a_guess(given, problems, ours)
    inherits = resolved.inherit and "temperature" not in given
    own = {model: found for model in ours if inherits and (found := chosen_temperature(model))}
    search = None
    if len(models) > 1 or options.temperatures or options.checkpoints or options.temporal_sampling:
        search = GridSearch(resolved, problems, options, models, own, check_limit)
    elif options.validation:
        raise InputError("validation applies to a choice among --temperatures or --checkpoints.")
    elif own:
        stored = stored_config(Path(resolved.out).expanduser())
        temperature = stored["temperature"] if stored else own[resolved.model]
        log.info("The recovered model is sampled at temperature %g.", temperature)
        resolved = resolved.model_copy(update={"temperature": temperature})
    _check_gate(gate, resolved, len(search.listed) if search else 1)
    count = search.evaluations if search else 1
    item = evaluation_item(resolved, problems, count, counted(count, "evaluation"))
    savings = describe_savings(resolved, drops_losers=bool(search and search.drops_losers))
    if dry_run:
        check_kind(Path(resolved.out).expanduser(), grid.KIND if search else store.KIND)
        check_evaluation(resolved, problems, ours)
        return announce([item], savings, dry_run)
    with init_distributed(resolved.device) as distributed, borrowed(resolved.model):
        if watching and distributed.world_size > 1:
            raise InputError("An evaluation takes callbacks only in a single process.")
        announce([item], savings)
        planned = count * problems.size * resolved.samples
        with Evaluator(options.temperatures, watching, distributed, planned) as evaluator:
            if search:
                return search.run(evaluator, distributed, gate.limits)
            return summarise_evaluation(evaluator.run(resolved, problems, check_limit))


def _check_gate(gate: GateSettings, settings: EvalSettings, models: int) -> None:
    """Refuse a limit that could not be checked, before any sample is paid for."""
    for k, _ in gate.limits:
        if models < 2:
            raise InputError(
                "max_drop compares models with the first. Name both, as in --model BASE TRAINED."
            )
        if k > (largest := store.EXACT_UP_TO if settings.exact else settings.samples):
            raise InputError(f"max_drop needs pass@{k}, but with these samples k goes up to {largest}.")


def _with_inherited(given: Mapping[str, Any], models: list[str]) -> tuple[EvalSettings, bool]:
    """Fill in what the user left unset, and say whether the evaluation has begun.

    All models get the same prompts and verifier, or they could not be compared.
    """
    settings = EvalSettings.from_values(given)
    folder = Path(settings.out).expanduser()
    is_grid = is_of_kind(folder, grid.KIND)
    parts = sorted(path.parent for path in folder.glob(f"*/*/{CONFIG}")) if is_grid else [folder]
    stored = next(filter(None, map(stored_config, parts)), None)
    values = kept(settings, given, stored) if stored else {}
    if settings.inherit and not settings.text_only and (is_grid or not stored):
        # A run that joins a stored grid brings its own settings, which must then agree with the grid's.
        known = [entry["model"] for entry in read_config(folder)["models"].values()] if stored else []
        new = [m for m in models if not any(m in (other, str(owning_run(other))) for other in known)]
        values |= inherited(settings, given, new, settings.data)
    return EvalSettings.from_values({**given, **values}), stored is not None


def _resolved(settings: Mapping[str, Any]) -> dict[str, Any]:
    values = resolve_paths(settings, Path.cwd(), EvalSettings)
    if is_text_only(settings) and isinstance(settings.get("model"), str | PathLike):
        values["model"] = settings["model"]  # the server's name for it, even if a local folder has that name
    return values
