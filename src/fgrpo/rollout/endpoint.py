"""A sampler for any OpenAI-compatible server. It returns text without tokens, so it cannot train."""

import queue
import threading
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Any

from fgrpo.errors import FgrpoError, InputError
from fgrpo.rollout.openai_client import CompletionClient, RequestFailed
from fgrpo.rollout.rollout import Rollout
from fgrpo.rollout.sampler import Request, Response, request_seed

_MAX_FAILURES_IN_A_ROW = 20  # after which the server counts as down
_SUSPICIOUS_REPEATS = 8  # identical samples, with no two different ones for any prompt


class EndpointSampler:
    """Keeps `concurrency` HTTP requests in flight, and yields a response for each."""

    def __init__(self, client: CompletionClient, concurrency: int, greedy: bool) -> None:
        self._client, self._concurrency, self._greedy = client, concurrency, greedy

    def prefetch(self, requests: Sequence[Request]) -> None:
        """Only training prefetches."""

    def sleep(self) -> None:
        """Only training puts a sampler to sleep."""

    def sync(self, policy: Any, version: int) -> None:
        raise FgrpoError("An OpenAI-compatible server cannot receive new weights, so it can only evaluate.")

    def generate(self, requests: Sequence[Request]) -> Iterator[Response]:
        """Samples are held back until they, or a probe, show that the server does not decode greedily."""
        responses = self._responses(requests)
        if not self._greedy and any(len(request.indices) > 1 for request in requests):
            held: list[Response] = []
            texts: dict[int, list[str]] = defaultdict(list)
            first, ended = len(requests), False
            try:
                for response in responses:
                    held.append(response)
                    texts[response.request] += [rollout.text for rollout in response.rollouts]
                    if len(set(texts[response.request])) > 1 or _repeats(texts) >= _SUSPICIOUS_REPEATS:
                        break
                else:
                    ended = True
            except FgrpoError:  # the server went down, and what it sent is kept
                yield from held
                raise
            same = all(len(set(found)) <= 1 for found in texts.values())
            if same and _repeats(texts) >= _SUSPICIOUS_REPEATS and self._client.always_greedy():
                raise InputError(
                    "The server gives the same text every time, so it ignores the temperature, and pass@k "
                    "would equal pass@1. Turn sampling on in the server, or pass --temperature 0."
                )
            yield from held
            if ended:  # before the caller saw any response, and so before it could request more
                responses = self._responses(requests, first)
        yield from responses

    def _responses(self, requests: Sequence[Request], queued: int = 0) -> Iterator[Response]:
        waiting: deque[tuple[int, Sequence[int]]] = deque()
        results: queue.SimpleQueue[tuple[int, Sequence[int], list[Rollout | str] | Exception]] = (
            queue.SimpleQueue()
        )
        in_flight = failures = 0

        def send(position: int, indices: Sequence[int]) -> None:
            request = requests[position]
            # Each HTTP request has its own seed, or a seeded server would answer all of a prompt's alike.
            seed = request_seed(request, indices[0])
            try:
                found = self._client.sample(request.prompt, len(indices), seed, request.max_new_tokens)
                results.put((position, indices, found))
            except Exception as error:  # raised again in the main thread
                results.put((position, indices, error))

        while waiting or in_flight or queued < len(requests):
            waiting.extend(
                (position, requests[position].indices) for position in range(queued, len(requests))
            )
            queued = len(requests)
            while waiting and in_flight < self._concurrency:
                (position, indices), size = waiting.popleft(), self._client.max_samples
                if indices[size:]:
                    waiting.appendleft((position, indices[size:]))
                # Unlike a thread pool, daemon threads do not delay Ctrl-C until their responses arrive.
                threading.Thread(target=send, args=(position, indices[:size]), daemon=True).start()
                in_flight += 1
            position, indices, result = results.get()
            in_flight -= 1
            if isinstance(result, RequestFailed):
                failures += not result.permanent
                yield Response(position, indices, [], str(result))
                if failures == _MAX_FAILURES_IN_A_ROW:
                    raise FgrpoError(
                        f"{failures} requests in a row failed. Run the same command again to continue. "
                        f"The last error was: {result}"
                    )
            elif isinstance(result, Exception):
                raise result
            else:
                failures = 0
                if rest := indices[len(result) :]:
                    waiting.appendleft((position, rest))
                pairs = list(zip(indices, result, strict=False))
                rollouts = {index: found for index, found in pairs if isinstance(found, Rollout)}
                yield from (Response(position, [i], [], why) for i, why in pairs if isinstance(why, str))
                if rollouts:
                    yield Response(position, list(rollouts), list(rollouts.values()))


def _repeats(texts: dict[int, list[str]]) -> int:
    return sum(len(found[1:]) for found in texts.values())
