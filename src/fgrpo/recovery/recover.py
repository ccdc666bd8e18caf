"""`fgrpo.recover`: blend a trained model with its base, to get back the pass@k that training lost."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from fgrpo.config import as_list
from fgrpo.data.manifest import digest, entries
from fgrpo.data.problem import distinct
from fgrpo.errors import InputError
from fgrpo.evaluation.budget import check_evaluation, describe_savings, evaluation_item
from fgrpo.evaluation.evaluate import Evaluator
from fgrpo.evaluation.exact import exact_obstacle
from fgrpo.evaluation.grid import evaluation_folder
from fgrpo.evaluation.inheritance import inherited, kept
from fgrpo.evaluation.problems import Problems, limit_is_a_guess, load_evaluated, with_limit, without_trained
from fgrpo.evaluation.resume import describe_problems, has_longer_limits
from fgrpo.evaluation.selection import split_keys
from fgrpo.evaluation.settings import EvalSettings
from fgrpo.evaluation.store import EXACT_UP_TO, SUMMARY
from fgrpo.model.loading import read_model_files
from fgrpo.model.source import owning_run, refuse_unfinished_run, weights_fingerprint
from fgrpo.recovery.adapter import scalable_adapter
from fgrpo.recovery.blend import Blender
from fgrpo.recovery.blends import Blends, weight_name
from fgrpo.recovery.search import SEARCH_LOG, BlendSearch, search_points
from fgrpo.recovery.settings import KIND, RecoverySettings
from fgrpo.recovery.summary import summarise_recovery
from fgrpo.runtime.budget import announce, counted
from fgrpo.runtime.distributed import distributed_from_env
from fgrpo.runtime.fingerprints import code_fingerprint
from fgrpo.runtime.signals import handle_sigterm
from fgrpo.runtime.user_code import PYTHON_OBJECT_PREFIX
from fgrpo.storage import verl
from fgrpo.storage.files import discard, read_rows, write_json, write_rows
from fgrpo.storage.folders import (
    Record,
    check_kind,
    is_of_kind,
    open_output_dir,
    read_config,
    write_config,
)
from fgrpo.tasks.paths import resolve_paths
from fgrpo.tasks.registry import task_model
from fgrpo.training.data import load_data
from fgrpo.training.folder import RunFolder
from fgrpo.training.heldout import held_out_problems
from fgrpo.training.recipe import stored_settings
from fgrpo.training.settings import TrainSettings
from fgrpo.verifiers.verdict import GRADER_VERSION

log = logging.getLogger(__name__)

_MAX_SUCCESSES = 4  # the three reported evaluations draw most of the samples


@handle_sigterm()
def recover(trained: str | PathLike[str], *, dry_run: bool = False, **settings: Any) -> dict[str, Any]:
    """Search blend weights and temperatures, and write the best to `out/model`, as `fgrpo recover` does.

    Args:
        trained: A run, or any trained model or adapter. One from elsewhere needs `base_model` and `data`.
        dry_run: Only check the settings, data and verifier, and return the most `samples` and `tokens`.
        **settings: Any of the command's flags, such as `out`, `k` and `max_pass1_drop`.

    Returns:
        What `summary.json` holds, such as the chosen `weight` and `temperature`, and whether it `helped`.
    """
    if distributed_from_env().world_size > 1:
        raise InputError("recover runs in one process. For several GPUs, use --engine vllm.")
    if not all(isinstance(m, str | PathLike) for m in (trained, settings.get("base_model") or "")):
        raise InputError("recover reads models from their files. Save the model, and pass its folder.")
    values = resolve_paths({**settings, "model": fspath(trained)}, Path.cwd(), EvalSettings, RecoverySettings)
    given = values.keys() & {"temperatures", "exhaustive"}
    options = RecoverySettings.taken_from(values)
    folder, run = Path(options.out).expanduser().absolute(), _run_of(str(values["model"]))
    base = options.base_model or _base_of(str(values["model"]), run, bool(values.get("trust_remote_code")))
    if stored := _stored_search(folder):
        begun_with = {
            key: stored["search"][key] for key in ("temperatures", "exhaustive") if key not in given
        }
        options = options.model_copy(update=begun_with)
    if not options.exhaustive and not values.get("max_successes"):
        values["max_successes"] = _MAX_SUCCESSES
    resolved, problems = _evaluation(values | {"out": str(folder)}, options.k, run, stored)
    if values.get("exact") is None:
        tokenizer = read_model_files(resolved.model, resolved.trust_remote_code).tokenizer
        exact = not exact_obstacle(resolved, problems.benchmarks, tokenizer)
        resolved = resolved.model_copy(update={"exact": exact and not values.get("samples")})
    resolved = with_limit(resolved, problems, [resolved.model])
    if options.k > (largest := EXACT_UP_TO if resolved.exact else resolved.samples):
        raise InputError(f"k is {options.k}, but with these samples it goes up to {largest}.")
    split_left_out = bool(stored and stored.get("split_left_out"))
    validation, reported = _split(problems, options.validation, split_left_out)
    points = len(search_points(options, resolved.temperature))
    items = [
        evaluation_item(resolved, validation, points, f"searching {counted(points, 'candidate')}"),
        evaluation_item(resolved, reported, 3, "comparing the base, the trained and the recovered model"),
    ]
    savings = describe_savings(resolved, drops_losers=not options.exhaustive)
    if dry_run:
        check_kind(folder, KIND)
        check_evaluation(resolved, problems, [base, resolved.model])
        return announce(items, savings, dry_run)
    announce(items, savings)
    blender = Blender(base, resolved.model, resolved.trust_remote_code)
    adapter = scalable_adapter(base, resolved.model, run, resolved.trust_remote_code)
    adapter = adapter if not stored or stored["scales_adapter"] else None
    planned = (points * validation.size + 3 * reported.size) * resolved.samples
    identity = {
        "weights": [weights_fingerprint(base) or base, weights_fingerprint(resolved.model)],
        "problems": [
            {n: describe_problems(p, False) for n, p in s.benchmarks.items()} for s in (validation, reported)
        ],
        "verifier's code": code_fingerprint(
            *resolved.every("verifier"), *resolved.tools, resolved.environment_factory
        ),
        "k": options.k,
    }
    advice = {"problems": stored and stored.get("if_problems_differ")}
    records = {
        key: Record(value, f"it began with other {key}.{advice.get(key) or ' Choose another out.'}")
        for key, value in identity.items()
    }
    with (
        open_output_dir(folder, KIND, resolved, _stored_search, records, free=["data"], fixed=["samples"]),
        Evaluator(options.temperatures, planned=planned, later=reported.usable) as evaluator,
    ):
        measured_with = {
            "grader_version": GRADER_VERSION,
            "rounded_to": blender.rounded_to and str(blender.rounded_to),
        }
        if stored:
            _forget_stale_trials(folder, stored, measured_with, resolved)
        config = measured_with | {
            "scales_adapter": adapter is not None,
            "split_left_out": split_left_out,
            "run": run and str(run.path),
            "search": options.model_dump() | {"base_model": base},
        }
        write_config(folder, KIND, config | {"evaluation": resolved.model_dump(), "identity": identity})
        blends = Blends(folder, resolved, blender, adapter, evaluator)
        check_limit = limit_is_a_guess(values, problems, [resolved.model])
        trials, best = BlendSearch(
            folder, options, resolved, validation, blends, evaluator, check_limit
        ).run()
        log.info("Chose weight %g at temperature %g.", best["weight"], best["temperature"])
        (folder / SUMMARY).unlink(missing_ok=True)  # it may describe another model than the one written next
        recovered = blends.write_result(best["weight"], None if best is trials[0] else best["temperature"])
        compared = {
            "base": (blends.base(base), "base", resolved.temperature),
            "trained": (blends.model(1), "trained", resolved.temperature),
            "recovered": (recovered, weight_name(best["weight"]), best["temperature"]),
        }
        if best is trials[0]:
            compared["recovered"] = compared["trained"]
        evaluations = {}
        for label, (model, name, temperature) in compared.items():
            log.info("Evaluating the %s model on the other problems.", label)
            out = evaluation_folder(folder / "evaluations", name, temperature)
            evaluations[label] = evaluator.run(
                resolved, reported, model=model, temperature=temperature, out=str(out)
            )
        blends.remove()
        summary = summarise_recovery(folder, options, evaluations, trials, best, validation.size)
        write_json(folder / SUMMARY, summary)
        return summary


def _run_of(model: str) -> RunFolder | None:
    refuse_unfinished_run(model)
    folder = owning_run(model)
    return (
        RunFolder(folder) if folder and any(is_of_kind(folder, kind) for kind in ("run", verl.KIND)) else None
    )


def _base_of(model: str, run: RunFolder | None, trust_remote_code: bool) -> str:
    if run is None:
        if (files := read_model_files(model, trust_remote_code)).adapter:
            return files.weights
        raise InputError(
            f"{model} is not one of our runs, so name the model that it began with: --base-model."
        )
    if run.sft_model.exists():
        return str(run.sft_model)
    config = read_config(run.path)
    if task_model(base := config["model"]) or base.startswith(PYTHON_OBJECT_PREFIX):
        raise InputError(f"{run.path} began with {base}, which has no files. Name a base with --base-model.")
    if (before := config.get("weights")) and (now := weights_fingerprint(base)) and now != before:
        raise InputError(f"The weights in {base} have changed since {run.path} began with them.")
    return base


def _evaluation(
    given: Mapping[str, Any], k: int, run: RunFolder | None, stored: Mapping[str, Any] | None
) -> tuple[EvalSettings, Problems]:
    """Return the trained model's evaluation. What the user leaves unset is as in the run."""
    values = {key: value for key, value in given.items() if value is not None}
    own_problems = not values.get("data")
    if own_problems and not run:
        raise InputError("Name problems that the model was not trained on, with --data.")
    if own_problems and run and Path(values["model"]) == run.best:
        raise InputError("The run's held-out problems chose best/, so name other problems with --data.")
    if values.get("endpoint"):
        values.setdefault("engine", "vllm")
    problems = None
    if run:
        trained = TrainSettings.from_values(stored_settings(run))
        values.setdefault("temperature", trained.temperature)
        if own_problems:
            values["data"] = as_list(trained.eval_data or trained.data)
            if any(
                source.startswith(PYTHON_OBJECT_PREFIX) for source in as_list(trained.data) + values["data"]
            ):
                raise InputError(f"{run.path} had its problems in memory. Pass held-out ones as data.")
            read = _exported_held_out if is_of_kind(run.path, verl.KIND) else held_out_problems
            problems = read(run, trained)
    values.setdefault("samples", k)
    settings = EvalSettings.from_values(values)
    if stored:
        settings = EvalSettings.from_values(values | kept(settings, values, stored["evaluation"]))
    elif settings.inherit:
        settings = EvalSettings.from_values(
            values | inherited(settings, values, [settings.model], settings.data)
        )
    if settings.text_only:
        raise InputError("A server must be given each blend's weights, which needs --engine vllm.")
    found, length = problems or without_trained(
        load_evaluated(settings, bool(stored)), [settings.model], strict=True
    )
    if problems:  # they were read with the run's settings, which the user may have replaced
        found = {
            name: [replace(p, overrides=settings.sources.get(p.source, {})) for p in listed]
            for name, listed in found.items()
        }
    return settings, Problems({name: listed[: settings.limit] for name, listed in found.items()}, length)


