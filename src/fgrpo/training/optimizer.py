"""AdamW with gradient clipping, in 32 or 8 bits, and its state as tensors for a checkpoint."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import get_scheduler

from fgrpo.errors import Diverged, explain_out_of_memory
from fgrpo.model.policy import Policy
from fgrpo.model.quantization import import_bitsandbytes
from fgrpo.runtime.distributed import SINGLE_PROCESS, Distributed
from fgrpo.training.settings import OptimizerSettings

_CALLBACKS_RATE = "lr"  # its name in a checkpoint


class _OwnRate(float):
    """Marks a learning rate that we set, so that a callback's is noticed even if it is equal."""


class Optimizer:
    """It also takes a step when nothing was back-propagated."""

    def __init__(
        self, policy: Policy, settings: OptimizerSettings, distributed: Distributed = SINGLE_PROCESS
    ) -> None:
        self._named, self._settings, self._distributed = policy.trainable(), settings, distributed
        self._weights = list(self._named.values())
        self.updates = 0  # counted before each step, so an unchanged count means unchanged weights
        self._callbacks_rate: float | None = None
        distributed.broadcast_tensors(weight.data for weight in self._weights)
        options: dict[str, Any] = {"lr": _OwnRate(settings.lr), "weight_decay": settings.weight_decay}
        self.adamw: torch.optim.Optimizer
        if settings.optimizer == "adamw_8bit":
            self.adamw = _adamw_8bit(policy, self._weights, options)
        else:
            self.adamw = torch.optim.AdamW(self._weights, **options, fused=True)

    def rate(self, step: int, steps: int) -> float:
        """Return a step's learning rate. One that a callback has set holds until it sets another."""
        # Some of a callback's events happen only in the main process.
        if (rate := self._distributed.broadcast(self._rate_of_callback())) is not None:
            self._callbacks_rate = rate
            return rate
        return self._settings.peak_lr * schedule_factor(self._settings, step, steps)

    def _rate_of_callback(self) -> float | None:
        found = self.adamw.param_groups[0]["lr"]
        return self._callbacks_rate if isinstance(found, _OwnRate) else float(found)

    @explain_out_of_memory("updating the weights", "Set lora_rank, or use a smaller model.")
    def apply(self, lr: float, loss: float) -> float:
        """Take a step and clear the gradient. Returns its norm before clipping."""
        for weight in self._weights:
            # AdamW skips a weight without a gradient, whereas momentum and decay apply to a zero one.
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        gradients = [weight.grad for weight in self._weights if weight.grad is not None]
        self._distributed.all_reduce(gradients)  # a sum, since the loss is already normalized over all ranks
        norm = torch.nn.utils.get_total_norm(gradients)
        if not (norm.isfinite() and all(map(math.isfinite, self._distributed.all_gather(loss)))):
            raise Diverged(
                "The loss or its gradient is not finite, so the run stops before updating the weights. "
                "Lower lr, or check the size of the rewards."
            )
        if norm > self._settings.max_grad_norm:
            torch.nn.utils.clip_grads_with_norm_(self._weights, self._settings.max_grad_norm, norm)
        self.adamw.param_groups[0]["lr"] = _OwnRate(lr)
        self.updates += 1
        self.adamw.step()
        self.adamw.zero_grad()  # sampling needs the memory
        return float(norm)

    def state_tensors(self) -> dict[str, Tensor]:
        def own(kind: str, value: Any) -> Tensor:
            # bitsandbytes counts steps in an int, and shares its tables, which safetensors refuses.
            return value.clone() if kind.startswith("qmap") else torch.as_tensor(value)

        rate = self._rate_of_callback()
        set_rate = {} if rate is None else {_CALLBACKS_RATE: torch.tensor(rate, dtype=torch.float64)}
        return set_rate | {
            f"{name}/{kind}": own(kind, value)
            for name, weight in self._named.items()
            for kind, value in self.adamw.state.get(weight, {}).items()
        }

    def load_state_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        for key, value in tensors.items():
            if key == _CALLBACKS_RATE:
                self._callbacks_rate = float(value)
                continue
            name, _, kind = key.rpartition("/")
            weight, counts = self._named[name], kind == "step" and not value.is_floating_point()
            self.adamw.state[weight][kind] = int(value) if counts else value.to(weight.device, copy=True)


def schedule_factor(settings: OptimizerSettings, step: int, steps: int) -> float:
    """This is transformers' schedule, except that a warm-up skips its first step, whose rate is 0."""
    name = "constant_with_warmup" if settings.lr_scheduler == "constant" else settings.lr_scheduler
    unused = torch.optim.SGD([torch.zeros(0)])
    return get_scheduler(name, unused, max(1, settings.lr_warmup_steps), steps + 1).lr_lambdas[0](step)


def _adamw_8bit(policy: Policy, weights: list[Any], options: Mapping[str, Any]) -> torch.optim.Optimizer:
    embedding = getattr(policy.model.get_input_embeddings(), "weight", None)

    class AdamW8bit(import_bitsandbytes("optimizer adamw_8bit").optim.AdamW8bit):  # type: ignore[misc]
        def get_config(self, group_index: int, index: int, group: Mapping[str, Any]) -> dict[str, Any]:
            # As in transformers, embeddings keep 32 bits, or a rare token's moments would round to 0.
            bits = {"optim_bits": 32} if group["params"][index] is embedding else {}
            return super().get_config(group_index, index, group) | bits

    return AdamW8bit(weights, **options)
