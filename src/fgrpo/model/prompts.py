"""Render a problem's prompt with the chat template, and tokenize it."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from os.path import commonprefix
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from fgrpo.data.problem import Messages, Problem
from fgrpo.errors import InputError, describe_error
from fgrpo.model.conversation import Prompt, as_plain_text, conversation
from fgrpo.model.settings import PromptSettings
from fgrpo.model.tool_messages import as_ordinary_messages, with_parsed_arguments

Tools = Sequence[Mapping[str, Any]]  # JSON schemas
_MARK = "2718281828"


class PromptRenderer:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, settings: PromptSettings, tools: Tools = ()
    ) -> None:
        self.tokenizer = tokenizer
        self._settings, self._tools = settings, tools
        if settings.chat_template:
            # Set on the tokenizer, so that the trained model is saved with the template it learned.
            tokenizer.chat_template = read_template(Path(settings.chat_template))
        self.uses_chat = bool(tokenizer.chat_template) if settings.chat is None else settings.chat
        if self.uses_chat and not tokenizer.chat_template:
            raise InputError("chat is on, but the tokenizer has no chat template. Set chat_template.")
        bos = tokenizer.bos_token_id
        self._start = [bos] if tokenizer.encode("")[:1] == [bos] else []

    def __call__(self, problem: Problem, observation: str = "") -> Prompt:
        """A problem's own list of tools comes first. As in TRL, `observation` extends the last message."""
        messages = conversation(problem, self._settings)
        messages[-1]["content"] += self._as_text(observation)
        text = self._text(messages, problem.tools or self._tools)
        try:
            tokens = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        except Exception as error:  # `tokenizers` raises plain Exception
            raise InputError(
                f"The model's tokenizer cannot encode {text!r:.80}. {describe_error(error)}"
            ) from None
        # Some templates write BOS themselves and some leave it to the tokenizer.
        return Prompt(text, tokens if tokens[:1] == self._start else self._start + tokens, messages)

    def continuation(
        self, replies: Messages, last_token: int, stop_tokens: Sequence[int]
    ) -> tuple[str, list[int]]:
        """Return what the template writes between an assistant's last token and its next turn.

        It comes from a stand-in conversation, because templates rewrite earlier turns.
        """
        calls = [_call(reply["name"] or "tool") for reply in replies if reply["role"] == "tool"]
        turn = (
            {"role": "assistant", "content": "", "tool_calls": calls}
            if calls
            else {"role": "assistant", "content": _MARK}
        )
        before = [{"role": "user", "content": "?"}, turn]
        replies = [{**reply, "content": self._as_text(reply["content"])} for reply in replies]
        alone, whole = self._text(before, (), closed=True), self._text([*before, *replies], ())
        marks = max(1, len(calls))
        ending, text = (rendered.split(_MARK, marks)[-1] for rendered in (alone, whole))
        stops = [stop for token in stop_tokens if (stop := self.tokenizer.decode([token])) in ending]
        stop = min(stops, key=ending.find, default="")
        start = text.find(stop) if stop and stop in text else len(commonprefix([ending.rstrip(), text]))
        text = text[start:]
        if last_token in stop_tokens:  # the model has ended its turn itself
            text = text.removeprefix(stop or self.tokenizer.decode([last_token]))
        return text, self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _as_text(self, output: str) -> str:
        """Break up special tokens in a tool's output, with which it could forge turns."""
        for token in self._special_tokens if output else ():
            output = output.replace(token, f"{token[0]} {token[1:]}")
        return output

    @cached_property
    def _special_tokens(self) -> list[str]:
        return [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]

    @cached_property
    def _template_knows_tools(self) -> bool:
        turns = [
            {"role": "user", "content": "?"},
            {"role": "assistant", "content": "", "tool_calls": [_call("f")]},
        ]
        tool = {"name": "f", "description": _MARK, "parameters": {"type": "object", "properties": {}}}
        try:
            text = self.tokenizer.apply_chat_template(
                turns, [{"type": "function", "function": tool}], tokenize=False
            )
        except Exception:  # there is no template, or it refuses tools in a way of its own
            return False
        return self.uses_chat and text.count(_MARK) >= 2

    def _text(self, messages: Messages, tools: Tools, closed: bool = False) -> str:
        """Render up to the assistant's next turn, or with `closed`, to the end of its last one."""
        if tools or any(message.get("tool_calls") for message in messages):
            try:
                messages = list(map(with_parsed_arguments, messages))
            except (ValueError, KeyError, AttributeError, TypeError) as error:
                raise InputError(f"A message has malformed tool_calls. {describe_error(error)}") from None
            if not self._template_knows_tools:
                messages, tools = as_ordinary_messages(messages, tools), ()
        if not self.uses_chat:
            return as_plain_text(messages)
        prefilled = messages[-1]["role"] == "assistant"
        thinking = {} if self._settings.thinking is None else {"enable_thinking": self._settings.thinking}
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=list(tools) or None,
                tokenize=False,
                add_generation_prompt=not prefilled,
                continue_final_message=prefilled and not closed,
                **thinking,
            )
        except Exception as error:  # a template is a program, and may fail in any way
            raise InputError(f"The chat template refused the prompt: {describe_error(error)}") from None


def _call(name: str) -> dict[str, Any]:
    return {"id": "call00000", "type": "function", "function": {"name": name, "arguments": {"x": _MARK}}}


def read_template(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read the chat_template file: {describe_error(error)}") from None
