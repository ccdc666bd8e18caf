"""The settings that the plug-ins for TRL's two GRPO trainers share."""

import json
from collections.abc import Sequence
from dataclasses import field
from typing import Any

from fgrpo.errors import InputError, suggestion
from fgrpo.integrations._advantages import HostEstimator, host_settings


class _Unset(float):
    """A default that can be told from the same number written out."""


_HELP = {
    "focal_gamma": "Advantages are scaled by (1 - success rate)^focal_gamma. 0 turns that off.",
    "focal_reward": "The name of the reward function that means correct, if there are several.",
    "focal_threshold": "Its lowest reward for a correct rollout. Not needed for 0/1 or -1/+1 rewards.",
    "focal_gamma_schedule": "A schedule STEP:VALUE,STEP:VALUE, which replaces focal_gamma.",
    "focal_advantage": "A rule in place of TRL's, such as recommended, maxrl or FILE.py:FUNCTION.",
    "focal_advantage_kwargs": 'The settings of that rule, such as {"pass_k": 2}.',
}


def focal_field(name: str) -> Any:
    return field(default=_Unset(0.5) if name == "focal_gamma" else None, metadata={"help": _HELP[name]})


def resolve_focal_settings(config: Any) -> None:
    """Refuse bad values, and write defaults out, so that a saved config says what `recommended` meant."""
    if isinstance(config.focal_advantage_kwargs, str):
        try:
            config.focal_advantage_kwargs = dict(json.loads(config.focal_advantage_kwargs))
        except (ValueError, TypeError) as error:
            raise InputError(f"focal_advantage_kwargs must be a JSON object: {error}") from None
    settings = create_estimator(config).settings
    config.focal_gamma, config.focal_advantage = settings.gamma_at(0), settings.advantage


def create_estimator(config: Any) -> HostEstimator:
    settings = host_settings(
        None if isinstance(config.focal_gamma, _Unset) else config.focal_gamma,
        config.focal_gamma_schedule,
        config.focal_advantage,
        config.focal_advantage_kwargs,
    )
    return HostEstimator(settings, config.focal_threshold, "the config's focal_threshold")


def correctness_column(names: Sequence[str], chosen: Any, needed: bool) -> int | None:
    """Return the index of the reward function that decides correctness. There may be none if not `needed`."""
    listed = ", ".join(map(repr, names))
    if chosen is None:
        if len(names) > 1 and needed:
            raise InputError(f"Set focal_reward to the reward function that means correct, among {listed}.")
        return 0 if len(names) == 1 else None
    chosen = getattr(chosen, "__name__", chosen)
    if names.count(chosen) != 1:
        hint = " Give them distinct names." if chosen in names else suggestion(str(chosen), names)
        raise InputError(f"focal_reward is {chosen!r}, and must name exactly one of {listed}.{hint}")
    return names.index(chosen)
