"""An evaluation's work, shared out among a team: each process samples and grades its part."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from fgrpo.evaluation import store
from fgrpo.evaluation.settings import EvalSettings
from fgrpo.evaluation.work import Delivery, Order
from fgrpo.sampling.completion import attempt
from fgrpo.sampling.settings import DEFAULT_NEW_TOKENS
from fgrpo.team import Team
from fgrpo.verifiers.verifier import Verifier


@dataclass
class Rows:
    samples: list[dict[str, Any]] = field(default_factory=list)
    failures: list[dict[str, Any]] = field(default_factory=list)

    @property
    def count(self) -> int:
        return len(self.samples) + sum(row["samples"] for row in self.failures)


def graded(settings: EvalSettings, orders: Sequence[Order], verifier: Verifier, team: Team) -> Iterator[Rows]:
    """The whole team's rows, for the leader's orders. The first come once the model has loaded."""
    if team.size == 1:
        yield from (_rows(batch, verifier) for batch in _deliveries(settings, orders))
        return
    size = settings.sampling_batch_size
    parts = [part for order in team.from_leader(orders) for part in order.parts(size)]
    batches = _deliveries(settings, parts[team.rank :: team.size])
    while True:
        # All wait for the slowest at each meeting, so they meet only after a batch's worth.
        mine: list[Delivery] = []
        for batch in batches:
            mine += batch
            if sum(len(delivery.order.indices) for delivery in mine) >= size:
                break
        everyone = team.gather(_rows(mine, verifier))
        if not any(rows.count for rows in everyone):
            return
        samples, failures = zip(*((rows.samples, rows.failures) for rows in everyone), strict=True)
        yield Rows([*chain(*samples)], [*chain(*failures)])


def failure_row(order: Order, error: str) -> dict[str, Any]:
    return {
        "benchmark": order.benchmark,
        "problem_id": order.problem.id,
        "samples": len(order.missing.indices),
        "error": error,
    }


def _deliveries(settings: EvalSettings, orders: Sequence[Order]) -> Iterator[list[Delivery]]:
    if not any(order.missing.indices for order in orders):
        return iter(())
    # Imported here, so that sampling from a server never loads torch.
    if settings.endpoint:
        from fgrpo.evaluation.from_server import deliveries
    else:
        from fgrpo.evaluation.from_model import deliveries
    return deliveries(settings, orders, settings.max_new_tokens or DEFAULT_NEW_TOKENS)


def _rows(batch: Sequence[Delivery], verifier: Verifier) -> Rows:
    sampled = [delivery for delivery in batch if not delivery.error]
    attempts = [
        [attempt(d.order.problem, c, d.rendered, d.order.benchmark) for c in d.completions] for d in sampled
    ]
    samples = [
        store.sample_row(delivery.order.benchmark, delivery.order.problem, *sample)
        for delivery, verdicts in zip(sampled, verifier.grade_or_stop(attempts), strict=True)
        for sample in zip(delivery.order.indices, delivery.completions, verdicts, strict=True)
    ]
    return Rows(samples, [failure_row(d.order, d.error) for d in batch if d.error])
