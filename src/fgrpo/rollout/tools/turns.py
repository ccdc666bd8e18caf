"""Play rollouts of several turns. Tokens are only appended, so sampled ones are never tokenized again."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from os.path import commonprefix
from typing import TYPE_CHECKING, Any

from fgrpo.data.problem import Messages, Problem
from fgrpo.errors import InputError
from fgrpo.model.conversation import Prompt
from fgrpo.rollout.rollout import Rollout
from fgrpo.rollout.sampler import Request, Sampler
from fgrpo.rollout.tools.calls import CallReader
from fgrpo.rollout.tools.formats import Call
from fgrpo.rollout.tools.running import ToolError, as_content
from fgrpo.rollout.tools.toolbox import Actor, Toolbox
from fgrpo.runtime.distributed import Distributed
from fgrpo.verifiers.extraction.reply import opens_thinking
from fgrpo.verifiers.verdict import Attempt

if TYPE_CHECKING:
    from fgrpo.model.prompts import PromptRenderer

_OBSERVATION_TOKENS = 2048  # the room that is kept for what an environment's `reset` adds to a prompt


@dataclass
class Episode:
    """One rollout in progress."""

    problem: Problem
    index: int
    seed: tuple[int, ...]
    actor: Actor = field(init=False)
    prompt: Prompt = field(default_factory=lambda: Prompt(""))
    rollout: Rollout = field(default_factory=lambda: Rollout(""))
    last_turn: str = ""
    cue: str = ""  # the text before the last turn, which may have opened its reasoning
    reward: float | None = 0.0

    def attempt(self, **context: Any) -> Attempt:
        """Only the last turn is the answer, so that a tool's output is never taken for it."""
        rollout = self.rollout
        return self.problem.attempt(
            self.last_turn,
            rollout.finished,
            thinking=opens_thinking(self.cue),
            tokens=rollout.tokens,
            messages=rollout.messages,
            environment=self.actor.environment,
            environment_reward=self.reward,
            **context,
        )


