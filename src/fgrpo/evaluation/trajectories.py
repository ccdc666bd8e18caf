"""Correct trajectories of a base model, and how much less likely another model finds them."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, Self

import numpy as np

from fgrpo.errors import InputError
from fgrpo.model.logprobs import sequence_logprobs
from fgrpo.model.packing import PromptGroup
from fgrpo.model.policy import Policy
from fgrpo.storage.files import read_rows
from fgrpo.storage.folders import read_config

KIND = "forgetting"
TRAJECTORIES = "trajectories.jsonl"


@dataclass(frozen=True)
class RareSet:
    rows: Sequence[Mapping[str, Any]]  # each has prompt_tokens, tokens and base_nll
    base_model: str = ""
    vocabulary: str = ""  # the base model's `vocabulary_fingerprint` for these rows

    @classmethod
    def read(cls, folder: Path) -> Self:
        config = read_config(folder)
        if config["kind"] != KIND:
            raise InputError(f"{folder} holds no trajectories. Choose them with `fgrpo forgetting`.")
        return cls(read_rows(folder / TRAJECTORIES), config["base_model"], config["vocabulary"])

    def check_tokenizer(self, policy: Policy) -> None:
        """Refuse a policy for which the stored token ids mean other tokens."""
        if self.vocabulary != vocabulary_fingerprint(policy, self.rows):
            raise InputError(f"{policy.model.name_or_path} has a different tokenizer from {self.base_model}.")

    def rarest(self) -> "RareSet":
        """Return only the rarest quantile."""
        return RareSet([row for row in self.rows if row["quantile"] == 0])

    @property
    def longest(self) -> int:
        return max(len(row["prompt_tokens"]) + len(row["tokens"]) for row in self.rows)

    def nll(self, policy: Policy, budget: int | None) -> np.ndarray:
        """Return each trajectory's negative log-likelihood per token, at temperature 1."""
        groups = groupby(self.rows, key=lambda row: row["prompt_tokens"])
        batch = [PromptGroup(prompt, [row["tokens"] for row in rows]) for prompt, rows in groups]
        return -sequence_logprobs(policy, batch, budget) / [len(row["tokens"]) for row in self.rows]

    def rises(self, policy: Policy, budget: int | None) -> np.ndarray:
        return self.nll(policy, budget) - [row["base_nll"] for row in self.rows]

    def mean_rise(self, policy: Policy, budget: int | None) -> float:
        return float(self.rises(policy, budget).mean())


def vocabulary_fingerprint(policy: Policy, rows: Sequence[Mapping[str, Any]]) -> str:
    """Hash the vocabulary entries that the rows use. Others are ignored, since training may add tokens."""
    used = sorted({token for row in rows for token in (*row["prompt_tokens"], *row["tokens"])})
    names = {index: name for name, index in policy.tokenizer.get_vocab().items()}
    return hashlib.sha256(ascii([names.get(token) for token in used]).encode()).hexdigest()
