"""Groups that are left out at random, and shaping under rules of correctness."""

from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch

import fgrpo
from fgrpo.integrations._advantages import HostBatch, HostEstimator, host_settings
from fgrpo.objective.settings import ObjectiveSettings
from fgrpo.rollout.collector import Group
from fgrpo.rollout.rollout import Rollout
from fgrpo.storage.files import read_rows
from fgrpo.training.learner import ScoredGroup, russian_roulette
from fgrpo.verifiers.verdict import Verdict

ROLLOUT = Rollout("", "stop", [0], [0.0], [True])


def group(correct, rewards=None):
    verdicts = [Verdict(float(r), c) for c, r in zip(correct, rewards or correct, strict=True)]
    return Group(None, None, [ROLLOUT] * len(verdicts), verdicts)


def test_roulette_keeps_the_mean_and_leaves_out_most_light_groups():
    batch = [ScoredGroup(None, [w, -w], 1, False) for w in (1, 0.05, 0.01, 0.001, 0)]
    chances = (np.arange(1000) + 0.5) / 1000
    evenly = [SimpleNamespace(random=lambda size, c=c: np.full(size, c)) for c in chances]
    drawn = np.array([[item.advantages[0] for item in russian_roulette(batch, 0.05, rng)] for rng in evenly])
    assert drawn.mean(0) == pytest.approx([1, 0.05, 0.01, 0.001, 0])
    assert (drawn != 0).mean(0) == pytest.approx([1, 1, 0.2, 0.02, 0])


def test_a_run_that_leaves_out_groups_learns_and_resumes(model_folder, sums, tmp_path):
    job = {"model": model_folder, "data": sums, "algorithm": "recommended", "max_new_tokens": 3, "lr": 3e-3}
    job |= {"verifier": lambda completion: completion[:1] in ("1", "2", "3")}
    all_groups = fgrpo.train(**job, steps=4, out=tmp_path / "all")
    job["negligible_weight"] = 0.9
    run = fgrpo.train(**job, steps=12, out=tmp_path / "whole")
    fgrpo.train(**job, steps=2, out=tmp_path / "parts")
    resumed = fgrpo.train(**job, steps=4, out=tmp_path / "parts", resume=True)
    norms = [[row["grad_norm"] for row in each.metrics[:4]] for each in (run, resumed, all_groups)]
    assert norms[0] == norms[1] != norms[2]
    assert run.metrics[-1]["success_rate"] > run.metrics[0]["success_rate"] + 0.1


@pytest.mark.parametrize("rule", ["recommended", "maxrl", "pass_at_k", "w_reinforce"])
def test_shaping_ranks_within_each_side_and_leaves_the_sides_alone(rule):
    correct, bonus = [True, True, False, False, False, False], [0.2, 0, 0.6, 0, 0, 0.2]
    rewards = [c + b for c, b in zip(correct, bonus, strict=True)]
    plain, shaped = tiny.scored(
        [group(correct), group(correct, rewards)], ObjectiveSettings(algorithm=rule), 1
    )
    assert np.subtract(shaped.advantages, plain.advantages) == pytest.approx([0.1, -0.1, 0.4, -0.2, -0.2, 0])
    zeros, totals = torch.zeros(6), torch.tensor(rewards)
    for threshold, decides in [
        (None, torch.tensor(correct).float()),
        (1, totals),
    ]:  # TRL's two ways, and verl's
        host = HostEstimator(host_settings(advantage=rule), threshold, "")
        found = host(HostBatch(zeros, zeros.long(), totals, decides, zeros + 1)).advantages
        assert found.tolist() == pytest.approx(shaped.advantages, abs=1e-6)


@pytest.mark.parametrize("inside", [False, True])
def test_the_recommended_setting_learns_a_format(inside, model_folder, sums, tmp_path):
    def right(completion):
        return completion[:1].isdigit()

    def format_(completion):
        return completion[1:2].isalpha()

    def both(completion):
        return {"correct": right(completion), "reward": right(completion) + 0.5 * format_(completion)}

    graded = (
        {"verifier": both}
        if inside
        else {"verifier": right, "rewards": [{"function": format_, "weight": 0.5}]}
    )
    job = {"model": model_folder, "data": sums, "out": tmp_path / "run", "max_new_tokens": 2, "lr": 3e-3}
    run = fgrpo.train(**job, **graded, algorithm="recommended", steps=20, log_groups=8)
    rows = read_rows(run.out / "rollouts.jsonl")
    before, after = (
        np.mean([format_(row["completion"]) for row in part]) for part in (rows[:128], rows[-128:])
    )
    assert before < 0.35 < 0.7 < after
    assert run.metrics[-1]["success_rate"] > run.metrics[0]["success_rate"] + 0.1
