"""Turn a problem into the chat messages that a model receives, locally or on a server."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fgrpo.data.problem import Messages, Problem
from fgrpo.model.settings import PLACEHOLDER, PromptSettings


@dataclass(frozen=True)
class Prompt:
    text: str  # as the model sees it; for a server, which applies its own template, the last message
    tokens: list[int] = field(default_factory=list)  # empty if a server tokenizes the messages
    messages: Messages = field(default_factory=list)
    tools: Sequence[Mapping[str, Any]] = ()  # for a server


def conversation(problem: Problem, settings: PromptSettings) -> Messages:
    prompt = problem.prompt
    settings = settings.model_copy(update=problem.overrides) if problem.overrides else settings
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else [*map(dict, prompt)]
    # An IFEval prompt is itself the instruction that is graded, so nothing may be added to it.
    complete = problem.templated or problem.verifier == "ifeval"
    template = None if complete else settings.prompt_template or problem.template
    asked = [message for message in messages if message["role"] == "user"]
    if template and asked:
        asked[-1]["content"] = template.replace(PLACEHOLDER, asked[-1]["content"])
    if settings.system_prompt is None:
        return messages
    system = {"role": "system", "content": settings.system_prompt}
    return [system, *(message for message in messages if message["role"] != "system")]


def untokenized_prompt(problem: Problem, settings: PromptSettings) -> Prompt:
    messages = conversation(problem, settings)
    return Prompt(messages[-1]["content"], messages=messages, tools=problem.tools)


def as_plain_text(messages: Messages) -> str:
    return "\n\n".join(message["content"] for message in messages if message["content"])
