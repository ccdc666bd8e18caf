"""The sampler that decodes with a model in this process, and its scheduler."""

import logging
import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import TopKLogitsWarper, TopPLogitsWarper

from fgrpo.errors import Diverged, explain_out_of_memory
from fgrpo.model.decoding import Decoder, new_decoder
from fgrpo.model.kernels import decoding_forwards, patched_forwards
from fgrpo.model.policy import Policy
from fgrpo.rollout.rollout import Rollout
from fgrpo.rollout.sampler import Request, Response, decode_rollout, decode_text

log = logging.getLogger(__name__)
_BLOCK = 128  # tokens
_WAITING_TOKENS = 64  # for each slot, of the prompts that keep their cache while they wait for more rollouts


class SequenceId(NamedTuple):
    request: int
    position: int  # among the request's rollouts
    seed: tuple[int, ...]
    limit: int


class FinishedSequence(NamedTuple):
    id: SequenceId
    tokens: list[int]
    logprobs: list[float]
    entropy: float


class Queue:
    """The sequences that have not started. `requests` may grow, with more rollouts of earlier prompts."""

    def __init__(self, requests: Sequence[Request], limit: int, waiting_tokens: int) -> None:
        self._requests, self._limit, self._waiting_tokens = requests, limit, waiting_tokens
        self._first, self._again = deque[int](), deque[int]()
        self._sequences: deque[SequenceId] = deque()
        self._counted: dict[int, tuple[int, ...]] = {}
        self._seen = 0
        self.returning = Counter[tuple[int, ...]]()  # unanswered requests, of prompts that may get several

    def take(self, count: int) -> list[SequenceId]:
        self._read_new()
        while len(self._sequences) < count and (self._first or self._again):
            # New prompts go first while memory allows, so that no hard one is left to finish alone.
            held = sum(len(self._counted[number]) for number in self._again) if self._first else math.inf
            request = self._requests[
                number := (self._again if held > self._waiting_tokens else self._first).popleft()
            ]
            self._sequences.extend(
                SequenceId(number, position, (*request.seed, index), request.max_new_tokens or self._limit)
                for position, index in enumerate(request.indices)
            )
        return [self._sequences.popleft() for _ in range(min(count, len(self._sequences)))]

    def answered(self, number: int) -> None:
        """Call it once the caller has had the response, and so the chance to request more."""
        self._read_new()
        if prompt := self._counted.pop(number, None):
            self.returning[prompt] -= 1
            if not self.returning[prompt]:
                del self.returning[prompt]

    def _read_new(self) -> None:
        for number, request in enumerate(self._requests[self._seen :], self._seen):
            prompt = tuple(request.prompt.tokens) if request.may_follow or self.returning else ()
            (self._again if prompt in self.returning else self._first).append(number)
            if request.may_follow or prompt in self.returning:
                self._counted[number] = prompt
                self.returning[prompt] += 1
        self._seen = len(self._requests)


