"""The learner against a textbook loop that shares nothing, skips nothing and packs nothing."""

import math
import random
import statistics
from dataclasses import replace

import pytest
import tiny
import torch

from fgrpo import FgrpoError
from fgrpo.data.problem import Problem
from fgrpo.model.capabilities import detect_capabilities
from fgrpo.model.conversation import Prompt
from fgrpo.model.loading import load_policy
from fgrpo.rollout.collector import Group
from fgrpo.training.learner import SamplerCorrection
from fgrpo.training.settings import TrainSettings
from fgrpo.training.setup import create_learner
from fgrpo.verifiers.verdict import Verdict

LIMIT = 12
ONLY_THE_LOSS = {"updates_per_step": 1, "overlong_buffer": 0}
# The second mini-batch of four has no active group.
REWARDS = [
    [1, 0, 0, 0],
    [1, 1, 0, 1],
    [0, 0, 0, 0],
    [1, 1, 1, 1],
    [0, 1, None, 0],
    [0, 0, 0, 0],
    [1, 0, 1, 0],
    [0, 0, 0, 1],
]


def make_groups(rewards=REWARDS):
    rng = random.Random(0)

    def tokens(count):
        return [rng.randrange(2, len(tiny.VOCABULARY)) for _ in range(count)]

    def completion(length):
        finished = length < LIMIT
        return tiny.rollout(finished, tokens(length - finished) + [tiny.EOS] * finished)

    return [
        Group(
            Problem("0", "", None),
            Prompt("", tokens(rng.randint(1, 9))),
            [completion(rng.choice([1, 3, 6, 10, LIMIT])) for _ in row],
            [Verdict(reward, reward == 1) for reward in row],
        )
        for row in rewards
    ]


def learn(groups, policy=None, **values):
    """The clipped gradient of each update, and the metrics."""
    settings = TrainSettings(model="m", data="d", out="o", **ONLY_THE_LOSS | values)
    policy = policy or tiny.policy(share=settings.share_prefix)
    learner, gradients = create_learner(policy, settings, LIMIT), []
    learner.optimizer.adamw.register_step_pre_hook(lambda *_: gradients.append(tiny.gradient(policy.model)))
    return gradients, learner.update(tiny.scored(groups, settings, LIMIT), 1)


def textbook_advantages(group, gamma, buffer):
    rewards = [
        None
        if v.reward is None
        else v.reward - (max(0, len(c.tokens) - LIMIT + buffer) / buffer if buffer else 0)
        for v, c in zip(group.verdicts, group.rollouts, strict=True)
    ]
    known = [reward for reward in rewards if reward is not None]
    weight = (1 - sum(v.correct for v in group.verdicts) / len(known)) ** gamma
    return [
        0 if r is None else weight * (r - statistics.mean(known)) / (statistics.stdev(known) + 1e-6)
        for r in rewards
    ]


