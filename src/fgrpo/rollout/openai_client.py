"""The HTTP client for an OpenAI-compatible server, which adapts its requests to what the server accepts."""

import itertools
import json
import logging
import os
import re
import threading
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import openai

from fgrpo.data.columns import cell
from fgrpo.data.completions import Completion, read_choice, response_error
from fgrpo.errors import InputError
from fgrpo.model.conversation import Prompt, as_plain_text
from fgrpo.rollout.rollout import Rollout
from fgrpo.rollout.sampler import before_stop
from fgrpo.rollout.settings import DecodingSettings, EndpointSettings
from fgrpo.verifiers.extraction.reply import closes_thinking, has_thinking, opens_thinking, without_end_tokens

log = logging.getLogger(__name__)

_TOO_LONG = re.compile(r"context|too long|max.model.len|maximum.*(length|tokens)", re.IGNORECASE)
_PROBES = 4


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


class SampleLimit:
    """The largest `n` that the server is believed to grant. After a refusal, larger ones are tried again."""

    def __init__(self, wanted: int) -> None:
        self.value = self._wanted = wanted
        self._granted_in_a_row, self._patience = 0, 1
        self._lock = threading.Lock()

    def observe(self, asked: int, granted: int) -> None:
        with self._lock:
            if granted < min(asked, self.value):
                # Each refusal doubles the wait, so a server with a fixed limit sees few of them.
                self.value, self._granted_in_a_row, self._patience = granted, 0, 2 * self._patience
            elif granted >= self.value:
                self._granted_in_a_row += 1
                if self._granted_in_a_row >= self._patience:
                    self.value, self._granted_in_a_row = min(self._wanted, 2 * self.value), 0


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
        self._limit_field = "max_tokens"
        self._limit = SampleLimit(settings.samples_per_request)
        self._reasons = fields.get("chat_template_kwargs") == _THINKING  # or a sample has shown reasoning
        self._template_opens_thinking: bool | None = None
        self.refused: frozenset[str] = frozenset()

    @property
    def max_samples(self) -> int:
        return self._limit.value

    def context_length(self) -> int | None:
        """vLLM and SGLang state it in their list of models."""
        try:
            listed = self._client.with_options(max_retries=0, timeout=30).get("/models", cast_to=object)
            return next(int(one["max_model_len"]) for one in cell(listed, "data") if one["id"] == self._model)
        except (openai.APIError, ValueError, LookupError, TypeError, StopIteration):
            return None

    def close(self) -> None:
        self._client.close()

    def sample(
        self, prompt: Prompt, wanted: int, seed: int, max_tokens: int | None = None
    ) -> list[Rollout | str]:
        """Return between one and `wanted` samples. A missing one is the text of its reason."""
        changes = {"max_tokens": max_tokens} if max_tokens else None
        for attempt in itertools.count():
            reply, count = self._request(prompt, min(wanted, self.max_samples), seed, changes)
            choices = [c for c in _choices(reply)[:count] if not _aborted(c)]
            if choices and not response_error(reply):
                break
            reason = self._redacted(response_error(reply) or "the response held no completion")
            if attempt == self._settings.retries or _TOO_LONG.search(reason):
                raise RequestFailed(reason, permanent=bool(_TOO_LONG.search(reason)))
            time.sleep(min(8, 0.25 * 2**attempt))
        completions = list(map(read_choice, choices))
        self._reasons |= any(closes_thinking(c.text) or c.text.startswith("<think>") for c in completions)
        used = cell(reply, "usage.completion_tokens")
        length = used / len(_choices(reply)) if isinstance(used, int) else None
        return [
            f"the server returned no sample: {found.error}"
            if found.error
            else self._rollout(found, length, prompt)
            for found in completions
        ]

    def always_greedy(self) -> bool:
        """Ask several times for something that no model writes twice alike, unless it decodes greedily."""
        message = {"role": "user", "content": "Invent ten random words."}
        prompt, hot = Prompt(message["content"], messages=[message]), {"temperature": 1.5, "max_tokens": 24}
        try:
            replies = [self._request(prompt, 1, seed, hot)[0] for seed in range(_PROBES)]
        except RequestFailed:
            return False
        texts = [read_choice(choice).text for reply in replies for choice in _choices(reply)]
        return len(texts) == _PROBES and len(set(texts)) == 1

    def _request(
        self, prompt: Prompt, asked: int, seed: int, changes: Mapping[str, Any] | None = None
    ) -> tuple[dict[str, Any], int]:
        """Change the request until the server accepts it. Return the response and the `n` that it was for."""
        count = asked
        while True:
            wanted = {**self._fields, **(changes or {}), "seed": seed}
            fields = {name: value for name, value in wanted.items() if name not in self.refused}
            fields[self._limit_field] = fields.pop("max_tokens")
            try:
                reply = self._post(prompt, fields | ({"n": count} if count > 1 else {}))
            except openai.APIStatusError as error:
                reason = self._describe(error)
                if error.status_code in (401, 403, 404, 405):
                    raise InputError(
                        f"{self._settings.endpoint} refused the request. Check the URL, the model's name and "
                        f"the key in {self._settings.api_key_env}. {reason}"
                    ) from None
                if error.status_code in (400, 422) and self._change_fields(error.response.text, fields):
                    continue
                if count == 1 or error.status_code not in (400, 422, 500):
                    too_long = error.status_code in (400, 413, 422) and _TOO_LONG.search(reason)
                    raise RequestFailed(reason, permanent=bool(too_long)) from None
                count //= 2
            except json.JSONDecodeError:
                return {"error": "the response was not valid JSON"}, count
            except openai.APIError as error:
                if not self._answered and not isinstance(error, openai.APITimeoutError):
                    raise InputError(
                        f"Cannot reach {self._settings.endpoint}. {self._describe(error)}"
                    ) from None
                raise RequestFailed(self._describe(error)) from None
            else:
                if _choices(reply) and not any(map(_aborted, _choices(reply))):
                    self._limit.observe(asked, min(count, len(_choices(reply))))
                return reply, count

    def _post(self, prompt: Prompt, fields: dict[str, Any]) -> dict[str, Any]:
        asked = _chat_fields(prompt) if self._chat else {"prompt": as_plain_text(prompt.messages)}
        path = "/chat/completions" if self._chat else "/completions"
        reply = self._client.post(path, body={"model": self._model, **asked, **fields}, cast_to=object)
        self._answered = True
        return reply if isinstance(reply, dict) else {}

    def _rollout(self, found: Completion, length: float | None, prompt: Prompt) -> Rollout:
        text = without_end_tokens(found.text)
        if not (found.finished or has_thinking(text)) and (self._reasons or self._opens_thinking(prompt)):
            text = f"<think>{text}"  # the server's template opened it, and it never closed
        kept = before_stop(text, self._fields.get("stop", ()))  # some servers leave the stop string in
        return Rollout(kept, "stop" if found.finished or kept != text else "length", reported_length=length)

    def _opens_thinking(self, prompt: Prompt) -> bool:
        """Ask vLLM or SGLang, once, whether its chat template ends by opening the reasoning."""
        if self._chat and self._template_opens_thinking is None:
            root = str(self._settings.endpoint).removesuffix("/v1")
            post = partial(self._client.with_options(max_retries=0, timeout=30).post, cast_to=object)
            options = {name: value for name, value in self._fields.items() if name == "chat_template_kwargs"}
            try:
                body = {"model": self._model, **_chat_fields(prompt), **options}
                tokens = cell(post(f"{root}/tokenize", body=body), "tokens")
                body = {"model": self._model, "tokens": tokens[-16:], "skip_special_tokens": False}
                reply = post(f"{root}/detokenize", body=body)
                self._template_opens_thinking = opens_thinking(cell(reply, "prompt") or cell(reply, "text"))
            except (
                openai.APIError,
                ValueError,
                TypeError,
                AttributeError,
            ):  # other servers lack these routes
                self._template_opens_thinking = False
        return bool(self._template_opens_thinking)

    def _change_fields(self, reason: str, sent: Mapping[str, Any]) -> bool:
        """Rename or drop the fields that a refusal names, and return whether there were any."""
        if (
            "max_tokens" in sent
            and self._chat
            and "max_completion_tokens" in reason
            and not _TOO_LONG.search(reason)
        ):
            self._limit_field = "max_completion_tokens"
            return True
        if _named(reason, ["continue_final_message"]):
            raise RequestFailed("the server cannot continue an assistant's message", permanent=True)
        # top_p is sent even at its neutral value, which OpenAI's reasoning models refuse.
        optional = [*_OPTIONAL, *(["top_p"] if sent.get("top_p") == 1 else [])]
        named = _named(reason, [name for name in optional if name in sent])
        asked = {"top_k": sent.get("top_k", -1) > 0, "chat_template_kwargs": True}
        if chosen := [name for name in sorted(named) if asked.get(name)]:
            setting = "top_k" if chosen[0] == "top_k" else "thinking"
            raise InputError(f"The server does not accept {chosen[0]}, so {setting} cannot be set.")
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
        return self._redacted(str(refusal or error))

    def _redacted(self, text: str) -> str:
        return " ".join((text.replace(self._key, "[key]") if self._key else text).split())[:400]


