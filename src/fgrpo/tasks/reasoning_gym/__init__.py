"""The tasks of the reasoning-gym library: `reasoning-gym:TASK[,OPTION=VALUE...]`."""

from fgrpo.data.problem import ProblemSet
from fgrpo.tasks.reasoning_gym.generator import gym_problems
from fgrpo.tasks.reasoning_gym.grader import GymGrader
from fgrpo.tasks.task import Task


class ReasoningGymTask(Task):
    name = "reasoning-gym"
    grader = GymGrader

    def load(self, spec: str, split: str) -> ProblemSet:
        return gym_problems(spec, split)
