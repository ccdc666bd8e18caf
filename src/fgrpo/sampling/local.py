"""Sample completions from a local policy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from fgrpo.errors import FgrpoError
from fgrpo.policy.decoding import start_decoding
from fgrpo.policy.policy import Policy
from fgrpo.policy.scoring import entropies
from fgrpo.sampling.completion import Completion, before_stop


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
        batches: list[list[tuple[int, int]]] = [[]]
        for owner, request in enumerate(requests):
            # Splitting a group would compute its prompt twice, so only one that fits no batch is split.
            if len(batches[-1]) + len(request.indices) > self.batch_size >= len(request.indices):
                batches.append([])
            for index in request.indices:
                if len(batches[-1]) == self.batch_size:
                    batches.append([])
                batches[-1].append((owner, index))

        groups: list[list[Completion]] = [[] for _ in requests]
        # One autocast scope for the whole loop, so that weights are cast once.
        with torch.no_grad(), self.policy.autocast():
            for rows in filter(None, batches):
                for (owner, _), completion in zip(rows, self._decode(requests, rows), strict=True):
                    groups[owner].append(completion)
        return groups

    def _decode(self, requests: Sequence[Request], rows: list[tuple[int, int]]) -> list[Completion]:
        device, limit = self.policy.device, self.max_new_tokens
        places = {owner: place for place, owner in enumerate(dict.fromkeys(owner for owner, _ in rows))}
        decoder = start_decoding(self.policy, [requests[owner].prompt for owner in places])
        streams = [np.random.default_rng([*requests[owner].stream, index]) for owner, index in rows]
        draws = torch.from_numpy(np.stack([stream.random(limit) for stream in streams])).to(device)
        stop_tokens = torch.tensor(self.policy.stop_tokens, device=device)
        reach = max((len(text.encode()) for text in self.stop), default=0)  # a token holds at least a byte

        tokens = torch.full((len(rows), limit), -1, device=device)
        totals = torch.zeros(len(rows), 2, device=device)  # log-probability and entropy
        alive = torch.arange(len(rows), device=device)
        # Each live rollout's row in the decoder. Rollouts share one for as long as their tokens agree.
        nodes = torch.tensor([places[owner] for owner, _ in rows], device=device)
        for position in range(limit):
            logprobs = self._distribution(decoder.logits.float())
            width, vocabulary = logprobs.shape
            chosen = _draw(logprobs, nodes, draws[alive, position])
            tokens[alive, position] = chosen
            totals[alive] += torch.stack([logprobs[nodes, chosen], entropies(logprobs)[nodes]], 1)
            ended = torch.isin(chosen, stop_tokens)
            if self.stop:
                ended |= self._at_stop_string(tokens[alive, max(0, position - reach) : position + 1])
            going = (~ended).nonzero()[:, 0]
            if len(going) == 0 or position == limit - 1:
                break
            alive = alive[going]
            branches, nodes = (nodes * vocabulary + chosen)[going].unique(return_inverse=True)
            parents = branches // vocabulary
            if not parents.equal(torch.arange(width, device=device)):
                decoder.select(parents)
            decoder.advance(branches % vocabulary)

        if totals.isnan().any():
            raise FgrpoError("The model's logits are not finite. If training made them so, lower lr.")
        kept = [row[row >= 0].tolist() for row in tokens.cpu().numpy()]
        return [self._completion(row, *sums) for row, sums in zip(kept, totals.tolist(), strict=True)]

    def _distribution(self, logits: Tensor) -> Tensor:
        top_k = 1 if self.temperature == 0 else self.top_k
        logits = logits / (self.temperature or 1)
        if top_k:
            logits = TopKLogitsWarper(top_k)(None, logits)
        if self.top_p < 1:
            logits = TopPLogitsWarper(self.top_p)(None, logits)
        return logits.log_softmax(-1)

    def _at_stop_string(self, tails: Tensor) -> Tensor:
        texts = [self._text(tail) for tail in tails.tolist()]
        return torch.tensor([any(stop in text for stop in self.stop) for text in texts], device=tails.device)

    def _completion(self, tokens: list[int], logprob: float, entropy: float) -> Completion:
        stopped = tokens[-1] in self.policy.stop_tokens
        whole = self._text(tokens[:-1] if stopped else tokens)
        text = before_stop(whole, self.stop)
        return Completion(text, stopped or text != whole, tokens, logprob, entropy)

    def _text(self, tokens: list[int]) -> str:
        # Special tokens stay in the text: in some tokenizers </think> is one.
        return self.policy.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)


def _draw(logprobs: Tensor, nodes: Tensor, uniforms: Tensor) -> Tensor:
    """Invert each rollout's distribution, row `nodes` of `logprobs`, at its own uniform number."""
    # In float32 the running sum would swallow rare tokens, which are what this project is about.
    cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64).index_select(0, nodes)
    chosen = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
    return chosen[:, 0].clamp(max=logprobs.shape[1] - 1)
