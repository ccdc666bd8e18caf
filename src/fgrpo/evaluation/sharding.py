"""Divide an evaluation among the ranks of a distributed job. Each samples and grades its own shard."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain

from fgrpo.evaluation.requests import split_requests
from fgrpo.rollout.collector import Group, GroupRequest
from fgrpo.runtime.distributed import Distributed


def collect_sharded(
    collect: Callable[[Sequence[GroupRequest]], Iterator[list[Group]]],
    requests: Sequence[GroupRequest],
    batch_size: int,
    distributed: Distributed,
) -> Iterator[list[Group]]:
    """Yield every rank's groups for the main process's requests."""
    if distributed.world_size == 1:
        yield from collect(requests)
        return
    parts = split_requests(distributed.broadcast(requests), batch_size)
    batches = collect(parts[distributed.rank :: distributed.world_size])
    while True:
        # Each gather waits for the slowest rank, so it happens only after a full batch of samples.
        own: list[Group] = []
        for batch in batches:
            own += batch
            if sum(len(group.indices) for group in own) >= batch_size:
                break
        if not (gathered := list(chain.from_iterable(distributed.all_gather(own)))):
            return
        yield gathered
