"""Compare our fast paths with the plain Hugging Face model, and a resumed run with an unbroken one."""

import json
import shlex
import shutil
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from safetensors.torch import load_file
from torch import Tensor

import fgrpo
from fgrpo.model import kernels, logprobs
from fgrpo.model.attention import PromptGroup
from fgrpo.model.capabilities import detect_capabilities
from fgrpo.model.conversation import Prompt
from fgrpo.model.loading import load_policy
from fgrpo.model.logprobs import micro_batches, token_logprobs
from fgrpo.model.policy import Policy
from fgrpo.model.prefix import Prefix
from fgrpo.model.settings import PolicySettings, RuntimeSettings
from fgrpo.rollout.local import LocalSampler
from fgrpo.rollout.sampler import Request
from gpu_check.models import save_tiny

# Prompts and completions, in tokens. The first group gets a masked row of 192 keys, a length at which cuDNN's
# gradient is reported to be NaN. The second gets plain causal rows.
LENGTHS = [(160, [9, 9, 9, 9]), (5, [60, 188]), (100, [30, 20, 10])]
FLOAT32_LIMIT = 1e-3
BFLOAT16_FACTOR = 3  # times the error that the plain model itself has in bfloat16


def against_plain(
    device: str, dtype: str, lora_rank: int, share: bool, recompute: bool, budget: int = 4096, chunk: int = 0
) -> dict[str, Any]:
    """The reference is the plain model in float32 with eager attention, one unpadded row at a time.

    A small token `budget` splits the groups, and `chunk` is the number of tokens whose logits are held at
    once.
    """
    with TemporaryDirectory() as folder:
        source = save_tiny(Path(folder))
        policy, plain, exact = (_policy(source, device, d, lora_rank) for d in (dtype, dtype, "float32"))
    obstacle = detect_capabilities(policy, 256, share)
    generator = torch.Generator().manual_seed(0)

    def tokens(count: int) -> list[int]:
        return torch.randint(1, 256, (count,), generator=generator).tolist()

    batch = [PromptGroup(tokens(prompt), [tokens(n) for n in lengths]) for prompt, lengths in LENGTHS]
    for reference in (plain, exact):
        reference.model.set_attn_implementation("eager")
    usual, expected = _plain_logprobs(plain, batch), _plain_logprobs(exact, batch)
    advantages = torch.randn(len(usual), generator=generator).to(policy.device)
    with patch.object(logprobs, "logits_per_chunk", lambda _: (chunk or 4096) * policy.config.vocab_size):
        ours = _backward(policy, batch, advantages, budget, recompute)
    (usual @ advantages).backward()
    (expected @ advantages).backward()
    gradients = [
        torch.cat([w.grad.flatten() for w in p.trainable().values()]) for p in (policy, plain, exact)
    ]

    requests = [
        Request(Prompt("", list(group.prompt)), range(4), (number,)) for number, group in enumerate(batch)
    ]
    responses = sorted(LocalSampler(policy, 16, batch_size=8).generate(requests))
    sampled = [
        PromptGroup(batch[r.request].prompt, [rollout.tokens for rollout in r.rollouts]) for r in responses
    ]
    reported = torch.tensor(
        [value for r in responses for rollout in r.rollouts for value in rollout.logprobs]
    )

    def errors(values: Tensor, gradient: Tensor) -> list[float]:
        relative = (gradient - gradients[2]).norm() / gradients[2].norm()
        return [(values - expected).abs().mean().item(), relative.item()]

    found = errors(ours, gradients[0])
    found.append((reported - _plain_logprobs(exact, sampled).cpu()).abs().mean().item())
    limits = [max(FLOAT32_LIMIT, BFLOAT16_FACTOR * error) for error in errors(usual, gradients[1])]
    within = all(error <= limit for error, limit in zip(found, [*limits, limits[0]], strict=True))
    return {
        "passed": within and policy.shares_prefix == share and policy.caches,
        **dict(zip(("logprob_error", "gradient_error", "sampler_error"), found, strict=True)),
        **dict(zip(("logprob_limit", "gradient_limit"), limits, strict=True)),
        **({"no_prefix_sharing": obstacle} if share and obstacle else {}),
    }


def _backward(
    policy: Policy, batch: list[PromptGroup], advantages: Tensor, budget: int, recompute: bool
) -> Tensor:
    """Back-propagate as the trainer does, with its kernels in every layer. Return the log-probabilities."""
    found: list[Tensor] = []
    with (
        patch.object(kernels, "MIN_WEIGHTS", 1),
        kernels.training_kernels(policy),
        policy.activation_checkpointing(recompute),
    ):
        for prompt, parts in groupby(
            micro_batches(policy, batch, budget), lambda p: p.split and p.batch[0].prompt
        ):
            prefix = Prefix(policy, prompt) if prompt and policy.shares_prefix else None
            for part in parts:
                values, start = (
                    token_logprobs(policy, part.batch, prefix=prefix).logprobs,
                    sum(map(len, found)),
                )
                (values @ advantages[start : start + len(values)]).backward()
                found.append(values.detach())
            if prefix:
                prefix.backward()
    return torch.cat(found)