def _exported_held_out(run: RunFolder, settings: TrainSettings) -> Problems:
    """Return the problems that an export gave verl for validation."""
    exported = {row["content"] for row in read_rows(run.manifest) if row["part"] == "held-out"}
    if not exported or not (data := load_data(settings, begun=True)).held_out:
        raise InputError(f"{run.path} has no held-out problems. Name some with --data.")
    ((name, held_out),) = data.held_out.items()
    loaded = held_out.problems
    contents = [row["content"] for row in entries("held-out", loaded)]
    if not exported <= set(contents):
        raise InputError(f"The held-out problems of {run.path} have changed since it was exported.")
    problems = [problem for problem, content in zip(loaded, contents, strict=True) if content in exported]
    return Problems({name: distinct(problems)}, data.longest_completion)


def _split(problems: Problems, validation: int | None, left_out: bool) -> tuple[Problems, Problems]:
    """Unless `left_out`, only problems that can be scored count towards either side."""
    searched, reported = {}, {}
    for name, listed in problems.benchmarks.items():
        keys = [digest(problem.key or problem.id) for problem in listed]
        among = {key for problem, key in zip(listed, keys, strict=True) if left_out or not problem.fault}
        chosen = set(split_keys(among, validation or max(1, len(among) // 2)).validation)
        searched[name] = [problem for problem, key in zip(listed, keys, strict=True) if key in chosen]
        reported[name] = [problem for problem, key in zip(listed, keys, strict=True) if key not in chosen]
    return problems._replace(benchmarks=searched), problems._replace(benchmarks=reported)


def _stored_search(folder: Path) -> dict[str, Any] | None:
    """Return the config, with its evaluation's settings and its identity beside its own keys."""
    if not (is_of_kind(folder, KIND) and (folder / SEARCH_LOG).exists()):
        return None
    config = read_config(folder)
    return config | config["evaluation"] | config["identity"]


def _forget_stale_trials(
    folder: Path, stored: Mapping[str, Any], measured_with: Mapping[str, Any], settings: EvalSettings
) -> None:
    """The search then reads each trial from its evaluation again, which grades its samples anew."""
    changed = {key for key, value in measured_with.items() if stored[key] != value}
    if changed or has_longer_limits(stored["evaluation"], vars(settings)):
        write_rows(folder / SEARCH_LOG, [])
    if "rounded_to" in changed:  # these samples came from other weights than the blends have now
        for path in [*folder.glob("search/weight-0.*"), *folder.glob("evaluations/weight-0.*")]:
            discard(path)
