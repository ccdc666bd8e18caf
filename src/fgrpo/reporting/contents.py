"""Read the folders of a report, and compare each evaluation with the first."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

from fgrpo.analysis.diagnosis import Collapse, find_exploits, first_collapse
from fgrpo.errors import InputError, describe_error
from fgrpo.evaluation import grid
from fgrpo.evaluation.sections import Compared, compare_models
from fgrpo.evaluation.store import SUMMARY, read_evaluation
from fgrpo.storage import verl
from fgrpo.storage.files import read_rows, scan_rows
from fgrpo.storage.folders import CONFIG, read_config
from fgrpo.storage.labels import labels
from fgrpo.training.folder import RunFolder
from fgrpo.verifiers.settings import VerifierSettings

Row = Mapping[str, Any]

_TRL_STATE = "trainer_state.json"
_TRL_METRICS = {
    "focal/success_rate": "success_rate",
    "focal/weight": "focal_weight",
    "reward": "reward",
    "entropy": "entropy",
    "completions/mean_length": "length_mean",
    "completions/clipped_ratio": "truncated",
    "clip_ratio/region_mean": "clip_share",
    "kl": "kl",
}
_VERL_METRICS = {
    "focal/success_rate": "success_rate",
    "focal/weight": "focal_weight",
    "critic/score/mean": "reward",
    "actor/entropy": "entropy",
    "response_length/mean": "length_mean",
    "actor/pg_clipfrac": "clip_share",
    "actor/kl_loss": "kl",
}


@dataclass(frozen=True)
class Run:
    config: Row
    metrics: list[dict[str, Any]]
    evals: list[dict[str, Any]]
    forgetting: list[dict[str, Any]]
    best: Row | None = None  # what `keep_best` has kept
    completions: list[dict[str, Any]] = field(default_factory=list)  # of its first and last logged steps

    @cached_property
    def collapse(self) -> Collapse | None:
        return first_collapse(self.metrics, self.config) if self._is_ours else None

    @property
    def warnings(self) -> list[str]:
        exploits = find_exploits(self.metrics, self.config) if self._is_ours else {}
        return [*([found.message] if (found := self.collapse) else []), *exploits.values()]

    @property
    def _is_ours(self) -> bool:
        return bool(self.metrics) and self.config.get("kind") == "run"


@dataclass
class Contents(Compared):
    runs: dict[str, Run] = field(default_factory=dict)
    forgetting: dict[str, Row] = field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        runs = {label: asdict(run) | {"warnings": run.warnings} for label, run in self.runs.items()}
        return super().as_json() | {"runs": runs, "forgetting": self.forgetting}


def read_contents(folders: Sequence[Path]) -> Contents:
    """A run is represented by its latest evaluation. A run on its own is compared with its start."""
    folders = [arm for folder in folders for arm in _arms(folder)]
    contents = Contents()
    trl_states = {folder: _find_trl_state(folder) for folder in folders}
    kinds = ["trl" if trl_states[folder] else _kind(folder) for folder in folders]
    if "study" in kinds:
        raise InputError(
            f"{folders[kinds.index('study')]} is a study, "
            "which can only be reported alone and after its sweep has ended. "
            "Its runs/ARM/seed-N may be compared with anything."
        )
    if "recovery" in kinds:
        raise InputError(
            f"{folders[kinds.index('recovery')]} is a recovery, which can only be reported alone. "
            "The folders in its evaluations/ may be compared with anything."
        )
    alone = sum(kind not in ("forgetting", "trl", verl.KIND) for kind in kinds) == 1
    for label, folder, kind in zip(labels(folders), folders, kinds, strict=True):
        if state := trl_states[folder]:
            contents.runs[label] = _read_trl_state(state)
        elif kind == verl.KIND:
            contents.runs[label] = _read_verl_run(folder)
        elif kind == "run":
            _add_run(contents, label, RunFolder(folder), alone)
        elif kind == "forgetting":
            contents.forgetting[label] = json.loads((folder / SUMMARY).read_text())
        elif kind == grid.KIND:
            _add_grid(contents, label, folder, alone)
        else:
            contents.models[label] = grid.as_model(read_evaluation(folder))
    grids = [read_config(folder) for folder, kind in zip(folders, kinds, strict=True) if kind == grid.KIND]
    validation = next((config["validation"] for config in grids if config["validation"]), None)
    if any(config["validation"] != validation and not config["exhaustive"] for config in grids):
        raise InputError(
            "These folders chose temperatures or checkpoints on different validation problems, so their best "
            "scores cannot be compared. Repeat their commands with one --validation and --exhaustive."
        )
    return replace(contents, **vars(compare_models(contents.models, validation)))


def _kind(folder: Path) -> str:
    """A verl run that `fgrpo export` did not write has no config of ours."""
    if not (folder / CONFIG).exists() and (verl.log_files(folder) or verl.actors(folder)):
        return verl.KIND
    return read_config(folder)["kind"]


def _arms(folder: Path) -> list[Path]:
    """Return the run of each arm if this is the demo's folder, and otherwise the folder itself."""
    if (folder / "config.yaml").exists() or not (folder / SUMMARY).is_file():
        return [folder]
    try:
        return [folder / arm for arm in json.loads((folder / SUMMARY).read_text())["arms"]]
    except (ValueError, KeyError, TypeError):
        return [folder]  # the caller then refuses it, since it has no config


