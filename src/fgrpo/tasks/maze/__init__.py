"""The paper's maze task: `maze:SIZE[,loops=COUNT]`, and the models `maze:small` and `maze:paper`."""

from typing import Any

from fgrpo.data.problem import Problem, ProblemSet
from fgrpo.tasks.maze.generator import ALPHABET, ROW_END, maze_problems
from fgrpo.tasks.maze.grader import MazeGrader
from fgrpo.tasks.task import Task


class MazeTask(Task):
    name = "maze"
    grader = MazeGrader
    evaluated_by_default = True  # its exact evaluation is cheap
    disjoint_splits = True

    def load(self, spec: str, split: str) -> ProblemSet:
        return maze_problems(spec or "11", split)

    def solutions(self, problem: Problem) -> list[str]:
        return (problem.answer or "").split()

    def scores_exactly(self, tokenizer: Any) -> bool:
        from fgrpo.tasks.maze.model import is_maze_tokenizer  # imported late, because it needs torch

        return is_maze_tokenizer(tokenizer)

    def create_model(self, name: str, context_length: int, seed: int) -> tuple[Any, Any]:
        from fgrpo.tasks.maze.model import create_model

        return create_model(name, context_length, seed)

    def format_prompt(self, prompt: str) -> str:
        return prompt.replace(ROW_END, "\n") if set(prompt) <= set(ALPHABET) else prompt
