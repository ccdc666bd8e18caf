"""The routes of a vLLM server that sampling and weight syncing use."""

import asyncio
import math
import threading
from collections.abc import Callable, Coroutine, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any
from urllib.parse import urlsplit

import openai

from fgrpo.errors import FgrpoError, InputError, describe_error, printable

# A request lasts as long as its longest completion, so it takes several times a card's batch to fill one.
_USUAL_REQUESTS, _MAX_REQUESTS, _SEQUENCES = 256, 1024, 4096
_OTHER_FILES = 256  # that this process may have open
_DEV_MODE = "VLLM_SERVER_DEV_MODE=1"
# A route that answers 404 was not turned on when the server started.
_NEEDS = {
    "/v1/load_lora_adapter": "--enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1",
    **dict.fromkeys(["/server_info", "/collective_rpc", "/reset_prefix_cache"], _DEV_MODE),
    **dict.fromkeys(["/pause", "/weight_checker"], f"{_DEV_MODE}, in version 0.32 or later"),
}


class VLLMClient:
    """Requests run on an event loop in a background thread, so they can overlap training or be cancelled.

    Args:
        url: The server's base URL, with or without /v1.
        key: Its API key, if it has one.
        timeout: Seconds to wait for anything but a completion.
        diagnose: Returns what else is known about a failure, such as the end of the server's log.
        socket: The Unix socket that the server listens on, if it has no port.
    """

    def __init__(
        self, url: str, key: str, timeout: float, diagnose: Callable[[], str] = str, socket: str | None = None
    ) -> None:
        self.url, self.timeout = url.removesuffix("/v1"), timeout
        self._key, self.diagnose = key, diagnose
        local = urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1")  # a proxy could not reach it
        # openai is built on httpx or on httpx2, depending on its version.
        http = import_module(openai.DefaultAsyncHttpxClient.__mro__[1].__module__.partition(".")[0])
        self._max_requests = _allowed_connections()
        limits = http.Limits(max_connections=self._max_requests + 1)
        transport = http.AsyncHTTPTransport(uds=socket, limits=limits) if socket else None
        self._http = openai.AsyncOpenAI(
            base_url=self.url,
            api_key=key or "none",
            timeout=openai.Timeout(None, connect=30),
            http_client=openai.DefaultAsyncHttpxClient(
                trust_env=not local, transport=transport, limits=limits
            ),
        )
        self._queue, self._ended = asyncio.Lock(), asyncio.Event()
        self._requests = self._sequences = 0  # in flight
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def close(self) -> None:
        async def cancel_all() -> None:
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await self._http.close()

        self._start(cancel_all()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def complete(self, body: Mapping[str, Any]) -> Future[Any]:
        """Start a completion request. Cancelling the future makes the server abort it."""
        return self._start(self._complete(body))

    async def _complete(self, body: Mapping[str, Any]) -> Any:
        async with self._queue:
            while self._requests >= (
                self._max_requests
                if self._sequences < _SEQUENCES
                else min(_USUAL_REQUESTS, self._max_requests)
            ):
                self._ended.clear()
                await self._ended.wait()
            self._requests, self._sequences = self._requests + 1, self._sequences + body["n"]
        try:
            return await self._request("/v1/completions", body)
        finally:
            self._requests, self._sequences = self._requests - 1, self._sequences - body["n"]
            self._ended.set()

    def models(self) -> list[dict[str, Any]]:
        """List the base model and then any adapters."""
        return self._call("/v1/models")["data"]

    def config(self) -> dict[str, Any]:
        return self._call("/server_info?config_format=json")["vllm_config"]

    def reload_weights(self, source: str) -> None:
        self._call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": source}})

    def load_adapter(self, name: str, source: str) -> None:
        # With load_inplace, vLLM 0.32 would read the adapter from disk again for every token.
        self._call("/v1/load_lora_adapter", {"lora_name": name, "lora_path": source})

    def unload_adapter(self, name: str) -> None:
        self._call("/v1/unload_lora_adapter", {"lora_name": name})

    def reset_prefix_cache(self) -> None:
        reply = self._call("/reset_prefix_cache", {})
        if isinstance(reply, dict) and reply.get("success") is False:  # older versions send no body
            raise FgrpoError(
                "vLLM could not reset its prefix cache, because other requests are running. "
                "Use a server that nothing else is using."
            )

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Let the running requests end, and hold any new ones back."""
        self._call("/pause?mode=wait&clear_cache=true", {})
        try:
            yield
        except BaseException:
            with suppress(FgrpoError):  # the user's own server must not stay paused
                self._call("/resume", {})
            raise
        self._call("/resume", {})

    def checksums(self) -> dict[str, str]:
        """Return the SHA-256 of each parameter's bytes, by worker and name."""
        return self._call("/weight_checker", {"action": "checksum"})["checksums"]

    def sleep(self, keep_weights: bool) -> None:
        """Free the KV cache, and move the weights to the host's memory or discard them."""
        self._call(f"/sleep?level={1 if keep_weights else 2}", {})

    def wake_up(self, part: str = "") -> None:
        self._call(f"/wake_up?tags={part}" if part else "/wake_up", {})

    def unresponsive(self) -> FgrpoError:
        return FgrpoError(
            f"The vLLM server sent no response for {self.timeout:g} s. If it is only slow, raise "
            f"request_timeout. {self.diagnose()}"
        )

    def _call(self, route: str, body: Mapping[str, Any] | None = None) -> Any:
        try:
            return self._start(self._request(route, body)).result(self.timeout)
        except TimeoutError:
            raise self.unresponsive() from None

    def _start(self, work: Coroutine[Any, Any, Any]) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def _request(self, route: str, body: Mapping[str, Any] | None) -> Any:
        try:
            if body is None:
                return await self._http.get(route, cast_to=object)
            return await self._http.post(route, body=body, cast_to=object)
        except openai.APIStatusError as error:
            raise self._refusal(route.partition("?")[0], error.status_code, error.response.text) from None
        except (openai.APIError, ValueError) as error:
            raise FgrpoError(
                f"The vLLM server at {self.url} does not answer ({describe_error(error)}) {self.diagnose()}"
            ) from None

    def _refusal(self, route: str, status: int, text: str) -> FgrpoError:
        text = printable(" ".join((text.replace(self._key, "[key]") if self._key else text).split())[:400])
        if status in (401, 403):
            return InputError(f"{self.url} refused the key. api_key_env names the variable that holds it.")
        if status == 404 and route in _NEEDS and "error" not in text:
            return InputError(f"{self.url} has no route {route}. Start vLLM with {_NEEDS[route]}.")
        hint = " It must be able to read the output folder." if "load" in route or "rpc" in route else ""
        kind = InputError if status < 500 else FgrpoError
        return kind(f"The vLLM server answered {route} with HTTP {status}: {text}{hint} {self.diagnose()}")


def _allowed_connections() -> int:
    """Each is an open file, of which a process may usually have only 1,024 unless it asks for more."""
    import resource

    soft, hard = (
        math.inf if n == resource.RLIM_INFINITY else n for n in resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    allowed = int(min(_MAX_REQUESTS + _OTHER_FILES, hard))
    if soft < allowed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    return max(allowed - _OTHER_FILES, allowed // 2)