def resuming(device: str, changes: dict[str, Any]) -> dict[str, Any]:
    """Sums on a GPU have no fixed order, so the two runs may differ a little."""
    if {"load_in_4bit", "optimizer"} & set(changes) and not find_spec("bitsandbytes"):
        return {"passed": True, "skipped": "bitsandbytes is not installed"}
    with TemporaryDirectory() as name:
        folder = Path(name)
        settings = _run_settings(folder, device) | {"dtype": "float32"} | changes
        runs = [
            fgrpo.train(**settings, out=folder / out, steps=steps, resume=True).model
            for out, steps in [("start", 0), ("whole", 4), ("resumed", 2), ("resumed", 4)]
        ]
        base, whole, _, resumed = (
            torch.cat([w.flatten() for _, w in sorted(load_file(path / "model.safetensors").items())])
            for path in runs
        )
    difference = ((resumed - whole).norm() / (whole - base).norm()).item()
    return {"passed": difference <= 0.05, "difference_over_update": difference}


def with_vllm(device: str, command: str) -> dict[str, Any]:
    """A run stops by itself if a sync's checksums or log-probabilities are wrong."""
    if not shutil.which(Path(shlex.split(command)[0]).expanduser()):
        return {"passed": True, "skipped": "vLLM is not installed; --vllm-command names it"}
    with TemporaryDirectory() as name:
        server = {"engine": "vllm", "vllm_command": command, "vllm_args": "--enforce-eager"}
        run = fgrpo.train(**_run_settings(Path(name), device), **server, steps=2, out=Path(name, "run"))
    gaps = [row["sampler_logprob_gap"] for row in run.metrics]
    return {"passed": all(row["grad_norm"] > 0 for row in run.metrics), "sampler_logprob_gap": max(gaps)}


def _run_settings(folder: Path, device: str) -> dict[str, Any]:
    rows = [json.dumps({"prompt": f"{number} + 1 =", "answer": "0"}) for number in range(8)]
    (folder / "data.jsonl").write_text("\n".join(rows))
    files = {"model": save_tiny(folder / "base"), "data": folder / "data.jsonl", "verifier": _alternating}
    return files | {"device": device, "lr": 1e-4, "prompts_per_step": 2, "group_size": 4, "max_new_tokens": 4}


def _alternating(completions: list[Any], **_: Any) -> list[float]:
    return [float(index % 2) for index in range(len(completions))]


def _policy(source: str, device: str, dtype: str, lora_rank: int) -> Policy:
    runtime = RuntimeSettings.from_values({"device": device, "dtype": dtype})
    policy = load_policy(runtime, source, PolicySettings(model=source, lora_rank=lora_rank))
    generator = torch.Generator().manual_seed(0)
    for name, weight in policy.trainable().items():
        if "lora_" in name:  # a new adapter is zero, which would hide it
            weight.data.copy_(0.05 * torch.randn(weight.shape, generator=generator))
    return policy


def _plain_logprobs(policy: Policy, batch: list[PromptGroup]) -> Tensor:
    parts = []
    for prompt, completions in batch:
        for completion in completions:
            row = torch.tensor([[*prompt, *completion]], device=policy.device)
            with policy.autocast():
                logits = policy.model(row).logits[0, len(prompt) - 1 : -1]
            parts.append(logits.float().log_softmax(-1).gather(1, row[0, len(prompt) :, None])[:, 0])
    return torch.cat(parts)


CHECKS: dict[str, tuple[Any, ...]] = {}
for _dtype in ("float32", "bfloat16"):
    CHECKS |= {
        _dtype: (against_plain, _dtype, 0, True, False),
        f"{_dtype} without prefix sharing": (against_plain, _dtype, 0, False, False),
        f"{_dtype} with activation checkpointing": (against_plain, _dtype, 0, True, True),
        f"{_dtype} with LoRA": (against_plain, _dtype, 4, True, False),
        f"{_dtype} with split groups": (against_plain, _dtype, 0, True, False, 140),
        f"{_dtype} with the head in chunks": (against_plain, _dtype, 0, True, False, 4096, 50),
    }
CHECKS |= {
    "resuming": (resuming, {}),
    "resuming with LoRA": (resuming, {"lora_rank": 4}),
    "resuming in 4 bits": (resuming, {"lora_rank": 4, "load_in_4bit": True, "dtype": "auto"}),
    "resuming with adamw_8bit": (resuming, {"optimizer": "adamw_8bit"}),
}