class Scheduler:
    """Gives each running sequence a slot. Sequences share a decoder row for as long as their tokens agree."""

    def __init__(self, size: int, limit: int) -> None:
        self._ids: dict[int, SequenceId] = {}
        self._tokens = np.empty((size, limit), np.int64)
        self._logprobs = np.empty((size, limit))
        self._uniforms = np.empty((size, limit))
        self._lengths = np.zeros(size, np.int64)
        self._limits = np.zeros(size, np.int64)
        self._entropies = np.zeros(size)
        self.slots = np.empty(0, np.int64)  # each running sequence's index in the arrays above
        self.rows = np.empty(0, np.int64)  # each running sequence's row in the decoder

    @property
    def free_slots(self) -> int:
        return len(self._lengths) - len(self.slots)

    def add(self, sequences: Sequence[SequenceId]) -> list[int]:
        """Start the sequences, and return the requests whose prompts must become the decoder's next rows."""
        slots = np.setdiff1d(np.arange(len(self._lengths)), self.slots)[: len(sequences)]
        for slot, sequence in zip(slots.tolist(), sequences, strict=True):
            self._ids[slot], self._limits[slot] = sequence, sequence.limit
            np.random.default_rng(sequence.seed).random(out=self._uniforms[slot])
        self._lengths[slots] = self._entropies[slots] = 0
        requests, rows = np.unique([sequence.request for sequence in sequences], return_inverse=True)
        self.slots = np.concatenate([self.slots, slots])
        self.rows = np.concatenate([self.rows, rows + self.rows.max(initial=-1) + 1])
        return requests.tolist()

    def uniforms(self) -> np.ndarray:
        """Return the random number that chooses each running sequence's next token."""
        return self._uniforms[self.slots, self._lengths[self.slots]]

    def append(self, tokens: np.ndarray, logprobs: np.ndarray, entropies: np.ndarray) -> np.ndarray:
        """Append a token to each running sequence, and return which of them have reached the limit."""
        lengths = self._lengths[self.slots]
        self._tokens[self.slots, lengths] = tokens
        self._logprobs[self.slots, lengths] = logprobs
        self._entropies[self.slots] += entropies
        self._lengths[self.slots] = lengths + 1
        return lengths + 1 == self._limits[self.slots]

    def tokens(self, slot: int) -> np.ndarray:
        return self._tokens[slot, : self._lengths[slot]]

    def finish(self, ended: np.ndarray) -> list[FinishedSequence]:
        """Free the slots of the sequences that have ended, and return those sequences."""
        freed = self.slots[ended].tolist()
        self.slots, self.rows = self.slots[~ended], self.rows[~ended]
        return [
            FinishedSequence(
                self._ids[slot],
                self.tokens(slot).tolist(),
                self._logprobs[slot, : self._lengths[slot]].tolist(),
                float(self._entropies[slot]),
            )
            for slot in freed
        ]

    def next_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """For each of the decoder's next rows, return the row that it continues and its new token.

        A row keeps its position if it can, so that its keys and values need not be copied.
        """
        newest = self._tokens[self.slots, self._lengths[self.slots] - 1]
        branches, chosen = np.unique(self.rows << 32 | newest, return_inverse=True)
        parents = branches >> 32
        stays = (parents < len(parents)) & (np.diff(parents, prepend=-1) > 0)
        vacant = np.ones(len(parents), bool)
        vacant[parents[stays]] = False
        positions = parents.copy()
        positions[~stays] = np.flatnonzero(vacant)
        self.rows, order = positions[chosen], positions.argsort()
        return parents[order], branches[order] & 0xFFFFFFFF


