"""The sampler that exchanges token ids with a vLLM server, and sends it new weights."""

import queue
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fgrpo.errors import FgrpoError, InputError
from fgrpo.model.policy import Policy
from fgrpo.model.saving import save_for_serving
from fgrpo.rollout.mismatch import check_gap, default_max_gap, logprob_gap
from fgrpo.rollout.rollout import Rollout
from fgrpo.rollout.sampler import Request, Response, Sampler, decode_rollout, request_seed
from fgrpo.rollout.vllm.server import Server
from fgrpo.rollout.vllm.weights import SyncCheck, file_checksums, staging_folder
from fgrpo.runtime.distributed import Distributed
from fgrpo.storage.files import discard

_PROBE_SAMPLES, _PROBE_TOKENS = 8, 8


class _Started(NamedTuple):
    reply: Future[Any]
    version: int


@dataclass
class VLLMSampler:
    """Yields one response for each request."""

    server: Server
    tokenizer: Any
    stop_tokens: Sequence[int]
    weights_folder: Path  # the server reads new weights from here
    max_new_tokens: int
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    stop: Sequence[str] = ()
    max_staleness: int = 0
    sleep_mode: bool = False  # the server gives its GPU memory back during each update
    max_logprob_gap: float | None = None
    policy_version: int = 0
    _prefetched: dict[tuple[Any, ...], _Started] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._client, self._model = self.server.client, self.server.model
        self._asleep, self._keeps_weights, self._sync_check = False, True, SyncCheck()
        self._last_prompt: Sequence[int] = ()

    def generate(self, requests: Sequence[Request]) -> Iterator[Response]:
        if not requests:
            return
        self._last_prompt = requests[-1].prompt.tokens
        ended: queue.SimpleQueue[tuple[int, _Started]] = queue.SimpleQueue()
        sent = answered = 0
        while answered < len(requests):
            for position in range(sent, len(requests)):
                started = self._prefetched_or_new(requests[position])
                started.reply.add_done_callback(partial(_put, ended, position, started.version))
            sent = len(requests)
            position, (reply, version) = self._next(ended)
            request, answered = requests[position], answered + 1
            limit = request.max_new_tokens or self.max_new_tokens
            rollouts = self._rollouts(reply.result(), len(request.indices), limit, version)
            yield Response(position, request.indices, rollouts)

    def sleep(self) -> None:
        if self.sleep_mode and not self._asleep:
            self._client.sleep(self._keeps_weights)
            self._asleep = True

    def prefetch(self, requests: Sequence[Request]) -> None:
        wanted = {_key(request): self._prefetched_or_new(request) for request in requests}
        for unwanted in self._prefetched.values():
            unwanted.reply.cancel()
        self._prefetched = wanted

    def sync(self, policy: Policy, version: int) -> None:
        # A rollout must come from one version of the weights, so those in progress end first.
        self._wait([item.reply for item in self._prefetched.values()])
        if policy.adapter:
            discard(self.weights_folder)  # it is small, and the server may read it again
            save_for_serving(policy, self.weights_folder, policy.dtype)
            if self._asleep:
                self._client.wake_up()
            self.load_adapter(str(self.weights_folder))
        else:
            self._reload(policy)
        self._client.reset_prefix_cache()  # it holds keys and values from the old weights
        # A sync does not replace a LoRA's base, or the other parts of a multimodal model.
        self._asleep, self._keeps_weights = False, bool(policy.adapter or policy.multimodal_base)
        self.policy_version = version
        if self.max_staleness and self._last_prompt:
            # Stale rollouts differ from the trainer anyway, so they cannot show a reload that failed.
            self.check_weights(policy, self._last_prompt)

    def _reload(self, policy: Policy) -> None:
        dtype = getattr(torch, self.server.dtype)
        size = sum(weight.numel() for weight in policy.model.parameters()) * dtype.itemsize
        with (
            staging_folder(self.weights_folder, size, self.server.local) as folder,
            ThreadPoolExecutor(1) as pool,
        ):
            save_for_serving(policy, folder, dtype)
            sent = pool.submit(file_checksums, folder)
            with nullcontext() if self._asleep else self._client.paused():
                if self._asleep:  # without its KV cache, it has room for the reload
                    self._client.wake_up("weights")
                self._client.reload_weights(str(folder))
                served = self._client.checksums()
            self._sync_check.check(sent.result(), served)
        if self._asleep:
            self._client.wake_up("kv_cache")

    def load_adapter(self, source: str) -> None:
        if self._model != self.server.model:
            self._client.unload_adapter(self._model)
        self._model = f"fgrpo-adapter-{uuid.uuid4().hex[:8]}"  # an earlier run may have left one behind
        self._client.load_adapter(self._model, source)

    def check_weights(self, policy: Policy, prompt: Sequence[int]) -> None:
        """Sample a few tokens, and stop unless the policy gives them the same log-probabilities."""
        length = min(_PROBE_TOKENS, self.max_new_tokens)
        plain = {"max_tokens": length, "temperature": 1, "top_k": -1, "top_p": 1, "stop": []}
        reply = self._client.complete(self._body(prompt, _PROBE_SAMPLES, self.policy_version) | plain)
        self._wait([reply])
        rollouts = self._rollouts(reply.result(), _PROBE_SAMPLES, length, self.policy_version)
        limit = self.max_logprob_gap or default_max_gap(policy.dtype, self.server.dtype)
        check_gap(logprob_gap(policy, prompt, rollouts), limit)

    def _prefetched_or_new(self, request: Request) -> _Started:
        found = self._prefetched.pop(_key(request), None)
        if found and self.policy_version - found.version <= self.max_staleness:
            return found
        body = self._body(
            request.prompt.tokens, len(request.indices), request_seed(request, request.indices[0])
        )
        body["max_tokens"] = request.max_new_tokens or self.max_new_tokens
        return _Started(self._client.complete(body), self.policy_version)

    def _body(self, prompt: Sequence[int], count: int, seed: int) -> dict[str, Any]:
        """Set every sampling parameter, since the server takes missing ones from the generation config."""
        greedy = self.temperature == 0  # vLLM refuses n > 1 at temperature 0
        return {
            "model": self._model,
            "prompt": list(prompt),
            "n": count,
            "seed": seed if self.server.takes_seeds else None,
            "max_tokens": self.max_new_tokens,
            "temperature": 1 if greedy else self.temperature,
            "top_k": 1 if greedy else self.top_k or -1,
            "top_p": self.top_p,
            "min_p": 0,
            "repetition_penalty": 1,
            "presence_penalty": 0,
            "frequency_penalty": 0,
            "ignore_eos": True,  # so that only our own stop tokens count
            "stop_token_ids": list(self.stop_tokens),
            "stop": list(self.stop),
            "skip_special_tokens": False,
            "return_token_ids": True,
            "logprobs": 0,  # of the sampled token alone
        }

    def _rollouts(self, reply: Any, count: int, limit: int, version: int) -> list[Rollout]:
        choices = sorted(reply["choices"], key=lambda choice: choice["index"])
        if len(choices) != count or any(c["finish_reason"] not in ("stop", "length") for c in choices):
            raise FgrpoError(f"The vLLM server aborted a completion. {self._client.diagnose()}")
        rollouts = []
        for choice in choices:
            tokens, logprobs = (
                choice.get("token_ids"),
                (choice.get("logprobs") or {}).get("token_logprobs", []),
            )
            if not tokens or len(tokens) != len(logprobs):
                raise InputError(
                    "The server did not return token ids with their log-probabilities. Upgrade vLLM."
                )
            if choice["finish_reason"] == "length" and len(tokens) < limit:
                raise InputError(
                    f"The server cut a completion off at {len(tokens)} tokens instead of {limit}. "
                    "Start it with --generation-config vllm and a larger --max-model-len."
                )
            # The server does not give entropies. The negative log-probability is an unbiased estimate.
            entropy = -sum(logprobs)
            rollouts.append(
                decode_rollout(
                    self.tokenizer, self.stop_tokens, self.stop, tokens, logprobs, version, entropy
                )
            )
        return rollouts

    def _wait(self, replies: Sequence[Future[Any]]) -> None:
        ended: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
        for reply in replies:
            reply.add_done_callback(ended.put)
        for _ in replies:
            self._next(ended)

    def _next(self, ended: queue.SimpleQueue[Any]) -> Any:
        """The timeout restarts with each reply, since the others may be queued behind it."""
        try:
            return ended.get(timeout=self._client.timeout)
        except queue.Empty:
            raise self._client.unresponsive() from None


