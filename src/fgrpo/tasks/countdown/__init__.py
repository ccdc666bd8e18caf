"""Countdown for any tokenizer: `countdown[:COUNT][,OPTION=VALUE...]`."""

from fgrpo.data.problem import ProblemSet
from fgrpo.tasks.countdown.generator import countdown_problems
from fgrpo.tasks.task import Task
from fgrpo.verifiers.countdown import CountdownGrader


class CountdownTask(Task):
    name = "countdown"
    grader = CountdownGrader  # accepts brackets and prose; the problems name the stricter `exact_match`
    evaluated_by_default = True
    disjoint_splits = True

    def load(self, spec: str, split: str) -> ProblemSet:
        return countdown_problems(spec, split)
