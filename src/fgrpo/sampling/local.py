"""Sample completions from a local policy."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import TopKLogitsWarper, TopPLogitsWarper

from fgrpo.errors import Diverged, needing_memory
from fgrpo.policy.decoding import Decoder, new_decoder
from fgrpo.policy.linears import prepacked, standing_in
from fgrpo.policy.policy import Policy
from fgrpo.sampling.completion import Completion, before_stop
from fgrpo.sampling.flight import Flight, Rollout

_BLOCK = 128  # tokens


class Request(NamedTuple):
    prompt: Sequence[int]
    indices: Sequence[int]  # which of its rollouts
    stream: tuple[int, ...]  # with its index, the seed of each rollout's own random numbers


@dataclass(frozen=True)
class LocalSampler:
    policy: Policy
    max_new_tokens: int
    temperature: float = 1.0
    batch_size: int = 64
    top_k: int | None = None
    top_p: float = 1.0
    stop: Sequence[str] = ()

    def sample(self, requests: Sequence[Request]) -> list[list[Completion]]:
        groups = dict(self.stream(requests))
        return [groups[number] for number in range(len(requests))]

    def stream(self, requests: Sequence[Request]) -> Iterator[tuple[int, list[Completion]]]:
        """Each request's number and completions, as soon as the last of them ends."""
        with needing_memory("sampling", "Lower sampling_batch_size or max_new_tokens."):
            yield from self._stream(requests)

    def _stream(self, requests: Sequence[Request]) -> Iterator[tuple[int, list[Completion]]]:
        waiting = (
            Rollout(number, place, (*request.stream, index))
            for number, request in enumerate(requests)
            for place, index in enumerate(request.indices)
        )
        size = min(self.batch_size, sum(len(request.indices) for request in requests))
        if size == 0:
            return
        flight, linears = Flight(size, self.max_new_tokens), prepacked(self.policy, size)
        decoder = new_decoder(self.policy, size, self.max_new_tokens)
        groups: dict[int, dict[int, Completion]] = defaultdict(dict)

        def until_a_group_ends() -> list[int]:
            whole: list[int] = []
            while not whole:
                # A short row attends as slowly as the longest, so new ones come in bulk.
                refill = flight.room >= (size / 2 if decoder.refills else size)
                if refill and (boarding := list(islice(waiting, flight.room))):
                    decoder.add([requests[number].prompt for number in flight.board(boarding)])
                if flight.room == size:
                    break
                for (number, place, _), tokens, totals in self._step(flight, decoder):
                    groups[number][place] = self._completion(tokens, *totals)
                    if len(groups[number]) == len(requests[number].indices):
                        whole.append(number)
            return whole

        while True:
            # Entered anew each time, so that none of it reaches the caller.
            with self.policy.inferring(), standing_in(linears):
                whole = until_a_group_ends()
            if not whole:
                return
            for number in whole:
                yield number, [completion for _, completion in sorted(groups.pop(number).items())]

    def _step(self, flight: Flight, decoder: Decoder) -> list[tuple[Rollout, list[int], list[float]]]:
        """Give each rollout a token, and return those that ended."""
        logprobs = self._distribution(decoder.logits.float())
        # The one wait for the device.
        drawn = _draw(logprobs, *map(self.policy.tensor, (flight.rows, flight.uniforms()))).cpu().numpy()
        if np.isnan(drawn).any():
            raise Diverged("The model's logits are not finite. If training made them so, lower lr.")
        tokens = drawn[:, 0].astype(np.int64)
        ended = flight.record(tokens, drawn[:, 1:]) | (tokens[:, None] == self.policy.stop_tokens).any(1)
        if self.stop:
            ended |= [self._at_stop_string(flight.tokens(seat)) for seat in flight.seats.tolist()]
        landed = flight.land(ended)
        rows, tokens = flight.branch()
        decoder.select(rows)
        if len(rows):
            decoder.advance(tokens)
        return landed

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
        reach = max(len(stop.encode()) for stop in self.stop)  # a token holds at least a byte
        text = self._text(tokens[-reach - 1 :].tolist())
        return any(stop in text for stop in self.stop)

    def _completion(self, tokens: list[int], logprob: float, entropy: float) -> Completion:
        stopped = tokens[-1] in self.policy.stop_tokens
        whole = self._text(tokens[:-1] if stopped else tokens)
        text = before_stop(whole, self.stop)
        return Completion(text, stopped or text != whole, tokens, logprob, entropy)

    def _text(self, tokens: list[int]) -> str:
        # Special tokens stay in the text: in some tokenizers </think> is one.
        return self.policy.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)


def _draw(logprobs: Tensor, rows: Tensor, uniforms: Tensor) -> Tensor:
    """Invert each rollout's row of `logprobs` at its own uniform number: first a block, then a token in it.

    Returns `[rollouts, 3]`: the token, its log-probability, and the row's entropy.
    """
    chances, vocabulary = logprobs.exp(), logprobs.shape[1]
    size = min(_BLOCK, vocabulary)
    blocks = (pad(chances, (0, -vocabulary % size)) if vocabulary % size else chances).unflatten(
        1, (-1, size)
    )
    block, within = _invert(blocks.sum(2)[rows], uniforms)
    chosen = (block * size + _invert(blocks[rows, block], within)[0]).clamp(max=vocabulary - 1)
    entropies = -chances.mul_(logprobs).nansum(-1)  # a token that is ruled out gives 0 * -inf
    return torch.stack([part.double() for part in (chosen, logprobs[rows, chosen], entropies[rows])], 1)


def _invert(masses: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """In each row, the item on which the number falls, and how far into that item."""
    # In float32 the running sum would swallow rare tokens, which are what this project is about.
    ends = masses.cumsum(1, dtype=torch.float64)
    point = uniforms[:, None] * ends[:, -1:]
    item = torch.searchsorted(ends, point, right=True).clamp(max=masses.shape[1] - 1)
    within = 1 - (ends.gather(1, item) - point) / masses.gather(1, item)
    return item[:, 0], within[:, 0].clamp(0, 1 - 1e-15)
