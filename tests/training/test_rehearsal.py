"""Rehearsal's update against autograd on its definition, and its retries in a real run."""

import random
from collections import Counter

import pytest
import tiny
import torch

import fgrpo
from fgrpo.disk import read_rows
from fgrpo.objective.memory import RETRIES, WEIGHT, Visit
from fgrpo.policy.prompts import Prompt
from fgrpo.sampling.completion import Completion
from fgrpo.sampling.groups import Group
from fgrpo.tasks.problem import Problem
from fgrpo.team import ALONE
from fgrpo.training.rehearsal import UPDATES, Rehearsal
from fgrpo.training.settings import TrainSettings
from fgrpo.training.update import Optimizer
from fgrpo.verifiers.verdict import Verdict


def group(prompt, completions, rewards):
    return Group(
        Problem("0", "", None),
        Prompt("", prompt),
        [Completion("", True, tokens) for tokens in completions],
        [Verdict(reward, reward == 1) for reward in rewards],
    )


def rehearsal(policy=None, **values):
    """And the gradient of each of its updates."""
    settings = TrainSettings(model="m", data="d", out="o", **{"rehearsal": 1, "lr": 0, **values})
    policy, gradients = policy or tiny.policy(share=settings.share_prefix), []
    optimizer = Optimizer(policy, settings.lr, 0, 1e9)
    optimizer.register_step_pre_hook(lambda *_: gradients.append(tiny.gradient(policy.model)))
    return Rehearsal(policy, optimizer, settings, ALONE), gradients


@pytest.mark.parametrize(
    ("length", "count", "more"),
    [
        (2, 3, {}),
        (2, 40, {"share_prefix": False}),
        (3, 3, {"micro_batch_tokens": 1, "temperature": 0.6}),
        (45, 3, {"micro_batch_tokens": 60}),  # all distinct, and each less likely than float32 can hold
    ],
    ids=str,
)
def test_the_gradient_is_that_of_the_log_of_the_known_correct_mass(length, count, more):
    rng = random.Random(0)

    def tokens(size):
        return [rng.randrange(2, len(tiny.VOCABULARY)) for _ in range(size)]

    groups = [
        group(tokens(6), [tokens(length) for _ in range(4)], [1, number % 2, number % 3 > 0, 0])
        for number in range(count)
    ]
    ours, gradients = rehearsal(prompts_per_step=count, **more)
    ours.remember([Visit(place) for place in range(count)], groups)
    metrics = ours.rehearse(groups, 1)

    model, masses = tiny.model(), []
    for one in groups:
        right = {tuple(c.tokens) for c, v in zip(one.completions, one.verdicts, strict=True) if v.correct}
        each = [
            tiny.naive_logprobs(model, one.prompt.tokens, list(solution), more.get("temperature", 1)).sum()
            for solution in right
        ]
        masses.append(torch.stack(each).logsumexp(0))
    nll = -torch.stack(masses).mean()
    (WEIGHT * nll / length).backward()
    assert len(gradients) == (1 if count == 3 else UPDATES)
    torch.testing.assert_close(sum(gradients), tiny.gradient(model), atol=1e-4, rtol=1e-3)
    assert metrics["rehearsal_nll"] == pytest.approx(nll.item(), rel=1e-4)


def test_a_solution_is_rehearsed_until_it_is_mastered():
    ours, _ = rehearsal(lr=1e-2)
    ours.remember([Visit(0)], groups := [group([5, 6], [[7, 8], [9]], [1, 0])])
    history = []
    for step in range(1, 40):
        metrics = ours.rehearse(groups, step)
        ours.remember([], [])
        history.append(metrics["remembered"])
    assert history[:2] == [1, 1]
    assert history[-1] == 0


def test_unsolved_problems_come_back_within_the_same_rollouts(model_folder, tmp_path):
    data = tiny.write_rows(tmp_path / "p.jsonl", [{"question": f"{n}=", "answer": n % 4} for n in range(60)])
    shape = {"steps": 8, "prompts_per_step": 8, "group_size": 3, "max_new_tokens": 5, "log_groups": 8}
    run = fgrpo.train(
        model=model_folder,
        data=data,
        out=tmp_path / "run",
        verifier=lambda completion, answer: answer != "0",
        rehearsal=0.5,
        **shape,
    )
    rows = read_rows(run.out / "rollouts.jsonl")
    assert Counter(row["step"] for row in rows) == dict.fromkeys(range(1, 9), 24)
    for name in {row["problem_id"] for row in rows}:
        own = [row for row in rows if row["problem_id"] == name]
        first, tries = own[0]["step"], 1 if own[0]["correct"] else 1 + RETRIES
        assert [row["step"] for row in own[::3]] == list(range(first, min(first + tries, 9)))
        assert len({row["completion"] for row in own}) > 3 or len(own) == 3  # a retry has its own luck
    assert sum(row["retried"] for row in run.metrics) == 64 - len({row["problem_id"] for row in rows}) > 0
