"""One run of the paper's categorical experiment: a softmax, trained on groups of its own draws."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fgrpo.errors import FgrpoError
from fgrpo.objective.advantage import focal_weight, group_advantages
from fgrpo.study.simulation.settings import Categorical


def trajectory(settings: Categorical, group_size: int, gamma: float, seed: int) -> dict[str, Any]:
    logits = torch.full((settings.actions,), settings.wrong_logit)
    logits[: settings.correct] = settings.correct_logit  # the correct actions come first
    logits[0] = settings.anchor_logit
    start = logits.double().softmax(0)[: settings.correct]
    options: dict[str, Any] = {"lr": settings.lr, "weight_decay": settings.weight_decay, "maximize": True}
    optimizer = (
        torch.optim.AdamW([logits], eps=settings.adam_eps, fused=True, **options)
        if settings.optimizer == "adam"
        else torch.optim.SGD([logits], **options)
    )
    rng = np.random.default_rng([seed, group_size])  # every gamma gets the same random numbers
    points = []
    for step in range(settings.steps + 1):
        if step % settings.record_every == 0 or step == settings.steps:
            now = logits.double().softmax(0)[: settings.correct]
            if not now.isfinite().all():
                raise FgrpoError(f"The logits are not finite by step {step}. Lower lr.")
            points.append((step, float(now.sum()), float(now.minimum(start).sum() / start.sum())))
        if step < settings.steps:
            policy = logits.softmax(0)
            logits.grad = gradient(settings, policy, draw(policy, group_size, rng), gamma)
            optimizer.step()
    series = dict(
        zip(("steps", "correct_mass", "retained_mass"), map(list, zip(*points, strict=True)), strict=True)
    )
    return {"group_size": group_size, "gamma": gamma, "seed": seed, **series}


def draw(policy: Tensor, count: int, rng: np.random.Generator) -> Tensor:
    """Sample actions independently. They come out sorted, because sorted lookups in the CDF are faster."""
    cumulative = policy.cumsum(0, dtype=torch.float64).numpy()
    uniforms = np.sort(rng.random(count)) * cumulative[-1]
    return torch.from_numpy(cumulative.searchsorted(uniforms, side="right")).clamp(max=len(policy) - 1)


def gradient(settings: Categorical, policy: Tensor, actions: Tensor, gamma: float) -> Tensor:
    """Return the gradient of one group's objective with respect to the logits."""
    correct = actions < settings.correct
    rewards = torch.where(correct, settings.correct_reward, settings.wrong_reward)
    weight = focal_weight(int(correct.count_nonzero()) / len(actions), gamma)
    weighted = group_advantages(rewards[None], settings.advantage)[0] * (weight / len(actions))
    by_action = actions.bincount(weighted, minlength=len(policy))
    if settings.objective == "log-probability":
        return by_action  # the softmax's own term is p times the advantages' sum, which is 0
    return policy * (by_action - by_action @ policy)
