"""Continue the evaluation that a folder holds, grading its samples again if the verifier has changed."""

import hashlib
import json
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from fgrpo.data.manifest import difference
from fgrpo.data.problem import Problem
from fgrpo.errors import InputError
from fgrpo.evaluation import store
from fgrpo.evaluation.health import VerifierHealth
from fgrpo.evaluation.settings import EvalSettings, is_text_only
from fgrpo.evaluation.sources import SourceSettings
from fgrpo.model.source import weights_fingerprint
from fgrpo.redaction import redacted
from fgrpo.rollout.rollout import Rollout
from fgrpo.runtime.fingerprints import code_fingerprint
from fgrpo.runtime.user_code import is_user_function
from fgrpo.storage.files import atomic_file, read_rows, scan_rows
from fgrpo.storage.folders import CONFIG, Record, open_output_dir, read_config
from fgrpo.verifiers.code.sandbox import isolation_name
from fgrpo.verifiers.settings import VerifierSettings
from fgrpo.verifiers.verdict import GRADER_VERSION, Verdict
from fgrpo.verifiers.verifier import Verifier

log = logging.getLogger(__name__)

Row = Mapping[str, Any]
Stale = Callable[[Row], bool]  # whether a stored sample needs a new verdict
_JUDGED = ("correct", "extracted", "failure", "scores")


def grading_record(verifier: str | None, sources: Mapping[str, Row] | None = None) -> dict[str, Any]:
    """Return what a config records, beside the settings, about the code that graded its samples."""
    record = {"grader_version": GRADER_VERSION, "verifier_code": code_fingerprint(verifier)}
    own = {name: code_fingerprint(s["verifier"]) for name, s in (sources or {}).items() if "verifier" in s}
    return record | ({"sources_code": own} if own else {})


def isolation_record(settings: VerifierSettings, folder: Path) -> dict[str, Any]:
    """Return what isolated the programs of a folder's work, which may be continued on another machine."""
    if "code" not in (
        settings.every("verifier") if isinstance(settings, SourceSettings) else [settings.verifier]
    ):
        return {}
    before = read_config(folder).get("code_isolation", []) if (folder / CONFIG).exists() else []
    return {"code_isolation": list(dict.fromkeys([*before, redacted(isolation_name(settings.code_sandbox))]))}


def stale_verdicts(stored: Row, now: Row, folder: Path) -> Stale | None:
    """Compare two configs, and return None if every stored verdict still holds."""
    own = is_user_function(now["verifier"] or "")
    record = "verifier_code" if own else "grader_version"
    if now.get("environment_factory") and (own or not now["verifier"]):
        if own and stored[record] not in (None, now[record]):
            raise InputError(
                f"Cannot continue {folder}: its verifier has changed, and its environments are gone."
            )
        return None
    records = [record, *["sources_code", "grader_version"] * ("sources_code" in now)]
    if any(stored.get(name) != now[name] for name in records):
        return lambda row: True
    if has_longer_limits(stored, now):
        return lambda row: "failure" in row
    return None


def has_longer_limits(stored: Row, now: Row) -> bool:
    limits = [(stored.get(key, now[key]), now[key]) for key in ("verifier_timeout", "verifier_memory")]
    return any(before and (after > before or not after) for before, after in limits)  # 0 is no limit


def regrade(
    folder: Path,
    problems: Iterable[tuple[str, Problem]],
    verifier: Verifier,
    stale: Stale,
    *,
    thinking: Callable[[Problem], bool] | None = None,
    source: str | None = None,
    before_change: Callable[[], None] | None = None,
) -> None:
    """Replace verdicts in samples.jsonl.

    `problems` come with their benchmarks' names, which the verifier receives unless there is a `source`.
    """
    by_content = {(name, store.problem_key(problem), problem.answer): problem for name, problem in problems}
    health, changed, total = VerifierHealth(), 0, 0
    with atomic_file(folder / store.SAMPLES) as draft, draft.open("wb") as file, store.explain_damage(folder):
        by_id = {
            (row["benchmark"], row["problem_id"]): by_content[row["benchmark"], row["key"], row["answer"]]
            for _, row in scan_rows(folder / store.PROBLEMS)
        }
        rows = scan_rows(folder / store.SAMPLES)
        for (name, id), same in groupby(rows, lambda item: (item[1]["benchmark"], item[1]["problem_id"])):
            problem, listed = by_id[name, id], list(same)
            chosen = {span: row for span, row in listed if stale(row) and not problem.fault}
            opened = bool(chosen and thinking and thinking(problem))
            verdicts = _verdicts(problem, list(chosen.values()), verifier, source or name, opened)
            if len(chosen) < len(listed):
                health.has_worked = True
            health.check((name, id), verdicts)
            new = dict(zip(chosen, verdicts, strict=True))
            for span, before in listed:
                after = with_verdict(before, problem, new[span]) if span in new else before
                file.write(json.dumps(after).encode() + b"\n")
                changed += before["correct"] != after["correct"]
            total += len(new)
        health.finish()
        if changed and before_change:
            before_change()
    log.info(
        "The grading has changed, so %d samples in %s were graded again. %d verdicts changed.",
        total,
        folder,
        changed,
    )


