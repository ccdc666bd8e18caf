"""Estimate the GPU recipes' peak memory and update time, by running their shapes through the stand-in device.

Memory is the sum of the live tensors. Time is a roofline of an H100: each operation takes as long as its
arithmetic or its memory traffic, whichever is longer. Nothing here is measured on a GPU.
"""

import argparse
import gc
import random
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import standin
import torch
from gpu_check import models
from transformers import AutoModelForCausalLM

from fgrpo.model import attention
from fgrpo.model.attention import PromptGroup
from fgrpo.model.conversation import Prompt
from fgrpo.model.loading import _new_adapter
from fgrpo.model.logprobs import sequence_logprobs
from fgrpo.model.policy import Policy
from fgrpo.rollout.collector import Group
from fgrpo.rollout.rollout import Rollout
from fgrpo.training.learner import ScoredGroup
from fgrpo.training.memory import RUNTIME_BYTES, estimate_memory
from fgrpo.training.recipe import resolve_settings
from fgrpo.training.settings import TrainSettings
from fgrpo.training.setup import create_learner

RECIPES = {  # with the shape of each one's model, and its card's memory
    "qwen2.5-math-1.5b": ("qwen2.5-1.5b", 85e9),
    "qwen2.5-math-7b-lora": ("qwen2.5-7b", 85e9),
    "qwen2.5-math-1.5b-lora": ("qwen2.5-1.5b", 25.4e9),
}
BYTES_PER_SECOND, LAUNCH_SECONDS = 2.8e12, 2e-6
PRODUCT_FLOPS = {torch.bfloat16: 650e12, torch.float32: 45e12}
ATTENTION_FLOPS, MASKED_ATTENTION_FLOPS = 300e12, 130e12
TOKENS = 256 * 8 * 1000  # of the update that times are scaled to


def traffic(tensor: torch.Tensor) -> int:
    size = tensor.element_size()
    for length, stride in zip(
        tensor.shape, tensor.shape if tensor.is_sparse else tensor.stride(), strict=True
    ):
        size *= length if stride else 1
    return size


class Roofline:
    def __init__(self, policy: Policy) -> None:
        self.seconds = Counter[str]()
        self._vocabulary = policy.config.vocab_size
        self._weights = {
            tuple(sorted(weight.shape)) for weight in policy.model.parameters() if weight.ndim == 2
        }

    def __call__(self, name: str, named: dict[str, Any], result: Any) -> None:
        inputs, outputs = list(standin.tensors(named.values())), list(standin.tensors([result]))
        if name in ("index_select", "index", "gather"):
            moved = 2 * sum(map(traffic, outputs))
        elif name in ("index_add_", "index_copy_", "_index_put_impl_"):
            moved = 3 * traffic(named["values" if "put" in name else "source"])
        elif name in ("fill_", "zero_"):
            moved = traffic(inputs[0])
        else:
            moved = sum(map(traffic, inputs if name == "copy_" else inputs + outputs))
        arithmetic, every = 0.0, inputs + outputs
        if name in ("mm", "addmm", "bmm", "baddbmm_", "addmm_"):
            left, right = [
                named[key] for key in named if isinstance(named[key], torch.Tensor) and key != "out"
            ][-2:]
            kind, arithmetic = "products", 2 * left.numel() * right.shape[-1] / PRODUCT_FLOPS[left.dtype]
        elif "flash" in name:
            flops = 4 * named["query"].numel() * named["key"].shape[2] * (2.5 if "backward" in name else 1)
            masked = named.get("attn_mask") is not None
            kind, arithmetic = (
                "attention",
                flops / MASKED_ATTENTION_FLOPS if masked else flops / 2 / ATTENTION_FLOPS,
            )
        elif "adamw" in name:
            return  # its time does not grow with the tokens
        elif any(tuple(sorted(tensor.shape)) in self._weights for tensor in every):
            kind = "passes over weights"
        elif any(self._vocabulary in tensor.shape for tensor in every):
            kind = "passes over logits"
        else:
            kind = "other"
        self.seconds[kind] += max(arithmetic, moved / BYTES_PER_SECOND, LAUNCH_SECONDS)


