"""`fgrpo.report`: write the page for any folders of results."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from fgrpo.errors import InputError, describe_error
from fgrpo.evaluation.settings import GateSettings
from fgrpo.recovery.settings import KIND as RECOVERY
from fgrpo.storage.folders import is_of_kind

log = logging.getLogger(__name__)

PAGE = "report.html"
_SECONDS_BETWEEN_PAGES = 30


@dataclass(frozen=True)
class Report:
    """A written report. Printing it shows its tables, and it can be used as the page's path."""

    page: Path
    text: str
    summary: dict[str, Any] = field(repr=False)  # every figure of the page, as `--json` prints it

    @property
    def failed(self) -> bool:
        """Whether a model is shown to have dropped by more than `max_drop`."""
        return any(check["result"] == "failed" for check in self.summary["gate"])

    def __str__(self) -> str:
        return self.text

    def __fspath__(self) -> str:
        return str(self.page)


class LiveReport:
    """A training callback that rewrites a run's page after each evaluation, but at most twice a minute."""

    def __init__(self, run: Path, every: int) -> None:
        self._run, self._every, self.page = run, every, run / PAGE
        self._due, self._written = False, time.monotonic()

    def __call__(self, logs: Mapping[str, Any]) -> None:
        evaluated = any(key.startswith("eval_") for key in logs)
        # A step's own logs come before its evaluation, so without one the page follows a step later.
        self._due |= evaluated or bool(self._every and logs["step"] % self._every == 1 % self._every)
        if self._due and time.monotonic() - self._written >= _SECONDS_BETWEEN_PAGES:
            self.write()

    def write(self) -> bool:
        try:
            publish([self._run], self.page)
        except Exception as error:  # the training matters more than its page
            log.warning("The report could not be written. %s", describe_error(error))
            return False
        finally:
            self._due, self._written = False, time.monotonic()
        return True


def report(
    *folders: str | PathLike[str],
    out: str | PathLike[str] | None = None,
    export: str | PathLike[str] | None = None,
    max_drop: str | Sequence[str] = (),
) -> Report:
    """Write one HTML page, with each result paired against the first, as `fgrpo report` does.

    Args:
        *folders: Runs, evaluations, results of `fgrpo forgetting`, TRL's output_dir, or one study or
            recovery.
        out: The page. The default is report.html in a single folder, or comparison.html in the last one.
        export: A folder for each figure as PDF and PNG, and each table as CSV and LaTeX.
        max_drop: Limits such as "pass@256=2", on the points by which a model may lie below the first.

    Returns:
        The `page`, its tables as `text`, its figures as `summary`, and whether `max_drop` has `failed`.
    """
    if not (paths := [Path(folder).expanduser() for folder in folders]):
        raise InputError("Name at least one folder to report on.")
    page = Path(out).expanduser() if out else paths[-1] / (PAGE if len(paths) == 1 else "comparison.html")
    page = page / PAGE if page.is_dir() else page
    if page.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out must be a folder or end in .html, unlike {page}.")
    return publish(paths, page, Path(export).expanduser() if export else None, max_drop)


def publish(
    folders: Sequence[Path], page: Path, export: Path | None = None, max_drop: str | Sequence[str] = ()
) -> Report:
    # The command line imports this module, and --help must not wait for the rest.
    from fgrpo.evaluation.gate import check_drops
    from fgrpo.reporting import comparison, recovery, render, study
    from fgrpo.reporting.contents import read_contents

    limits = GateSettings.from_values({"max_drop": max_drop}).limits
    alone, checks = folders[0] if len(folders) == 1 else None, []
    if alone and (found := study.read_summary(alone)):
        if limits:
            raise InputError(
                "max_drop does not apply to a study. Name its base/ and any of its runs/ARM/seed-N."
            )
        blocks, summary = study.outline(found), dict(found.summary)
    elif alone and is_of_kind(alone, RECOVERY):
        recovered = recovery.read_recovery(alone)
        compared = recovered.compared()
        # Only the model that was written is checked.
        checks = check_drops(compared, limits, skip=["trained"] * ("recovered" in compared.models))
        blocks, summary = recovery.outline(recovered, compared), compared.as_json() | recovered.summary
    else:
        contents = read_contents(folders)
        for warning in contents.warnings:
            log.warning("%s", warning)
        checks = check_drops(contents, limits)
        blocks, summary = comparison.outline(contents), contents.as_json()
    blocks = comparison.with_gate(blocks, checks)
    render.write_page(blocks, page)
    if export:
        render.write_export(blocks, export)
    return Report(
        page, render.as_text(blocks), summary | {"gate": checks, "tables": render.as_records(blocks)}
    )
