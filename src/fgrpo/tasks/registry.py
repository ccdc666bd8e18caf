"""Every generated task and built-in verifier, by name. To add a task, add it to `TASKS`."""

from fgrpo.data.layouts import RowVerifiers
from fgrpo.tasks.countdown import CountdownTask
from fgrpo.tasks.maze import MazeTask
from fgrpo.tasks.reasoning_gym import ReasoningGymTask
from fgrpo.tasks.task import Task
from fgrpo.verifiers.choice import ChoiceGrader
from fgrpo.verifiers.code.grader import CodeGrader
from fgrpo.verifiers.custom import RewardFunction
from fgrpo.verifiers.exact_match import EXACT_MATCH, ExactMatchGrader
from fgrpo.verifiers.ifeval import IFEvalGrader
from fgrpo.verifiers.math.grader import MathGrader
from fgrpo.verifiers.routing import RoutingVerifier
from fgrpo.verifiers.settings import VerifierSettings
from fgrpo.verifiers.synlogic import SynLogicGrader
from fgrpo.verifiers.verdict import Grader
from fgrpo.verifiers.verifier import Verifier

TASKS: dict[str, Task] = {task.name: task for task in (CountdownTask(), MazeTask(), ReasoningGymTask())}


def graders() -> dict[str, type[Grader]]:
    general = {
        "math": MathGrader,
        "choice": ChoiceGrader,
        "code": CodeGrader,
        EXACT_MATCH: ExactMatchGrader,
        "ifeval": IFEvalGrader,
        "synlogic": SynLogicGrader,
    }
    return {**general, **{name: task.grader for name, task in TASKS.items()}}


def create_verifier(settings: VerifierSettings, function: RewardFunction | None = None) -> Verifier:
    if sources := getattr(settings, "sources", None):  # a run's or an evaluation's
        return RoutingVerifier(settings, graders(), sources)
    return Verifier(settings, graders(), function)


def row_verifiers(verifier: str | None, joined: bool = False) -> RowVerifiers:
    """`verifier` is the user's choice. Rows that are `joined` to other data are graded as that says."""
    allowed = [name for name, grader in graders().items() if not grader.runs_completions]
    return RowVerifiers(allowed, bool(verifier or joined), verifier)


def task_model(model: str) -> tuple[Task, str] | None:
    """If `model` is TASK:NAME, return the task and the name of its untrained model."""
    task, colon, name = model.partition(":")
    return (TASKS[task], name) if colon and task in TASKS else None