@dataclass
class Turns:
    toolbox: Toolbox
    render: "PromptRenderer"
    stop_tokens: Sequence[int]
    max_new_tokens: int  # for all turns together, with the replies to them
    longest: int  # the most tokens that a prompt and its rollout may have
    max_environments: int | None = None  # the most rollouts with an environment that are played at once

    def __post_init__(self) -> None:
        stops = [self.render.tokenizer.decode([token]) for token in self.stop_tokens]
        self._reader = CallReader(self.render, stops) if self.toolbox.schemas else None

    def batches(self, episodes: Sequence[Episode], distributed: Distributed) -> Iterator[Sequence[Episode]]:
        """Split the episodes for `play`. All ranks get as many batches, since they may sample in step."""
        size = (self.toolbox.has_environment and self.max_environments) or max(1, len(episodes))
        count = max(distributed.all_gather(math.ceil(len(episodes) / size)))
        return (episodes[number * size : (number + 1) * size] for number in range(count))

    def play(self, episodes: Sequence[Episode], sampler: Sampler, distributed: Distributed) -> None:
        actors = self.toolbox.actors((e.problem, (*e.seed, e.index)) for e in episodes)
        for episode, actor in zip(episodes, actors, strict=True):
            self._begin(episode, actor)
        running = list(episodes)
        for turn in range(self.toolbox.max_turns):
            if not any(distributed.all_gather(bool(running))):  # ranks that share a server sample in step
                break
            self._sample(running, sampler, turn)
            last = turn + 1 == self.toolbox.max_turns
            replies = [(episode, self._act(episode)) for episode in running if episode.rollout.finished]
            running = [episode for episode, wait in replies if self._reply(episode, wait(), last)]
        for episode in episodes:
            episode.reward = self.toolbox.final_reward(episode.actor, episode.reward or 0)

    def _begin(self, episode: Episode, actor: Actor) -> None:
        problem, episode.actor = episode.problem, actor
        row = {**problem.row, "prompt": problem.prompt}
        observation = "" if actor.environment is None else self.toolbox.reset(actor, row)
        episode.prompt = self.render(problem, observation, actor.kind.schemas)
        episode.cue = episode.prompt.text
        if self._room(episode) < 1:
            raise InputError(
                f"Problem {problem.id}: its prompt and the first observation exceed {self.longest} tokens."
            )

    def _room(self, episode: Episode) -> int:
        limit = min(episode.problem.limit(self.max_new_tokens), self.longest - len(episode.prompt.tokens))
        return limit - len(episode.rollout.tokens)

    def _sample(self, episodes: Sequence[Episode], sampler: Sampler, turn: int) -> None:
        alike: dict[tuple[Any, ...], dict[int, Episode]] = {}  # these share their prefix in the sampler
        for episode in episodes:
            key = episode.seed, self._room(episode), *episode.prompt.tokens, *episode.rollout.tokens
            alike.setdefault(key, {})[episode.index] = episode
        requests = [
            Request(Prompt("", tokens), list(members), (*seed, 2**31 + turn) if turn else seed, room)
            for (seed, room, *tokens), members in alike.items()
        ]
        groups = list(alike.values())
        for position, indices, rollouts, _ in sampler.generate(requests):
            for index, sampled in zip(indices, rollouts, strict=True):
                episode = groups[position][index]
                episode.last_turn = sampled.text
                message = {"role": "assistant", "content": sampled.text}
                episode.rollout = episode.rollout.extended(replace(sampled, messages=[message]))

    def _act(self, episode: Episode) -> Callable[[], Messages]:
        """Start what a turn asks for. The result waits for the replies. A final turn has none."""
        toolbox, kind = self.toolbox, episode.actor.kind
        text, calls = "", list[Call]()
        if self._reader and kind.schemas:
            stop = self._stop_token(episode.rollout)
            text, calls = self._reader.read(episode.last_turn, episode.cue, kind.schemas, stop)
        if not calls:
            return self._step(episode) if kind.steps else list
        listed = [
            {"type": "function", "function": {"name": c.name, "arguments": c.arguments or {}}} for c in calls
        ]
        episode.rollout.messages[-1].update(content=text, tool_calls=listed)
        pending = [toolbox.call(episode.actor, call) for call in calls]

        def wait() -> Messages:
            replies = []
            for call, result in zip(calls, pending, strict=True):
                try:
                    content, failed = as_content(result()), False
                except ToolError as error:
                    content, failed = as_content({"error": str(error)}), True
                episode.rollout.tool_failures.append(failed)
                replies.append({"role": "tool", "name": call.name, "content": content})
            return replies

        return wait

    def _step(self, episode: Episode) -> Callable[[], Messages]:
        pending = self.toolbox.step(episode.actor, episode.last_turn)

        def wait() -> Messages:
            try:
                observation, reward, done = pending()
            except ToolError as error:
                episode.rollout.tool_failures.append(True)
                return [{"role": "user", "content": as_content({"error": str(error)})}]
            episode.rollout.tool_failures.append(False)
            episode.reward = (episode.reward or 0) + reward
            return [] if done else [{"role": "user", "content": as_content(observation)}]

        return wait

    def _reply(self, episode: Episode, replies: Messages, last: bool) -> bool:
        """Append the replies outside the loss mask, and return whether the model gets another turn."""
        if not replies:
            return False
        rollout = episode.rollout
        text, tokens = self.render.continuation(replies, rollout.tokens[-1], self.stop_tokens)
        if last or len(tokens) >= self._room(episode):
            episode.rollout = replace(rollout, finish_reason="length")
            return False
        given = Rollout.given(self._stop_token(rollout) + text, tokens, replies)
        episode.cue, episode.rollout = text, rollout.extended(given)
        return True

    def _stop_token(self, rollout: Rollout) -> str:
        """Return the token that ended the last turn, which its text leaves out."""
        return self.render.tokenizer.decode(rollout.tokens[-1:]) * (rollout.tokens[-1] in self.stop_tokens)


def with_observation(longest: int, toolbox: Toolbox | None, context: int | None) -> int:
    """Add room for an environment's first observation to the longest prompt and completion."""
    roomy = longest + _OBSERVATION_TOKENS * bool(toolbox and toolbox.has_environment)
    return min(roomy, context or roomy)


def as_group(episodes: Sequence[Episode]) -> tuple[Prompt, list[Rollout]]:
    """Return the prompt that the episodes share. Where observations differ, the rest leads each rollout."""
    shared = list(commonprefix([episode.prompt.tokens for episode in episodes]))
    if not shared:
        raise InputError(
            f"Problem {episodes[0].problem.id}: the prompts of its rollouts have no token in common."
        )
    text = commonprefix([episode.prompt.text for episode in episodes])
    rollouts = [
        Rollout.given(e.prompt.text[len(text) :], e.prompt.tokens[len(shared) :]).extended(e.rollout)
        for e in episodes
    ]
    return replace(episodes[0].prompt, text=text, tokens=shared), rollouts
