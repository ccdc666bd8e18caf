"""Recognise a collapse or an exploited verifier in a run's metrics, as it trains and in its report.

The tests count a group as one trial, since its rollouts share a problem. That errs towards silence.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import product
from statistics import fmean
from typing import Any, NamedTuple

from scipy.stats import hypergeom

Row = Mapping[str, Any]

_RECENT, _EARLIER = (2, 3, 4, 6, 8, 12, 16, 24, 32), (1, 2, 8, 32, 128)  # the steps that are compared
# Every step is tested, so a fall with no other symptom must be very unlikely by chance.
_P_ALONE, _P_WITH_SYMPTOM, _P_EXPLOIT = 1e-5, 1e-2, 1e-3
_LEAST_GROUPS, _LEAST_GAIN, _LEAST_RISE, _LONGER = 12, 0.05, 0.3, 2.5


class Collapse(NamedTuple):
    step: int  # the first whose rollouts were bad
    message: str

    @property
    def last_good_step(self) -> int:
        """A step samples with the weights of the step before."""
        return max(0, self.step - 2)


class _Window(NamedTuple):
    rows: Sequence[Row]
    group_size: int
    suffix: str = ""  # of one source's metrics

    def mean(self, name: str) -> float:
        return fmean(row.get(name + self.suffix, 0) for row in self.rows)

    @property
    def groups(self) -> int:
        return max(1, round(self.mean("rollouts") * len(self.rows) / self.group_size))

    def p_above(self, other: "_Window", name: str) -> float:
        """Fisher's exact test, of whether this window's share is higher than the other's."""
        own, others = (round(window.mean(name) * window.groups) for window in (self, other))
        return float(hypergeom.sf(own - 1, self.groups + other.groups, own + others, self.groups))


def find_collapse(rows: Sequence[Row], config: Row) -> Collapse | None:
    """Return how the success rate has fallen below a quarter of what it was, if it has by the last row."""
    rows, found = rows[-_RECENT[-1] - _EARLIER[-1] :], []
    rates = [row["success_rate"] for row in rows]
    for length, span in product([length for length in _RECENT if length < len(rows)], _EARLIER):
        rate, now = fmean(rates[-length - span : -length]), fmean(rates[-length:])
        if not (now < rate / 4 and rates[-length] < rate / 2):
            continue
        before = _Window(rows[-length - span : -length], config["group_size"])
        after = before._replace(rows=rows[-length:])
        if after.mean("verifier_failures") + after.mean("unscored") > after.mean("rollouts") / 2:
            continue
        limit = 0 if config.get("skip_solved") else _P_ALONE  # that setting lowers the rate by design
        if now < rate / 10 and after.groups >= _LEAST_GROUPS and _symptom(before, after):
            # A few early successes prove little, but a model that changes at a stroke and stays so does.
            last = before._replace(rows=before.rows[-1:])
            abrupt = all(_symptom(last, after._replace(rows=[row])) for row in after.rows)
            limit = math.inf if abrupt and not now and last.groups >= 4 else _P_WITH_SYMPTOM
        if (p := before.p_above(after, "success_rate")) < limit:
            found.append((p, length, before, after))
    if not found:
        return None
    _, length, before, after = min(found, key=lambda item: item[:2])
    rate, first = before.mean("success_rate"), len(rows) - length
    while first > 1 and rows[first - 1]["success_rate"] < rate / 2:
        first -= 1
    before = before._replace(rows=rows[max(0, first - len(before.rows)) : first])
    symptom = _symptom(before, after)
    return Collapse(
        rows[first]["step"],
        f"Training has collapsed. At step {rows[first]['step']} the success rate fell from "
        f"{before.mean('success_rate'):.0%} to {after.mean('success_rate'):.0%}"
        f"{f', and {symptom}' if symptom else ''}. {_cause(before, after, config)}",
    )


def first_collapse(rows: Sequence[Row], config: Row) -> Collapse | None:
    """Return the collapse that a run ended in, however long it went on afterwards."""
    rates = [row["success_rate"] for row in rows]
    level = fmean(rates[-8:])
    for end in range(3, len(rows) + 1):
        near = fmean(rates[end - 2 : end]) <= 2 * level + 0.05
        if near and (found := find_collapse(rows[:end], config)):
            earlier = [row["success_rate"] for row in rows if row["step"] < found.step]
            if level < fmean(earlier[-8:]) / 2:  # otherwise it has recovered
                return found
    return None


def _symptom(before: _Window, after: _Window) -> str | None:
    if after.mean("truncated") > max(0.9, before.mean("truncated") + 0.5):
        return f"{after.mean('truncated'):.0%} of the completions are cut off"
    for name, title, unit in (("entropy", "entropy", "nats"), ("length_mean", "mean length", "tokens")):
        old, new = before.mean(name), after.mean(name)
        if max(old, new) > 4 * min(old, new):
            return f"the {title} went from {old:.3g} to {new:.3g} {unit}"
    return None


def _cause(before: _Window, after: _Window, config: Row) -> str:
    if after.mean("reward") > before.mean("reward"):
        return "The reward rose meanwhile, so a shaping reward probably outweighs the verifier."
    if config.get("entropy_coef") and after.mean("entropy") > 2 * before.mean("entropy"):
        return f"The likely cause is too high an entropy_coef: it is {config['entropy_coef']:g}."
    stale = " A lower max_staleness may help too." * bool(config.get("max_staleness"))
    return (
        f"The likely cause is too high a learning rate: lr is {config['lr']:g}. Try a tenth of that.{stale}"
    )


def find_exploits(rows: Sequence[Row], config: Row) -> dict[str, str]:
    """Return a warning for each source whose success rate rose together with a sign of reward hacking."""
    names = {key.partition("/")[2] for row in rows[-32:] for key in row if key.startswith("success_rate/")}
    warnings = {}
    for source in sorted(names) or [""]:
        suffix = f"/{source}" * bool(source)
        own = [row for row in rows if "success_rate" + suffix in row]
        if len(own) < 4:
            continue
        end = _Window(own[-min(32, max(3, len(own) // 4)) :], config["group_size"], suffix)
        for span in (span for span in _EARLIER[:-1] if span <= len(own) - len(end.rows)):
            start = end._replace(rows=own[:span])
            first, last = start.mean("success_rate"), end.mean("success_rate")
            if last >= first + _LEAST_GAIN and (signs := _signs(start, end)):
                warnings[source] = (
                    f"The model may be exploiting the verifier{f' of {source}' * bool(source)}. The success "
                    f"rate rose from {first:.0%} to {last:.0%}, while {' and '.join(signs)}. "
                    "Read its correct completions in rollouts.jsonl before you trust any score."
                )
    return warnings


def _signs(start: _Window, end: _Window) -> list[str]:
    shares = {
        "truncated": "the share of completions that are cut off",
        "identical": "the share that gives different problems one and the same answer",
    }
    signs = [
        f"{title} rose from {start.mean(name):.0%} to {end.mean(name):.0%}"
        for name, title in shares.items()
        if end.mean(name) >= start.mean(name) + _LEAST_RISE and end.p_above(start, name) < _P_EXPLOIT
    ]
    shortest = min(row.get("length_mean" + end.suffix, 0) for row in end.rows)
    if start.groups >= 8 and shortest > _LONGER * start.mean("length_mean") > 0:
        first, last = start.mean("length_mean"), end.mean("length_mean")
        signs.append(f"the mean length rose from {first:.0f} to {last:.0f} tokens")
    return signs
