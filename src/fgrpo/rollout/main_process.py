"""Share one sampler among the ranks of a distributed job."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch

from fgrpo.rollout.sampler import Request, Response, Sampler
from fgrpo.runtime.distributed import Distributed


@dataclass(frozen=True)
class MainProcessSampler:
    """Every rank calls each method, and only the main process talks to the server."""

    sampler: Sampler | None  # None on the other ranks
    distributed: Distributed
    shares_gpu: bool  # if so, each rank first frees its cached GPU memory for the server

    def generate(self, requests: Sequence[Request]) -> Iterator[Response]:
        shards = self._gather(requests)
        responses = self.sampler.generate([*chain.from_iterable(shards)]) if self.sampler else iter(())
        if self.distributed.world_size > 1:
            responses = iter(self.distributed.broadcast(list(responses)))
        first = sum(map(len, shards[: self.distributed.rank]))
        for response in responses:
            if 0 <= response.request - first < len(requests):
                yield response._replace(request=response.request - first)

    def prefetch(self, requests: Sequence[Request]) -> None:
        if self.sampler:
            self.sampler.prefetch(requests)

    def sync(self, policy: Any, version: int) -> None:
        self._gather(())
        if self.sampler:
            self.sampler.sync(policy, version)

    def _gather(self, requests: Sequence[Request]) -> list[Sequence[Request]]:
        if self.shares_gpu:
            torch.cuda.empty_cache()
        return self.distributed.all_gather(requests)
