"""How much probability each correct solution kept, for problems whose solutions are all known."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

RARE_IN_PROMPT = 0.1  # a solution is rare if it starts with less than this share of its prompt's correct mass
RARE_OVERALL = 0.01  # the paper's share of correct rollouts, by highest NLL per token


def retention(
    start: Sequence[Mapping[str, Any]], end: Sequence[Mapping[str, Any]], ids: Collection[str] | None = None
) -> dict[str, float]:
    """Compare the problem rows of two evaluations. The result is empty unless both list the solutions."""
    ended = {row["problem_id"]: row.get("solutions") for row in end}
    table = [
        (number, before["tokens"], before["logprob"], after["logprob"])
        for number, row in enumerate(start)
        if ids is None or row["problem_id"] in ids
        for before, after in zip(row.get("solutions", ()), ended.get(row["problem_id"]) or (), strict=False)
    ]
    if not table:
        return {}
    numbers, tokens, first, last = np.array(table).T
    problem = np.unique(numbers, return_inverse=True)[1]
    totals = np.full(problem.max() + 1, -np.inf)
    np.logaddexp.at(totals, problem, first)
    within = np.exp(first - totals[problem])  # each solution's share of its problem's correct mass

    # With infinitely many rollouts, each solution would be sampled in proportion to its probability.
    rarest_first = np.argsort(first / tokens, kind="stable")
    shares = np.exp(first - np.logaddexp.reduce(totals))[rarest_first]
    weights = np.diff(np.minimum(shares.cumsum(), RARE_OVERALL), prepend=0)
    result = {
        "retained_mass": (within * np.exp(np.minimum(last - first, 0))).sum() / len(totals),
        "rare_nll_rise": np.average(((first - last) / tokens)[rarest_first], weights=weights),
    }
    if (rare := within < RARE_IN_PROMPT).any():
        result["rare_mass"] = np.exp(last[rare]).sum() / len(totals)
        result["rare_retained"] = np.average(np.exp(np.minimum(last - first, 0)), weights=within * rare)
    return {name: float(value) for name, value in result.items()}