def _add_run(contents: Contents, label: str, folder: RunFolder, alone: bool) -> None:
    metrics, evals, forgetting = (read_rows(log) for log in (folder.metrics, folder.evals, folder.forgetting))
    config = read_config(folder.path)
    contents.runs[label] = Run(
        config, metrics, evals, forgetting, folder.best_record(), _ends(folder.rollouts)
    )
    stored = [path for path in (folder.first_evaluation, folder.latest_evaluation) if path.exists()]
    for path in stored if alone else stored[-1:]:
        evaluation = read_evaluation(path)
        # The run's own settings say how it graded, whether or not its evaluation repeats them.
        grading = {key: config[key] for key in VerifierSettings.model_fields if key in config}
        evaluation = replace(evaluation, config={**grading, **evaluation.config})
        contents.models[f"step {evaluation.config['step']}" if alone else label] = grid.as_model(evaluation)


def _ends(log: Path) -> list[dict[str, Any]]:
    """Return each source's logged rollouts from the first and the last step that it has any in."""
    first: dict[str, list[dict[str, Any]]] = {}
    last: dict[str, list[dict[str, Any]]] = {}
    for (_, source), rows in groupby(
        (row for _, row in scan_rows(log)), lambda r: (r["step"], r.get("source", ""))
    ):
        (last if source in first else first)[source] = list(rows)
    return [row for source in first for row in first[source] + last.get(source, [])]


def _add_grid(contents: Contents, label: str, folder: Path, alone: bool) -> None:
    if not (models := grid.read_grid(folder)):
        raise InputError(f"No evaluation in {folder} has ended. Run its `fgrpo eval` command again.")
    for name, model in models.items():
        own = name if alone else label if len(models) == 1 else f"{label}: {name}"
        contents.models[own] = (
            model if alone or not model.run else replace(model, run=f"{label}: {model.run}")
        )


def _find_trl_state(folder: Path) -> Path | None:
    """Return the newest trainer_state.json in an output folder or its checkpoints."""
    found = [
        path for path in (folder / _TRL_STATE, *folder.glob(f"checkpoint-*/{_TRL_STATE}")) if path.is_file()
    ]
    return max(found, key=lambda path: (path.stat().st_mtime, len(path.parent.name), path), default=None)


def _read_trl_state(path: Path) -> Run:
    """Read the log of TRL's GRPO trainer, and translate its metric names to ours."""
    try:
        history = json.loads(path.read_bytes())["log_history"]
        steps = [row for row in history if row.get("reward") is not None]
        metrics = [_renamed(row) for row in steps]
        evals = [
            {"step": row["step"], "pass_at_k": {"1": float(rate)}}
            for row in history
            if (rate := row.get("eval_focal/success_rate")) is not None
        ]
        rate = max((row.get("learning_rate", 0) for row in steps), default=0)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"Cannot read {path} as a trainer's state. {describe_error(error)}") from None
    if not steps:
        raise InputError(
            f"{path} holds no step with a reward. Is it a GRPO run, longer than its logging_steps?"
        )
    return Run({"algorithm": "TRL", "gamma": steps[0].get("focal/gamma", 0), "lr": rate}, metrics, evals, [])


def _read_verl_run(folder: Path) -> Run:
    """Read the logs of verl's `file` logger, and translate its metric names to ours."""
    rows = verl.read_logs(folder)
    steps = _latest([row for row in rows if "critic/score/mean" in row])
    if not steps:
        raise InputError(
            f"verl has logged no step in {folder}. An export's run.sh keeps the log there. For another run, "
            "add file to trainer.logger, and name a .jsonl file in this folder in VERL_FILE_LOGGER_PATH."
        )
    metrics = [
        {"step": row["step"]}
        | {ours: float(row[theirs]) for theirs, ours in _VERL_METRICS.items() if row.get(theirs) is not None}
        for row in steps
    ]
    evals = _latest(
        [
            {"step": row["step"], "pass_at_k": {"1": fmean(rates)}}
            for row in rows
            if (rates := [v for key, v in row.items() if re.fullmatch(r"val-core/.+/acc/mean@\d+", key)])
        ]
    )
    if (folder / CONFIG).exists():
        return Run(read_config(folder), metrics, evals, [])
    rate = max(row.get("actor/lr") or 0 for row in steps)
    return Run({"algorithm": "verl", "gamma": steps[0].get("focal/gamma"), "lr": rate}, metrics, evals, [])


def _latest(rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """A resumed run repeats the steps after its checkpoint, which replace those that were logged before."""
    kept: list[dict[str, Any]] = []
    for row in rows:
        while kept and kept[-1]["step"] >= row["step"]:
            kept.pop()
        kept.append(row)
    return kept


def _renamed(row: Row) -> dict[str, Any]:
    renamed = {
        ours: float(row[theirs]) for theirs, ours in _TRL_METRICS.items() if row.get(theirs) is not None
    }
    terms = {key.split("/")[1]: v for key, v in row.items() if re.fullmatch("rewards/[^/]+/mean", key)}
    if len(terms) > 1:
        renamed |= {f"reward/{name}": float(value) for name, value in terms.items() if value is not None}
    if "frac_reward_zero_std" in row:
        renamed["active_groups"] = 1 - row["frac_reward_zero_std"]
    return {"step": int(row["step"]), **renamed}
