import math
import shlex
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple

from pydantic import Field, field_validator

from fgrpo.config import Affects, Holds, PythonObject, Settings
from fgrpo.runtime.user_code import is_user_function, stored_name

WALL_CLOCK_FACTOR = 10  # times verifier_timeout, for a verifier that waits or shares a busy machine
GRADING_BY_SOURCE = ("verifier", "success_threshold", "extract_gold", "tolerance")


class VerifierSettings(Settings):
    """Verifier"""

    verifier: Annotated[str | None, Affects.GRADING, Holds.FUNCTION] = None
    """A built-in verifier (math, choice, code...) or FILE.py:FUNCTION. By default each row picks one."""
    success_threshold: Annotated[float | None, Affects.GRADING] = None
    """The lowest reward that counts as correct. It is needed for rewards other than 0/1 and -1/+1."""
    extract_gold: Annotated[bool, Affects.GRADING] = False
    """Give your own verifier the final answer extracted from the gold, instead of the gold as written."""
    tolerance: Annotated[float | None, Affects.GRADING] = Field(None, ge=0, lt=1)
    """The relative error that the math verifier accepts. The default is the benchmark's tolerance, or 0."""
    synlogic_path: Annotated[str | None, Affects.GRADING | Affects.SPEED, Holds.FILE] = None
    """Your SynLogic checkout. Its verifiers call eval on model output; we allow only arithmetic there."""
    code_sandbox: Annotated[str, Affects.GRADING | Affects.SPEED] = "auto"
    """What isolates programs: bubblewrap, landlock, a wrapper command, or none. auto tries the first two."""
    verifier_timeout: Annotated[float, Affects.GRADING | Affects.SPEED] = Field(5.0, gt=0)
    """CPU seconds that the verifier may spend on a completion. By the clock it gets ten times that."""
    verifier_memory: Annotated[float, Affects.GRADING | Affects.SPEED] = Field(2.0, ge=0)
    """Gigabytes by which a verifier process may grow after it has started, on Linux. 0 means no limit."""
    verifier_workers: Annotated[int | None, Affects.SPEED] = Field(None, ge=0)
    """Verifier processes; by default one per core, up to 8. 0 grades in the main process, with no timeout."""
    verifier_concurrency: Annotated[int, Affects.SPEED] = Field(64, ge=1)
    """How many calls of an async verifier or reward may be in progress at once."""

    @field_validator("code_sandbox")
    @classmethod
    def _a_command(cls, text: str) -> str:
        if not shlex.split(text):
            raise ValueError("must not be empty")
        return text

    @field_validator("verifier", mode="before")
    @classmethod
    def _name_a_function(cls, value: Any) -> Any:
        return stored_name(value)


class RewardSettings(Settings):
    """Shaping rewards"""

    rewards: Annotated[list[str], Affects.LEARNING, Holds.FUNCTION] = Field(default_factory=list)
    """Rewards to add to the verifier's, each as FILE.py:FUNCTION=WEIGHT or {function: ..., weight: ...}."""

    @field_validator("rewards", mode="before")
    @classmethod
    def _with_weights(cls, terms: Any) -> Any:
        return list(map(_canonical_term, terms)) if isinstance(terms, list | tuple) else terms


class RewardTerm(NamedTuple):
    name: str
    function: str
    weight: float


def reward_terms(rewards: Sequence[str]) -> list[RewardTerm]:
    """Parse the setting `rewards`. Functions that share a name are numbered."""
    terms: dict[str, RewardTerm] = {}
    for text in rewards:
        function, _, weight = text.rpartition("=")
        name = function.rpartition(":")[2].strip()
        name = f"{name}_{len(terms) + 1}" if name in (*terms, "verifier") else name
        function = PythonObject(function, text.value) if isinstance(text, PythonObject) else function
        terms[name] = RewardTerm(name, function, float(weight))
    return list(terms.values())


def _canonical_term(term: Any) -> str:
    if isinstance(term, str):
        file, colon, rest = term.rpartition(":")
        name, _, weight = rest.partition("=")
        term = {"function": file + colon + name, "weight": weight or 1}
    if not isinstance(term, Mapping) or set(term) - {"weight"} != {"function"}:
        raise ValueError("each must have a `function`, may have a `weight`, and has nothing else")
    if not is_user_function(str(term["function"])):
        raise ValueError("a function is named as FILE.py:FUNCTION")
    try:
        if math.isfinite(value := float(term.get("weight", 1))):
            return f"{term['function']}={value!r}"
    except (TypeError, ValueError):
        pass
    raise ValueError("a weight must be a number")