def _chat_fields(prompt: Prompt) -> dict[str, Any]:
    prefilled = {"continue_final_message": True, "add_generation_prompt": False}
    fields = {"messages": prompt.messages, **({"tools": prompt.tools} if prompt.tools else {})}
    return fields | (prefilled if prompt.messages[-1]["role"] == "assistant" else {})


def _choices(reply: Mapping[str, Any]) -> list[dict[str, Any]]:
    choices = reply.get("choices")
    return [choice for choice in choices if isinstance(choice, dict)] if isinstance(choices, list) else []


def _aborted(choice: Mapping[str, Any]) -> bool:
    """Return whether the server gave up on a choice for a reason of its own, so that a retry may work."""
    reason = cell(choice, "finish_reason.type") or choice.get("finish_reason")
    return bool(choice.get("error")) or reason in ("abort", "error", "server_interrupted")


def _named(reason: str, names: Sequence[str]) -> set[str]:
    # A name followed by a quote and a colon is only part of the echoed request.
    return {name for name in names if re.search(rf"\b{name}\b(?!\\*[\"']:)", reason)}


_THINKING = {"enable_thinking": True}
_OPTIONAL = (
    *("top_k", "min_p", "repetition_penalty", "repeat_penalty", "presence_penalty", "frequency_penalty"),
    *("generation_config", "chat_template_kwargs", "seed"),
)
