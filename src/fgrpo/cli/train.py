"""The commands that take a recipe: they train it, compare it with others, or export it."""

from pathlib import Path
from typing import Any, Literal

from fgrpo.cli.flags import Switch, with_flags
from fgrpo.cli.output import one_line, print_budget, print_paths, quiet
from fgrpo.errors import Collapsed
from fgrpo.integrations.verl_export.overrides import EXPORTED
from fgrpo.reporting.publish import PAGE, LiveReport, publish
from fgrpo.runtime.distributed import distributed_from_env
from fgrpo.study.settings import SweepSettings, read_study
from fgrpo.training.folder import RunFolder
from fgrpo.training.recipe import resolve_settings
from fgrpo.training.settings import TRAIN_SECTIONS

# The help for settings of which verl supports only some values.
_HELP = {
    "model": "A hub name or a model folder.",
    "algorithm": "Any preset but differential_smoothing and simko. fgrpo is the default, and grpo is plain.",
    "gamma": "The focal weight's exponent. 0 turns it off.",
    "advantage": "Replaces the preset's rule: standardized, centered, maxrl, pass_at_k or w_reinforce.",
    "temperature": "The sampling temperature.",
}


@with_flags(*TRAIN_SECTIONS)
def train(
    recipe: Path | None = None, /, *, resume: Switch = False, dry_run: Switch = False, **settings: Any
) -> None:
    """Train a model with GRPO, DAPO, CISPO or GSPO and the focal weight.

    --model, --data and --out are needed, as flags or in the recipe.

    Args:
        recipe: A YAML file of settings, under the flags' names. Flags override it.
        resume: Continue the run in --out from its newest checkpoint.
        dry_run: Check the settings, data and verifier, and say how much may be sampled. No weights load.
    """
    with quiet():  # a mistake is reported before the wait for torch, and the rest is said once, later
        resolved = resolve_settings(recipe, settings, resume)

    from fgrpo.training import run

    if dry_run:
        print_budget(run.train(recipe, resume=resume, dry_run=True, **settings))
        return
    refresh = LiveReport(RunFolder(resolved.out).path, resolved.eval_every)
    try:
        result = run.train(recipe, resume=resume, callbacks=refresh, **settings)
    except Collapsed:
        if distributed_from_env().is_main and refresh.write():
            print_paths(Report=refresh.page)
        raise
    if distributed_from_env().is_main:
        print(publish([result.out], result.out / PAGE))
        best = {"Best": folder} if (folder := RunFolder(result.out).best).exists() else {}
        print_paths(Model=result.model, **best, Report=result.out / PAGE)


@with_flags(SweepSettings, *TRAIN_SECTIONS)
def sweep(study: Path, /, *, dry_run: Switch = False, **settings: Any) -> None:
    """Train several arms over several seeds from one starting model, and compare them.

    The same command continues a study, and adds any new seeds or arms to it.

    Args:
        study: A recipe with `arms` or a `grid`. Flags override its shared settings.
        dry_run: Check the settings, data and verifier, and say how much may be sampled. No weights load.
    """
    resolved = read_study(study, settings)

    from fgrpo.study import sweep

    result = sweep.run_study(resolved, dry_run)
    if dry_run:
        print_budget(result)
        return
    print(publish([resolved.folder], resolved.folder / PAGE))
    print_paths(Report=resolved.folder / PAGE)


@with_flags(*TRAIN_SECTIONS, only=EXPORTED, helps=_HELP)
def export(
    recipe: Path | None = None,
    /,
    *,
    to: Literal["verl"],
    nnodes: int | None = None,
    gpus_per_node: int | None = None,
    **settings: Any,
) -> None:
    """Write the data and the launch script that run a recipe's experiment in verl.

    They go to --out. A setting that verl cannot express is refused.

    Args:
        recipe: A YAML file of settings, as for `fgrpo train`. Flags override it.
        to: The library to export to.
        nnodes: The script's default for NNODES, which is otherwise 1.
        gpus_per_node: The script's default for GPUS_PER_NODE, which is otherwise 8.
    """
    resolved = resolve_settings(recipe, settings, resume=False)

    from fgrpo.integrations.verl_export.export import export_to_verl

    print(f"Launch: {one_line(str(export_to_verl(resolved, nnodes, gpus_per_node)))}")
