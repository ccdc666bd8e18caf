"""`fgrpo forgetting`: the paper's diagnostic, the rise in NLL of a base model's rare correct trajectories."""

import hashlib
import json
import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np

from fgrpo.analysis.statistics import clustered_mean
from fgrpo.data.problem import Problem
from fgrpo.errors import InputError
from fgrpo.evaluation import store
from fgrpo.evaluation.settings import ForgettingSettings
from fgrpo.model.attention import PromptGroup
from fgrpo.model.capabilities import detect_capabilities
from fgrpo.model.loading import load_policy
from fgrpo.model.logprobs import sequence_logprobs
from fgrpo.model.policy import Policy
from fgrpo.model.prompts import PromptRenderer
from fgrpo.model.settings import PromptSettings, RuntimeSettings
from fgrpo.model.source import weights_fingerprint
from fgrpo.runtime.machine import release_gpu_memory, releasing_gpu_memory
from fgrpo.runtime.progress import progress
from fgrpo.storage.files import read_rows, row_at, scan_rows, write_json, write_rows
from fgrpo.storage.folders import (
    Record,
    config_if,
    open_output_dir,
    read_config,
    write_config,
)
from fgrpo.storage.upgrade import FORMAT_VERSION
from fgrpo.tasks.paths import resolve_paths

KIND = "forgetting"
TRAJECTORIES = "trajectories.jsonl"
log = logging.getLogger(__name__)
_QUANTILE_ENDS = (0.05, 0.1, 0.25, 0.5, 1.0)  # as shares of the correct trajectories, rarest first
_FEW = 10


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


@releasing_gpu_memory()
def forgetting(evaluation: Path, **values: Any) -> dict[str, Any]:
    settings = ForgettingSettings.from_values(resolve_paths(values, Path.cwd(), ForgettingSettings))
    folder = Path(settings.out).expanduser()
    source = read_config(evaluation)
    if source["kind"] != store.KIND:
        raise InputError(f"{evaluation} is not an evaluation. Make one of the base model with `fgrpo eval`.")
    settings = settings.model_copy(update={"base_model": settings.base_model or source.get("model")})
    if settings.base_model is None:
        raise InputError(f"{evaluation} does not say which model made its samples. Pass --base-model.")
    if source.get("tools") or source.get("environment_factory"):
        raise InputError(
            f"{evaluation} has rollouts of several turns, and `forgetting` takes only single ones."
        )
    if source.get("max_successes"):
        raise InputError(
            f"{evaluation} stopped at {source['max_successes']} successes, so hard problems have too large "
            "a share of its correct samples. Extend it by running its command without --max-successes."
        )
    if not (evaluation / store.SAMPLES).exists():
        raise InputError(f"{evaluation} holds no samples. Make some with `fgrpo eval`.")
    record = {
        "evaluation": str(evaluation.resolve()),
        "samples_bytes": (evaluation / store.SAMPLES).stat().st_size,
    }
    runtime = settings.section(RuntimeSettings)
    other = "it holds trajectories chosen from other samples. Choose another out."
    records = {key: Record(value, other) for key, value in record.items()}
    chosen = config_if(lambda path: (path / store.SUMMARY).exists())  # the last file that choosing writes
    with open_output_dir(folder, KIND, settings, chosen, records, verb="add to") as stored:
        if stored:
            summary, kept = json.loads((folder / store.SUMMARY).read_text()), RareSet.read(folder)
        else:
            base = settings.base_model
            if base == source.get("model") and source.get("weights") not in (None, weights_fingerprint(base)):
                raise InputError(
                    f"The weights in {base} have changed since {evaluation} was made. Pass --base-model."
                )
            summary, kept = _choose(
                evaluation, source, base, runtime, settings.rare_share, settings.per_quantile
            )
            config = {**settings.model_dump(exclude={"model"}), **record, "vocabulary": kept.vocabulary}
            write_config(folder, KIND, config)
            write_rows(folder / TRAJECTORIES, kept.rows)
            write_json(folder / store.SUMMARY, summary)
        for model in settings.model:
            release_gpu_memory()  # the last model's
            summary["models"][model] = _measure(kept, model, runtime)
            write_json(folder / store.SUMMARY, summary)
    return summary


