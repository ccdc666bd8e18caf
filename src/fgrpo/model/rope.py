"""Make LongRoPE independent of the batch.

transformers switches every row to the long factors as soon as one row passes the original context. We choose
once, by the longest sequence allowed, as vLLM does by `max_model_len`.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import pad

log = logging.getLogger(__name__)


def fix_longrope_factors(model: nn.Module, config: Any, longest: int) -> None:
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = [rope, *(value for value in rope.values() if isinstance(value, dict))]  # may differ by layer type
    limits = [
        kind["original_max_position_embeddings"] for kind in kinds if kind.get("rope_type") == "longrope"
    ]
    if not limits:
        return
    if longest > min(limits):
        log.info("Sequences may exceed %d tokens, so all of them use LongRoPE's long factors.", min(limits))
    for module in model.modules():
        if getattr(module, "config", None) is config and hasattr(module, "rope_type"):
            vars(module)["forward"] = partial(_embed, partial(type(module).forward, module), longest - 1)


def _embed(
    forward: Callable[..., tuple[Tensor, ...]],
    last: int,
    x: Tensor,
    position_ids: Tensor,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, ...]:
    """Embed the last possible position too, and drop its result."""
    parts = forward(x, pad(position_ids, (0, 1), value=last), *args, **kwargs)
    return tuple(part[..., :-1, :] for part in parts)
