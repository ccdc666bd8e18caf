"""Which samples an evaluation asks the collector for, and in what batches."""

import zlib
from collections.abc import Collection, Iterator, Sequence

from fgrpo.data.problem import Problem
from fgrpo.rollout.collector import Group, GroupRequest, RolloutCollector
from fgrpo.rollout.settings import SeedPurpose

_BATCHES_PER_WAVE = 16


def sample_request(
    benchmark: str, problem: Problem, indices: Sequence[int], stored: Collection[int], seed: int
) -> GroupRequest:
    """The seed depends on the problem itself, so its samples do not depend on what else is evaluated."""
    own_seed = seed, SeedPurpose.EVALUATION, zlib.crc32(ascii(problem.key).encode())
    return GroupRequest(problem, indices, own_seed, benchmark, frozenset(stored))


def missing(request: GroupRequest) -> list[int]:
    """Return the request's indices that are not stored yet."""
    return [index for index in request.indices if index not in request.skip]


def split_requests(requests: Sequence[GroupRequest], size: int) -> list[GroupRequest]:
    """Split the requests so that none has more than `size` indices."""
    return [
        request._replace(indices=request.indices[start : start + size])
        for request in requests
        for start in range(0, len(request.indices), size)
    ]


def collect_missing(collector: RolloutCollector, requests: Sequence[GroupRequest]) -> Iterator[list[Group]]:
    """Sample only what is missing, and yield it as it arrives."""
    needed = [request._replace(indices=missing(request)) for request in requests if missing(request)]
    return ([group] for _, group in collector.stream(needed))


def collect_in_waves(
    collector: RolloutCollector, requests: Sequence[GroupRequest], batch_size: int
) -> Iterator[list[Group]]:
    """Sample so that an interrupted evaluation ends with the same file as an uninterrupted one.

    Rounding depends on what is decoded together. The requests are therefore cut into fixed waves, and a wave
    that was interrupted is sampled again in full.
    """
    waves: list[list[GroupRequest]] = [[]]
    count = 0
    for request in split_requests(requests, batch_size):
        if count >= _BATCHES_PER_WAVE * batch_size:
            waves.append([])
            count = 0
        waves[-1].append(request)
        count += len(request.indices)
    for wave in waves:
        if any(map(missing, wave)):
            yield from _in_order(collector.stream(wave))


def _in_order(groups: Iterator[tuple[int, Group]]) -> Iterator[list[Group]]:
    """Hold each group back until those requested before it have been yielded."""
    ready, due = {}, 0
    for position, group in groups:
        ready[position] = group
        batch = []
        while due in ready:
            batch.append(ready.pop(due))
            due += 1
        yield [group for group in batch if group.indices]
