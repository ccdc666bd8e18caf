"""The least time that the work could take: its matrix products at this machine's best rate."""

import time
from collections.abc import Iterable, Sequence

import torch

from fgrpo.model.policy import Policy


def matrix_rate() -> float:
    """FLOP a second, in the fastest of some large float32 products."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    size = 8192 if device == "cuda" else 2048
    left, right, product = torch.randn(3, size, size, device=device)
    times = []
    for _ in range(20):
        began = time.perf_counter()
        torch.mm(left, right, out=product)[0, 0].item()
        times.append(time.perf_counter() - began)
    return 2 * size**3 / min(times)


def forward_flops(policy: Policy, prompt: Sequence[int], completions: Iterable[Sequence[int]]) -> int:
    """One pass over a group, with its prompt and each distinct beginning of a completion counted once."""
    beginnings = {tuple(tokens[:length]) for tokens in completions for length in range(len(tokens))}
    if not beginnings:
        return 0
    model, config = policy.model, policy.config
    tables = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    body = sum(w.numel() for w in model.base_model.parameters() if w.ndim == 2 and id(w) not in tables)
    contexts = [*range(1, len(prompt)), *(len(prompt) + len(beginning) for beginning in beginnings)]
    attention = 2 * config.num_hidden_layers * config.hidden_size * sum(contexts)
    return 2 * (body * len(contexts) + policy.head.weight.numel() * len(beginnings) + attention)
