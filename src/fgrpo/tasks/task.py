"""What a generated task provides. Only `load` and `grader` are required."""

from abc import ABC, abstractmethod
from typing import Any

from fgrpo.data.problem import Problem, ProblemSet
from fgrpo.errors import InputError
from fgrpo.verifiers.verdict import Grader


class Task(ABC):
    """A source of problems, `NAME[:SPEC][@SPLIT]`, with a built-in verifier of the same name."""

    name: str
    grader: type[Grader]
    evaluated_by_default = False  # a run evaluates on the test split even without `holdout`
    disjoint_splits = False  # no problem is in both splits, so a run need not check for overlap

    @abstractmethod
    def load(self, spec: str, split: str) -> ProblemSet:
        """Return the problems of one split. `spec` is empty if the source has none."""

    def solutions(self, problem: Problem) -> list[str]:
        """List every correct completion, for supervised warm-up and exact pass@k, or none if unknown."""
        return []

    def scores_exactly(self, tokenizer: Any) -> bool:
        """Return whether `solutions` has every text that this tokenizer can write and the grader accepts."""
        return False

    def create_model(self, name: str, context_length: int, seed: int) -> tuple[Any, Any]:
        """Return the untrained model and the tokenizer that `--model TASK:NAME` stands for."""
        raise InputError(f"{self.name} has no models of its own. Pass a hub name or a folder as the model.")

    def format_prompt(self, prompt: str) -> str:
        """Lay out one of this task's prompts for a report. Return any other text unchanged."""
        return prompt
