import math
import statistics

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fgrpo
from fgrpo.objective.advantage import group_advantages, overlong_penalties

NAN = math.nan


def formula(rewards, correct, gamma):
    mean, std = statistics.mean(rewards), statistics.stdev(rewards)
    return [(1 - sum(correct) / len(correct)) ** gamma * (r - mean) / (std + 1e-6) for r in rewards]


@given(
    st.lists(st.tuples(st.integers(-20, 20), st.booleans()), min_size=2, max_size=16),
    st.sampled_from([0, 0.5, 1, 2]),
)
def test_matches_the_formula(rollouts, gamma):
    rewards, correct = [r / 10 for r, _ in rollouts], [c for _, c in rollouts]
    found = fgrpo.advantages(torch.tensor([rewards]), gamma, torch.tensor([correct]))
    assert found[0].tolist() == pytest.approx(formula(rewards, correct, gamma), abs=1e-4)


@pytest.mark.parametrize("wrong", [0, -1])
def test_success_rate_counts_correct_rollouts_not_reward(wrong):
    rewards = [1, wrong, wrong, wrong]
    expected = formula(rewards, [1, 0, 0, 0], 0.5)
    assert fgrpo.advantages(torch.tensor([rewards]))[0].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("gamma", [0, 0.5])
@pytest.mark.parametrize("reward", [0.2, 0.1, 1 / 3, 1e6 + 0.1])
def test_equal_rewards_give_exactly_zero(reward, gamma):
    assert not fgrpo.advantages(torch.full((1, 8), reward), gamma).any()


def test_a_rollout_without_verdict_is_left_out():
    found = fgrpo.advantages(torch.tensor([[1, NAN, 0, 0], [NAN] * 4, [1, NAN, NAN, NAN]]), 1)
    first, *others = formula([1, 0, 0], [1, 0, 0], 1)
    assert found[0].tolist() == pytest.approx([first, 0, *others])
    assert found[1:].tolist() == [[0] * 4] * 2


def test_all_correct_group_loses_its_length_signal_unless_gamma_is_zero():
    rewards, correct = torch.tensor([[1.0, 0.8]]), torch.tensor([[True, True]])
    assert not fgrpo.advantages(rewards, 0.5, correct).any()
    assert fgrpo.advantages(rewards, 0, correct)[0].tolist() == pytest.approx([0.7071, -0.7071], abs=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[1.0], [0.0]],), "at least 2"),
        (([1.0, 0.0],), "shape"),
        (([[1.1, 0.1]],), "Pass `correct`"),
        (([[1.0, 0.0, -1.0]],), "Pass `correct`"),
        (([[math.inf, 0.0]],), "finite"),
        (([[1.0, 0.0]], -1), "gamma"),
        (([[1.0, 0.0]], 1, [[True]]), "shape"),
        (([[1.0, 0.0]], 1, [[0.5, 0]]), "booleans"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ValueError, match=message):
        fgrpo.advantages(*arguments)


def test_focal_weight_keeps_the_kind_of_its_input():
    assert fgrpo.focal_weight(0.75, 0.5) == 0.5
    assert fgrpo.focal_weight(1.0, 0) == 1
    assert fgrpo.focal_weight(np.array([0, 0.5, 1]), 2).tolist() == [1, 0.25, 0]
    assert fgrpo.focal_weight(torch.tensor([0.0, 1.0]), 1).tolist() == [1, 0]
    with pytest.raises(ValueError, match="success_rate"):
        fgrpo.focal_weight(-0.5, 1)


def test_centered_advantages():
    assert group_advantages(torch.tensor([[1.0, 0, 0, 0]]), "centered").tolist() == [
        [0.75, -0.25, -0.25, -0.25]
    ]


def test_overlong_penalty_is_linear_in_the_buffer():
    assert overlong_penalties(torch.tensor([1, 16, 17, 20]), limit=20, buffer=4).tolist() == [0, 0, 0.25, 1]
