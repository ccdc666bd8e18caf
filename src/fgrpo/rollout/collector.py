"""Turn problems into graded groups of rollouts, for training, held-out evaluation and `fgrpo eval`."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import accumulate, groupby
from typing import NamedTuple

from fgrpo.data.problem import Problem
from fgrpo.errors import FgrpoError
from fgrpo.model.conversation import Prompt
from fgrpo.rollout.rollout import Rollout
from fgrpo.rollout.sampler import Request, Sampler
from fgrpo.rollout.stopping import EarlyStopping
from fgrpo.rollout.tools.turns import Episode, Turns, as_group
from fgrpo.runtime.distributed import SINGLE_PROCESS, Distributed
from fgrpo.verifiers.extraction.reply import opens_thinking
from fgrpo.verifiers.shaping import ShapedVerifier
from fgrpo.verifiers.verdict import Verdict
from fgrpo.verifiers.verifier import PendingVerdicts, Verifier

_EPISODES_AT_ONCE = 1024  # in a stream. Rollouts of several turns end together, and are stored only then.


class GroupRequest(NamedTuple):
    """A request for rollouts of one problem."""

    problem: Problem
    indices: Sequence[int]
    seed: tuple[int, ...]
    source: str = ""  # the data's name, which a verifier in verl's signature receives
    max_successes: int | None = None  # sampling stops at this many correct rollouts, or with the indices
    known: Mapping[int, bool] | None = None  # with that, whether each rollout from earlier work is correct
    may_follow: int = 0  # as in a sampler's `Request`


@dataclass(frozen=True)
class Group:
    """One prompt with its rollouts and their verdicts."""

    problem: Problem
    prompt: Prompt
    rollouts: list[Rollout]
    verdicts: list[Verdict]
    indices: Sequence[int] = ()  # of the rollouts, among those that were requested
    source: str = ""
    error: str | None = None  # if set, the sampler failed for these indices and there are no rollouts
    likely_left: int = 0  # an estimate of the rollouts that its request will still get, if it may stop early

    @property
    def scored(self) -> int:
        return sum(verdict.scored for verdict in self.verdicts)

    @property
    def successes(self) -> int:
        return sum(bool(verdict.correct) for verdict in self.verdicts)

    @property
    def mixed(self) -> bool:
        """Whether the group has both correct and wrong rollouts."""
        return 0 < self.successes < self.scored


@dataclass(frozen=True)
class RolloutCollector:
    """Renders each problem's prompt, samples rollouts and has the verifier grade them."""

    render: Callable[[Problem], Prompt]
    sampler: Sampler
    verifier: Verifier | ShapedVerifier
    distributed: Distributed = SINGLE_PROCESS
    turns: Turns | None = None  # with tools or an environment
    max_new_tokens: int = 0  # for problems with no limit of their own, if it is below the sampler's

    def collect(self, requests: Sequence[GroupRequest], step: int = 0) -> list[Group]:
        """Return a whole group for each request. Each rank samples a shard, and all ranks get every group.

        A rollout's random numbers come from its request, so they do not depend on which rank samples it.
        """
        rank, world_size = self.distributed.rank, self.distributed.world_size
        own = requests[rank::world_size]
        if any(request.max_successes for request in requests):
            graded = list(self._stream(own, step, self.distributed))
        else:
            # No verdict is awaited until sampling has ended, so the verifier runs alongside it.
            submitted = list(self._submit(own, step, self.distributed))
            graded = [(place, replace(group, verdicts=verdicts())) for place, group, verdicts in submitted]
        parts: dict[int, list[Group]] = {}
        for position, group in sorted(graded, key=lambda item: item[0]):
            parts.setdefault(position, []).append(group)
        shards = self.distributed.all_gather([_merge(groups) for groups in parts.values()])
        return [shards[number % world_size][number // world_size] for number in range(len(requests))]

    def prefetch(self, requests: Sequence[GroupRequest]) -> None:
        """Tell the sampler what will be collected next, so that it can work while the trainer does."""
        if self.turns and self.turns.toolbox.has_environment:
            return  # the prompts depend on `reset`
        self.sampler.prefetch(list(map(self._for_sampler, requests)))

    def _for_sampler(self, request: GroupRequest) -> Request:
        limit = request.problem.limit(self.max_new_tokens) or None
        return Request(self.render(request.problem), request.indices, request.seed, limit, request.may_follow)

    def stream(self, requests: Sequence[GroupRequest], step: int = 0) -> Iterator[tuple[int, Group]]:
        """Yield each graded response with its request's position, as it ends. Other ranks take no part."""
        return self._stream(requests, step, SINGLE_PROCESS, _EPISODES_AT_ONCE)

    def _stream(
        self,
        requests: Sequence[GroupRequest],
        step: int,
        distributed: Distributed,
        episodes: float = math.inf,
    ) -> Iterator[tuple[int, Group]]:
        """A problem that may stop early joins the queue again as soon as its own batch is graded."""
        rules = {
            position: EarlyStopping(request.indices, request.max_successes, request.known or {})
            for position, request in enumerate(requests)
            if request.max_successes
        }
        queue: list[GroupRequest] = []
        owners: list[int] = []

        def enqueue(position: int) -> None:
            request, rule = requests[position], rules.get(position)
            if indices := rule.next_batch() if rule else request.indices:
                queue.append(request._replace(indices=indices, may_follow=rule.may_follow if rule else 0))
                owners.append(position)

        waiting: deque[tuple[int, Group, PendingVerdicts]] = deque()

        def graded(keep: int) -> Iterator[tuple[int, Group]]:
            while waiting and (not keep or sum(len(item[1].indices) for item in waiting) > keep):
                position, group, pending = waiting.popleft()
                verdicts = pending()
                if rule := rules.get(position):
                    rule.observe(group.indices, [bool(verdict.correct) for verdict in verdicts])
                    enqueue(position)
                yield position, replace(group, verdicts=verdicts, likely_left=rule.likely_left if rule else 0)

        for position in range(len(requests)):
            enqueue(position)
        while any(distributed.all_gather(bool(queue))):
            for place, group, pending in self._submit(queue, step, distributed, episodes):
                waiting.append((owners[place], group, pending))
                # Sampling runs ahead of an asynchronous verifier, or that would get only one group at a time.
                yield from graded(keep=self.verifier.concurrency)
            queue, owners = [], []
            yield from graded(keep=0)

    def _submit(
        self,
        requests: Sequence[GroupRequest],
        step: int,
        distributed: Distributed,
        episodes: float = math.inf,
    ) -> Iterator[tuple[int, Group, PendingVerdicts]]:
        """As with a sampler, the caller may append to `requests` when it gets a group."""
        if not self.turns:
            yield from self._submit_completions(requests, step)
            return
        start = 0
        while any(distributed.all_gather(start < len(requests))):
            sizes = accumulate(len(request.indices) for request in requests[start:])
            part = requests[start : start + max(1, sum(size <= episodes for size in sizes))]
            for position, group, verdicts in self._submit_episodes(self.turns, part, step, distributed):
                yield start + position, group, verdicts
            start += len(part)

    def _submit_completions(
        self, requests: Sequence[GroupRequest], step: int
    ) -> Iterator[tuple[int, Group, PendingVerdicts]]:
        wanted: list[Request] = []

        def render_new() -> None:
            wanted.extend(map(self._for_sampler, requests[len(wanted) :]))

        render_new()
        for position, indices, rollouts, error in self.sampler.generate(wanted):
            request, prompt = requests[position], wanted[position].prompt
            context = {"thinking": opens_thinking(prompt.text), "source": request.source, "step": step}
            attempts = [
                request.problem.attempt(r.text, r.finished, tokens=r.tokens, **context) for r in rollouts
            ]
            group = Group(request.problem, prompt, rollouts, [], indices, request.source, error)
            yield position, group, self.verifier.submit(attempts)
            render_new()

    def _submit_episodes(
        self, turns: Turns, requests: Sequence[GroupRequest], step: int, distributed: Distributed
    ) -> Iterator[tuple[int, Group, PendingVerdicts]]:
        groups = [[Episode(r.problem, index, r.seed) for index in r.indices] for r in requests]
        places = {id(episode): position for position, episodes in enumerate(groups) for episode in episodes}
        waiting: list[list[PendingVerdicts]] = [[] for _ in groups]
        started: list[PendingVerdicts] = []
        for batch in turns.batches([episode for episodes in groups for episode in episodes], distributed):
            for wait in started:  # a verifier may look at the environments, which are about to be reset
                wait()
            turns.play(batch, self.sampler, distributed)
            started = []
            for position, played in groupby(batch, lambda episode: places[id(episode)]):
                request = requests[position]
                attempts = [e.attempt(source=request.source, step=step) for e in played]
                started.append(cache(self.verifier.submit(attempts)))
                waiting[position].append(started[-1])
        for position, (request, episodes) in enumerate(zip(requests, groups, strict=True)):
            prompt, rollouts = as_group(episodes)
            group = Group(request.problem, prompt, rollouts, [], request.indices, request.source)
            yield position, group, partial(_joined, waiting[position])


def _joined(parts: Sequence[PendingVerdicts]) -> list[Verdict]:
    return [verdict for wait in parts for verdict in wait()]


def _merge(parts: Sequence[Group]) -> Group:
    """Join the responses to one request, in the order of their indices."""
    if failed := next((part.error for part in parts if part.error), None):
        raise FgrpoError(f"Sampling failed for problem {parts[0].problem.id}: {failed}")
    rows = sorted(
        (row for part in parts for row in zip(part.indices, part.rollouts, part.verdicts, strict=True)),
        key=lambda row: row[0],
    )
    indices, rollouts, verdicts = map(list, zip(*rows, strict=True))
    return replace(parts[0], rollouts=rollouts, verdicts=verdicts, indices=indices)
