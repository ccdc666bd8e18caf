"""A model from a run gets that run's prompts, token limit and verifier, unless the user sets them."""

import json
import logging
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fgrpo.config import Affects, Holds, Settings, as_list
from fgrpo.data.benchmarks import BENCHMARKS, SUITES
from fgrpo.data.manifest import MANIFEST
from fgrpo.errors import InputError
from fgrpo.evaluation.store import SUMMARY
from fgrpo.model.source import blend_record, is_gone, lineage, model_source, owning_run
from fgrpo.runtime.user_code import PYTHON_FUNCTION_PREFIX, is_function_spec
from fgrpo.storage.files import scan_rows, write_rows
from fgrpo.storage.folders import is_of_kind
from fgrpo.tasks.sources import is_built_in, name_of, task_limit, task_source

log = logging.getLogger(__name__)

INHERITED = Affects.PROMPTS | Affects.LENGTH | Affects.GRADING


class Origin(NamedTuple):
    """The run, export to verl or recovery that a model comes from."""

    folder: Path
    settings: dict[str, Any]
    sources: list[str]


def origin_of(model: str) -> Origin | None:
    """What a recovery has set comes before what its run had."""
    found: Origin | None = None
    for folder, config in lineage(model):
        own = config.get("evaluation", config)
        sources = [*as_list(own["data"]), *as_list(own.get("eval_data"))]
        later = {key: value for key, value in found.settings.items() if value is not None} if found else {}
        if "sources" in later:  # a recovery has those that it evaluated
            later["sources"] = own.get("sources", {}) | later["sources"]
        found = Origin(folder, own | later, sources)
        if config["kind"] != "recovery":
            break
    return found


def inherited(
    settings: Settings, given: Collection[str], models: Sequence[str], sources: Sequence[str]
) -> dict[str, Any]:
    """Return what the first run among the models had, for the keys not `given`. The longest limit applies."""
    for model in [] if "verifier" in given else models:
        if (record := blend_record(model)) and "run" not in record and is_gone(record["trained"]):
            raise InputError(
                f"{model} was made from {record['trained']}, which is gone, so its verifier is unknown. "
                "Pass --verifier or --no-inherit."
            )
    if not (origins := list(filter(None, map(origin_of, models)))):
        return {}
    folder, stored, _ = first = origins[0]
    limits = [limit for origin in origins if (limit := origin.settings["max_new_tokens"])]
    if limits:  # another task's answers may be longer than the run's
        limits += [task_limit(source) or 0 for source in sources if source not in first.sources]
    stored = stored | {"max_new_tokens": max(limits, default=None)}
    if stored["chat_template"] and not Path(stored["chat_template"]).is_file():
        stored["chat_template"] = str(Path(model_source(str(folder)), "chat_template.jinja"))
    if "verifier" in given:
        grades_alike = settings.same("verifier", stored["verifier"], vars(settings)["verifier"])
    else:
        named = [name for name, own in stored.get("sources", {}).items() if "verifier" in own]
        grades_alike = _is_the_runs_task([s for s in sources if name_of(s) not in named], first)
    keys = settings.tagged(INHERITED, but=None if grades_alike else Affects.GRADING)
    values = _unset(settings, given, stored, keys)
    _check_available({key: values[key] for key in settings.tagged(Holds.FUNCTION) if key in values}, folder)
    if "sources" not in given and (own := _of_sources(settings, given, sources, first)):
        values["sources"] = own
    if values:
        log.info("Inherited from %s: %s. --no-inherit turns that off.", folder, _listed(values))
    return values


def _of_sources(
    settings: Settings, given: Collection[str], sources: Sequence[str], run: Origin
) -> dict[str, dict[str, Any]]:
    """Return the settings that the run had for sources of these names."""
    stored = run.settings.get("sources") or {}
    if "verifier" not in given:
        refuse_unmatched(sources, stored, run.sources, "Or pass --verifier or --no-inherit.")
    keys = {*type(settings).model_fields} - {*given, "rewards"}
    keys -= {*settings.tagged(Affects.GRADING)} if "verifier" in given else set()
    names = [name for name in map(name_of, sources) if name in stored]
    found = {name: {key: value for key, value in stored[name].items() if key in keys} for name in names}
    for own in found.values():
        _check_available({"verifier": own.get("verifier")}, run.folder)
    return found


