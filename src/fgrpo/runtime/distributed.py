"""The processes that `torchrun` or `accelerate launch` started for one job."""

import atexit
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

from fgrpo.errors import FgrpoError, InputError, describe_error

T = TypeVar("T")
_TIMEOUT = timedelta(hours=6)  # one process may sample for a long time while the others wait
_owns_process_group = False  # the group outlives one call, because torch can initialize it only once


@dataclass(frozen=True)
class Distributed:
    """This process's rank, and collective operations that every rank must call in the same order.

    With a world size of 1, they return at once and torch is never imported.
    """

    rank: int = 0
    world_size: int = 1

    @property
    def is_main(self) -> bool:
        """Only the main process writes files and reports."""
        return self.rank == 0

    def all_gather(self, value: T) -> list[T]:
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        with _collectives() as dist:
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: T) -> T:
        """Return the main process's value on every rank."""
        return self.all_gather(value if self.is_main else None)[0]  # type: ignore[return-value]

    def all_reduce(self, tensors: Iterable[Any]) -> None:
        """Replace each tensor with its sum over the ranks."""
        if self.world_size > 1:
            with _collectives() as dist:
                for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
                    work.wait()

    def broadcast_tensors(self, tensors: Iterable[Any]) -> None:
        if self.world_size > 1:
            with _collectives() as dist:
                for tensor in tensors:
                    dist.broadcast(tensor, 0)

    def balanced_shard(self, costs: Sequence[int]) -> list[bool]:
        """Mark this rank's items. Each item, the costliest first, goes to the rank with the least work."""
        loads, chosen = [0] * self.world_size, [False] * len(costs)
        for item in sorted(range(len(costs)), key=lambda item: -costs[item]):
            rank = loads.index(min(loads))
            loads[rank] += costs[item]
            chosen[item] = rank == self.rank
        return chosen


SINGLE_PROCESS = Distributed()


def distributed_from_env() -> Distributed:
    """Read the rank and world size from the launcher's environment variables."""
    size = int(os.environ.get("WORLD_SIZE") or 1)
    return Distributed(int(os.environ["RANK"]), size) if size > 1 and "RANK" in os.environ else SINGLE_PROCESS


@contextmanager
def init_distributed(device: str) -> Iterator[Distributed]:
    """Join the launched job. Inside another library's process group, such as TRL's, work as one process."""
    global _owns_process_group
    distributed = distributed_from_env()
    if distributed.world_size > 1 and not _owns_process_group:
        import torch

        with _collectives() as dist:
            if dist.is_initialized():
                distributed = SINGLE_PROCESS
            elif ":" in device:
                raise InputError(f"device is {device}, but each process needs its own. Use auto or cuda.")
            else:
                cuda = device != "cpu" and torch.cuda.is_available()
                dist.init_process_group("cpu:gloo,cuda:nccl" if cuda else "gloo", timeout=_TIMEOUT)
                _owns_process_group = True
    if distributed.world_size == 1:
        yield distributed
        return
    if not distributed.is_main:
        logging.getLogger("fgrpo").setLevel(logging.ERROR)  # the main process logs the same messages
    # After an error the group is not destroyed, because NCCL would wait for ranks that are waiting for us.
    atexit.unregister(_destroy_process_group)
    yield distributed
    atexit.register(_destroy_process_group)


def _destroy_process_group() -> None:
    with _collectives() as dist:
        if dist.is_initialized():
            dist.destroy_process_group()


@contextmanager
def _collectives() -> Iterator[Any]:
    """Yield `torch.distributed`, and turn its errors into a message."""
    from torch import OutOfMemoryError, distributed  # imported late: sampling from a server needs no torch

    try:
        yield distributed
    except (OutOfMemoryError, InputError):
        raise
    except (RuntimeError, ValueError) as error:
        raise FgrpoError(
            f"Another process of the job has died, or cannot be reached. {describe_error(error)}"
        ) from None
