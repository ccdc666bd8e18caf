"""The parts of a completion that several verifiers look at."""


def after_thinking(completion: str, thinking: bool) -> str:
    """What follows the reasoning: nothing, if it never ends. `thinking` means that the prompt opened it."""
    _, closed, text = completion.rpartition("</think>")
    return "" if "<think>" in text or (thinking and not closed) else text


def last_tagged(text: str) -> str | None:
    """The content of the last closed <answer> tag."""
    before, closed, _ = text.rpartition("</answer>")
    _, opened, content = before.rpartition("<answer>")
    return content.strip() if opened and closed else None
