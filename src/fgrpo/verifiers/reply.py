"""The parts of a completion that several verifiers look at."""


def opens_thinking(prompt: str) -> bool:
    """Return whether a rendered prompt ends by opening a <think> block."""
    return prompt.rstrip().endswith("<think>")


def after_thinking(completion: str, thinking: bool) -> str:
    """Return the text after the reasoning, or "" if that never ends. `thinking`: the prompt opened it."""
    _, closed, text = completion.rpartition("</think>")
    return "" if "<think>" in text or (thinking and not closed) else text


def last_tagged(text: str) -> str | None:
    """Return the content of the last closed <answer> tag."""
    before, closed, _ = text.rpartition("</answer>")
    _, opened, content = before.rpartition("<answer>")
    return content.strip() if opened and closed else None