def _put(ended: queue.SimpleQueue[Any], position: int, version: int, reply: Future[Any]) -> None:
    ended.put((position, _Started(reply, version)))


def _key(request: Request) -> tuple[Any, ...]:
    return request.seed, tuple(request.indices), tuple(request.prompt.tokens)


@dataclass(frozen=True)
class MainProcessSampler:
    """Every rank calls each method, and only the main process talks to the server."""

    sampler: Sampler | None  # None on the other ranks
    distributed: Distributed
    shares_gpu: bool  # if so, each rank first frees its cached GPU memory for the server
    max_logprob_gap: float | None = None  # the largest that rounding can explain

    def generate(self, requests: Sequence[Request]) -> Iterator[Response]:
        if self.sampler and self.distributed.world_size == 1:
            self._gather(())
            yield from self.sampler.generate(requests)
            return
        sent = 0  # the ranks exchange requests in step, so those that were appended form another round
        while any(shards := self._gather(requests[sent:])):
            responses = list(self.sampler.generate([*chain.from_iterable(shards)])) if self.sampler else []
            first, own = sum(map(len, shards[: self.distributed.rank])), range(sent, len(requests))
            sent = len(requests)
            for response in self.distributed.broadcast(responses):
                if 0 <= response.request - first < len(own):
                    yield response._replace(request=own[response.request - first])

    def prefetch(self, requests: Sequence[Request]) -> None:
        if self.sampler:
            self.sampler.prefetch(requests)

    def sleep(self) -> None:
        if self.sampler:
            self.sampler.sleep()
        if self.shares_gpu:
            self._gather(())  # no rank may start its update before the memory is free

    def sync(self, policy: Any, version: int) -> None:
        self._gather(())
        if self.sampler:
            self.sampler.sync(policy, version)

    def _gather(self, requests: Sequence[Request]) -> list[Sequence[Request]]:
        if self.shares_gpu:
            torch.cuda.empty_cache()
        return self.distributed.all_gather(requests)