def _verdicts(
    problem: Problem, rows: Sequence[Row], verifier: Verifier, source: str, thinking: bool
) -> list[Verdict]:
    attempts = [
        problem.attempt(
            row["messages"][-1]["content"] if "messages" in row else row["completion"],
            row["finished"],
            thinking=thinking,
            tokens=row.get("tokens", ()),
            messages=row.get("messages", ()),
            source=source,
        )
        for row in rows
    ]
    return verifier.submit(attempts)()


def with_verdict(row: Row, problem: Problem, verdict: Verdict) -> dict[str, Any]:
    judged = {k: v for k, v in store.sample_row("", problem, 0, Rollout(""), verdict).items() if k in _JUDGED}
    return {key: value for key, value in row.items() if key not in _JUDGED or key in judged} | judged


def stored_config(folder: Path) -> dict[str, Any] | None:
    """Return the folder's config, or None if it holds no results, in which case it may start afresh."""
    if not (folder / CONFIG).exists():
        return None
    if not (next(scan_rows(folder / store.SAMPLES), None) or _has_exact_scores(folder)):
        return None
    if "samples" not in (config := read_config(folder)):
        raise InputError(f"{folder} holds samples that were made elsewhere. Choose another out.")
    return config


def _has_exact_scores(folder: Path) -> bool:
    return any("success" in row and "solutions" in row for _, row in scan_rows(folder / store.PROBLEMS))


def describe_problems(problems: Sequence[Problem], raw_gold: bool) -> dict[str, Any]:
    """Return what `config.yaml` records about a benchmark, so that a later change can be detected.

    `raw_gold` says that the verifier receives each gold answer as the data has it.
    """
    golds = [problem.attempt().answer if raw_gold else problem.answer for problem in problems]
    content = ascii([(p.id, p.prompt, gold, p.verifier) for p, gold in zip(problems, golds, strict=True)])
    return {
        "fingerprint": hashlib.sha256(content.encode()).hexdigest(),
        "rules": {"template": problems[0].template, "tolerance": problems[0].tolerance},
    }


@contextmanager
def open_evaluation(
    settings: EvalSettings, benchmarks: Mapping[str, Sequence[Problem]]
) -> Iterator[tuple[Path, dict[str, Any], Mapping[str, Any] | None]]:
    """Lock the folder. Yield it, the config to store, and the stored one if it holds this evaluation."""
    folder = Path(settings.out).expanduser()

    def raw_gold(problem: Problem) -> bool:
        own = settings.for_source(problem.source)
        return not own.extract_gold and is_user_function(own.verifier or "")

    records = {
        "weights": Record(
            None if settings.text_only else weights_fingerprint(settings.model),
            f"the weights in {settings.model} have changed since.",
        ),
        "tools_code": Record(
            code_fingerprint(*settings.tools, settings.environment_factory),
            "the code of its tools or environment has changed since.",
        ),
        "benchmarks": Record(
            {
                name: describe_problems(problems, raw_gold(problems[0]))
                for name, problems in benchmarks.items()
            },
            partial(_other_problems, folder, benchmarks),
        ),
    }
    config = settings.model_dump() | {key: record.value for key, record in records.items()}
    records = {
        "text_only": Record(settings.text_only, "it would mix a server's samples with local ones.")
    } | records

    def read_stored(folder: Path) -> dict[str, Any] | None:
        return (found := stored_config(folder)) and found | {"text_only": is_text_only(found)}

    # The content of the data is compared, and not its name.
    with open_output_dir(folder, store.KIND, settings, read_stored, records, free=["data"]) as stored:
        config["samples"] = max(settings.samples, stored["samples"] if stored else 0)
        if settings.exact:
            config["max_successes"] = None
        config |= grading_record(settings.verifier, settings.sources)
        yield folder, config | isolation_record(settings, folder), stored


def _other_problems(folder: Path, benchmarks: Mapping[str, Sequence[Problem]]) -> str:
    rows = read_rows(folder / store.PROBLEMS)
    changes = difference(
        [(f"{row['benchmark']}/{row['problem_id']}", (row["prompt"], row["answer"])) for row in rows],
        [(f"{name}/{p.id}", (p.prompt, p.answer)) for name, found in benchmarks.items() for p in found],
    )
    why = changes or "their gold answers, prompt template or grading rules differ"
    return f"the problems are not those that it began with: {why}." + read_config(folder).get(
        "if_problems_differ", ""
    )


def stored_verdicts(folder: Path) -> dict[tuple[str, str], dict[int, bool]]:
    """Return whether each sample that a folder holds is correct, by benchmark and problem id, and index."""
    verdicts: dict[tuple[str, str], dict[int, bool]] = defaultdict(dict)
    counter = store.SampleCounter()  # only so that damage is found before any sample is paid for
    with store.explain_damage(folder):
        for _, row in scan_rows(folder / store.PROBLEMS):
            counter.add_problem(row)
        for _, row in scan_rows(folder / store.SAMPLES):
            counter.add_sample(row)
            verdicts[row["benchmark"], row["problem_id"]][row["index"]] = bool(row["correct"])
    return verdicts


def while_extending(config: Row, stored: Row | None) -> dict[str, Any]:
    """Return the config of unfinished work. Its samples follow the stricter rule, and are read by that."""
    rules = [own["max_successes"] for own in (config, stored) if own and own.get("max_successes")]
    return {**config, "max_successes": min(rules, default=None)}
