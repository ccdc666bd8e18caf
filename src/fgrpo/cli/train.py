from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from fgrpo.cli.flags import with_flags
from fgrpo.cli.output import print_pass_at_k
from fgrpo.training.recipe import resolve_settings
from fgrpo.training.settings import ROOMS


@with_flags(*ROOMS)
def train(
    recipe: Path | None = None, /, *, resume: Annotated[bool, Parameter(negative=())] = False, **settings: Any
) -> None:
    """Train a model with GRPO, DAPO or CISPO and the focal weight.

    --model, --data and --out are needed, as flags or in the recipe.

    Args:
        recipe: A YAML file of settings, under the flags' names. Flags override it.
        resume: Continue the run in --out from its newest checkpoint.
    """
    resolve_settings(recipe, settings, resume)  # a mistake is reported before the wait for torch

    from fgrpo.training import run

    result = run.train(recipe, resume=resume, **settings)
    if result.evals:
        first, last = result.evals[0], result.evals[-1]
        rows = {f"step {row['step']}": row["pass_at_k"] for row in (first, last)}
        ks = [k for k in last["pass_at_k"] if k in first["pass_at_k"]]
        print_pass_at_k(rows, [k for k in ks if k in ("1", "8", "64", "256", ks[-1])])
    print(f"Model: {result.model}")
