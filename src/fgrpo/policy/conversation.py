"""A problem as the messages that a model is sent, whether it runs here or on a server."""

from fgrpo.policy.settings import PLACEHOLDER, PromptSettings
from fgrpo.tasks.problem import Messages, Problem


def conversation(problem: Problem, settings: PromptSettings) -> Messages:
    prompt = problem.prompt
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else [*map(dict, prompt)]
    # An IFEval prompt is itself the instruction that is graded, so nothing may be added to it.
    template = None if problem.verifier == "ifeval" else settings.prompt_template or problem.template
    asked = [message for message in messages if message["role"] == "user"]
    if template and asked:
        asked[-1]["content"] = template.replace(PLACEHOLDER, asked[-1]["content"])
    if settings.system_prompt is None:
        return messages
    system = {"role": "system", "content": settings.system_prompt}
    return [system, *(message for message in messages if message["role"] != "system")]


def as_plain_text(messages: Messages) -> str:
    return "\n\n".join(message["content"] for message in messages if message["content"])
