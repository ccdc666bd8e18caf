"""`--max-drop`: whether a model is shown to have fallen further below the first than the user allows."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from fgrpo.errors import InputError
from fgrpo.evaluation.sections import Compared

Check = dict[str, Any]


def check_drops(
    compared: Compared, limits: Sequence[tuple[int, float]], skip: Collection[str] = ()
) -> list[Check]:
    """Check each model but the first and those to `skip`, on each benchmark and suite.

    A model that cannot be checked is an error, so that it never passes unseen.
    """
    if limits and len(compared.models) < 2:
        raise InputError("max_drop compares models with the first, so it needs at least two evaluations.")
    checks = []
    for label in [label for label in list(compared.models)[1:] if label not in skip] if limits else ():
        for section in compared.sections:
            if not {label, compared.base} & set(section.summaries):
                continue
            if not (found := section.comparisons.get(label)):
                why = section.obstacles.get(label, "they do not share its problems")
                raise InputError(
                    f"max_drop cannot compare {label} with {compared.base} on {section.name}: {why}."
                )
            for k, points in limits:
                change, largest = found.difference, len(found.difference.value)
                if k > largest and compared.models[label].run and label not in _newest(compared):
                    continue  # an earlier checkpoint that the search dropped
                if k > largest:
                    raise InputError(
                        f"max_drop needs pass@{k}, but {label} and {compared.base} are compared on "
                        f"{section.name} only up to k = {largest}. Evaluate both with --samples {k}."
                    )
                value, low, high = (float(part[k - 1]) for part in (change.value, change.low, change.high))
                limit = -points / 100
                checks.append(
                    {
                        "benchmark": section.name,
                        "model": label,
                        "k": k,
                        "max_drop": points,
                        "result": "failed" if high < limit else "passed" if low >= limit else "inconclusive",
                        "change": value,
                        "interval": [low, high],
                        "problems": found.problems,
                    }
                )
    return checks


def describe_check(check: Mapping[str, Any]) -> str:
    value, low, high = (100 * share for share in (check["change"], *check["interval"]))
    points = check["max_drop"]
    needed = points + high - value
    meaning = {
        "failed": f"That shows a drop of more than {points:g}.",
        "passed": f"That rules out a drop of more than {points:g}.",
        "inconclusive": f"That neither shows nor rules out a drop of more than {points:g}: these "
        f"{check['problems']:,} problems could not have shown one unless it measured about {needed:.0f} "
        f"or more.",
    }
    return (
        f"Gate {check['result']}: on {check['benchmark']}, the pass@{check['k']} of {check['model']} "
        f"changed by "
        f"{value:+.1f} [{low:+.1f}, {high:+.1f}] points. {meaning[check['result']]}"
    )


def _newest(compared: Compared) -> set[str]:
    return set({model.run: label for label, model in compared.models.items()}.values())
