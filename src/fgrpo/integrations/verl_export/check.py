"""Import what a verl run will need, without starting Ray. `run.sh` calls this with its own arguments."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec

from fgrpo.errors import describe_error

_FRESH = "Install verl[verl-core]==0.9.1 and fgrpo in a new environment."
_MODULES = (
    "transfer_queue",
    "verl.trainer.ppo.v1",
    "verl.workers.engine.fsdp",
    "fgrpo.integrations.verl_hooks",
    "fgrpo.integrations._grading",
)


def faults(overrides: Sequence[str]) -> list[str]:
    """Say what is wrong with this environment, for a run with these further overrides."""
    if fault := _failure("verl"):
        return [f"{fault} {_FRESH}"]
    found = []
    if "fgrpo.integrations.verl" not in sys.modules:
        found.append(
            _failure("fgrpo.integrations.verl")
            or "verl has not loaded the fgrpo plug-in. Install fgrpo with pip, and unset "
            "VERL_USE_EXTERNAL_PLUGINS or add fgrpo to it."
        )
    if fault := next(filter(None, map(_failure, _MODULES)), None):  # later ones would fail for its reason
        found.append(f"{fault} {_FRESH}")
    value_head = "AutoModelForCausalLMWithValueHead"
    if find_spec("trl") and _failure("trl.experimental.ppo", value_head) and _failure("trl", value_head):
        found.append(f"verl's workers import {value_head}, which the installed TRL lacks. Uninstall trl.")
    given = {key.lstrip("+"): value for key, _, value in (word.partition("=") for word in overrides)}
    engine = given.get("actor_rollout_ref.rollout.name", "vllm")
    if engine in ("vllm", "sglang") and (fault := _failure(engine)):
        found.append(f"{fault} Install verl[{engine}]==0.9.1.")
    attention = "actor_rollout_ref.model.override_config.attn_implementation"
    # transformers can fetch FlashAttention through `kernels`.
    if attention not in given and not find_spec("kernels") and (fault := _failure("flash_attn")):
        found.append(
            f"{fault} Install verl[fsdp]==0.9.1, or pass +{attention}=sdpa and "
            "actor_rollout_ref.model.use_remove_padding=False."
        )
    return found


def _failure(module: str, name: str = "__name__") -> str | None:
    try:
        getattr(import_module(module), name)
    except Exception as error:  # libraries that do not fit each other fail in many ways
        return f"Cannot import {module} ({describe_error(error)})."
    return None


if __name__ == "__main__":
    sys.exit("\n".join(faults(sys.argv[1:])) or None)