@dataclass
class LocalSampler:
    """Yields one response for each request, as soon as the last of its rollouts has ended."""

    policy: Policy
    max_new_tokens: int
    temperature: float = 1.0
    batch_size: int = 64
    top_k: int | None = None
    top_p: float = 1.0
    stop: Sequence[str] = ()
    policy_version: int = 0

    def __post_init__(self) -> None:
        if not self.policy.caches:
            log.warning(
                "This model's KV cache fails our check, so it decodes without one, which is far slower: "
                "every new token recomputes its whole sequence. --engine vllm avoids that."
            )

    def prefetch(self, requests: Sequence[Request]) -> None:
        """The trainer's own model cannot sample while it trains."""

    def sleep(self) -> None:
        """It holds no memory between calls."""

    def sync(self, policy: Policy, version: int) -> None:
        self.policy, self.policy_version = policy, version

    def generate(self, requests: Sequence[Request]) -> Iterator[Response]:
        with explain_out_of_memory("sampling", "Lower sampling_batch_size or max_new_tokens."):
            yield from self._generate(requests)

    def _generate(self, requests: Sequence[Request]) -> Iterator[Response]:
        size = min(self.batch_size, sum(len(request.indices) + request.may_follow for request in requests))
        if size == 0:
            return
        scheduler, forwards = Scheduler(size, self.max_new_tokens), decoding_forwards(self.policy, size)
        queue = Queue(requests, self.max_new_tokens, size * _WAITING_TOKENS)
        decoder = new_decoder(self.policy, size, self.max_new_tokens, queue.returning)
        groups: dict[int, dict[int, Rollout]] = defaultdict(dict)

        def decode_until_a_group_ends() -> list[int]:
            complete: list[int] = []
            while not complete:
                # A short row costs as much attention as the longest, so new rows are added in bulk.
                refill = scheduler.free_slots >= (size / 2 if decoder.refills else size)
                if refill and (new := queue.take(scheduler.free_slots)):
                    decoder.add([requests[number].prompt.tokens for number in scheduler.add(new)])
                if scheduler.free_slots == size:
                    break
                for sequence in self._step(scheduler, decoder):
                    number = sequence.id.request
                    groups[number][sequence.id.position] = self._rollout(sequence)
                    if len(groups[number]) == len(requests[number].indices):
                        complete.append(number)
            return complete

        while True:
            # These contexts are left before each yield, so that they do not apply to the caller's code.
            with self.policy.inference_mode(), patched_forwards(self.policy, forwards):
                complete = decode_until_a_group_ends()
            if not complete:
                return
            for number in complete:
                rollouts = [rollout for _, rollout in sorted(groups.pop(number).items())]
                yield Response(number, requests[number].indices, rollouts)
                queue.answered(number)

    def _step(self, scheduler: Scheduler, decoder: Decoder) -> list[FinishedSequence]:
        """Sample one token for each running sequence, and return the sequences that ended."""
        logprobs = self._distribution(decoder.logits.float())
        rows, uniforms = map(self.policy.tensor, (scheduler.rows, scheduler.uniforms()))
        drawn = _draw(logprobs, rows, uniforms).cpu().numpy()  # the step's only wait for the device
        if np.isnan(drawn).any():
            raise Diverged("The model's logits are not finite. If training made them so, lower lr.")
        tokens = drawn[:, 0].astype(np.int64)
        ended = scheduler.append(tokens, drawn[:, 1], drawn[:, 2])
        ended |= (tokens[:, None] == self.policy.stop_tokens).any(1)
        if self.stop:
            ended |= [self._at_stop_string(scheduler.tokens(slot)) for slot in scheduler.slots.tolist()]
        finished = scheduler.finish(ended)
        parents, tokens = scheduler.next_rows()
        decoder.select(parents)
        if len(parents):
            decoder.advance(tokens)
        return finished

    def _distribution(self, logits: Tensor) -> Tensor:
        top_k = 1 if self.temperature == 0 else self.top_k
        if self.temperature not in (0, 1):
            logits = logits / self.temperature
        if top_k:
            logits = TopKLogitsWarper(top_k)(None, logits)
        if self.top_p < 1:
            logits = TopPLogitsWarper(self.top_p)(None, logits)
        return logits.log_softmax(-1)

    def _at_stop_string(self, tokens: np.ndarray) -> bool:
        longest = max(len(stop.encode()) for stop in self.stop)  # a token holds at least a byte
        text = decode_text(self.policy.tokenizer, tokens[-longest - 1 :].tolist())
        return any(stop in text for stop in self.stop)

    def _rollout(self, sequence: FinishedSequence) -> Rollout:
        _, tokens, logprobs, entropy = sequence
        policy = self.policy
        return decode_rollout(
            policy.tokenizer, policy.stop_tokens, self.stop, tokens, logprobs, self.policy_version, entropy
        )


def _draw(logprobs: Tensor, rows: Tensor, uniforms: Tensor) -> Tensor:
    """Sample by inverting the CDF at each rollout's uniform number, first over blocks and then within one.

    Returns `[rollouts, 3]`: the token, its log-probability, and the row's entropy.
    """
    probs, vocabulary = logprobs.exp(), logprobs.shape[1]
    size = min(_BLOCK, vocabulary)
    blocks = (pad(probs, (0, -vocabulary % size)) if vocabulary % size else probs).unflatten(1, (-1, size))
    block, within = _invert(blocks.sum(2)[rows], uniforms)
    chosen = (block * size + _invert(blocks[rows, block], within)[0]).clamp(max=vocabulary - 1)
    entropies = -probs.mul_(logprobs).nansum(-1)  # a token that is ruled out gives 0 * -inf
    return torch.stack([part.double() for part in (chosen, logprobs[rows, chosen], entropies[rows])], 1)


def _invert(masses: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, return the item that the uniform number selects and its fractional position in it."""
    # In float32, the cumulative sum would round away rare tokens, which could then never be sampled.
    ends = masses.cumsum(1, dtype=torch.float64)
    point = uniforms[:, None] * ends[:, -1:]
    item = torch.searchsorted(ends, point, right=True).clamp(max=masses.shape[1] - 1)
    within = 1 - (ends.gather(1, item) - point) / masses.gather(1, item)
    return item[:, 0], within[:, 0].clamp(0, 1 - 1e-15)
