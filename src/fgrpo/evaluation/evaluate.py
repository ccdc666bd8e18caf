"""`fgrpo.evaluate`: one pool of samples a problem, graded and streamed to disk."""

import hashlib
import logging
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

from fgrpo.disk import (
    CONFIG,
    append_rows,
    claimed,
    cut,
    read_config,
    read_rows,
    scan_rows,
    write_config,
    write_rows,
)
from fgrpo.errors import InputError
from fgrpo.evaluation import store
from fgrpo.evaluation.settings import EvalSettings
from fgrpo.evaluation.sharing import Rows, failure_row, graded
from fgrpo.evaluation.summary import conclude
from fgrpo.evaluation.work import Order
from fgrpo.policy.conversation import conversation
from fgrpo.policy.settings import RuntimeSettings
from fgrpo.policy.source import weights_fingerprint
from fgrpo.progress import progress
from fgrpo.sampling.completion import attempt
from fgrpo.sampling.settings import DEFAULT_NEW_TOKENS, EndpointSettings
from fgrpo.settings import anchored
from fgrpo.stopping import stoppable
from fgrpo.tasks.manifest import difference, digest, trained_on
from fgrpo.tasks.problem import Problem, distinct
from fgrpo.tasks.sources import load_benchmarks
from fgrpo.team import Team, joined
from fgrpo.verifiers.custom import RewardFunction
from fgrpo.verifiers.verifier import Verifier

log = logging.getLogger(__name__)

# What may change when an evaluation continues. The problems are compared by content, not by source.
_FREE = {
    *(
        "out",
        "data",
        "samples",
        "sampling_batch_size",
        "verifier_workers",
        "verifier_timeout",
        "verifier_memory",
        "synlogic_path",
    ),
    *EndpointSettings.model_fields,
    *set(RuntimeSettings.model_fields) - {"dtype"},
}


@stoppable()
def evaluate(**settings: Any) -> dict[str, Any]:
    """Sample and grade, as `fgrpo eval` does. An evaluation already in `out` is continued or extended.

    Args:
        **settings: Any of the command's flags, such as `model`, `data`, `samples` and `out`.
            `verifier` may also be a function.

    Returns:
        What `summary.json` holds, such as `summary["benchmarks"][NAME]["pass_at_k"]["1"]`.
    """
    function = settings["verifier"] if callable(settings.get("verifier")) else None
    values = anchored(settings, Path.cwd())
    if settings.get("endpoint") and "model" in settings:
        values["model"] = settings["model"]  # a name on the server, even if a folder here has it too
    resolved = EvalSettings.from_values(values)
    with joined(resolved.device) as team:
        return _lead(resolved, team, function) if team.leads else _assist(team, function)


def _lead(resolved: EvalSettings, team: Team, function: RewardFunction | None) -> dict[str, Any]:
    folder = Path(resolved.out).expanduser()
    with claimed(folder, store.KIND):
        benchmarks, natural_length = _load(resolved)
        resolved = resolved.model_copy(update={"max_new_tokens": resolved.max_new_tokens or natural_length})
        config = {**resolved.model_dump(), "benchmarks": {name: _record(p) for name, p in benchmarks.items()}}
        config["weights"] = None if resolved.endpoint else weights_fingerprint(resolved.model)
        config["extended_at"] = 0
        if (folder / CONFIG).exists() and next(scan_rows(folder / store.SAMPLES), None):
            stored = read_config(folder)
            _check_same(resolved, config, stored, benchmarks)
            extended = config["samples"] > stored["samples"]
            config["extended_at"] = None if extended else stored.get("extended_at", 0)
            config["samples"] = max(config["samples"], stored["samples"])
        _report_overlap(resolved, benchmarks)
        team.from_leader(resolved)
        with Verifier(resolved, function) as verifier:
            _fill(folder, resolved, config, benchmarks, verifier, team)
        return team.from_leader(conclude(folder))


def _assist(team: Team, function: RewardFunction | None) -> dict[str, Any]:
    """Sample and grade what the leader orders. Only the leader touches the folder."""
    settings: Any = team.from_leader(None)
    with Verifier(settings, function) as verifier:
        for _ in graded(settings, [], verifier, team):
            pass
    return team.from_leader({})


def _load(settings: EvalSettings) -> tuple[dict[str, list[Problem]], int]:
    """The problems by benchmark, and the completion length that suits them."""
    benchmarks: dict[str, list[Problem]] = {}
    length = 0
    for name, found in chain.from_iterable(
        load_benchmarks(source, settings, "test").items() for source in settings.data
    ):
        if name in benchmarks:
            raise InputError(f"Two sources are called {name!r}. Name them apart, as in --data a=FILE b=FILE.")
        found.warn(name)
        problems = found.first(settings.limit) if found.generated else found.problems
        benchmarks[name] = distinct(problems)[: settings.limit]
        length = max(length, found.longest_completion or DEFAULT_NEW_TOKENS)
    return benchmarks, length