def refuse_unmatched(sources: Sequence[str], own: Collection[str], known: Sequence[str], advice: str) -> None:
    """If some sources have their `own` settings, a file under a new name may be meant as one of them."""
    names = dict.fromkeys([*own, *map(name_of, known)])
    for source in sources if own else ():
        if name_of(source) not in names and not is_built_in(source) and name_of(source) not in BENCHMARKS:
            raise InputError(
                f"The run's sources are {', '.join(names)}, and they have settings of their own. Say which "
                f"of them {source} belongs to, as in {next(iter(names))}={source}. {advice}"
            )


def kept(settings: Settings, given: Collection[str], stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return what an evaluation that is being continued began with, for the keys not `given`."""
    if values := _unset(settings, given, stored, [*settings.tagged(INHERITED), "sources"]):
        log.info("Kept from the stored evaluation: %s.", _listed(values))
    return values


def chosen_temperature(model: str) -> float | None:
    """Return the temperature that `fgrpo recover` chose, if this is its model."""
    folder = owning_run(model)
    if not (folder and is_of_kind(folder, "recovery") and (folder / SUMMARY).exists()):
        return None
    return json.loads((folder / SUMMARY).read_bytes())["temperature"]


def trained_on(model: str) -> set[str]:
    """Return the digests of the prompts in the training data of every run that led to this model."""
    runs = [folder for folder, config in lineage(model) if config.get("steps") or config.get("sft_steps")]
    rows = (row for run in runs for _, row in scan_rows(run / MANIFEST) if row["part"] == "training")
    return {
        key for row in rows for key in (row["key"], row.get("untemplated")) if key and "skipped" not in row
    }


def copy_origin(model: str, folder: Path) -> dict[str, Any] | None:
    """Store in `folder` what the model was trained on, and return its run's settings. The run may move."""
    if keys := trained_on(model):
        write_rows(folder / MANIFEST, [{"part": "training", "key": key} for key in sorted(keys)])
    if not (origin := origin_of(model)):
        return None
    return origin.settings | {"kind": "run", "data": origin.sources, "steps": int(bool(keys))}


def _unset(
    settings: Settings, given: Collection[str], stored: Mapping[str, Any], keys: Sequence[str]
) -> dict[str, Any]:
    values = {key: stored[key] for key in settings.differences(stored, keys) if key not in given}
    if values.get("code_sandbox") == "none":  # isolation is turned off only on request
        del values["code_sandbox"]
    return values


def _listed(values: Mapping[str, Any]) -> str:
    return ", ".join(
        f"the settings of {' and '.join(value)}" if key == "sources" else f"{key} {value!r:.100}"
        for key, value in values.items()
    )


def _is_the_runs_task(sources: Sequence[str], run: Origin) -> bool:
    """A named benchmark or a generated task has its own verifier, unless the run itself used it."""

    def built_in(source: str) -> str | None:
        name, generated = source.partition("=")[0], task_source(source)
        return generated.task.name if generated else name if name in BENCHMARKS or name in SUITES else None

    verifier, own = run.settings["verifier"], {None, *map(built_in, run.sources)}
    own |= {name for name, benchmark in BENCHMARKS.items() if not benchmark.suite and verifier == "code"}
    others = [source for source in sources if built_in(source) not in own]
    if verifier and 0 < len(others) < len(sources):
        raise InputError(
            f"{others[0]} has a verifier of its own, and the other data needs the run's, {verifier}. "
            "Evaluate them in separate commands, or choose for all with --verifier or --no-inherit."
        )
    return not others


def _check_available(functions: Mapping[str, Any], run: Path) -> None:
    for key, value in functions.items():
        for spec in [value] if isinstance(value, str) else value or []:
            gone = is_function_spec(spec) and not Path(spec.rpartition(":")[0]).is_file()
            if gone or spec.startswith(PYTHON_FUNCTION_PREFIX):
                raise InputError(
                    f"{run} had the {key} {spec}, which is not available here. Pass it again, as "
                    f"--{key.replace('_', '-')}, or go without the run's settings with --no-inherit."
                )
