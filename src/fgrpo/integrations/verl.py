"""The advantage estimator `fgrpo` and a reward function for verl, which loads this through an entry point."""

import json
import logging
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from verl.trainer.ppo import core_algos

from fgrpo.errors import InputError
from fgrpo.integrations._advantages import HostBatch, HostEstimator, host_settings

__all__ = ["compute_advantage", "compute_score"]

log = logging.getLogger(__name__)
log.setLevel(logging.INFO)  # an estimator cannot reach verl's trackers, and verl hides info logs
_starting = threading.Lock()


@core_algos.register_adv_est("fgrpo")
def compute_advantage(
    token_level_rewards: Tensor, response_mask: Tensor, index: Any = None, config: Any = None, **_: Any
) -> tuple[Tensor, Tensor]:
    """verl's GRPO advantages or a rule's, times the focal weight of the rollouts that share an index."""
    if index is None:
        raise InputError("The fgrpo estimator needs each rollout's uid, to tell which share a prompt.")
    config = {} if config is None else config
    estimator = _estimator(config)
    advantages, _returns = core_algos.compute_grpo_outcome_advantage(
        token_level_rewards,
        response_mask,
        index,
        norm_adv_by_std_in_grpo=config.get("norm_adv_by_std_in_grpo", True),
    )
    groups = torch.from_numpy(np.unique(index, return_inverse=True)[1]).to(advantages.device)
    lengths = response_mask.sum(-1)
    # verl pads a batch with a masked group of reward 0, which is no verdict.
    rewards = token_level_rewards.sum(-1).where(torch.isin(groups, groups[lengths > 0]), torch.nan)
    # Every token in a rollout's mask has the same advantage.
    own = advantages.gather(1, response_mask.int().argmax(1, keepdim=True))[:, 0]
    name, log_file = config.get("focal_reward"), config.get("focal_log")
    queued = _queued(index) if name or log_file else None
    # The weight needs only each group's count of correct rollouts, but some rules need each row's verdict.
    by_row = "correct" in estimator.inputs
    known = name and not (by_row and config.get("use_kl_in_reward"))
    marks = torch.stack([groups, token_level_rewards.sum(-1).double(), lengths], 1).cpu()
    correct = _correct(queued, index, marks[:, 1:].tolist(), name) if known else None
    batch = HostBatch(own, groups, rewards, rewards, lengths.clamp(min=1), correct=correct)
    weighted, metrics = estimator(batch)
    if known and by_row:  # rows that cannot be told apart share their advantages
        alike = marks.unique(dim=0, return_inverse=True)[1].to(weighted.device)
        weighted = weighted.scatter_reduce(0, alike, weighted, "mean", include_self=False)[alike]
    if metrics:
        log.info("focal/success_rate:%.4f - focal/weight:%.4f", metrics["success_rate"], metrics["weight"])
    if metrics and log_file and queued:
        _append(Path(log_file), queued.step, metrics)
    advantages = weighted[:, None] * response_mask
    return advantages, advantages


class _Result(NamedTuple):
    reward: float
    length: int
    returned: Mapping[str, Any]  # by the reward function


class _Queued(NamedTuple):
    step: int
    results: dict[str, list[_Result]]  # by uid


def _queued(uids: Sequence[str]) -> _Queued | None:
    """Read the batch from verl's TransferQueue, since an estimator is given only the summed reward."""
    import transfer_queue  # type: ignore[import-not-found]

    try:
        transfer_queue.get_client()
    except AssertionError:  # verl's legacy trainer has no queue
        return None
    wanted = set(uids)
    tags = transfer_queue.kv_list("train")["train"]
    # A rollout's key is UID_SESSION_OUTPUT, and a prompt's is the bare uid.
    keys = [key for key in tags if key not in wanted and key.rsplit("_", 2)[0] in wanted]
    names = ["rm_scores", "response_mask", "extra_fields"]
    fields = transfer_queue.kv_batch_get(keys, "train", select_fields=names)
    results = defaultdict(list)
    for key, scores, mask, extra in zip(keys, *(fields[name] for name in names), strict=True):
        returned = getattr(extra, "data", extra).get("reward_extra_info", {})
        results[key.rsplit("_", 2)[0]].append(_Result(float(scores.sum()), int(mask.sum()), returned))
    return _Queued(max(int(tags[key]["global_steps"]) for key in keys), results)


