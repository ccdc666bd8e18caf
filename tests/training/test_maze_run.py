import math

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fgrpo
from fgrpo.tasks.sources import load_problems

MAZES = list(
    {p.prompt: p for p in load_problems("maze:7,loops=1@test").problems[:40]}.values()
)  # small ones repeat


@pytest.fixture(scope="module")
def warmed(tmp_path_factory):
    out = tmp_path_factory.mktemp("maze") / "run"
    return fgrpo.train(
        model="maze:small",
        data="maze:7,loops=1",
        out=out,
        sft_steps=80,
        sft_batch_size=16,
        steps=0,
        eval_limit=40,
    )


@torch.no_grad()
def test_exact_pass_at_k_follows_from_the_saved_model(warmed):
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(warmed.model),
        AutoTokenizer.from_pretrained(warmed.model),
    )

    def chance(prompt, path):
        return (
            tiny.naive_logprobs(model, tokenizer.encode(prompt), tokenizer.encode(path + "<stop>"))
            .sum()
            .exp()
        )

    probs = [sum(chance(p.prompt, path).item() for path in p.answer.split()) for p in MAZES]
    for k in (1, 8, 256):
        expected = sum(1 - (1 - chance) ** k for chance in probs) / len(MAZES)
        assert warmed.evals[0]["pass_at_k"][str(k)] == pytest.approx(expected, rel=1e-4)


def test_exact_pass_at_1_is_what_sampling_and_the_verifier_find(warmed, tmp_path):
    mazes = [{"prompt": p.prompt, "answer": p.answer} for p in MAZES]
    data = tiny.write_rows(tmp_path / "mazes.jsonl", mazes)
    settings = {
        "prompts_per_step": len(MAZES),
        "group_size": 128,
        "sampling_batch_size": 640,
        "max_new_tokens": 17,
    }
    run = fgrpo.train(
        model=warmed.model, data=data, verifier="maze", out=tmp_path / "run", steps=1, **settings
    )
    exact = warmed.evals[0]["pass_at_k"]["1"]
    assert exact > 0.02
    assert run.metrics[0]["success_rate"] == pytest.approx(
        exact, abs=4 * math.sqrt(exact / (len(MAZES) * 128))
    )


@pytest.mark.parametrize("model", ["maze:small", "maze:paper"])
@pytest.mark.slow
def test_resuming_keeps_the_warm_up(tmp_path, model):
    settings = {
        "model": model,
        "data": "maze:5",
        "sft_steps": 3,
        "sft_batch_size": 4,
        "eval_limit": 4,
        "kl_coef": 0.1,
    }
    settings |= {"prompts_per_step": 2, "lr": 1e-3, "entropy_coef": 0.1}
    whole = fgrpo.train(**settings, out=tmp_path / "whole", steps=2)
    fgrpo.train(**settings, out=tmp_path / "parts", steps=1)
    parts = fgrpo.train(out=tmp_path / "parts", steps=2, resume=True)
    assert parts.metrics[1]["kl"] == whole.metrics[1]["kl"] > 0
    assert parts.evals[-1] == whole.evals[-1]
    assert whole.evals[-1]["samples"] is None


def test_a_maze_model_refuses_other_text(warmed, sums, tmp_path):
    with pytest.raises(fgrpo.InputError, match="cannot encode"):
        fgrpo.train(model=warmed.model, data=sums, out=tmp_path / "run", verifier_workers=0)