def _record(problems: Sequence[Problem]) -> dict[str, Any]:
    content = ascii([(problem.id, problem.prompt, problem.answer, problem.verifier) for problem in problems])
    return {
        "fingerprint": hashlib.sha256(content.encode()).hexdigest(),
        "rules": {"template": problems[0].template, "tolerance": problems[0].tolerance},
    }


def _check_same(
    settings: EvalSettings,
    config: Mapping[str, Any],
    stored: Mapping[str, Any],
    benchmarks: Mapping[str, Sequence[Problem]],
) -> None:
    if "samples" not in stored:
        raise InputError(f"{settings.out} holds samples that were made elsewhere. Choose another out.")
    settings.check_unchanged(stored, _FREE, f"continue {settings.out}")
    if bool(settings.endpoint) != bool(stored["endpoint"]):
        raise InputError(f"Cannot continue {settings.out}: it would mix a server's samples with local ones.")
    if config["weights"] != stored["weights"]:
        raise InputError(
            f"Cannot continue {settings.out}: the weights in {settings.model} have changed since."
        )
    if config["benchmarks"] != stored["benchmarks"]:
        rows = read_rows(Path(settings.out).expanduser() / store.PROBLEMS)
        changes = difference(
            [(f"{row['benchmark']}/{row['problem_id']}", (row["prompt"], row["answer"])) for row in rows],
            [(f"{name}/{p.id}", (p.prompt, p.answer)) for name, found in benchmarks.items() for p in found],
        )
        raise InputError(
            f"Cannot continue {settings.out}: the problems are not those that it began with: "
            f"{changes or 'they are asked or graded by other rules'}."
        )


def _report_overlap(settings: EvalSettings, benchmarks: Mapping[str, Sequence[Problem]]) -> None:
    keys = set() if settings.endpoint else trained_on(settings.model)
    for name, problems in benchmarks.items():
        if shared := [problem.id for problem in problems if keys and digest(problem.key) in keys]:
            log.warning(
                "%s: %d of its %d prompts are in the model's training data (first: id %s).",
                *(name, len(shared), len(problems), shared[0]),
            )


def _fill(
    folder: Path,
    settings: EvalSettings,
    config: Mapping[str, Any],
    benchmarks: Mapping[str, Sequence[Problem]],
    verifier: Verifier,
    team: Team,
) -> None:
    listed = [(name, problem) for name, problems in benchmarks.items() for problem in problems]
    unusable = verifier.unusable([attempt(problem) for _, problem in listed])
    if all(unusable):
        raise InputError(
            "The data has no answers that the verifier can check. "
            "Name their column with --answer-column, or pass --verifier FILE.py:FUNCTION."
        )
    done, size = _stored_indices(folder / store.SAMPLES)
    verifier.has_worked = size > 0
    # The work is laid out as it was when this number of samples was first asked for.
    config = {**config, "extended_at": size if config["extended_at"] is None else config["extended_at"]}
    earlier, _ = _stored_indices(folder / store.SAMPLES, config["extended_at"])
    wanted = range(config["samples"])
    orders = [
        Order(name, p, [i for i in wanted if i not in earlier[name, p.id]], frozenset(done[name, p.id]))
        for name, p in listed
    ]
    ungradable = [failure_row(o, store.UNGRADABLE) for o, bad in zip(orders, unusable, strict=True) if bad]
    orders = [order for order, bad in zip(orders, unusable, strict=True) if order.indices and not bad]

    batches = graded(settings, orders, verifier, team)
    first = next(batches, Rows())  # by now the model has loaded or the server answered
    write_config(folder, store.KIND, config)
    write_rows(
        folder / store.PROBLEMS, [store.problem_row(n, p, conversation(p, settings)) for n, p in listed]
    )
    write_rows(folder / store.FAILURES, ungradable)
    cut(folder / store.SAMPLES, size)
    have = sum(map(len, done.values()))
    with progress("samples", have, have + sum(len(order.missing.indices) for order in orders)) as advance:
        for rows in chain([first], batches):
            append_rows(folder / store.FAILURES, rows.failures)
            append_rows(folder / store.SAMPLES, rows.samples)
            if rows.count:
                advance((rows.samples or rows.failures)[-1]["benchmark"], rows.count)


def _stored_indices(samples: Path, end: float = math.inf) -> tuple[dict[tuple[str, str], set[int]], int]:
    """Each problem's samples so far, and where the last whole row ends."""
    done: dict[tuple[str, str], set[int]] = defaultdict(set)
    size = 0
    for span, row in takewhile(lambda found: found[0].stop <= end, scan_rows(samples)):
        done[row["benchmark"], row["problem_id"]].add(row["index"])
        size = span.stop
    return done, size
