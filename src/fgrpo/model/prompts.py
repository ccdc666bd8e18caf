"""Render a problem's prompt with the chat template, and tokenize it."""

from pathlib import Path

from transformers import PreTrainedTokenizerBase

from fgrpo.data.problem import Messages, Problem
from fgrpo.errors import InputError, describe_error
from fgrpo.model.conversation import Prompt, as_plain_text, conversation
from fgrpo.model.settings import PromptSettings


class PromptRenderer:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, settings: PromptSettings) -> None:
        self._tokenizer = tokenizer
        self._settings = settings
        if settings.chat_template:
            # Set on the tokenizer, so that the trained model is saved with the template it learned.
            tokenizer.chat_template = read_template(Path(settings.chat_template))
        self._chat = bool(tokenizer.chat_template) if settings.chat is None else settings.chat
        if self._chat and not tokenizer.chat_template:
            raise InputError("chat is on, but the tokenizer has no chat template. Set chat_template.")
        bos = tokenizer.bos_token_id
        self._start = [bos] if tokenizer.encode("")[:1] == [bos] else []

    def __call__(self, problem: Problem) -> Prompt:
        messages = conversation(problem, self._settings)
        text = self._text(messages)
        try:
            tokens = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        except Exception as error:  # `tokenizers` raises plain Exception
            raise InputError(
                f"The model's tokenizer cannot encode {text!r:.80}. {describe_error(error)}"
            ) from None
        # Some templates write BOS themselves and some leave it to the tokenizer.
        return Prompt(text, tokens if tokens[:1] == self._start else self._start + tokens, messages)

    def _text(self, messages: Messages) -> str:
        if not self._chat:
            return as_plain_text(messages)
        prefilled = messages[-1]["role"] == "assistant"
        thinking = {} if self._settings.thinking is None else {"enable_thinking": self._settings.thinking}
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=not prefilled,
                continue_final_message=prefilled,
                **thinking,
            )
        except Exception as error:  # a template is a program, and may fail in any way
            raise InputError(f"The chat template refused the prompt: {describe_error(error)}") from None


def read_template(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read the chat_template file: {describe_error(error)}") from None
