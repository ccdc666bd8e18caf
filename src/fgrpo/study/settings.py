"""A study file: a recipe that every run shares, and the arms that differ from it."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from fgrpo.config import MAY_CHANGE, Affects, Holds, Settings, as_list
from fgrpo.errors import InputError, error_location, suggestion
from fgrpo.objective.settings import FOCAL, PRESETS, overridden
from fgrpo.storage.folders import is_of_kind, read_config
from fgrpo.study.learning_rates import Curves, add_learning_rates
from fgrpo.tasks.paths import resolve_paths
from fgrpo.tasks.sources import task_source
from fgrpo.training.folder import RunFolder
from fgrpo.training.recipe import (
    as_settings,
    from_starting_run,
    read_recipe,
    stored_settings,
    stored_spellings,
    values_to_keep,
)
from fgrpo.training.settings import TrainSettings

_SET_BY_THE_STUDY = ("model", "seed", "sft_steps", "rare_trajectories")
BASE = "base"
KIND = "study"
# Arms must start from one model and be evaluated in the same way, or they could not be paired.
_SHARED_ONLY = {
    *TrainSettings.tagged(
        Affects.START, Affects.PROBLEMS, Affects.LENGTH, Affects.SAMPLING, Affects.GRADING,
        but=Affects.LEARNING | Affects.SPEED,
    ),
    *("out", "eval_at_start"),  # the study sets these
}  # fmt: skip
_RL_ONLY = TrainSettings.tagged(Affects.LEARNING, but=Affects.START | Affects.SAMPLING)


def as_begun(values: Mapping[str, Any], runs: Iterable[Path], written: Collection[str]) -> dict[str, Any]:
    """Return the values that the first of these runs had by default, where today's would be others.

    A key that the study's file has, or once had, is `written`. A change to that is refused instead.
    """
    folders = (RunFolder(path) for path in sorted(runs))
    if not (folder := next((run for run in folders if run.begun and run.config.exists()), None)):
        return {}
    stored = stored_settings(folder)
    keys = TrainSettings.model_fields.keys() - {
        *TrainSettings.tagged(MAY_CHANGE),
        *_SET_BY_THE_STUDY,
        *written,
    }
    spelled = stored_spellings(stored, values)
    return spelled | values_to_keep({**values, **spelled}, TrainSettings.from_values(stored), keys)


class SweepSettings(Settings):
    """Study"""

    seeds: list[Annotated[int, Field(ge=0, lt=2**32)]] = Field(
        default_factory=lambda: [0, 1, 2], min_length=1
    )
    """Each arm runs once per seed. The default is 0, 1 and 2. --seed affects only the starting model."""
    only: list[str] = Field(default_factory=list)
    """Run only these arms."""
    temperatures: list[Annotated[float, Field(gt=0)]] = Field(default_factory=list)
    """Evaluate every model at these temperatures too, and report each at its best one for each k."""
    learning_rates: list[Annotated[float, Field(gt=0)]] = Field(default_factory=list)
    """Run each arm at these learning rates too, and compare the methods' pass@k at equal pass@1."""
    extra_eval_data: Annotated[list[str], Affects.OUTPUT, Holds.SOURCE] = Field(default_factory=list)
    """Other problems to evaluate every model on, such as a task that is not trained on."""
    workers: int | None = Field(None, ge=1)
    """How many runs train at once. The default is one per GPU, or one per core without a GPU."""


class Design(SweepSettings):
    arms: dict[str, dict[str, Any] | None] = Field(default_factory=dict)
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default_factory=dict)
    choose: dict[str, Annotated[list[str], Field(min_length=1)]] = Field(default_factory=dict)
    learning_rate_arms: list[str] = Field(default_factory=list)
    choose_by: int = Field(1, ge=1)
    validation: int = Field(0, ge=0)
    against: str | None = None
    rare_share: float = Field(0.01, gt=0, le=1)


