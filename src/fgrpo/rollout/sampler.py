"""The interface between the rollout collector and whatever generates completions."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from fgrpo.model.conversation import Prompt
from fgrpo.rollout.rollout import Rollout


class Request(NamedTuple):
    prompt: Prompt
    indices: Sequence[int]  # one rollout is sampled for each
    seed: tuple[int, ...]  # together with its index, this seeds a rollout's own random numbers


class Response(NamedTuple):
    """The rollouts for some or all of a request's indices, or the reason why they failed."""

    request: int  # its position in the list of requests
    indices: Sequence[int]
    rollouts: list[Rollout]
    error: str | None = None


class Sampler(Protocol):
    def generate(self, requests: Sequence[Request]) -> Iterator[Response]:
        """Yield responses as they end, in any order, until each index of each request has been answered."""

    def sync(self, policy: Any, version: int) -> None:
        """Sample with the weights of this `Policy` from now on, and mark the rollouts with `version`."""


def before_stop(text: str, stops: Sequence[str]) -> str:
    """Return the text up to the first stop string."""
    return text[: min((text.find(stop) for stop in stops if stop in text), default=len(text))]
