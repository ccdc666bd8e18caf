"""Estimate a run's memory from the model's config, before any weights are loaded."""

import logging
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from fgrpo.model.loading import ModelFiles, resolve_device, resolve_dtype
from fgrpo.model.policy import activation_bytes, default_token_budget
from fgrpo.rollout.engine import SHARED_GPU_FRACTION, shares_device
from fgrpo.runtime.machine import device_memory
from fgrpo.training.settings import TrainSettings

log = logging.getLogger(__name__)

_OVERHEAD = 1.5e9  # the runtime's own, and a chunk of logits
_VLLM_OVERHEAD = 3e9  # its activations and CUDA graphs
_VLLM_SEQUENCES = 8  # the fewest for which it is worth starting a server
_USUAL_PROMPT = 512  # tokens, if max_prompt_tokens is not set


@dataclass(frozen=True)
class MemoryEstimate:
    """Bytes on one device. Sampling and the update take turns, and both come on top of `state`."""

    state: float  # the weights, AdamW's moments and any reference weights
    update: float  # the gradients and activations
    sampling: float  # the KV cache, or a vLLM server on the same device

    def peak(self, overlapping: bool = False) -> float:
        return self.state + (self.update + self.sampling if overlapping else max(self.update, self.sampling))


def estimate_memory(
    config: Any,
    settings: TrainSettings,
    dtype: torch.dtype,
    device: torch.device,
    max_new_tokens: int,
    lora_rank: int,
) -> MemoryEstimate:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, trust_remote_code=settings.trust_remote_code)
    config, size = config.get_text_config(), dtype.itemsize
    weights = sum(weight.numel() for weight in model.parameters())
    trained, frozen, cast = weights, 0, weights * 2 * (size == 2)  # autocast keeps a bfloat16 copy
    if lora_rank:
        tables = {id(part.weight) for part in (model.get_input_embeddings(), model.get_output_embeddings())}
        shapes = [w.shape for w in model.parameters() if w.ndim > 1 and id(w) not in tables]
        trained = sum(lora_rank * sum(shape[-2:]) * math.prod(shape[:-2]) for shape in shapes)
        frozen, cast = weights * size, 0

    layers, width, heads = (
        getattr(config, n, 32) for n in ("num_hidden_layers", "hidden_size", "num_attention_heads")
    )
    longest = (settings.max_prompt_tokens or _USUAL_PROMPT) + max_new_tokens
    budget = settings.micro_batch_tokens or default_token_budget(config, dtype, device)
    budget = min(budget, settings.prompts_per_step * settings.group_size * longest)
    per_token = activation_bytes(config, dtype)
    recomputed = max(budget, longest) * (4 * layers * width + 2 * per_token / layers)
    activations = recomputed if settings.activation_checkpointing else max(recomputed, budget * per_token)

    key_heads = getattr(config, "num_key_value_heads", None) or heads
    keys = layers * key_heads * (getattr(config, "head_dim", None) or width // heads)  # values per token
    if settings.engine == "vllm":
        sampling = weights * size + _VLLM_OVERHEAD + _VLLM_SEQUENCES * longest * keys * 2 * size
    else:
        rows = min(settings.sampling_batch_size, settings.prompts_per_step * settings.group_size)
        # Our decoder's keys are float32, and on a CPU its values are too.
        sampling = cast + rows * max_new_tokens * keys * (4 + (4 if device.type == "cpu" else size))
    state = _OVERHEAD + frozen + trained * (12 + 4 * (settings.kl_coef > 0))
    return MemoryEstimate(state, 4 * trained + cast + activations, sampling)


def check_memory(settings: TrainSettings, files: ModelFiles, max_new_tokens: int) -> MemoryEstimate | None:
    """Return the estimate for this run, if there can be one, and warn if it exceeds the device."""
    device = resolve_device(settings.device)
    dtype, rank = resolve_dtype(settings.dtype, device), files.lora.r if files.lora else settings.lora_rank
    try:
        estimate = estimate_memory(files.config, settings, dtype, device, max_new_tokens, rank)
    except Exception as error:  # an architecture may fail in any way without weights, and still load
        log.debug("The memory cannot be estimated: %s", error)
        return None
    if not shares_device(settings, device):
        estimate = replace(estimate, sampling=0)
    if settings.steps or settings.sft_steps:
        warn_if_too_large(estimate, settings, device_memory(device))
    return estimate


def warn_if_too_large(estimate: MemoryEstimate, settings: TrainSettings, capacity: float) -> None:
    """It is only a warning, because completions may stay far below `max_new_tokens`."""
    overlapping = settings.max_staleness > 0
    if settings.engine == "vllm" and estimate.sampling:
        estimate = replace(estimate, sampling=estimate.sampling + (1 - SHARED_GPU_FRACTION) * capacity)
    if (peak := estimate.peak(overlapping)) <= capacity:
        return
    spare, vllm = capacity - estimate.state, settings.engine == "vllm"
    updating, sampling = estimate.update > spare, estimate.sampling > spare
    remedies = [
        (not settings.lora_rank and estimate.state > 0.3 * capacity, "set lora_rank"),
        (settings.kl_coef and not settings.lora_rank, "set kl_coef to 0"),
        (settings.dtype == "float32", "set dtype to bfloat16"),
        (spare > 0 and updating, "lower micro_batch_tokens"),
        (spare > 0 and updating and not settings.activation_checkpointing, "set activation_checkpointing"),
        (spare > 0 and sampling and not vllm, "lower sampling_batch_size or max_new_tokens"),
        (spare > 0 and overlapping and estimate.sampling, "set max_staleness to 0"),
        (spare > 0 and vllm and (sampling or overlapping), "give vLLM its own GPU with vllm_devices"),
        (True, "use a smaller model"),
    ]
    log.warning(
        "This run may need %.1f GB, and the device has %.1f GB. The estimate has %.1f GB of weights and "
        "optimizer state, %.1f GB for the update and %.1f GB for sampling. To need less, %s.",
        *(part / 1e9 for part in (peak, capacity, estimate.state, estimate.update, estimate.sampling)),
        ", or ".join(text for helps, text in remedies if helps),
    )