@dataclass(frozen=True)
class Study:
    name: str
    design: Design
    shared: TrainSettings
    given: dict[str, Any]  # the shared settings as written, since a default may depend on the arm
    arms: dict[str, dict[str, Any]]
    choose: dict[str, list[str]]
    curves: Curves  # of the learning-rate control
    written: dict[str, list[str]]  # for each arm and the base, the keys that the user has ever set
    start_kept: dict[str, Any]  # the defaults that the starting model's run began with

    @property
    def folder(self) -> Path:
        return Path(self.shared.out).expanduser()

    @property
    def seeds(self) -> list[int]:
        return list(dict.fromkeys(self.design.seeds))

    @property
    def other_temperatures(self) -> list[float]:
        """The temperatures to evaluate at, besides the runs' own."""
        return sorted(set(self.design.temperatures) - {self.shared.temperature})

    def run_folder(self, arm: str, seed: int) -> Path:
        return self.folder / "runs" / arm / f"seed-{seed}"

    def start(self) -> dict[str, Any]:
        """Return the settings of the run that prepares and evaluates the starting model."""
        return (
            _for_start(self.given)
            | self.start_kept
            | {"out": str(self.folder / BASE), "steps": 0, "epochs": None, "eval_at_start": True}
        )

    def run(self, arm: str, seed: int) -> dict[str, Any]:
        place = {
            "model": str(self.folder.absolute() / BASE / "model"),
            "out": str(self.run_folder(arm, seed)),
        }
        # An arm that collapses is a result too.
        fixed = {"seed": seed, "sft_steps": 0, "eval_at_start": False, "stop_on_collapse": False}
        return self.given | self.arms[arm] | place | fixed


def read_study(path: Path | None, overrides: Mapping[str, Any]) -> Study:
    """Every arm is checked now, so that a mistake in the last does not surface hours later."""
    sections = TrainSettings, Design
    values = read_recipe(path, sections) if path else {}
    values = overridden(values, resolve_paths(overrides, Path.cwd(), *sections))
    with error_location(str(path or "The study")):
        unknown = [key for key in values if key not in TrainSettings.model_fields | Design.model_fields]
        if unknown and (hint := suggestion(unknown[0], Design.model_fields, cutoff=0.75)):
            raise InputError(f"Unknown setting {unknown[0]!r}.{hint}")
        design = Design.taken_from(values)
        folder = Path(TrainSettings.from_values(values).out).expanduser()
        before = read_config(folder)["written"] if is_of_kind(folder, KIND) else {}
        written = {BASE: sorted({*before.get(BASE, ()), *values})}
        if not RunFolder(folder / BASE).begun:
            values |= from_starting_run(values)
        start_kept = as_begun(_for_start(values), [folder / BASE], written[BASE])
        values |= _for_start(start_kept)
        shared = TrainSettings.from_values(values)

        def settled(name: str, changes: dict[str, Any]) -> dict[str, Any]:
            """Add what the arm's algorithm, its name and its stored runs imply."""
            implied = _implied(name, changes, values)
            own = {*changes, *written[BASE]} - (implied.keys() - changes.keys())
            written[name] = sorted({*before.get(name, ()), *own})
            runs = (folder / "runs" / name).glob("seed-*")
            return implied | as_begun(values | implied | {"model": str(folder / BASE)}, runs, written[name])

        if len(as_list(shared.eval_data or shared.data)) > 1:
            raise InputError(
                "a study compares its arms on one source. Name that as eval_data, and others "
                "as extra_eval_data."
            )
        if shared.push_to_hub:
            raise InputError(
                "push_to_hub would upload every run of the study. Resume one run with it instead."
            )
        generated = task_source(shared.data_source)
        if not (shared.holdout or shared.eval_data or (generated and generated.task.evaluated_by_default)):
            raise InputError(
                "a study needs held-out problems to compare its arms on. Set holdout or eval_data."
            )
        arms = _arms(design, path.parent if path else Path.cwd())
        for name, changes in arms.items():
            with error_location(f"arm {name}"):
                if fixed := sorted(_SHARED_ONLY & set(changes)):
                    raise InputError(f"{fixed[0]} is the same for all arms. Set it at the top of the file.")
                if shared.max_prompt_tokens and (
                    own := {*TrainSettings.tagged(Affects.PROMPTS, but=Affects.SPEED)} & {*changes}
                ):
                    raise InputError(
                        f"with its own {min(own)}, max_prompt_tokens would leave out other problems."
                    )
                arms[name] = settled(name, changes)
                if TrainSettings.from_values(values | arms[name]).early_stopping_patience:
                    raise InputError(
                        "early_stopping_patience would stop a run by its score on the reported problems. "
                        "Give arms different `steps` instead, and choose among them with `choose`."
                    )
        among = [name for name in design.learning_rate_arms or arms if name in arms and design.learning_rates]
        added, curves = add_learning_rates(arms, values, design.learning_rates, among)
        if taken := set(added) & set(arms):
            raise InputError(f"learning_rates adds an arm called {taken.pop()!r}. Rename yours.")
        arms |= added
        _check_names(design, arms)
    choose = {name: found for name, found in design.choose.items() if name in (design.only or design.choose)}
    wanted = {*(design.only or arms), *(arm for found in choose.values() for arm in found)}
    if "learning_rates" in overrides:  # otherwise `only` means only the arms that it names
        wanted |= {arm for name, curve in curves.items() if name in wanted for arm in curve}
    curves = {name: {arm: lr for arm, lr in curve.items() if arm in wanted} for name, curve in curves.items()}
    return Study(
        path.stem if path else Path(shared.out).name,
        design,
        shared,
        values,
        {n: a for n, a in arms.items() if n in wanted},
        choose,
        {name: curve for name, curve in curves.items() if len(curve) > 1},
        before | written,
        start_kept,
    )


