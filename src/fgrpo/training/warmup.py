"""Supervised training on solved problems, so that RL starts from a model that sometimes succeeds."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fgrpo.errors import needing_memory
from fgrpo.policy.packing import Branches
from fgrpo.policy.scoring import micro_batches, score
from fgrpo.progress import progress
from fgrpo.sampling.groups import Roller
from fgrpo.sampling.settings import Purpose
from fgrpo.stopping import uninterrupted
from fgrpo.tasks.problem import Problem
from fgrpo.training.checkpoint import Checkpoints, Position
from fgrpo.training.data import draw
from fgrpo.training.heldout import solutions
from fgrpo.training.settings import TrainSettings
from fgrpo.training.update import Optimizer


def warm_up(roller: Roller, problems: Sequence[Problem], settings: TrainSettings, root: Path) -> None:
    """When interrupted, it leaves a checkpoint under `root` to go on from."""
    policy, team = roller.sampler.policy, roller.team
    optimizer = Optimizer(policy, settings.sft_lr, settings.weight_decay, settings.max_grad_norm, team)
    checkpoints = Checkpoints(root, policy, optimizer, team)
    start = done = (checkpoints.restore() or Position()).step
    try:
        with progress("warm-up", start, settings.sft_steps, team.leads) as advance:
            while done < settings.sft_steps:
                with uninterrupted():
                    loss = _backward(roller, problems, settings, done)
                    optimizer.apply(settings.sft_lr, loss)
                    done += 1
                advance(f"loss {sum(team.gather(loss)):.3f}")
    except KeyboardInterrupt:
        if team.leads and optimizer.updates == done - start > 0:
            with uninterrupted():
                checkpoints.save(Position(done), keep=1)
        raise


@needing_memory("warming up", "Lower micro_batch_tokens.")
def _backward(roller: Roller, problems: Sequence[Problem], settings: TrainSettings, step: int) -> float:
    policy, team, size = roller.sampler.policy, roller.team, settings.sft_batch_size
    drawn = draw(problems, (settings.seed, Purpose.WARM_UP), step * size, size)
    rng = np.random.default_rng((settings.seed, Purpose.DEMONSTRATIONS, step))
    batch = [
        Branches(prompt, [paths[int(rng.integers(len(paths)))]]) for prompt, paths in solutions(roller, drawn)
    ]
    tokens = sum(len(completions[0]) for _, completions in batch)
    total = 0.0
    for part in micro_batches(policy, batch[team.rank :: team.size], settings.micro_batch_tokens):
        with policy.recomputing(settings.activation_checkpointing):
            loss = -score(policy, part.batch).logprobs.sum() / tokens
        loss.backward()
        total += loss.item()
    return total
