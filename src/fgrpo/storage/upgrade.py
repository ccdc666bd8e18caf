"""Bring what an earlier release stored into today's form, as it is read. No other code knows old formats."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from fgrpo.errors import InputError

FORMAT_VERSION = 2

Config = dict[str, Any]

_ONE_COLUMN = (
    " It was stored when only one column of each problem was read (layout_version 1), so its prompts may "
    "have been cut short. It can still be reported on. For further work, choose another out."
)


def check_format(found: object, path: Path) -> None:
    if str(found) not in map(str, range(1, FORMAT_VERSION + 1)):
        raise InputError(
            f"{path} has format version {found}, and this fgrpo reads up to {FORMAT_VERSION}. Upgrade it."
        )


def upgrade(stored: Mapping[str, Any], path: Path) -> Config:
    """Return a recipe, a `config.yaml` or a study's summary with the same meaning under today's defaults."""
    config = dict(stored)
    check_format(found := config.get("format_version", FORMAT_VERSION), path)
    if "kind" not in config and str(config.pop("layout_version", 2)) != "2":
        raise InputError(f"{path} sets layout_version, but every column of a problem is now read. Remove it.")
    if str(found) == "1":
        match config.get("kind"):
            case "run" | "export":
                config = _run(config)
            case "evaluation":
                config = _evaluation(config)
            case "evaluation grid":
                config = _grid(config)
            case "recovery":
                config = _recovery(config, path.parent)
            case "study":
                config = _study(config)
        config["format_version"] = FORMAT_VERSION
    return config


def upgrade_checkpoint(state: Mapping[str, Any]) -> Config:
    """Return a checkpoint's `state.json`. A run once had a single source, and kept no record of successes."""
    drawn = int(state["problems_drawn"])
    return {"sources": [[drawn, drawn]], "successes": {}, **state, "problems_drawn": drawn}


def _problems_and_grading(config: Config) -> Config:
    if str(config.pop("layout_version", 1)) == "1":
        config["if_problems_differ"] = _ONE_COLUMN
    if config.get("model") in ("math", "ood", "maze") and Path(config["model"]).is_dir():
        config["model"] = str(Path(config["model"]).absolute())  # these names were stored unresolved
    # Before there was a setting, the user's verifier always got the extracted gold.
    own_verifier = re.search(r"\.py:|^Python function: ", str(config.get("verifier")))
    return {"extract_gold": bool(own_verifier)} | config


def _run(config: Config) -> Config:
    generated = re.fullmatch(r"(?:[\w-]+=)?(?:maze|reasoning-gym)(?::[^@]*)?", str(config.get("eval_data")))
    if generated and "extract_gold" not in config:
        config["eval_data"] += "@train"
    return {"weights": None, "code": None, "matmul_backend_used": "default"} | _problems_and_grading(config)


def _evaluation(config: Config) -> Config:
    version = config.get("grader_version", 1)
    config["grader_version"] = version if isinstance(version, int) else 0  # a mix of versions equals none
    if "samples" in config:  # it was made by `fgrpo eval`
        config = {"exact": False, "tools_code": None} | config
    return {"verifier_code": None} | _problems_and_grading(config)


def _grid(config: Config) -> Config:
    models = {name: {"temperature": None} | own for name, own in config["models"].items()}
    return config | {"models": models, "exhaustive": True}


def _recovery(config: Config, folder: Path) -> Config:
    evaluation = _problems_and_grading(dict(config["evaluation"]))
    for path in sorted(folder.glob("search/*/*/config.yaml"))[:1]:  # only its trials recorded a default limit
        evaluation["max_new_tokens"] = yaml.safe_load(path.read_bytes())["max_new_tokens"]
    search = config["search"] | {"exhaustive": True}
    measured_with = {"grader_version": 2, "rounded_to": None, "scales_adapter": False}
    return config | {"evaluation": evaluation, "search": search, "split_left_out": True} | measured_with


def _study(config: Config) -> Config:
    if "arms" not in config:
        return config | {"written": {}}
    shared = {key: value for key, value in config["settings"].items() if key != "layout_version"}
    arms = {
        name: arm | {"settings": arm["settings"] | _old_defaults(shared | arm["settings"])}
        if "settings" in arm
        else arm
        for name, arm in config["arms"].items()
    }
    return config | {"settings": shared, "arms": arms}


def _old_defaults(given: Config) -> Config:
    """Return what an arm's unset settings meant, where they now mean something else."""
    defaults: Config = {"lr": 1e-6} if given.get("lora_rank") else {}
    algorithm = given.get("algorithm")
    plain = given.get("lr_matching_gamma") or given.get("advantage") not in (None, "standardized", "centered")
    if algorithm in ("grpo", "dapo", "cispo", "gspo") and not plain:
        defaults["gamma"] = 0.5
    if algorithm in ("dapo", "cispo", "gspo"):
        defaults["updates_per_step"] = 1
    if algorithm in ("dapo", "cispo"):
        defaults |= {"dynamic_sampling": False, "overlong_buffer": 0}
    return {key: value for key, value in defaults.items() if key not in given}
