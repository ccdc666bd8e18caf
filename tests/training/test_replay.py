"""Replay of distinct correct rollouts."""

from collections import Counter
from types import SimpleNamespace

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

import fgrpo
from fgrpo.runtime.distributed import SINGLE_PROCESS
from fgrpo.storage.files import read_rows
from fgrpo.training import replay
from fgrpo.training.learner import Optimizer
from fgrpo.training.settings import TrainSettings


@pytest.fixture
def job(model_folder, sums):
    sizes = {"prompts_per_step": 3, "max_new_tokens": 30, "lr": 1e-2, "verifier_workers": 0, "holdout": 0}
    return sizes | {
        "model": model_folder,
        "data": sums,
        "replay_coef": 0.3,
        "verifier": lambda completion: True,
    }


def test_the_gradient_is_that_of_the_stored_solutions_nll(job, model_folder, tmp_path, monkeypatch):
    """Every rollout is correct, so the policy loss adds nothing."""
    gradients, apply = [], Optimizer.apply

    def spy(optimizer, *args):
        gradients.append(torch.cat([weight.grad.flatten() for weight in optimizer._weights]))
        return apply(optimizer, *args)

    monkeypatch.setattr(Optimizer, "apply", spy)
    monkeypatch.setattr(replay, "_KEPT", 1)
    rows = read_rows(fgrpo.train(**job, steps=1, out=tmp_path / "run").out / "replay.jsonl")
    assert len(rows) > 1
    model = AutoModelForCausalLM.from_pretrained(model_folder)
    logprobs = torch.cat([tiny.naive_logprobs(model, row["prompt"], row["completion"]) for row in rows])
    (-0.3 * logprobs.mean()).backward()
    torch.testing.assert_close(gradients[0], tiny.gradient(model), atol=1e-6, rtol=1e-3)


def test_a_rare_solution_is_replayed_as_often_as_a_common_one_and_a_wrong_one_never(tmp_path, monkeypatch):
    replayed = Counter()
    monkeypatch.setattr(
        replay, "backward_nll", lambda _, batch, *rest: replayed.update(batch[0].completions[0])
    )
    answers = [1] * 30 + [2, 3]
    group = SimpleNamespace(
        prompt=SimpleNamespace(tokens=[0]),
        rollouts=[SimpleNamespace(tokens=[answer], finished=True) for answer in answers],
        verdicts=[SimpleNamespace(correct=answer < 3) for answer in answers],
    )
    settings = TrainSettings.from_values({"model": "m", "data": "maze:5", "out": "o", "replay_coef": 1})
    term = replay.Replay(settings, None, SINGLE_PROCESS, tmp_path / "replay.jsonl")
    term.on_batch([group], 1)
    for step in range(1, 401):
        term.backward(step, 0, 1)
    assert replayed == pytest.approx({1: 200, 2: 200}, abs=30)


def test_a_run_that_resumes_from_an_earlier_checkpoint_replays_the_same(job, tmp_path):
    whole = fgrpo.train(**job, steps=4, save_every=2, out=tmp_path / "run")
    stored = read_rows(whole.out / "replay.jsonl")
    (whole.out / "checkpoints/step-000004").rename(tmp_path / "lost")
    resumed = fgrpo.train(**job, steps=5, out=whole.out, resume=True)
    assert [row["grad_norm"] for row in resumed.metrics[:4]] == [row["grad_norm"] for row in whole.metrics]
    assert [row for row in read_rows(whole.out / "replay.jsonl") if row["step"] < 5] == stored
    (whole.out / "replay.jsonl").unlink()
    with pytest.raises(fgrpo.InputError, match=r"replay\.jsonl"):
        fgrpo.train(**job, steps=6, out=whole.out, resume=True)
