"""Which samples an evaluation asks for, and how they are drawn and stored."""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from fgrpo.data.problem import Problem
from fgrpo.evaluation import store
from fgrpo.rollout.collector import Group, GroupRequest, RolloutCollector
from fgrpo.rollout.settings import SeedPurpose
from fgrpo.rollout.stopping import EarlyStopping
from fgrpo.runtime.distributed import Distributed
from fgrpo.storage.files import append_rows, scan_rows, truncate, write_rows
from fgrpo.storage.folders import write_config

Batches = Iterator[list[Group]]
Row = Mapping[str, Any]


def sample_request(
    source: str,
    problem: Problem,
    samples: int,
    seed: int,
    max_successes: int | None = None,
    stored: Mapping[int, bool] | None = None,
) -> GroupRequest:
    """The seed depends on the problem itself, so its samples do not depend on what else is evaluated.

    `stored` says which of the samples that it has already are correct.
    """
    own_seed = seed, SeedPurpose.EVALUATION, zlib.crc32(ascii(problem.key).encode())
    known = {index: correct for index, correct in (stored or {}).items() if index < samples}
    indices = [index for index in range(samples) if index not in known]
    if max_successes and not EarlyStopping(indices, max_successes, known).next_batch():
        indices = []
    return GroupRequest(problem, indices, own_seed, source, max_successes, known if max_successes else None)


def split_requests(requests: Sequence[GroupRequest], size: int) -> list[GroupRequest]:
    """Split the requests so that none has more than `size` indices, unless it may stop early."""
    return [
        request._replace(indices=request.indices[start : start + step])
        for request in requests
        if (step := len(request.indices) if request.max_successes else size)
        for start in range(0, len(request.indices), step)
    ]


def stream(collector: RolloutCollector, requests: Sequence[GroupRequest]) -> Batches:
    """Yield graded groups as they end."""
    return ([group] for _, group in collector.stream(requests))


def sharded(
    draw: Callable[[Sequence[GroupRequest]], Batches],
    requests: Sequence[GroupRequest],
    batch_size: int,
    distributed: Distributed,
) -> Batches:
    """Have each rank draw its share of the main process's requests, and yield the groups of all."""
    if distributed.world_size == 1:
        yield from draw(requests)
        return
    parts = split_requests(distributed.broadcast(requests), batch_size)
    batches = draw(parts[distributed.rank :: distributed.world_size])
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


def record(
    folder: Path,
    config: Row,
    problem_rows: Sequence[Row],
    batches: Batches | None = None,
    failures: Sequence[Row] = (),
    watch: Callable[[Sequence[Group], store.SampleCounter], bool] | None = None,
) -> store.Evaluation:
    """Store an evaluation, after any samples that the folder holds. An exact one has no `batches`.

    `watch` sees each batch once it is stored, and returns True to stop.
    """
    first = next(batches, []) if batches else []  # nothing is written before this has passed the checks
    write_config(folder, store.KIND, config)
    write_rows(folder / store.PROBLEMS, problem_rows)
    counter = store.SampleCounter(problem_rows, config)
    if batches:
        whole_rows = 0
        for span, row in scan_rows(folder / store.SAMPLES):
            counter.add_sample(row)
            whole_rows = span.stop
        truncate(folder / store.SAMPLES, whole_rows)
        write_rows(folder / store.FAILURES, failures)
        counter.add_failures(failures)
        for batch in filter(None, chain([first], batches)):
            _append(folder, batch, counter)
            if watch and watch(batch, counter):
                break
    return store.Evaluation(folder, config, counter.benchmarks())


def _append(folder: Path, groups: Sequence[Group], counter: store.SampleCounter) -> None:
    failures = [store.failure_row(g.source, g.problem, g.indices, g.error) for g in groups if g.error]
    samples = [row for group in groups for row in store.sample_rows(group.source, group)]
    append_rows(folder / store.FAILURES, failures)
    append_rows(folder / store.SAMPLES, samples)
    counter.add_failures(failures)
    for row in samples:
        counter.add_sample(row)
