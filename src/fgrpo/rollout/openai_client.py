"""The HTTP client for an OpenAI-compatible server, which adapts its requests to what the server accepts."""

import json
import logging
import os
import re
import threading
from collections.abc import Mapping
from typing import Any

import openai

from fgrpo.data.problem import Messages
from fgrpo.errors import InputError
from fgrpo.model.conversation import as_plain_text
from fgrpo.rollout.rollout import Rollout
from fgrpo.rollout.sampler import before_stop
from fgrpo.rollout.settings import DecodingSettings, EndpointSettings

log = logging.getLogger(__name__)

_TOO_LONG = re.compile(r"context|too long|max.model.len|maximum.*(length|tokens)", re.IGNORECASE)


class RequestFailed(Exception):
    """The server returned no completion. `permanent` means that trying this prompt again cannot help."""

    def __init__(self, reason: str, permanent: bool = False) -> None:
        super().__init__(reason)
        self.permanent = permanent


def request_fields(
    decoding: DecodingSettings, temperature: float, max_tokens: int, thinking: bool | None
) -> dict[str, Any]:
    """Set every sampling parameter, since a server applies its own defaults to any that are missing."""
    return {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_p": decoding.top_p,
        "presence_penalty": 0,
        "frequency_penalty": 0,
        "top_k": decoding.top_k or -1,
        "min_p": 0,
        "repetition_penalty": 1,
        "repeat_penalty": 1,  # llama.cpp's name for it
        # `transformers serve` takes these only here, and without them decodes greedily.
        "generation_config": json.dumps(
            {
                "do_sample": temperature > 0,
                "top_k": decoding.top_k or 0,
                "min_p": None,
                "repetition_penalty": 1.0,
            }
        ),
        **({"stop": decoding.stop} if decoding.stop else {}),
        **({} if thinking is None else {"chat_template_kwargs": {"enable_thinking": thinking}}),
    }


class CompletionClient:
    """Learns from the server's errors which fields and how large an `n` it accepts. It is thread-safe."""

    def __init__(self, settings: EndpointSettings, model: str, fields: Mapping[str, Any], chat: bool) -> None:
        self._key = os.environ.get(settings.api_key_env, "")
        self._settings = settings
        self._client = openai.OpenAI(
            base_url=settings.endpoint,
            api_key=self._key or "none",
            max_retries=settings.retries,
            timeout=settings.request_timeout,
        )
        self._model, self._fields, self._chat = model, fields, chat
        self._lock = threading.Lock()
        self._answered = False
        self.max_samples = settings.samples_per_request
        self.refused: frozenset[str] = frozenset()

    def close(self) -> None:
        self._client.close()

    def sample(self, messages: Messages, wanted: int, seed: int) -> list[Rollout]:
        """Return at least one and at most `wanted` completions."""
        count = asked = min(wanted, self.max_samples)
        while True:
            fields = {k: v for k, v in {**self._fields, "seed": seed}.items() if k not in self.refused}
            try:
                choices = self._post(messages, fields | ({"n": count} if count > 1 else {}))
                break
            except openai.APIStatusError as error:
                reason = self._describe(error)
                if error.status_code in (401, 403, 404, 405):
                    raise InputError(
                        f"{self._settings.endpoint} refused the request. Check the URL, the model's name and "
                        f"the key in {self._settings.api_key_env}. {reason}"
                    ) from None
                if error.status_code in (400, 422) and self._drop_named_fields(error.response.text, fields):
                    continue
                if count == 1 or error.status_code not in (400, 422, 500):
                    too_long = error.status_code in (400, 413, 422) and _TOO_LONG.search(reason)
                    raise RequestFailed(reason, permanent=bool(too_long)) from None
                count //= 2
            except json.JSONDecodeError:
                raise RequestFailed("the response was not valid JSON") from None
            except openai.APIError as error:
                if not self._answered and not isinstance(error, openai.APITimeoutError):
                    raise InputError(
                        f"Cannot reach {self._settings.endpoint}. {self._describe(error)}"
                    ) from None
                raise RequestFailed(self._describe(error)) from None
        completions = [self._rollout(choice) for choice in choices[:count]]
        if len(completions) < asked:
            self.max_samples = min(self.max_samples, len(completions))
        return completions

    def _post(self, messages: Messages, fields: dict[str, Any]) -> list[Any]:
        path, prompt = "/completions", {"prompt": as_plain_text(messages)}
        body = {"model": self._model, **({"messages": messages} if self._chat else prompt), **fields}
        reply = self._client.post("/chat" + path if self._chat else path, body=body, cast_to=object)
        self._answered = True
        choices = reply.get("choices") if isinstance(reply, dict) else None
        if not (
            isinstance(choices, list) and choices and all(isinstance(choice, dict) for choice in choices)
        ):
            raise RequestFailed("the response held no completion")
        return choices

    def _rollout(self, choice: Mapping[str, Any]) -> Rollout:
        if choice.get("finish_reason") in ("abort", "error"):
            raise RequestFailed("the server aborted the completion")
        message = choice.get("message") or {}
        text = message.get("content") or choice.get("text") or ""
        if isinstance(text, list):
            text = "".join(part.get("text", "") for part in text)
        finished = choice.get("finish_reason") != "length"
        if reasoning := message.get("reasoning_content") or message.get("reasoning"):
            text = f"<think>{reasoning}" + (f"</think>{text}" if text or finished else "")
        elif not finished and "think>" not in text and self._fields.get("chat_template_kwargs") == _THINKING:
            text = f"<think>{text}"  # the server's template opened it, and it never closed
        kept = before_stop(text, self._fields.get("stop", ()))  # some servers leave the stop string in
        return Rollout(kept, "stop" if finished or kept != text else "length")

    def _drop_named_fields(self, reason: str, sent: Mapping[str, Any]) -> bool:
        # A name followed by a quote and a colon is only part of the echoed request.
        named = {
            name for name in _OPTIONAL if name in sent and re.search(rf"\b{name}\b(?!\\*[\"']:)", reason)
        }
        with self._lock:
            if new := named - self.refused:
                self.refused |= new
                log.warning(
                    "The server does not accept %s, so its own defaults may apply.", ", ".join(sorted(new))
                )
        return bool(named)

    def _describe(self, error: openai.APIError) -> str:
        refusal = (
            isinstance(error, openai.APIStatusError) and f"HTTP {error.status_code}: {error.response.text}"
        )
        text = " ".join(str(refusal or error).split())
        return (text.replace(self._key, "[key]") if self._key else text)[:400]


_THINKING = {"enable_thinking": True}
_OPTIONAL = (
    *("top_k", "min_p", "repetition_penalty", "repeat_penalty", "presence_penalty", "frequency_penalty"),
    *("generation_config", "chat_template_kwargs", "seed"),
)
