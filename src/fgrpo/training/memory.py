"""Estimate a run's memory from the model's config, before any weights are loaded."""

import logging
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from fgrpo.model.footprint import (
    MAX_TOKENS,
    MIN_TOKENS,
    activation_bytes,
    cache_values,
    default_rows,
    default_token_budget,
    row_bytes,
)
from fgrpo.model.loading import ModelFiles, resolve_device, resolve_dtype
from fgrpo.model.logprobs import logits_per_chunk
from fgrpo.rollout.engine import SHARED_GPU_FRACTION, shares_device
from fgrpo.runtime.machine import available_memory
from fgrpo.training.settings import TrainSettings

log = logging.getLogger(__name__)

RUNTIME_BYTES = 1e9  # CUDA's context and libraries, or Python's
_VLLM_OVERHEAD = 3e9  # its activations and CUDA graphs
_VLLM_SEQUENCES = 8  # the fewest that its KV cache should hold
_USUAL_PROMPT = 512  # tokens, if max_prompt_tokens is not set
_NF4_BYTES = 0.5 + 4 / 64  # for a weight, with its block's scale


@dataclass(frozen=True)
class MemoryEstimate:
    """Bytes on one device. Sampling and the update take turns, and both come on top of `state`."""

    state: float  # the weights, AdamW's moments and any reference weights
    update: float  # the gradients and activations
    sampling: float  # the KV cache, or a vLLM server on the same device
    micro_batch_tokens: int  # the user's, or what fits the device
    sampling_batch_size: int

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
    tables = {id(part.weight) for part in (model.get_input_embeddings(), model.get_output_embeddings())}
    shapes = [w.shape for w in model.parameters() if w.ndim > 1 and id(w) not in tables]
    embedding = model.get_input_embeddings().weight.numel()
    trained, frozen = weights, 0.0
    if lora_rank:
        trained = sum(lora_rank * sum(shape[-2:]) * math.prod(shape[:-2]) for shape in shapes)
        frozen = weights * size - sum(map(math.prod, shapes)) * (size - _NF4_BYTES) * settings.load_in_4bit
    cast = 2 * trained * (size == 2)  # a bfloat16 copy of the float32 weights
    moments = 8 * trained if settings.optimizer == "adamw" else 2 * trained + 6 * embedding * (not lora_rank)
    state = RUNTIME_BYTES + frozen + moments + 4 * trained * (1 + (settings.kl_coef > 0))
    usable = SHARED_GPU_FRACTION * available_memory(device) - state

    longest = (settings.max_prompt_tokens or _USUAL_PROMPT) + max_new_tokens
    rollouts, tokens = (
        settings.batch_rollouts,
        longest if device.type == "cuda" else max_new_tokens,
    )
    rows = settings.sampling_batch_size or default_rows(config, dtype, device, tokens, usable - cast)
    sampling: float = cast + min(rows, rollouts) * row_bytes(config, dtype, device, tokens)
    if settings.engine == "vllm":
        sampling = (
            weights * size + _VLLM_OVERHEAD + _VLLM_SEQUENCES * longest * cache_values(config) * 2 * size
        )
    sampling *= shares_device(settings, device)

    per_token = activation_bytes(config, dtype, bool(lora_rank))
    chunk = min(logits_per_chunk(device), rollouts * max_new_tokens * config.vocab_size)
    fixed = 4 * trained + cast + 10 * chunk  # logits in 16 and 32 bits, and their log-probabilities
    budget = settings.micro_batch_tokens or default_token_budget(config, dtype, device)
    if device.type == "cuda" and not settings.micro_batch_tokens:
        # A server that samples during the update gets half of what is left. Otherwise a fifth stays spare.
        room = (
            (usable - fixed - sampling) / 2 if settings.max_staleness and sampling else 0.8 * (usable - fixed)
        )
        budget = min(MAX_TOKENS, max(MIN_TOKENS, int(room // per_token)))
    in_pass = min(budget, rollouts * longest)
    layers, width = (getattr(config, name, 32) for name in ("num_hidden_layers", "hidden_size"))
    recomputed = max(in_pass, longest) * (4 * layers * width + 2 * per_token / layers)
    activations = recomputed if settings.activation_checkpointing else max(recomputed, in_pass * per_token)
    return MemoryEstimate(state, fixed + activations, sampling, budget, rows)


def check_memory(settings: TrainSettings, files: ModelFiles, max_new_tokens: int) -> MemoryEstimate | None:
    """Return the estimate for this run, if there can be one, and warn if it exceeds the device."""
    device = resolve_device(settings.device)
    dtype, rank = resolve_dtype(settings.dtype, device), files.lora.r if files.lora else settings.lora_rank
    try:
        quantized = settings.model_copy(update={"load_in_4bit": files.load_in_4bit})
        estimate = estimate_memory(files.config, quantized, dtype, device, max_new_tokens, rank)
    except Exception as error:  # an architecture may fail in any way without weights, and still load
        log.debug("The memory cannot be estimated: %s", error)
        return None
    if settings.steps or settings.sft_steps:
        warn_if_too_large(estimate, settings, available_memory(device))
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
        (
            not settings.lora_rank and settings.optimizer == "adamw" and estimate.state > 0.3 * capacity,
            "set optimizer to adamw_8bit",
        ),
        (
            settings.lora_rank and not settings.load_in_4bit and estimate.state > 0.3 * capacity,
            "set load_in_4bit",
        ),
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
        "This run may need %.1f GB, and the device has %.1f GB for it. The estimate has %.1f GB of "
        "weights and "
        "optimizer state, %.1f GB for the update and %.1f GB for sampling. To need less, %s.",
        *(part / 1e9 for part in (peak, capacity, estimate.state, estimate.update, estimate.sampling)),
        ", or ".join(text for helps, text in remedies if helps),
    )
