"""The commands that measure a model, report on it, and get back what it lost."""

import json as json_module
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fgrpo.cli.flags import Switch, with_flags
from fgrpo.cli.output import print_budget, print_paths
from fgrpo.evaluation.settings import (
    EVAL_SECTIONS,
    FORGETTING_SECTIONS,
    SCORE_SECTIONS,
    BlendSettings,
    GateSettings,
)
from fgrpo.recovery.settings import RECOVERY_SECTIONS
from fgrpo.reporting.publish import PAGE, Report, publish
from fgrpo.reporting.publish import report as write_report
from fgrpo.runtime.distributed import distributed_from_env

_GATE_FAILED = 3  # the exit status


@with_flags(*EVAL_SECTIONS)
def evaluate(*, json: Switch = False, dry_run: Switch = False, **settings: Any) -> None:
    """Measure pass@k of a local model or a server's.

    --model, --data and --out are needed. The same command continues an evaluation, or with more --samples
    extends it.

    Args:
        json: Print the summary as JSON, in place of the table.
        dry_run: Check the settings, data and verifier, and say how much may be sampled. No weights load.
    """
    from fgrpo.evaluation import api

    summary = api.evaluate(dry_run=dry_run, **settings)
    if distributed_from_env().is_main and dry_run:
        print_budget(summary, json)
    elif distributed_from_env().is_main:
        _print_results(summary, settings["out"], json, settings.get("max_drop", ()))


@with_flags(*SCORE_SECTIONS)
def score(generations: Path, /, *more: Path, json: Switch = False, **settings: Any) -> None:
    """Grade completions that another tool made.

    Args:
        generations: A file with one completion or a list of them in each row, or another tool's log.
        more: Further files with samples of the same problems, such as one for each seed.
        json: Print the summary as JSON, in place of the table.
    """
    from fgrpo.evaluation import score

    _print_results(score.score(generations, *more, **settings), settings["out"], json)


@with_flags(*FORGETTING_SECTIONS)
def forgetting(evaluation: Path, /, *, json: Switch = False, **settings: Any) -> None:
    """Measure how much less likely training has made the base model's rare correct trajectories.

    Args:
        evaluation: The folder of an evaluation of the base model.
        json: Print the summary as JSON, in place of the table.
    """
    from fgrpo.evaluation import forgetting

    _print_results(forgetting.forgetting(evaluation, **settings), settings["out"], json)


@with_flags(GateSettings)
def report(
    *folders: Path, out: Path | None = None, export: Path | None = None, json: Switch = False, **gate: Any
) -> None:
    """Print a table and write one HTML page, with each result paired against the first.

    Args:
        folders: Runs, evaluations, results of `fgrpo forgetting`, the demo's folder, TRL's output_dir, or
            one study or recovery.
        out: The page. The default is report.html in a single folder, or comparison.html in the last one.
        export: A folder for each figure as PDF and PNG, and each table as CSV and LaTeX.
        json: Print every figure of the page as JSON, in place of the tables.
    """
    written = write_report(*folders, out=out, export=export, **gate)
    _show(written, written.summary if json else None, **({"Export": export} if export else {}))


def _print_results(
    summary: Mapping[str, Any], out: str, as_json: bool, max_drop: Sequence[str] = (), **paths: Path
) -> None:
    folder = Path(out).expanduser()
    _show(publish([folder], folder / PAGE, max_drop=max_drop), summary if as_json else None, **paths)


def _show(written: Report, as_json: Mapping[str, Any] | None, **paths: Path) -> None:
    try:
        print(written if as_json is None else json_module.dumps(as_json))
        if as_json is None:
            print_paths(**paths, Report=written.page)
    finally:  # also if the reader of a pipe has left
        if written.failed:
            sys.exit(_GATE_FAILED)


@with_flags(BlendSettings)
def blend(base: str, trained: str, /, **settings: Any) -> None:
    """Write the model (1 - weight) * base + weight * trained.

    --weight and --out are needed. It works on one tensor at a time, so it needs little memory.

    Args:
        base: A hub name, or the folder of a model, a LoRA adapter or a run.
        trained: The same, for a model trained from it.
    """
    BlendSettings.from_values(settings)  # a mistake is reported before the wait for torch

    from fgrpo.recovery import blend

    print_paths(Model=blend.blend(base, trained, **settings))


@with_flags(*RECOVERY_SECTIONS)
def recover(trained: str, /, *, json: Switch = False, dry_run: Switch = False, **settings: Any) -> None:
    """Get back lost pass@k, by blending a trained model with its base and choosing a temperature.

    --out is needed, and for a model trained elsewhere --base-model and --data. The same command continues
    an interrupted search.

    Args:
        trained: A run, or a trained model or adapter.
        json: Print the summary as JSON, in place of the tables.
        dry_run: Check the settings, data and verifier, and say how much may be sampled. No weights load.
    """
    from fgrpo.recovery import recover

    summary = recover.recover(trained, dry_run=dry_run, **settings)
    if dry_run:
        print_budget(summary, json)
    else:
        _print_results(summary, settings["out"], json, Model=Path(settings["out"]).expanduser() / "model")