def _for_start(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in _RL_ONLY}


def _implied(name: str, changes: dict[str, Any], shared: Mapping[str, Any]) -> dict[str, Any]:
    """Return an arm's changes, so that its method is the one that its `algorithm`, or else its name, says."""
    spellings = {re.sub(r"[-_.]", "", algorithm): algorithm for algorithm in PRESETS}
    words = re.split(r"[-_.]", name.partition(",")[0].lower())  # as in dr-grpo-low-lr
    starts = ("".join(words[:count]) for count in range(len(words), 0, -1))
    named = next((spellings[start] for start in starts if start in spellings), None)
    if named and changes.get("algorithm", named) == named:
        plain = {} if named in (*FOCAL, "recommended") else {"gamma": 0.0}
        changes = {"algorithm": named, **(plain if "gamma" in shared else {}), **changes}
    merged = overridden(shared, changes)
    resolved = TrainSettings.from_values(merged)
    return {key: getattr(resolved, key) for key in shared if key not in merged} | changes


def _arms(design: Design, folder: Path) -> dict[str, dict[str, Any]]:
    """Return the settings of each named arm at each point of the grid."""
    if not (design.arms or design.grid):
        raise InputError("a study needs `arms`, a `grid` or both. A single recipe is run by `fgrpo train`.")
    arms: dict[str, dict[str, Any]] = {}
    for (named, changes), *point in product((design.arms or {"": {}}).items(), *design.grid.values()):
        at = dict(zip(design.grid, point, strict=True))
        if both := set(changes or ()) & set(at):
            raise InputError(f"arm {named} and the grid both set {both.pop()}.")
        parts = [re.sub(r"[^\w.=+-]", "_", f"{key}={value}") for key, value in at.items()]
        name = ",".join(filter(None, [named, *parts]))
        if name.lower() in map(str.lower, arms):  # some file systems would give both one folder
            raise InputError(f"two arms are called {name!r}.")
        arms[name] = as_settings((changes or {}) | at, folder)
    return arms


def _check_names(design: Design, arms: Mapping[str, Any]) -> None:
    for name in [*arms, *design.choose]:
        if name == BASE or not re.fullmatch(r"\w[\w.,=+-]{0,199}", name):
            raise InputError(
                f"{name!r} cannot name an arm. Use letters, digits and dashes, and not {BASE!r}."
            )
    if both := set(arms) & set(design.choose):
        raise InputError(f"{both.pop()} is both an arm and a choice among arms.")
    every = [*arms, *design.choose]
    for names, valid in [
        ([*design.only, *filter(None, [design.against])], every),
        *((found, list(arms)) for found in (*design.choose.values(), design.learning_rate_arms)),
    ]:
        if missing := [name for name in names if name not in valid]:
            raise InputError(f"there is no arm {missing[0]!r}.{suggestion(missing[0], valid)}")
    if design.choose and not design.validation:
        raise InputError("choose needs `validation`: how many held-out problems to set aside for the choice.")
