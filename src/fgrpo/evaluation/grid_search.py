"""Evaluate several models, each at several temperatures, with most samples going to those that can win."""

import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

from fgrpo.errors import InputError
from fgrpo.evaluation import grid
from fgrpo.evaluation.evaluate import Evaluator, Further
from fgrpo.evaluation.gate import check_drops
from fgrpo.evaluation.problems import Problems
from fgrpo.evaluation.racing import can_win, stages
from fgrpo.evaluation.sections import compare_models
from fgrpo.evaluation.selection import (
    Candidate,
    best_for_each_k,
    nearest_first,
    padded_curve,
    split_keys,
)
from fgrpo.evaluation.settings import EvalSettings, GridSettings
from fgrpo.evaluation.store import SUMMARY, Benchmark, Evaluation
from fgrpo.model.source import checkpoints_of
from fgrpo.runtime.distributed import Distributed
from fgrpo.storage.files import write_json
from fgrpo.storage.folders import CONFIG, is_of_kind, lock_output_dir, read_config, write_config
from fgrpo.storage.labels import labels
from fgrpo.storage.upgrade import FORMAT_VERSION

log = logging.getLogger(__name__)

_FIRST_SAMPLES = 16  # which every candidate gets on every problem
_MAX_SUCCESSES = 8  # unless the user has set a number


class Listed(NamedTuple):
    model: str
    folder: str  # its name within the evaluation's folder
    run: str | None = None
    step: int = 0
    temperature: float | None = None  # its own, in place of the grid's fixed one


def list_models(
    sources: Sequence[str],
    checkpoints: bool,
    earlier: Mapping[str, Listed],
    temperatures: Mapping[str, float],
) -> dict[str, Listed]:
    """Return each model under its label. With `checkpoints`, a run stands for its checkpoints.

    A model that the evaluation's folder already has, in `earlier`, keeps its label and its place.
    """
    listed = {}
    for label, source in zip(labels(sources), sources, strict=True):
        steps = checkpoints_of(Path(source)) if checkpoints else {}
        for step, path in steps.items():
            listed[f"{label}, step {step}"] = Listed(str(path), _safe(f"{label}-step-{step}"), label, step)
        if not steps:
            listed[label] = Listed(source, _safe(label), temperature=temperatures.get(source))
    if checkpoints and not any(entry.run for entry in listed.values()):
        raise InputError("No model is a run, or TRL's output_dir, that has checkpoints.")
    known = {(entry.model, entry.step): (label, entry) for label, entry in earlier.items()}
    listed = dict(known.get((entry.model, entry.step), (label, entry)) for label, entry in listed.items())
    folders = [entry.folder.lower() for entry in {*earlier.values(), *listed.values()}]
    if twice := [name for name in folders if folders.count(name) > 1]:
        raise InputError(
            f"Two models would be stored as {twice[0]!r}. Name both in one command, or rename one."
        )
    return listed


def _safe(label: str) -> str:
    return re.sub(r"[^\w.=+-]", "_", label).lstrip(".")[-200:] or "_"


class _Stopped(Exception):
    """A callback has asked for that."""


