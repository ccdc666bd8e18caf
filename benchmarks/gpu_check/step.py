"""Time and profile training steps on a random model of a real one's shape."""

import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile
from transformers import AutoModelForCausalLM

from fgrpo.data.problem import Problem
from fgrpo.model.capabilities import detect_capabilities
from fgrpo.model.conversation import Prompt
from fgrpo.model.loading import policy_from_model, resolve_device, resolve_dtype
from fgrpo.objective.advantage import choose_rule
from fgrpo.rollout.collector import Group
from fgrpo.rollout.local import LocalSampler
from fgrpo.rollout.sampler import Request
from fgrpo.runtime.machine import available_memory
from fgrpo.training.learner import AdvantageEstimator, ScoredGroup
from fgrpo.training.memory import RUNTIME_BYTES, estimate_memory
from fgrpo.training.settings import TrainSettings
from fgrpo.training.setup import create_learner
from fgrpo.verifiers.verdict import Verdict
from gpu_check import models

MEMORY_LIMIT = 0.2  # of the estimate. Whole groups seldom fill the token budget, so the peak may be lower.
PROFILED_TOKENS = 4  # a profile of a whole completion would hold millions of events


def measure(name: str, shape: str | None) -> dict[str, Any]:
    device = resolve_device(name)
    gpu, dtype = device.type == "cuda", resolve_dtype("auto", device)
    prompts, group, prompt_tokens, new_tokens = (8, 8, 128, 256) if gpu else (1, 4, 32, 8)
    settings = TrainSettings.from_values(
        {
            "model": "random",
            "data": "random",
            "out": "unused",
            "device": str(device),
            "prompts_per_step": prompts,
        }
        | {"group_size": group, "max_prompt_tokens": prompt_tokens}
    )
    estimates = {
        s: estimate_memory(models.config(s), settings, dtype, device, new_tokens, 0)
        for s in models.SHAPES
        if s != "qwen2.5-7b"
    }
    room = available_memory(device) * (0.9 if gpu else 0.5)
    shape = shape or next((s for s, needed in estimates.items() if needed.peak() < room), "tiny")
    estimate = estimates[shape]
    settings = settings.model_copy(update={"micro_batch_tokens": estimate.micro_batch_tokens})

    if gpu:
        torch.cuda.set_device(device.index or 0)
        torch.cuda.reset_peak_memory_stats()
    torch.manual_seed(0)
    with device:
        policy = policy_from_model(
            settings, AutoModelForCausalLM.from_config(models.config(shape)), models.tokenizer()
        )
    obstacle = detect_capabilities(policy, prompt_tokens + new_tokens)
    learner = create_learner(policy, settings, new_tokens)
    estimator = AdvantageEstimator(settings, choose_rule(settings), new_tokens)
    asked = [
        Prompt("", row) for row in torch.randint(1, 256, (prompts, prompt_tokens), device="cpu").tolist()
    ]
    verdicts = [Verdict.binary(index % 2 == 0) for index in range(group)]  # every group is active

    def sample(step: int, limit: int = new_tokens) -> list[ScoredGroup]:
        requests = [Request(prompt, range(group), (step, number)) for number, prompt in enumerate(asked)]
        responses = LocalSampler(policy, limit).generate(requests)
        groups = [Group(Problem("0", "", None), asked[r.request], r.rollouts, verdicts) for r in responses]
        return estimator.add_advantages(groups, step)

    def now() -> float:
        if gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    for step in (1, 2):  # the first allocates the optimizer's state and chooses kernels
        began = now()
        batch = sample(step)
        sampled = now()
        metrics = learner.update(batch, step)
        ended = now()
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    tokens = sum(len(rollout.tokens) for item in batch for rollout in item.group.rollouts)
    peak = torch.cuda.max_memory_allocated() + RUNTIME_BYTES if gpu else resident
    return {
        # A CPU's peak includes whatever else its process has done.
        "passed": obstacle is None
        and metrics["grad_norm"] > 0
        and (not gpu or abs(peak / estimate.peak() - 1) <= MEMORY_LIMIT),
        "shape": shape,
        "dtype": str(dtype).removeprefix("torch."),
        "batch": f"{prompts} x {group} rollouts of {prompt_tokens} + {new_tokens} tokens",
        "step_seconds": ended - began,
        "sampling_seconds": sampled - began,
        "update_seconds": ended - sampled,
        "sampled_tokens_per_second": tokens / (sampled - began),
        "peak_gb": peak / 1e9,
        "estimated_gb": estimate.peak() / 1e9,
        **({"no_prefix_sharing": obstacle} if obstacle else {}),
        "profile": {
            "sampling": _profile(lambda: sample(3, PROFILED_TOKENS), gpu),
            "update": _profile(lambda: learner.update(batch[:1], 3), gpu),
        },
    }


def _profile(work: Callable[[], object], gpu: bool) -> list[dict[str, Any]] | str:
    """Return the operations that take the most time, or why they could not be measured."""
    try:
        with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * gpu]) as profiler:
            work()
    except RuntimeError as error:  # some clusters deny access to the GPU's counters
        return str(error)
    rows = [
        {
            "name": event.key[:100],
            "calls": event.count,
            "host_ms": round(event.self_cpu_time_total / 1e3, 2),
            "device_ms": round(event.self_device_time_total / 1e3, 2),
        }
        for event in profiler.key_averages()
    ]
    return sorted(rows, key=lambda row: -max(row["host_ms"], row["device_ms"]))[:20]
