"""Rehearsal's updates, which keep training on the solutions that were hard to find."""

import math
from collections.abc import Sequence
from itertools import chain, compress
from statistics import fmean

import numpy as np
import torch

from fgrpo.errors import needing_memory
from fgrpo.objective.memory import Entry, Memory, Result, Tokens, Visit, loss_scale
from fgrpo.policy.linears import accumulating
from fgrpo.policy.packing import Branches
from fgrpo.policy.policy import Policy
from fgrpo.policy.scoring import micro_batches, score, sequence_logprobs
from fgrpo.sampling.groups import Group
from fgrpo.sampling.settings import Purpose
from fgrpo.team import Team
from fgrpo.training.settings import TrainSettings
from fgrpo.training.update import Optimizer

UPDATES = 3  # a step, at most
_UPDATE_SIZE = 12  # up to this many problems make one update
_NEGLIGIBLE = 1e-4  # a solution's share of its problem's gradient


class Rehearsal:
    """Every process of a team sees every group, so each keeps the same memory."""

    def __init__(self, policy: Policy, optimizer: Optimizer, settings: TrainSettings, team: Team) -> None:
        self._policy, self._optimizer, self._settings, self._team = policy, optimizer, settings, team
        self.memory = Memory()
        self._logprobs: dict[Tokens, float] = {}  # of the problems just rehearsed

    @needing_memory("rehearsing", "Lower micro_batch_tokens, or set activation_checkpointing.")
    def rehearse(self, groups: Sequence[Group], step: int) -> dict[str, float]:
        """Update on remembered problems. `groups` are the step's own, which set the scale."""
        settings, size = self._settings, self._settings.prompts_per_step
        drawn = self.memory.draw(settings.rehearsal, size, (settings.seed, Purpose.REHEARSAL, step))
        scale = loss_scale(size, fmean(len(c.tokens) for group in groups for c in group.completions))
        updates = min(UPDATES, math.ceil(len(drawn) / _UPDATE_SIZE))
        self._logprobs = {}
        for entries in (drawn[first::updates] for first in range(updates)):
            taken = self._team.mine([entry.tokens for entry in entries])
            found = self._backward(list(compress(entries, taken)), scale)
            self._optimizer.apply(settings.lr_at(step), sum(found.values()))
            for theirs in self._team.gather(found):
                self._logprobs |= theirs
        return {
            "retried": len(self.memory.retries),
            "remembered": len(self.memory),
            "rehearsal_nll": math.fsum(-logprob for logprob in self._logprobs.values()) / max(1, len(drawn)),
        }

    def remember(self, visits: Sequence[Visit], groups: Sequence[Group]) -> None:
        """The memory changes only here, so that a step that fails leaves one that can be saved."""
        self.memory.release_mastered(self._logprobs)
        results = [
            Result(
                g.prompt.tokens,
                [c.tokens for c, v in zip(g.completions, g.verdicts, strict=True) if v.correct],
                g.scored,
            )
            for g in groups
        ]
        self.memory.note(visits, results, self._settings.prompts_per_step)

    def _backward(self, entries: Sequence[Entry], scale: float) -> dict[Tokens, float]:
        """Raise the log of each problem's known correct mass, and return that log."""
        policy, settings = self._policy, self._settings
        # Its gradient is that of each solution's log-probability, times that solution's share of the mass.
        kept = [
            [
                (solution, share)
                for solution, share in zip(entry.solutions, shares, strict=True)
                if share > _NEGLIGIBLE
            ]
            for entry, shares in zip(entries, self._shares(entries), strict=True)
        ]
        batch = [Branches(e.prompt, [s for s, _ in pairs]) for e, pairs in zip(entries, kept, strict=True)]
        rollouts = list(chain.from_iterable(kept))
        logprobs: list[float] = []
        with accumulating(policy):
            for part in micro_batches(policy, batch, settings.micro_batch_tokens):
                solutions, shares = zip(*rollouts[part.rollouts], strict=True)
                oversized = part.tokens > policy.token_budget(settings.micro_batch_tokens)
                with policy.recomputing(settings.activation_checkpointing or oversized):
                    tokens = score(policy, part.batch, settings.temperature).logprobs
                sums = torch.stack([piece.sum() for piece in tokens.split(list(map(len, solutions)))])
                (-scale * (sums * sums.new_tensor(shares)).sum()).backward()
                logprobs += sums.tolist()
        each = iter(logprobs)
        return {
            tuple(b.prompt): float(np.logaddexp.reduce([next(each) for _ in b.completions])) for b in batch
        }

    def _shares(self, entries: Sequence[Entry]) -> list[list[float]]:
        """From a pass of their own, because a problem's solutions may not fit into one."""
        several = [Branches(e.prompt, e.solutions) for e in entries if len(e.solutions) > 1]
        budget, temperature = self._settings.micro_batch_tokens, self._settings.temperature
        each = iter(sequence_logprobs(self._policy, several, budget, temperature) if several else ())
        return [
            torch.tensor([next(each) for _ in e.solutions]).softmax(0).tolist()
            if len(e.solutions) > 1
            else [1.0]
            for e in entries
        ]
