"""The user's own reward function, in TRL's signature, verl's, or the plain `(completion, answer)`."""

import asyncio
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

from fgrpo.errors import InputError
from fgrpo.verifiers import gold
from fgrpo.verifiers.verdict import Attempt, Grader, Verdict

RewardFunction = Callable[..., Any]
_SIGNATURES = (
    "f(completion, answer), TRL's f(completions, **columns) "
    "or verl's f(data_source, solution_str, ground_truth, extra_info)"
)


class CustomGrader(Grader):
    failure_reward = None  # we do not know the reward of a wrong answer on the user's scale
    needs_answer = False
    deterministic = False

    def __init__(self, function: RewardFunction, extract_gold: bool = False, role: str = "verifier") -> None:
        self._function, self._extract_gold = function, extract_gold
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self._parameters = inspect.signature(function).parameters
        self._takes_all = any(
            parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values()
        )
        self.takes_environment = self._takes_all or bool(
            {"environment", "environments"} & set(self._parameters)
        )
        self.whole_groups = bool(
            {"completions", "prompts", "completion_ids", "environments"} & set(self._parameters)
        )
        self._arguments = _verl_arguments if "solution_str" in self._parameters else _plain_arguments
        if not (
            self.whole_groups
            or {"solution_str", "completion", "messages", "environment"} & set(self._parameters)
        ):
            raise InputError(
                f"The {role}'s parameters ({', '.join(self._parameters)}) match none of {_SIGNATURES}."
            )

    def read_gold(self, attempt: Attempt) -> Any:
        """Pass the gold on as the data has it. A number arrives as text, so that 3.10 keeps its spelling."""
        if self._extract_gold and attempt.verifier in (None, "math", "choice"):
            return gold.extract_gold(attempt.answer) or None
        if not self._extract_gold and isinstance(attempt.answer, str | list | Mapping):
            return None if attempt.answer == "" else attempt.answer
        return super().read_gold(attempt)

    def grade(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        return self._verdicts([_awaited(result) for result in self._calls(attempts)], len(attempts))

    async def grade_async(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        return self._verdicts([await result for result in self._calls(attempts)], len(attempts))

    def _calls(self, attempts: Sequence[Attempt]) -> Iterator[Any]:
        for offered in [_trl_arguments(attempts)] if self.whole_groups else map(self._arguments, attempts):
            yield self._function(
                **{k: v for k, v in offered.items() if self._takes_all or k in self._parameters}
            )

    def _verdicts(self, returned: list[Any], count: int) -> list[Verdict]:
        results = returned[0] if self.whole_groups else returned
        if isinstance(results, Mapping | str) or not hasattr(results, "__len__") or len(results) != count:
            raise ValueError(f"it must return a list with a reward for each completion, not {results!r:.60}")
        return [_verdict(result) for result in results]


def _awaited(result: Any) -> Any:
    """A plain function may still return a coroutine, as one that wraps an async function does."""
    if not inspect.iscoroutine(result):
        return result
    with ThreadPoolExecutor(1) as thread:  # in a notebook, this thread's event loop is already running
        return thread.submit(asyncio.run, result).result()


def _plain_arguments(attempt: Attempt) -> dict[str, Any]:
    own = {"completion": attempt.completion, "answer": attempt.answer, "prompt": attempt.prompt}
    turns = {
        "messages": list(attempt.messages),
        "environment": attempt.environment,
        "environment_reward": attempt.environment_reward,
    }
    return {**attempt.row, **own, "finished": attempt.finished, **(turns if attempt.messages else {})}


def _verl_arguments(attempt: Attempt) -> dict[str, Any]:
    row = attempt.row
    reward_model = row.get("reward_model")
    return {
        "data_source": row.get("data_source", attempt.source),
        "solution_str": attempt.completion,
        "ground_truth": reward_model.get("ground_truth")
        if isinstance(reward_model, Mapping)
        else attempt.answer,
        "extra_info": dict(row.get("extra_info") or row),
    }


def _trl_arguments(attempts: Sequence[Attempt]) -> dict[str, Any]:
    first = attempts[0]  # a call never spans problems
    columns = {"answer": first.answer, **first.row}
    chat = not isinstance(first.prompt, str)
    return {
        **{
            name: [value] * len(attempts)
            for name, value in columns.items()
            if name not in ("prompt", "completion")
        },
        "prompts": [first.prompt] * len(attempts),
        "completions": [
            list(a.messages) or ([{"role": "assistant", "content": a.completion}] if chat else a.completion)
            for a in attempts
        ],
        **({} if first.environment is None else {"environments": [a.environment for a in attempts]}),
        "completion_ids": [list(attempt.tokens) for attempt in attempts],
        "trainer_state": SimpleNamespace(global_step=max(0, first.step - 1)),
        # TRL's hooks into its own logs, which a function may call unconditionally.
        "log_extra": lambda *_, **__: None,
        "log_metric": lambda *_, **__: None,
    }


def _verdict(result: Any) -> Verdict:
    correct = None
    if isinstance(result, Mapping):
        correct = result.get("correct", result.get("acc"))
        if correct is None and not {"reward", "score"} & set(result):
            raise ValueError(f"it returned a dict with no 'reward', 'score' or 'correct': {list(result)}")
        if correct not in (None, 0, 1):
            raise ValueError(f"'correct' must be true or false, not {correct!r:.60}")
        result = result.get("reward", result.get("score", correct))
    if result is not None and (not hasattr(result, "__float__") or math.isinf(result)):
        raise ValueError(f"a reward must be a finite number or None, not {result!r:.60}")
    if result is None or math.isnan(result):
        return Verdict(None)
    return Verdict(float(result), None if correct is None else bool(correct))
