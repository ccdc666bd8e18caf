import math
from itertools import combinations
from statistics import fmean, pstdev, stdev

import pytest
import torch
from scipy.integrate import quad

import fgrpo
from fgrpo.objective.advantage import RULES, Outcomes, custom_rule
from fgrpo.objective.settings import ObjectiveSettings, matched_rate
from fgrpo.storage.files import read_rows
from fgrpo.training.settings import TrainSettings


def outcomes(rewards):
    rewards = torch.tensor([rewards], dtype=torch.float64)
    logprobs = -torch.arange(1.0, rewards.shape[1] + 1, dtype=torch.float64)[None]
    return Outcomes(rewards, rewards == 1, logprobs, torch.full_like(rewards, 4), step=1)


def apply(algorithm, rewards, **more):
    settings = ObjectiveSettings(algorithm=algorithm, **more)
    return RULES[settings.parts.advantage](outcomes(rewards), settings)[0].tolist()


@pytest.mark.parametrize("k", [1, 2, 4, 7])
@pytest.mark.parametrize("right", range(9))
def test_pass_at_k_is_the_mean_over_every_subset(k, right):
    rewards = [1] * right + [0] * (8 - right)
    earned = {subset: max(rewards[i] for i in subset) for subset in combinations(range(8), k)}
    mean, spread = fmean(earned.values()), pstdev(earned.values()) + 1e-6
    expected = [fmean((r - mean) / spread for subset, r in earned.items() if i in subset) for i in range(8)]
    assert apply("pass_at_k", rewards, pass_k=k) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("algorithm", ["maxrl", "pass_at_k", "dr_grpo"])
def test_a_rollout_without_a_verdict_is_left_out(algorithm):
    assert apply(algorithm, [1, 0, 0, 0, math.nan], pass_k=2)[:4] == apply(algorithm, [1, 0, 0, 0], pass_k=2)


def test_maxrl_and_dr_grpo():
    assert apply("maxrl", [1, -1, -1, -1]) == pytest.approx([3, -1, -1, -1], rel=1e-5)
    assert apply("maxrl", [0, 0]) == apply("maxrl", [1, 1]) == [0, 0]
    assert apply("dr_grpo", [1, 0, 0, 0]) == [0.75, -0.25, -0.25, -0.25]
    assert ObjectiveSettings(algorithm="dr_grpo").parts.aggregation == "constant"


@pytest.mark.parametrize(("per_token", "length"), [(False, 1), (True, 4)])
def test_smoothing_favours_the_unlikely_right_and_the_likely_wrong(per_token, length):
    size = 0.5 / (stdev([1, 0]) + 1e-6)
    found = apply("differential_smoothing", [1, 0], smoothing_per_token=per_token)
    assert found == pytest.approx([size + 0.03 / length, -size - 0.02 / length])
    assert apply("differential_smoothing", [1, 1]) == pytest.approx([0.03, 0.06])


@pytest.mark.parametrize("gamma", [0, 0.5, 1, 2])
def test_the_matched_rate_is_the_weights_mean_over_the_size_of_advantages(gamma):
    weighted, plain = (
        quad(lambda mu, g=g: (1 - mu) ** g * math.sqrt(mu * (1 - mu)), 0, 1)[0] for g in (gamma, 0)
    )
    assert matched_rate(gamma) == pytest.approx(weighted / plain)


def test_a_baseline_comes_without_the_weight_unless_asked():
    chosen = [{}, {"algorithm": "maxrl"}, {"advantage": "a.py:f"}, {"algorithm": "maxrl", "gamma": 1}]
    assert [ObjectiveSettings.from_values(values).gamma for values in chosen] == [0.5, 0, 0, 1]
    for written, gamma in {1: 0, "0.5": 0, 0: 0.5, "0.00": 0.5, "0e0": 0.5}.items():
        assert TrainSettings(model="m", data="d", out="o", lr_matching_gamma=written).gamma == gamma


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"advantage": "max_rl"}, "Did you mean 'maxrl'"),
        ({"algorithm": "pass_at_k", "group_size": 4}, "pass_k must be below"),
    ],
)
def test_refusals(values, message):
    with pytest.raises(fgrpo.InputError, match=message):
        TrainSettings.from_values({"model": "m", "data": "d", "out": "o", **values})


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda scores: scores, "may take rewards"),
        (lambda rewards: rewards.mean(1), "must return the shape"),
        (lambda rewards: rewards / rewards.std(), "not finite"),
        (lambda rewards: rewards.nothing, "failed at step 1. AttributeError"),
    ],
)
def test_a_faulty_rule_is_named(function, message):
    with pytest.raises(fgrpo.InputError, match=message):
        custom_rule(function)(outcomes([1, 1]), ObjectiveSettings())


@pytest.fixture
def train(model_folder, sums, tmp_path):
    usual = {"model": model_folder, "data": sums, "verifier": lambda completion: len(completion) % 2}
    usual |= {"lr": 1e-2, "steps": 2, "max_new_tokens": 5}
    return lambda out, **changes: fgrpo.train(**{**usual, "out": tmp_path / out, **changes})


def test_a_users_rule_trains_as_the_built_in_one_that_it_spells_out(train, tmp_path):
    def centered(rewards):
        return rewards - rewards.mean(1, keepdim=True)

    (tmp_path / "rule.py").write_text("def mine(rewards, **_):\n    return rewards - rewards.mean(1, True)")
    rules = ["centered", centered, f"{tmp_path}/rule.py:mine"]
    runs = [train(str(number), advantage=rule, gamma=1) for number, rule in enumerate(rules)]
    assert len({(run.model / "model.safetensors").read_bytes() for run in runs}) == 1
    with pytest.raises(fgrpo.InputError, match="Pass it again"):
        train("1", resume=True, steps=3)


def test_smoothing_learns_from_flat_groups_by_the_samplers_own_probabilities(train):
    run = train(
        "flat", algorithm="differential_smoothing", verifier=lambda completion: 1, lr_matching_gamma=1
    )
    assert all(row["advantage"] > 0 for row in read_rows(run.out / "rollouts.jsonl"))
    assert run.metrics[0]["grad_norm"] > 0
    assert run.metrics[0]["lr"] == pytest.approx(5e-3)


def test_w_reinforce_has_no_baseline():
    assert apply("w_reinforce", [1, 0, -1]) == [0.1, -1, -1]
    assert apply("w_reinforce", [1, 1], positive_advantage_weight=0.5) == [0.5, 0.5]