class GridSearch:
    def __init__(
        self,
        settings: EvalSettings,
        problems: Problems,
        options: GridSettings,
        sources: Sequence[str],
        temperatures: Mapping[str, float],
        check_limit: bool,
    ) -> None:
        """Refuse what cannot work, before anything is sampled. `temperatures` are those that models bring."""
        self._settings, self._problems, self._options, self._check_limit = (
            settings,
            problems,
            options,
            check_limit,
        )
        self._folder = folder = Path(settings.out).expanduser()
        checkpoints = options.checkpoints or options.temporal_sampling
        if checkpoints and settings.text_only:
            raise InputError("A server cannot be given checkpoints, unless it is vLLM: add --engine vllm.")
        stored = read_config(folder) if is_of_kind(folder, grid.KIND) else {}
        earlier = {label: Listed(**entry) for label, entry in stored.get("models", {}).items()}
        earlier = {label: entry for label, entry in earlier.items() if any((folder / entry.folder).glob("*"))}
        self.listed = listed = list_models(sources, checkpoints, earlier, temperatures)
        if options.temporal_sampling and len(listed) == len(sources):
            raise InputError(
                "Temporal sampling needs several checkpoints. Train with a higher keep_checkpoints."
            )
        self._fixed = {label: entry.temperature or settings.temperature for label, entry in listed.items()}
        self._candidates = {
            label: [Candidate(label, t) for t in nearest_first([own, *options.temperatures], own)]
            for label, own in self._fixed.items()
        }
        every = [candidate for own in self._candidates.values() for candidate in own]
        self.evaluations = len(every)
        self._exhaustive = bool(
            stored.get("exhaustive") if options.exhaustive is None else options.exhaustive
        )
        self._config = options.model_dump() | {
            "temperature": settings.temperature,
            "temperatures": sorted({*(one.temperature for one in every), *stored.get("temperatures", ())}),
            "models": {label: entry._asdict() for label, entry in (earlier | listed).items()},
            "exhaustive": self._exhaustive,
        }
        if (
            earlier
            and not (stored["exhaustive"] or self._exhaustive)
            and stored["validation"] != options.validation
        ):
            raise InputError(
                f"Cannot continue {folder}: its choices were made with validation {stored['validation']}, "
                f"and "
                "those problems must not be reported. Keep that setting, or pass --exhaustive."
            )
        # A run's checkpoints compete with each other, the newest first. Other models compete with none.
        self._contests: dict[str, list[str]] = {}
        for label, entry in listed.items():
            self._contests.setdefault(entry.run or label, []).insert(0, label)
        # These are compared on all problems, and so get all the samples that the user asked for.
        shown = {next(iter(listed)), *(own[0] for own in self._contests.values())}
        self._complete = {
            c for c in every if self._exhaustive or c in (self._candidates[s][0] for s in shown)
        }
        self.drops_losers = len(self._complete) < len(every) and not settings.exact
        for found in problems.benchmarks.values() if options.validation else ():
            split_keys([p.id for p in found if not p.fault], options.validation)
        if len(listed) > 1 and not settings.text_only:
            from fgrpo.model.loading import read_model_files

            for entry in listed.values():  # a mistyped name is refused now, and not hours later
                read_model_files(entry.model, settings.trust_remote_code)

    def run(
        self, evaluator: Evaluator, distributed: Distributed, max_drop: Sequence[tuple[int, float]]
    ) -> dict[str, Any]:
        folder, self._evaluator, self._is_main = self._folder, evaluator, distributed.is_main
        with lock_output_dir(folder, grid.KIND) if distributed.is_main else nullcontext():
            if distributed.is_main and not (folder / CONFIG).exists():
                write_config(folder, grid.KIND, self._config)
            with suppress(_Stopped):
                for contest in self._contests.values():
                    self._hold(contest)
            if not distributed.is_main:
                return distributed.broadcast({})
            compared = compare_models(grid.read_grid(folder), self._options.validation)
            summary = {"format_version": FORMAT_VERSION, "kind": grid.KIND, **compared.as_json(), "gate": []}
            write_json(folder / SUMMARY, summary)
            if max_drop and not evaluator.callbacks.should_stop:
                write_json(folder / SUMMARY, summary := summary | {"gate": check_drops(compared, max_drop)})
            return distributed.broadcast(summary)

    def _hold(self, contest: Sequence[str]) -> None:
        """Race each model's temperatures on the validation problems, and then score the winners on all."""
        most = self._settings.samples
        # Temporal sampling uses every checkpoint's samples, whichever is the best.
        first = most if self._settings.exact or self._options.temporal_sampling else min(most, _FIRST_SAMPLES)
        found: dict[Candidate, Evaluation] = {}
        for label in contest:
            for candidate in self._candidates[label]:
                log.info("Evaluating %s at temperature %g.", *candidate)
                found[candidate] = self._evaluate(candidate, most if candidate in self._complete else first)
            racing = [candidate for candidate in self._candidates[label] if candidate not in self._complete]
            for samples in stages(first, most)[1:]:
                views = self._on_validation(found)
                racing = [
                    candidate
                    for candidate in racing
                    if any(can_win(own[candidate], list(own.values()), most) for own in views)
                ]
                for candidate in racing:
                    found[candidate] = self._evaluate(
                        candidate, first, Further(self._validation(found), samples)
                    )
        needed: dict[Candidate, int] = {}
        for view in self._on_validation(found) if first < most else ():
            winners = best_for_each_k({candidate: padded_curve(own, most) for candidate, own in view.items()})
            for k, winner in enumerate(winners, 1):
                needed[winner] = max(k, needed.get(winner, 0))
        for candidate in reversed(found):  # the model that is still loaded comes first
            if needed.get(candidate, 0) > first and candidate not in self._complete:
                log.info(
                    "Scoring %s at temperature %g, which is the best at k = %d.",
                    *candidate,
                    needed[candidate],
                )
                self._evaluate(
                    candidate, min(stage for stage in stages(first, most) if stage >= needed[candidate])
                )
            self._evaluator.settle(self._out(candidate), self._problems.size * most)

    def _validation_keys(self, found: Mapping[Candidate, Evaluation]) -> dict[str, list[str]]:
        """Return the keys by benchmark, for those that have problems left to report."""
        keys, count = {}, self._options.validation
        for name in self._problems.benchmarks:
            common = set.intersection(*(set(own.benchmarks[name].tallies) for own in found.values()))
            if len(common) > (count or 1):
                keys[name] = split_keys(common, count).validation
        return keys

    def _validation(self, found: Mapping[Candidate, Evaluation]) -> set[tuple[str, str]]:
        benchmarks = next(iter(found.values())).benchmarks
        keys = self._validation_keys(found)
        return {(name, benchmarks[name].tallies[key].id) for name, own in keys.items() for key in own}

    def _on_validation(self, found: Mapping[Candidate, Evaluation]) -> list[dict[Candidate, list[Benchmark]]]:
        """Return the results on the validation problems, for each benchmark and suite that has a choice."""
        keys, most = self._validation_keys(found), self._settings.samples
        return [
            {c: [own.benchmarks[name].on(keys[name], most) for name in members] for c, own in found.items()}
            for members in next(iter(found.values())).scopes.values()
            if keys.keys() >= set(members)
        ]

    def _out(self, candidate: Candidate) -> Path:
        return grid.evaluation_folder(
            self._folder, self.listed[candidate.label].folder, candidate.temperature
        )

    def _evaluate(self, candidate: Candidate, samples: int, further: Further | None = None) -> Evaluation:
        settings, entry = self._settings, self.listed[candidate.label]
        own: dict[str, Any] = {
            "model": entry.model,
            "temperature": candidate.temperature,
            "samples": samples,
            "out": str(self._out(candidate)),
            # Temporal sampling's estimate needs the checkpoints' samples to be independent.
            "seed": (settings.seed + entry.step) % 2**32,
        }
        if candidate not in self._complete:
            own["max_successes"] = settings.max_successes or _MAX_SUCCESSES
        # At other temperatures a model may ramble or repeat itself, whatever the limit.
        check_limit = self._check_limit and candidate.temperature == self._fixed[candidate.label]
        evaluation = self._evaluator.run(settings, self._problems, check_limit, further, not further, **own)
        if self._is_main:  # only now, so that a refused command changes nothing
            write_config(self._folder, grid.KIND, self._config)
        if self._evaluator.callbacks.should_stop:
            raise _Stopped
        return evaluation