def _correct(queued: _Queued | None, uids: Sequence[str], marks: list[list[float]], name: str) -> Tensor:
    """Return each row's verdict. verl does not say which rollout a row is, so its reward and length must."""
    if queued is None:
        raise InputError("focal_reward needs verl's default trainer, which trainer.use_v1=False turns off.")
    left = {uid: list(results) for uid, results in queued.results.items()}
    values = []
    for uid, (reward, length) in zip(uids, marks, strict=True):
        distances = [(abs(result.reward - reward), abs(result.length - length)) for result in left[uid]]
        values.append(left[uid].pop(distances.index(min(distances))).returned.get(name))
    if not set(values) <= {0, 1}:
        raise InputError(
            f"focal_reward is {name!r}, so the reward function must return a dict in which that is 0 or 1."
        )
    return torch.tensor([bool(value) for value in values])


def _append(path: Path, step: int, metrics: Mapping[str, float]) -> None:
    """Write a row as verl's `file` logger does, for `fgrpo report`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    row = {"step": step, "data": {f"focal/{name}": value for name, value in metrics.items()}}
    with path.open("a") as file:
        file.write(json.dumps(row) + "\n")


def _estimator(config: Any) -> HostEstimator:
    if config.get("focal_gamma_schedule") is not None:
        raise InputError("verl does not give an estimator the step, and cannot follow focal_gamma_schedule.")
    settings = host_settings(
        config.get("focal_gamma"), None, config.get("focal_advantage"), config.get("focal_advantage_kwargs")
    )
    estimator = HostEstimator(settings, config.get("focal_threshold"), "+algorithm.focal_threshold")
    if missing := sorted({"logprobs", "step"} & set(estimator.inputs)):
        raise InputError(
            f"focal_advantage cannot be {settings.advantage}: that rule reads {' and '.join(missing)}, "
            "which verl does not give an estimator."
        )
    return estimator


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: Any,
    extra_info: Mapping[str, Any] | None = None,
    failure_score: float | None = None,
    rewards: Sequence[str] = (),
    **settings: Any,
) -> dict[str, float]:
    """Our verifiers as verl's `custom_reward_function`.

    Its `reward_kwargs` are a recipe's verifier keys and shaping `rewards`, and `failure_score` for a rollout
    that gets no verdict. `score` includes the shaping rewards, and `acc` is the verifier's decision alone.
    """
    # Imported here, because every one of verl's processes loads this module.
    from fgrpo.data.problem import Problem
    from fgrpo.verifiers.extraction.reply import opens_thinking

    with _starting:
        ours = {
            key: value
            for key, value in settings.items()
            if not key.startswith(("reward_router", "reward_model"))
        }
        verifier = _verifier(tuple(sorted(ours.items())), tuple(rewards))
    extra = dict(extra_info or {})
    known = extra.pop("fgrpo_rollout", {})  # from our reward manager
    if "fgrpo_problem" in extra:  # as `fgrpo export` stores it
        from fgrpo.verifiers.gold import WrittenFloat

        problem = Problem(**json.loads(extra["fgrpo_problem"], parse_float=WrittenFloat))
    else:
        row = {
            "data_source": data_source,
            "reward_model": {"ground_truth": ground_truth},
            "extra_info": extra,
        }
        problem = verifier.problem({**extra, **row, "prompt": extra.get("question")})
    attempt = problem.attempt(
        known.get("text", solution_str),
        known.get("finished", True),
        tokens=known.get("tokens", []),
        thinking=opens_thinking(known.get("prompt_end", "")),
        source=data_source,
        step=known.get("step", 0),
    )
    (verdict,) = verifier.grade([attempt])
    if failure_score is None:
        failure_score = verifier.lowest_reward  # on a scale of -1/+1, a 0 would beat a wrong answer
    return {
        "score": failure_score if verdict.reward is None else verdict.reward + verdict.shaping,
        "acc": float(bool(verdict.correct)),
        "verifier_failed": float(verdict.failure is not None),
        **{f"reward/{name}": value or 0.0 for name, value in verdict.terms.items()},
    }


@cache
def _verifier(settings: tuple[tuple[str, Any], ...], rewards: tuple[str, ...]) -> Any:
    from fgrpo.integrations._grading import HostVerifier

    return HostVerifier(dict(settings), rewards)
