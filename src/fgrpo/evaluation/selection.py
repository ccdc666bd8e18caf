"""Choose a temperature or a checkpoint for each k on some problems, and score the choice on the others."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fgrpo.analysis.statistics import mean_interval
from fgrpo.errors import InputError
from fgrpo.evaluation.store import Benchmark

Option = TypeVar("Option")


class Split(NamedTuple):
    """The keys of one benchmark's problems."""

    validation: list[str]
    reported: list[str]


class Candidate(NamedTuple):
    label: str
    temperature: float


@dataclass(frozen=True)
class Selection:
    chosen: list[Candidate]  # for k = 1, 2, 3...
    curves: list[np.ndarray]  # for each benchmark, `[reported problems, k]` under that k's choice

    def as_json(self) -> dict[str, Any]:
        choices = {str(k): chosen for k, chosen in enumerate(self.chosen, 1)}
        return mean_interval(self.curves).as_json("pass_at_k") | {
            "model": {k: chosen.label for k, chosen in choices.items()},
            "temperature": {k: chosen.temperature for k, chosen in choices.items()},
        }


def split_keys(keys: Collection[str], validation: int | None) -> Split:
    """Set aside `validation` problems, by default a quarter. Keys are hashes, so order plays no part."""
    count = -(-len(keys) // 4) if validation is None else validation
    if count >= len(keys):
        raise InputError(f"validation is {count}, which leaves none of the {len(keys)} held-out problems.")
    return Split(sorted(keys)[:count], sorted(keys)[count:])


def nearest_first(temperatures: Collection[float], fixed: float) -> list[float]:
    return sorted({*temperatures}, key=lambda temperature: (abs(temperature - fixed), temperature))


def best_for_each_k(scores: Mapping[Option, np.ndarray]) -> list[Option]:
    """Return the option with the highest score at each k. A tie goes to the earlier option."""
    options = list(scores)
    return [options[place] for place in np.round(list(scores.values()), 9).argmax(0)]


def mean_curve(
    benchmarks: Sequence[Benchmark], largest: int, keys: Sequence[Sequence[str]] = ()
) -> np.ndarray:
    """Return pass@k up to `largest`, weighting each benchmark or seed equally, on all or these problems."""
    pairs = zip(benchmarks, keys or [list(benchmark.tallies) for benchmark in benchmarks], strict=True)
    return np.mean([benchmark.curves(largest, own).mean(0) for benchmark, own in pairs], 0)


def reach(benchmarks: Sequence[Benchmark]) -> int:
    """Return the largest k that all of them have."""
    return min(benchmark.largest_k for benchmark in benchmarks)


def padded_curve(
    benchmarks: Sequence[Benchmark], largest: int, keys: Sequence[Sequence[str]] = ()
) -> np.ndarray:
    """Return `mean_curve`, with a score that cannot win at each k that the samples do not reach."""
    own = min(largest, reach(benchmarks))
    return np.pad(mean_curve(benchmarks, own, keys), (0, largest - own), constant_values=-1)


def choose(
    candidates: Mapping[Option, Sequence[Benchmark]], splits: Sequence[Split], largest: int
) -> list[Option]:
    """Return the best candidate on the validation problems for k = 1, 2, 3..., of those that reach that k."""
    keys = [split.validation for split in splits]
    return best_for_each_k(
        {option: padded_curve(found, largest, keys) for option, found in candidates.items()}
    )


def select(
    candidates: Mapping[Candidate, Sequence[Benchmark]], splits: Sequence[Split], largest: int
) -> Selection:
    """Choose for each k, and score the choice on the reported problems."""
    chosen = choose(candidates, splits, largest)
    curves = [np.empty((len(split.reported), largest)) for split in splits]
    for candidate in set(chosen):
        ks = np.flatnonzero([candidate == other for other in chosen])
        for curve, benchmark, split in zip(curves, candidates[candidate], splits, strict=True):
            curve[:, ks] = benchmark.curves(ks[-1] + 1, split.reported)[:, ks]
    return Selection(chosen, curves)
