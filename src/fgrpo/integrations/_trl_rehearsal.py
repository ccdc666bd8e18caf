"""Rehearsal inside TRL's loop, which leaves it no updates of its own: its loss joins TRL's."""

import json
from collections import deque
from statistics import fmean
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor
from trl.trainer.utils import pad

from fgrpo.errors import InputError
from fgrpo.objective.memory import Entry, Memory, Result, Visit, loss_scale

_NOT_TEXT = "rehearsal needs text alone: no images, no tools, and rows that JSON can hold."


class HostRehearsal:
    """Every process gathers every group, so each keeps the same memory."""

    def __init__(self, trainer: Any, share: float) -> None:
        self.memory = Memory()
        self._trainer, self._share = trainer, share
        self._visits: list[Visit] = []
        self._coming: deque[list[Entry]] = deque()  # this process's, for each micro-batch
        self._scale = 0.0

    def with_retries(self, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The data loader cannot be made to wait, so retries take the places of its last problems."""
        size, rank = self._trainer.num_generations, self._trainer.accelerator.process_index
        try:
            # As text, since TRL changes rows in place.
            fresh = [Visit(json.dumps(row)) for row in gather_object(rows)[::size]]
        except TypeError:
            raise InputError(_NOT_TEXT) from None
        self._visits = [*self.memory.retries, *fresh][: len(fresh)]
        places = range(rank * len(rows), (rank + 1) * len(rows))
        return [json.loads(self._visits[place // size].problem) for place in places]

    def note(self, batch: dict[str, Any], correct: Tensor, scored: Tensor) -> dict[str, float]:
        """Choose what to rehearse beside this batch, then remember the batch. The verdicts are everyone's."""
        if "tool_mask" in batch or "pixel_values" in batch:
            raise InputError(_NOT_TEXT)
        trainer, count = self._trainer, len(self._visits)
        prompts, completions = (
            gather_object(
                [
                    ids[mask.bool()].tolist()
                    for ids, mask in zip(batch[f"{part}_ids"], batch[f"{part}_mask"], strict=True)
                ]
            )
            for part in ("prompt", "completion")
        )
        drawn = self.memory.draw(self._share, count, (trainer.args.seed, trainer.state.global_step))
        passes, processes = trainer.args.steps_per_generation, trainer.accelerator.num_processes
        mine = drawn[trainer.accelerator.process_index :: processes]
        self._coming = deque(mine[first::passes] for first in range(passes) if drawn)
        # Gradients are averaged over processes, and an update need not hold a whole batch.
        parts = processes * passes / trainer.args.gradient_accumulation_steps
        self._scale = parts * loss_scale(count, max(1, fmean(map(len, completions))))
        metrics = {"retried": len(self.memory.retries), "remembered": len(self.memory)}

        right, counted = correct.tolist(), scored.tolist()
        results = [
            # A completion that TRL masked out is empty here.
            Result(
                prompts[group[0]],
                [completions[i] for i in group if right[i] and completions[i]],
                sum(counted[i] for i in group),
            )
            for group in torch.arange(len(prompts)).view(count, -1).tolist()
        ]
        self.memory.note(self._visits, results, count)
        return dict(metrics)

    def loss(self, model: Any) -> Tensor | float:
        if not self._coming:
            return 0.0
        entries = self._coming.popleft()
        # With sharded weights, every process must run the model equally often.
        rows = [(e.prompt, solution) for e in entries for solution in e.solutions] or [((0,), (0,))]
        logprobs = self._logprobs(model, rows)
        pieces = logprobs.split([len(entry.solutions) for entry in entries]) if entries else ()
        masses = {entry.prompt: piece.logsumexp(0) for entry, piece in zip(entries, pieces, strict=True)}
        self.memory.release_mastered(
            dict(gather_object([(prompt, m.item()) for prompt, m in masses.items()]))
        )
        return -self._scale * sum(masses.values(), 0 * logprobs.sum())

    def _logprobs(self, model: Any, rows: list[tuple[tuple[int, ...], tuple[int, ...]]]) -> Tensor:
        def padded(sequences: tuple[tuple[int, ...], ...], side: str) -> Tensor:
            return pad([torch.tensor(s) for s in sequences], -1, side).to(self._trainer.accelerator.device)

        prompts, solutions = zip(*rows, strict=True)
        width = max(map(len, solutions))
        ids = torch.cat([padded(prompts, "left"), padded(solutions, "right")], 1)
        mask = (ids >= 0).long()
        tokens = self._trainer._get_per_token_logps_and_entropies(model, ids * mask, mask, width)[0]
        return (tokens.float() * mask[:, -width:]).sum(1)
