"""The most that a command may sample, which it says before it begins."""

import logging
from collections.abc import Iterable
from typing import Any, NamedTuple

log = logging.getLogger(__name__)


class Item(NamedTuple):
    what: str
    samples: int
    max_new_tokens: int


def announce(items: Iterable[Item], savings: str = "", dry_run: bool = False) -> dict[str, Any]:
    """Return the budget as JSON values. It is logged too, unless a dry run's caller will print it."""
    parts = [item._asdict() for item in items if item.samples]
    budget = {
        "samples": sum(part["samples"] for part in parts),
        "tokens": sum(part["samples"] * part["max_new_tokens"] for part in parts),
        "parts": parts,
        "savings": savings,
    }
    if not dry_run:
        log.info("%s", describe(budget))
    return budget


def describe(budget: dict[str, Any]) -> str:
    if not budget["samples"]:
        return "This draws no samples."
    lines = [f"This may draw up to {budget['samples']:,} samples and {budget['tokens']:,} tokens in all:"]
    lines += [
        f"  {part['samples']:,} of up to {part['max_new_tokens']:,} tokens for {part['what']}"
        for part in budget["parts"]
    ]
    return "\n".join(filter(None, [*lines, budget["savings"]]))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
