"""The interface between the rollout collector and whatever generates completions."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from fgrpo.model.conversation import Prompt
from fgrpo.rollout.rollout import FinishReason, Rollout


class Request(NamedTuple):
    prompt: Prompt
    indices: Sequence[int]  # one rollout is sampled for each
    seed: tuple[int, ...]  # together with its index, this seeds a rollout's own random numbers
    max_new_tokens: int | None = None  # if lower than the sampler's, as in a later turn
    may_follow: int = 0  # how many more rollouts of this prompt the caller may go on to request


class Response(NamedTuple):
    """The rollouts for some or all of a request's indices, or the reason why they failed."""

    request: int  # its position in the list of requests
    indices: Sequence[int]
    rollouts: list[Rollout]
    error: str | None = None


class Sampler(Protocol):
    def generate(self, requests: Sequence[Request]) -> Iterator[Response]:
        """Yield responses as they end, in any order, until each index of each request has been answered.

        The caller may append to `requests` when it gets a response. The new ones join those in progress.
        """

    def prefetch(self, requests: Sequence[Request]) -> None:
        """Receive the requests that `generate` will probably get next. A sampler may start on them now."""

    def sleep(self) -> None:
        """An update follows, and then `sync`. A sampler on the trainer's card may give its memory back."""

    def sync(self, policy: Any, version: int) -> None:
        """Sample with the weights of this `Policy` from now on, and mark the rollouts with `version`."""


def request_seed(request: Request, first_index: int) -> int:
    """Return the seed for a server. It stays well below 2^31, because servers add each choice's index."""
    return int(np.random.default_rng([*request.seed, first_index]).integers(2**30))


def decode_rollout(
    tokenizer: Any,
    stop_tokens: Sequence[int],
    stops: Sequence[str],
    tokens: list[int],
    logprobs: list[float],
    version: int,
    entropy: float,
) -> Rollout:
    """Make a rollout of sampled tokens. Its text leaves out the stop token or stop string."""
    stopped = tokens[-1] in stop_tokens
    whole = decode_text(tokenizer, tokens[:-1] if stopped else tokens)
    text = before_stop(whole, stops)
    reason: FinishReason = "stop" if stopped or text != whole else "length"
    return Rollout(text, reason, tokens, logprobs, [True] * len(tokens), version, entropy)


def decode_text(tokenizer: Any, tokens: list[int]) -> str:
    # Special tokens stay in the text: in some tokenizers </think> is one.
    return tokenizer.decode(tokens, clean_up_tokenization_spaces=False)


def before_stop(text: str, stops: Sequence[str]) -> str:
    """Return the text up to the first stop string."""
    return text[: min((text.find(stop) for stop in stops if stop in text), default=len(text))]
