"""An evaluation of a run poses and grades problems as the run did, unless the user says otherwise."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fgrpo.data.benchmarks import BENCHMARKS, SUITES
from fgrpo.errors import InputError
from fgrpo.evaluation.resume import stored_config
from fgrpo.evaluation.settings import EvalSettings
from fgrpo.model.source import owning_run
from fgrpo.rollout.settings import ToolSettings
from fgrpo.runtime.user_code import PYTHON_FUNCTION_PREFIX, is_function_spec
from fgrpo.storage.folders import read_config
from fgrpo.tasks.sources import task_source
from fgrpo.verifiers.settings import stored_extract_gold

log = logging.getLogger(__name__)

_GRADING = (
    "verifier",
    "success_threshold",
    "extract_gold",
    "tolerance",
    "synlogic_path",
    "verifier_timeout",
    "code_sandbox",
)
# The chat template is not among these, because it is saved with the model.
_POSING = ("system_prompt", "prompt_template", "chat", "thinking", *ToolSettings.model_fields)


def with_inherited(settings: EvalSettings, given: Mapping[str, Any]) -> EvalSettings:
    """Fill in what the user left unset: from the evaluation that is being continued, or else from the run."""
    run = None if settings.text_only or not settings.inherit else owning_run(settings.model)
    if not (run and (config := _run_config(run))):
        return settings
    stored = stored_config(Path(settings.out).expanduser())
    keys = [*_POSING]
    if "verifier" not in given and (stored or _is_the_runs_task(settings.data, config)):
        keys += _GRADING
    elif settings.verifier == (stored or config).get("verifier"):
        keys += _GRADING if settings.verifier else ()
    elif "verifier" not in given:
        log.info(
            "The data has its own verifiers, which are used in place of the run's %s.", config["verifier"]
        )
    source = stored or config
    source = {**source, "extract_gold": stored_extract_gold(source)}
    if source.get("code_sandbox") == "none":  # isolation is turned off only on request
        del source["code_sandbox"]
    values = {
        key: source[key]
        for key in keys
        if key in source and key not in given and source[key] != getattr(settings, key)
    }
    if not stored:
        _check_available(values, run)
    if values:
        shown = ", ".join(f"{key} {value!r:.100}" for key, value in values.items())
        origin = "Kept from the stored evaluation" if stored else f"Inherited from the run {run}"
        log.info("%s: %s.%s", origin, shown, "" if stored else " --no-inherit turns that off.")
    return EvalSettings.from_values({**given, **values})


def run_chat_template(model: str) -> str | None:
    """Return the template that a run had in place of its base's own, which other models then need too."""
    run = owning_run(model)
    config = _run_config(run) if run else None
    if not (run and config and (given := config.get("chat_template"))):
        return None
    return given if Path(given).is_file() else str(run / "model" / "chat_template.jinja")


def _run_config(folder: Path) -> dict[str, Any] | None:
    try:
        config = read_config(folder)
    except InputError:  # another program's config.yaml
        return None
    if config["kind"] == "recovery" and config.get("run"):
        return _run_config(Path(config["run"]))
    return config if config["kind"] == "run" else None


def _is_the_runs_task(sources: list[str], config: Mapping[str, Any]) -> bool:
    """A named benchmark or a generated task has its own verifier, unless the run itself used it."""

    def built_in(source: str) -> str | None:
        name, generated = source.partition("=")[0], task_source(source)
        return generated.task.name if generated else name if name in BENCHMARKS or name in SUITES else None

    own = {None, *(built_in(config.get(key) or "") for key in ("data", "eval_data"))}
    own |= {name for name, b in BENCHMARKS.items() if not b.suite and config.get("verifier") == "code"}
    return all(built_in(source) in own for source in sources)


def _check_available(values: dict[str, Any], run: Path) -> None:
    """Leave out, with a warning, the user's functions that cannot be loaded here."""
    for key in ("verifier", "tools", "environment_factory"):
        specs = [values[key]] if isinstance(values.get(key), str) else values.get(key) or []
        for spec in specs:
            gone = is_function_spec(spec) and not Path(spec.rpartition(":")[0]).is_file()
            if key in values and (gone or spec.startswith(PYTHON_FUNCTION_PREFIX)):
                log.warning(
                    "The run %s had the %s %s, which is not available here. "
                    "This evaluation does without it, unless you pass it again.",
                    *(run, key, spec),
                )
                for dropped in _GRADING if key == "verifier" else [key]:
                    values.pop(dropped, None)