def empty_policy(shape: str, settings: TrainSettings, layers: int | None = None) -> Policy:
    with torch.device("meta"):
        stored = torch.bfloat16 if settings.lora_rank else torch.float32
        model = AutoModelForCausalLM.from_config(models.config(shape, layers), dtype=stored)
        adapter = _new_adapter(model, settings, 0) if settings.lora_rank else None
    standin.options.dry = True
    model.to_empty(device="cuda").tie_weights()
    policy = Policy(model, models.tokenizer(), torch.bfloat16, adapter)
    attention.register()
    policy.config._attn_implementation = attention.IMPLEMENTATION
    policy.shares_prefix = policy.caches = policy.separate_head = True
    return policy


def batch(groups: int, prompt: int, lengths: Callable[[random.Random], list[int]]) -> list[ScoredGroup]:
    rng, scored = random.Random(0), []

    def tokens(count: int) -> list[int]:
        return [rng.randrange(1, 9999) for _ in range(count)]

    for _ in range(groups):
        rollouts = [Rollout("", "stop", tokens(n), [0.0] * n, [True] * n) for n in lengths(rng)]
        scored.append(
            ScoredGroup(
                Group(None, Prompt("", tokens(prompt)), rollouts, []), [1.0] * len(rollouts), 1, False
            )
        )
    return scored


def usual_lengths(rng: random.Random) -> list[int]:
    return [int(min(3072, rng.lognormvariate(6.75, 0.55))) for _ in range(8)]


def trace(recipe: str, prompt: int, layers: int | None = None, **changes: Any) -> dict[str, Any]:
    """With no `prompt` length, rollouts fill the token budget or reach their limit, for the highest peak."""
    shape, standin.memory.total = RECIPES[recipe]
    path = Path(__file__).parents[1] / "recipes" / "gpu" / f"{recipe}.yaml"
    settings = resolve_settings(path, changes | {"updates_per_step": 1}, resume=False)
    gc.collect()
    estimate = estimate_memory(
        models.config(shape, layers), settings, torch.bfloat16, standin.CUDA, 3072, settings.lora_rank
    )
    budget = estimate.micro_batch_tokens
    policy = empty_policy(shape, settings, layers)
    learner = create_learner(policy, settings.model_copy(update={"micro_batch_tokens": budget}), 3072)
    learner.optimizer.apply(0.0, 0.0)  # which allocates its state
    groups = (
        batch(2, prompt, usual_lengths)
        if prompt
        else [*batch(2, 150, lambda _: [(budget - 150) // 8] * 8), *batch(1, 1024, lambda _: [3072] * 8)]
    )
    standin.reset()
    standin.options.observer = roofline = Roofline(policy)
    learner.update(groups, 1)
    standin.options.observer = None
    if settings.max_staleness:  # each sync is then followed by a check on a few tokens
        sequence_logprobs(policy, [PromptGroup([1] * 1024, [[2] * 8] * 8)], None)
    scale = TOKENS / sum(len(rollout.tokens) for item in groups for rollout in item.group.rollouts)
    return {
        "budget": budget,
        "estimate": estimate.state + estimate.update - RUNTIME_BYTES,
        "peak": standin.memory.peak,
        "seconds": {kind: seconds * scale for kind, seconds in roofline.seconds.most_common()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=list(RECIPES))
    parser.add_argument("--prompt", type=int, default=150, help="tokens, in the timed update")
    parser.add_argument("--micro-batch-tokens", type=int)
    parser.add_argument("--only", choices=["time", "memory"])
    given = parser.parse_args()
    chosen = {"micro_batch_tokens": given.micro_batch_tokens} if given.micro_batch_tokens else {}
    standin.install()
    for recipe in given.recipes:
        if given.only != "memory":
            seconds = trace(recipe, given.prompt, **chosen)["seconds"]
            parts = ", ".join(f"{kind} {value:.1f}" for kind, value in seconds.items())
            print(f"{recipe}: {sum(seconds.values()):.1f} s ({parts})", flush=True)
        for staleness in (0, 1) if given.only != "time" else ():
            found = trace(recipe, 0, max_staleness=staleness, **chosen)
            print(
                f"{recipe}, max_staleness {staleness}: {found['budget']} tokens a pass, peak "
                f"{found['peak'] / 1e9:.1f} GB, "
                f"estimate {found['estimate'] / 1e9:.1f} GB ({found['estimate'] / found['peak'] - 1:+.1%})",
                flush=True,
            )


if __name__ == "__main__":
    main()
