"""The tokens that end a completion, in our samplers and in verl's."""

from typing import Any

from fgrpo.errors import InputError


def find_stop_tokens(tokenizer: Any, *configs: Any) -> list[int]:
    """Return the chat template's end of turn, and each end-of-sequence token of the tokenizer or a config."""
    found = set(end_of_turn(tokenizer))
    for source in (tokenizer, *configs):
        ids = getattr(source, "eos_token_id", None)
        found.update([ids] if isinstance(ids, int) else ids or [])
    if not found:
        raise InputError("The model and its tokenizer name no end-of-sequence token.")
    return sorted(found)


def end_of_turn(tokenizer: Any) -> list[int]:
    """Return the special token, if any, that the chat template writes after the assistant's text."""
    messages = [{"role": "user", "content": "1+1"}, {"role": "assistant", "content": "2718"}]
    try:
        _, found, after = tokenizer.apply_chat_template(messages, tokenize=False).rpartition("2718")
    except Exception:  # there is no template, or it refuses this conversation in a way of its own
        return []
    added = tokenizer.get_added_vocab() if found else {}
    return [added[text] for text in added if text.strip() and after.lstrip().startswith(text)]
