"""Search blend weights and temperatures for the highest pass@k that keeps the trained model's pass@1."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fgrpo.errors import InputError
from fgrpo.evaluation.evaluate import Evaluator
from fgrpo.evaluation.grid import evaluation_folder
from fgrpo.evaluation.problems import Problems
from fgrpo.evaluation.racing import Results, can_win, sampling_variance, stages
from fgrpo.evaluation.selection import best_for_each_k, mean_curve, nearest_first, reach
from fgrpo.evaluation.settings import EvalSettings
from fgrpo.evaluation.store import Evaluation, read_evaluation
from fgrpo.recovery.blends import Blends, weight_name
from fgrpo.recovery.settings import RecoverySettings
from fgrpo.storage.files import read_rows, write_rows

SEARCH_LOG = "search.jsonl"
_FIRST_STAGE = 500  # a candidate's samples over all problems, before it can be dropped
_FLOOR_SAMPLES = 32  # per problem, up to which the trained model keeps pace, since it sets the lowest pass@1
_SEARCH_SUCCESSES = 16  # close calls on pass@1 need more than the reported scores do
_ROUNDING = 1e-9

Trial = dict[str, Any]


class Point(NamedTuple):
    weight: float
    temperature: float


def search_points(options: RecoverySettings, fixed: float) -> list[Point]:
    """Return the trained model first. The earlier points, which win a tie, are nearer to it."""
    temperatures, weights = nearest_first(options.temperatures, fixed), sorted(options.weights, reverse=True)
    return list(dict.fromkeys([Point(1.0, fixed), *(Point(w, t) for w in weights for t in temperatures)]))


@dataclass
class BlendSearch:
    folder: Path
    options: RecoverySettings
    settings: EvalSettings  # of the trained model
    problems: Problems
    blends: Blends
    evaluator: Evaluator
    check_limit: bool = False  # of the trained model's first evaluation

    def __post_init__(self) -> None:
        self._points = search_points(self.options, self.settings.temperature)
        self._log = {
            Point(row["weight"], row["temperature"]): row for row in read_rows(self.folder / SEARCH_LOG)
        }

    def run(self) -> tuple[list[Trial], Trial]:
        """Return every trial, the trained model's first, and the best of them."""
        trials, best = self._try_all() if self.options.exhaustive or self.settings.exact else self._race()
        self._settle(self._points)
        return list(trials.values()), trials[best]

    def _try_all(self) -> tuple[dict[Point, Trial], Point]:
        floor = 0.0
        for point in self._points:
            trial = self._log.get(point)
            if not trial or (trial["pass_at_k"] is None and trial.get("pass_at_1_high", 1) >= floor):
                self._record(point, self._scores(point, self._evaluate(point, self.settings)))
            floor = self._floor(self._log[self._points[0]]["pass_at_1"])
            self._settle([point])
        trials = {point: self._log[point] for point in self._points}
        scores = {
            point: np.array([trial["pass_at_k"]])
            for point, trial in trials.items()
            if trial["pass_at_k"] is not None and trial["pass_at_1"] >= floor
        }
        return trials, best_for_each_k(scores)[0]

    def _race(self) -> tuple[dict[Point, Trial], Point]:
        """Double the samples of the candidates that can still win, until one is left or they have all."""
        trained, k, most = self._points[0], self.options.k, self.settings.samples
        sizes = stages(max(2, 2 ** math.ceil(math.log2(_FIRST_STAGE / self.problems.size))), most)
        found: dict[Point, Results] = {}
        due, samples = self._points, sizes[0]
        while True:
            for point in due:
                found[point] = self._results(point, samples)
            passes = {point: mean_curve(own, 1).item() for point, own in found.items()}
            floor, noise = self._floor(passes[trained]), sampling_variance(found[trained])
            allowed = [point for point in self._points if passes[point] >= floor]
            # A dropped candidate returns if the one that beat it turns out to have too low a pass@1.
            racing = [
                point
                for point in self._points
                if passes[point] + math.sqrt(noise + sampling_variance(found[point])) >= floor
                and can_win(found[point], [found[rival] for rival in allowed], k)
            ] or [trained]
            self._settle([point for point in self._points if point not in racing])
            least = min(reach(found[point]) for point in racing)
            if len(racing) == 1 or least == most:
                break
            last_weight, samples = due[-1].weight, next(size for size in sizes if size > least)
            due = [point for point in racing if reach(found[point]) == least]
            due += [trained] * (trained not in due and reach(found[trained]) < samples <= _FLOOR_SAMPLES)
            due.sort(key=lambda point: (point.weight != last_weight, -point.weight))  # that one is loaded
        finalists = [point for point in racing if point in allowed] or [trained]
        scores = {point: mean_curve(found[point], min(k, reach(found[point])))[-1:] for point in finalists}
        return {point: self._stage_scores(point, found[point]) for point in self._points}, best_for_each_k(
            scores
        )[0]

    def _results(self, point: Point, samples: int) -> Results:
        """A search that is continued sees its stored samples stage by stage, and so decides as it did."""
        if logged := self._log.get(point, {}).get("samples", 0) >= samples:
            evaluation = read_evaluation(self._out(point))
        else:
            changes = {
                "samples": samples,
                "max_successes": max(_SEARCH_SUCCESSES, self.settings.max_successes or 0),
            }
            evaluation = self._evaluate(point, self.settings.model_copy(update=changes))
        results = [b.on(b.tallies, samples) for b in evaluation.benchmarks.values() if b.tallies]
        self._require(point, results, samples)
        if not logged:
            self._record(point, self._stage_scores(point, results))
        return results

    def _evaluate(self, point: Point, settings: EvalSettings) -> Evaluation:
        check_limit = self.check_limit and point == self._points[0]
        own = {
            "model": self.blends.model(point.weight),
            "temperature": point.temperature,
            "out": str(self._out(point)),
        }
        return self.evaluator.run(settings, self.problems, check_limit, None, False, **own)

    def _scores(self, point: Point, evaluation: Evaluation) -> Trial:
        results = [benchmark for benchmark in evaluation.benchmarks.values() if benchmark.tallies]
        self._require(point, results, self.options.k)
        curve = mean_curve(results, self.options.k)
        return point._asdict() | {"pass_at_1": curve[0].item(), "pass_at_k": curve[-1].item()}

    def _stage_scores(self, point: Point, results: Results) -> Trial:
        curve, k = mean_curve(results, samples := reach(results)).tolist(), self.options.k
        scores = {"pass_at_1": curve[0], "pass_at_k": curve[k - 1] if k <= samples else None}
        return point._asdict() | scores | {"samples": samples, "pass_at_samples": curve[-1]}

    def _require(self, point: Point, results: Results, samples: int) -> None:
        if reach(results) < samples:
            raise InputError(
                f"Some samples in {self._out(point)} are missing. The same command requests them again."
            )

    def _floor(self, trained_pass_at_1: float) -> float:
        return trained_pass_at_1 - self.options.max_pass1_drop / 100 - _ROUNDING

    def _out(self, point: Point) -> Path:
        return evaluation_folder(self.folder / "search", weight_name(point.weight), point.temperature)

    def _record(self, point: Point, trial: Trial) -> None:
        self._log[point] = trial
        write_rows(self.folder / SEARCH_LOG, self._log.values())

    def _settle(self, points: list[Point]) -> None:
        for point in points:
            self.evaluator.settle(self._out(point), self.problems.size * self.settings.samples)
