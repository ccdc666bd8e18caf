"""Groups that stop early, groups that are left out at random, and shaping under rules of correctness."""

import math
import threading
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
from mock_vllm import MockVLLM

import fgrpo
from fgrpo.integrations._advantages import HostBatch, HostEstimator, host_settings
from fgrpo.objective.settings import ObjectiveSettings
from fgrpo.rollout.collector import Group
from fgrpo.rollout.rollout import Rollout
from fgrpo.rollout.stopping import EarlyStopping, group_sizes
from fgrpo.storage.files import read_rows
from fgrpo.training.learner import ScoredGroup, russian_roulette
from fgrpo.verifiers.verdict import Verdict

ROLLOUT = Rollout("", "stop", [0], [0.0], [True])
PROBS, CORRECT = np.array([0.25, 0.05, 0.7]), [True, True, False]  # a policy over three answers


def group(correct, rewards=None):
    verdicts = [Verdict(float(r), c) for c, r in zip(correct, rewards or correct, strict=True)]
    return Group(None, None, [ROLLOUT] * len(verdicts), verdicts)


def endings(most, cap, growth):
    """Every list of answers with which a group can end."""
    found = set()
    for answers in product(range(3), repeat=cap):
        rule, size = EarlyStopping(range(cap), most, {}, group_sizes(most, cap, growth)), 0
        while batch := rule.next_batch():
            rule.observe(batch, [CORRECT[answers[index]] for index in batch])
            size += len(batch)
        found.add(answers[:size])
    return sorted(found)


@pytest.mark.parametrize(
    ("most", "cap", "growth", "sizes"),
    [
        (1, 32, 8, (4, 32)),
        (1, 32, 2, (2, 4, 8, 16, 32)),
        (2, 32, 2, (4, 8, 16, 32)),
        (1, 128, 8, (2, 16, 128)),
        (2, 16, 8, (4, 16)),
        (1, 20, 3, (3, 7, 20)),
        (2, 3, 8, (3,)),
    ],
)
def test_a_group_stops_at_the_first_size_that_has_enough_successes(most, cap, growth, sizes):
    assert group_sizes(most, cap, growth) == sizes
    for correct in (np.random.default_rng(0).random((200, cap)) < 2 / cap).tolist():
        rule, drawn = EarlyStopping(range(cap), most, {}, sizes), []
        while batch := rule.next_batch():
            rule.observe(batch, [correct[index] for index in batch])
            drawn += batch
        assert drawn == [*range(next((size for size in sizes if sum(correct[:size]) >= most), cap))]


@pytest.mark.parametrize(("most", "growth"), [(1, 2), (1, 8), (2, 8)])
@pytest.mark.parametrize(
    ("settings", "weight"),
    [
        ({"algorithm": "recommended"}, lambda rate, n: (1 - rate) ** 5),
        ({"algorithm": "dr_grpo", "gamma": 1}, lambda rate, n: rate * (1 - rate) ** 2),
        ({"algorithm": "grpo"}, lambda rate, n: math.sqrt(rate * (1 - rate) * (n - 1) / n)),
    ],
)
def test_the_expected_gradient_is_a_multiple_of_the_success_rates(most, growth, settings, weight):
    """Stopping favours neither the common correct answer nor the rare one."""
    groups = endings(most, 6, growth)
    chances = np.array([PROBS[list(answers)].prod() for answers in groups])
    scored = tiny.scored([group([CORRECT[a] for a in g]) for g in groups], ObjectiveSettings(**settings), 1)
    mean_size = np.mean([len(answers) for answers in groups])  # the loss divides by it
    gradients = [
        np.array(item.advantages) @ (np.eye(3)[list(answers)] - PROBS) / mean_size
        for item, answers in zip(scored, groups, strict=True)
    ]
    p, rates = PROBS @ CORRECT, [np.mean([CORRECT[a] for a in answers]) for answers in groups]
    mean_weight = chances @ [weight(r, len(g)) * (0 < r < 1) for r, g in zip(rates, groups, strict=True)]
    assert chances.sum() == pytest.approx(1)
    assert chances @ gradients == pytest.approx(mean_weight * PROBS * (CORRECT - p) / (p * (1 - p)), rel=1e-4)


def test_roulette_keeps_the_mean_and_leaves_out_most_light_groups():
    batch = [ScoredGroup(None, [w, -w], 1, False) for w in (1, 0.05, 0.01, 0.001, 0)]
    chances = (np.arange(1000) + 0.5) / 1000
    evenly = [SimpleNamespace(random=lambda size, c=c: np.full(size, c)) for c in chances]
    drawn = np.array([[item.advantages[0] for item in russian_roulette(batch, 0.05, rng)] for rng in evenly])
    assert drawn.mean(0) == pytest.approx([1, 0.05, 0.01, 0.001, 0])
    assert (drawn != 0).mean(0) == pytest.approx([1, 1, 0.2, 0.02, 0])


@pytest.fixture
def job(model_folder, sums):
    sizes = {"group_size": 16, "max_successes": 1, "rollouts_per_step": 48, "max_new_tokens": 3, "lr": 3e-3}
    sizes["negligible_weight"] = 0.3
    return sizes | {
        "model": model_folder,
        "data": sums,
        "verifier": lambda completion: completion[:1] in ("1", "2"),
    }


def test_a_run_learns_keeps_its_budget_and_resumes(job, tmp_path):
    run = fgrpo.train(**job, algorithm="maxrl", steps=20, out=tmp_path / "whole", log_groups=100)
    first, last = run.metrics[:4], run.metrics[-4:]
    assert sum(r["success_rate"] for r in first) < 1.2 < 2.4 < sum(r["success_rate"] for r in last)
    assert sum(r["problems"] for r in last) > 2 * sum(r["problems"] for r in first)
    assert sum(row["rollouts"] for row in run.metrics) == pytest.approx(20 * 48, abs=72)
    assert len(read_rows(run.out / "rollouts.jsonl")) == sum(row["rollouts"] for row in run.metrics)
    fgrpo.train(**job, algorithm="maxrl", steps=3, out=tmp_path / "parts")
    resumed = fgrpo.train(**job, steps=6, out=tmp_path / "parts", resume=True)
    assert [row["grad_norm"] for row in resumed.metrics] == [row["grad_norm"] for row in run.metrics[:6]]


def test_with_vllm_the_first_batches_are_sampled_ahead(job, model_folder, tmp_path):
    with MockVLLM(model_folder) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        run = fgrpo.train(**job, steps=4, out=tmp_path / "run", endpoint=server.url, max_staleness=1)
        server.shutdown()
    assert [row["staleness"] for row in run.metrics] == [0, 1, 1, 1]
    assert 2 < sum(row["rollouts"] for row in run.metrics) / sum(row["problems"] for row in run.metrics) < 16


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