def textbook(
    groups, algorithm, gamma, lr, kl_coef=0, entropy_coef=0, temperature=1, mask_truncated=False, **more
):
    clipped = total = 0
    model, start = tiny.model(), tiny.model().requires_grad_(False)
    optimizer, gradients = torch.optim.AdamW(model.parameters(), lr, weight_decay=0.01), []
    for first in range(0, len(groups), 2):
        rows = []
        for group in groups[first : first + 2]:
            advantages = textbook_advantages(group, gamma, more.get("overlong_buffer", 0))
            for completion, advantage in zip(group.rollouts, advantages, strict=True):
                if mask_truncated and not completion.finished:
                    continue
                row = group.prompt.tokens, completion.tokens, temperature
                new, old = tiny.naive_logprobs(model, *row), tiny.naive_logprobs(start, *row)
                ratio = (new - old).exp()
                if algorithm == "cispo":
                    loss = -ratio.detach().clamp(0, 6) * advantage * new
                else:
                    high = 1.28 if algorithm == "dapo" else 1.2
                    loss = -torch.min(ratio * advantage, ratio.clamp(0.8, high) * advantage)
                if advantage:
                    low, high = {"grpo": (0.8, 1.2), "dapo": (0.8, 1.28), "cispo": (0, 6)}[algorithm]
                    beyond = ratio > high if advantage > 0 or algorithm == "cispo" else ratio < low
                    clipped, total = clipped + int(beyond.sum()), total + len(ratio)
                entropy = torch.distributions.Categorical(
                    logits=tiny.naive_distributions(model, *row)
                ).entropy()
                rows.append(loss + kl_coef * (1 / ratio + ratio.log() - 1) - entropy_coef * entropy)
        optimizer.zero_grad()
        by_sequence = more.get("aggregation") == "sequence_mean"
        (torch.stack([row.mean() for row in rows]) if by_sequence else torch.cat(rows)).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        gradients.append(tiny.gradient(model))
        optimizer.step()
    return gradients, clipped / total


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"gamma": 0},
        {"gamma": 2, "temperature": 0.6, "share_prefix": False},
        {"kl_coef": 0.3, "micro_batch_tokens": 16},
        {"entropy_coef": 0.1, "aggregation": "sequence_mean"},
        {"overlong_buffer": 4, "mask_truncated": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("algorithm", ["grpo", "dapo", "cispo"])
def test_four_updates_match_the_textbook(algorithm, more):
    values = {"algorithm": algorithm, "gamma": 0.5, "lr": 3e-3, **more}
    gradients, metrics = learn(make_groups(), updates_per_step=4, **values)
    expected, clip_share = textbook(make_groups(), **values)
    torch.testing.assert_close(gradients, expected, atol=1e-4, rtol=1e-3)
    assert metrics["clip_share"] == pytest.approx(clip_share)


@pytest.mark.parametrize("algorithm", ["grpo", "dapo", "cispo"])
def test_the_share_of_clipped_tokens_is_the_textbooks(algorithm):
    values = {"algorithm": algorithm, "gamma": 0.5, "lr": 3e-2}  # large enough to pass CISPO's cap of 6
    _, metrics = learn(make_groups(), updates_per_step=4, **values)
    assert 0 < metrics["clip_share"] == pytest.approx(textbook(make_groups(), **values)[1])


@pytest.mark.parametrize("budget", [1000, 12])
def test_tokens_outside_the_loss_mask_are_context_only(budget):
    (group,) = make_groups([[1, 0, 0, 1]])
    group.rollouts[:] = [
        replace(r, loss_mask=[i % 3 != 1 for i in range(len(r.tokens))]) for r in group.rollouts
    ]
    (found,), _ = learn([group], gamma=0, max_grad_norm=1e9, micro_batch_tokens=budget)
    model = tiny.model()
    losses = [
        -advantage * tiny.naive_logprobs(model, group.prompt.tokens, r.tokens)[r.loss_mask]
        for r, advantage in zip(group.rollouts, textbook_advantages(group, 0, 0), strict=True)
    ]
    torch.cat(losses).mean().backward()
    assert not all(all(r.loss_mask) for r in group.rollouts)
    torch.testing.assert_close(found, tiny.gradient(model), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("aggregation", ["token_mean", "sequence_mean", "constant"])
def test_micro_batch_size_leaves_the_gradient_alone(aggregation):
    whole, metrics = learn(make_groups(), aggregation=aggregation, max_grad_norm=1e9)
    for budget in (1, 25, 70):
        parts, theirs = learn(
            make_groups(), aggregation=aggregation, max_grad_norm=1e9, micro_batch_tokens=budget
        )
        torch.testing.assert_close(parts, whole, atol=1e-6, rtol=1e-4)
        assert theirs == pytest.approx(metrics, abs=1e-5)


@pytest.mark.parametrize("lora", [0, 2])
@pytest.mark.parametrize("recompute", [False, True])
def test_a_group_in_several_passes_computes_its_prompt_once(model_folder, recompute, lora):
    (group,) = make_groups([[1, 0, 0, 1, 0, 0]])
    group.prompt.tokens[:] = [5, 6, 7] * 10
    values = {"lora_rank": lora, "lora_targets": ["v_proj"], "activation_checkpointing": recompute}
    gradients, fed = [], []
    for budget in (1000, 45):
        settings = TrainSettings(model="m", data="d", out="o", **values)
        detect_capabilities(policy := load_policy(settings, str(model_folder), settings), 100)
        fed.clear()
        policy.model.get_input_embeddings().register_forward_hook(
            lambda _, ids, out: fed.append(ids[0].numel())
        )
        gradients += learn([group], policy, micro_batch_tokens=budget, **values)[0]
    assert (fed[0], len(fed) > 2, max(fed[1:]) <= 15) == (29, True, True)
    assert gradients[0].any()
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=1e-4)


def test_with_one_update_the_algorithms_agree_and_nothing_is_clipped():
    (grpo, metrics), (cispo, _) = (
        learn(make_groups(), algorithm=name, temperature=0.6) for name in ("grpo", "cispo")
    )
    torch.testing.assert_close(grpo, cispo)
    assert metrics["clip_share"] == 0


def test_flat_groups_skip_the_model_but_not_the_optimizer():
    policy, passes = tiny.policy(), []
    policy.model.base_model.register_forward_hook(lambda *_: passes.append(1))
    before = policy.head.weight.clone()
    gradients, metrics = learn(make_groups([[0, 0], [1, 1]]), policy, lr=0.5)
    assert (passes, len(gradients), metrics["loss"]) == ([], 1, 0)
    torch.testing.assert_close(policy.head.weight, before * (1 - 0.5 * 0.01))


def test_everything_masked_gives_a_finite_zero():
    (group,) = make_groups([[1, 0]])
    group.rollouts[:] = [tiny.rollout(False, [5] * LIMIT)] * 2
    (gradient,), metrics = learn([group], mask_truncated=True, kl_coef=0.1)
    assert metrics["loss"] == 0
    assert not gradient.any()


def test_a_non_finite_gradient_never_reaches_the_weights():
    policy = tiny.policy()
    policy.head.weight.register_hook(lambda gradient: gradient * torch.inf)
    with pytest.raises(FgrpoError, match="not finite"):
        learn(make_groups(), policy)
    torch.testing.assert_close(policy.model.state_dict(), tiny.model().state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("cap", [1.5, None])
@pytest.mark.parametrize("algorithm", ["grpo", "cispo"])
def test_truncated_importance_sampling_against_a_naive_loop(algorithm, cap):
    rng, model = random.Random(1), tiny.model()
    groups, loss, gaps, capped = make_groups(REWARDS[:2] * 2), 0, [], 0
    total = sum(len(rollout.tokens) for group in groups for rollout in group.rollouts)
    for group in groups:
        for index, advantage in enumerate(textbook_advantages(group, 0.5, 0)):
            own = tiny.naive_logprobs(model, group.prompt.tokens, group.rollouts[index].tokens)
            sampled = [value + rng.uniform(-1, 1) for value in own.tolist()]
            group.rollouts[index] = replace(group.rollouts[index], logprobs=sampled, policy_version=0)
            for logprob, theirs in zip(own, sampled, strict=True):
                ratio = math.exp(logprob.item() - theirs)
                loss -= (min(ratio, cap) if cap else 1) * advantage * logprob / total
                gaps.append(abs(logprob.item() - theirs))
                capped += ratio > 1.5
    loss.backward()

    values = {"algorithm": algorithm, "gamma": 0.5, **ONLY_THE_LOSS, "max_grad_norm": 1e9}
    settings, policy, gradients = TrainSettings(model="m", data="d", out="o", **values), tiny.policy(), []
    learner = create_learner(policy, settings, LIMIT)
    learner.correction = SamplerCorrection(max_gap=1, cap=cap)
    learner.optimizer.adamw.register_step_pre_hook(lambda *_: gradients.append(tiny.gradient(policy.model)))
    metrics = learner.update(tiny.scored(groups, settings, LIMIT), 1)
    assert 0 < capped < total
    torch.testing.assert_close(gradients[0], tiny.gradient(model), atol=1e-5, rtol=1e-3)
    assert metrics["sampler_logprob_gap"] == pytest.approx(statistics.mean(gaps), rel=1e-4)