def _choose(
    evaluation: Path,
    source: Mapping[str, Any],
    base: str,
    runtime: RuntimeSettings,
    rare_share: float,
    per_quantile: int,
) -> tuple[dict[str, Any], RareSet]:
    """Rank the correct samples by NLL under the base model. Return a summary, and those kept per quantile."""
    policy = load_policy(runtime, base)
    samples = _CorrectSamples(evaluation, source, policy)
    if not samples.offsets:
        raise InputError(f"{evaluation} has no correct sample. Evaluate more samples, or easier problems.")
    detect_capabilities(
        policy, max(RareSet(rows).longest for rows in samples.by_problem()), runtime.share_prefix
    )
    scored = []
    with progress("base model", 0, len(samples.offsets)) as advance:
        for rows in samples.by_problem():
            scored.append(RareSet(rows).nll(policy, runtime.micro_batch_tokens))
            advance("", len(rows))
    nll = np.concatenate(scored)

    rarest_first = np.argsort(-nll, kind="stable")
    ends = [rare_share, *(end for end in _QUANTILE_ENDS if end > rare_share)]
    cuts = sorted({0, *(math.ceil(round(end * len(nll), 6)) for end in ends)})
    quantiles = []
    chosen: dict[int, int] = {}
    for number, (start, end) in enumerate(pairwise(cuts)):
        count = end - start if number == 0 else min(end - start, per_quantile)
        members = rarest_first[np.linspace(start, end - 1, count).round().astype(int)]
        chosen |= dict.fromkeys(members.tolist(), number)
        share = {"from": start / len(nll), "to": end / len(nll)}
        quantiles.append({**share, "trajectories": count, "base_nll": float(nll[members].mean())})
    if cuts[1] < _FEW:
        log.warning(
            "Only %d of the %d correct samples count as rare. Evaluate more samples for a reliable result.",
            cuts[1],
            len(nll),
        )

    rows = [{**samples.row(i), "base_nll": float(nll[i]), "quantile": chosen[i]} for i in sorted(chosen)]
    summary = {
        "format_version": FORMAT_VERSION,
        "correct_samples": len(nll),
        "quantiles": quantiles,
        "models": {},
    }
    return summary, RareSet(rows, base, vocabulary_fingerprint(policy, rows))


def _measure(kept: RareSet, model: str, runtime: RuntimeSettings) -> dict[str, Any]:
    log.info("Scoring the trajectories under %s.", model)
    policy = load_policy(runtime, model)
    kept.check_tokenizer(policy)
    detect_capabilities(policy, kept.longest, runtime.share_prefix)
    by_quantile: dict[int, dict[tuple[str, str], list[float]]] = defaultdict(lambda: defaultdict(list))
    for row, rise in zip(kept.rows, kept.rises(policy, runtime.micro_batch_tokens), strict=True):
        by_quantile[row["quantile"]][row["benchmark"], row["problem_id"]].append(rise)
    results = []
    for _, by_problem in sorted(by_quantile.items()):
        mean, interval = clustered_mean(list(by_problem.values()))
        results.append({"nll_rise": mean, "interval": interval})
    return {**results[0], "quantiles": results}


class _CorrectSamples:
    """An evaluation's correct samples as tokens. They are read from disk on demand."""

    def __init__(self, folder: Path, config: Mapping[str, Any], policy: Policy) -> None:
        self._file = folder / store.SAMPLES
        self._tokenizer = policy.tokenizer
        self._stop = (
            policy.tokenizer.eos_token_id
            if policy.tokenizer.eos_token_id is not None
            else policy.stop_tokens[0]
        )
        self._grouped: dict[tuple[str, str], list[int]] = defaultdict(list)
        for span, row in scan_rows(self._file):
            if row["correct"] and (row["completion"] or row["finished"]):
                self._grouped[row["benchmark"], row["problem_id"]].append(span.start)
        self.offsets = [offset for offsets in self._grouped.values() for offset in offsets]

        # The stored messages have the template and system prompt in them already.
        render = PromptRenderer(
            policy.tokenizer,
            PromptSettings(**{k: config.get(k) for k in ("chat", "chat_template", "thinking")}),
        )
        self._prompts = {}
        for row in read_rows(folder / store.PROBLEMS):
            if (key := (row["benchmark"], row["problem_id"])) in self._grouped:
                if not row["prompt"]:
                    raise InputError(f"{folder} holds no prompts. Score the generations with --data.")
                self._prompts[key] = render(
                    Problem(row["problem_id"], row["messages"] or row["prompt"], None)
                ).tokens

    def by_problem(self) -> Iterator[Sequence[dict[str, Any]]]:
        return ([self._at(offset) for offset in offsets] for offsets in self._grouped.values())

    def row(self, index: int) -> dict[str, Any]:
        return self._at(self.offsets[index])

    def _at(self, offset: int) -> dict[str, Any]:
        sample = row_at(self._file, offset)
        # A server returns only text, which has to be tokenized again.
        tokens = sample.get("tokens") or [
            *self._tokenizer.encode(sample["completion"], add_special_tokens=False),
            *[self._stop] * sample["finished"],
        ]
        kept = {key: sample[key] for key in ("benchmark", "problem_id", "index", "completion")}
        return {
            **kept,
            "prompt_tokens": self._prompts[sample["benchmark"], sample["problem_id"]],
            "tokens": tokens,
        }
