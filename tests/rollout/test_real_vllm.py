"""Against a real vLLM, whose command FGRPO_VLLM names. On a CPU, these take about half an hour."""

import os
from pathlib import Path

import pytest
import torch

import fgrpo
from fgrpo.rollout.settings import EngineSettings, ServerSettings
from fgrpo.rollout.vllm.client import VLLMClient
from fgrpo.rollout.vllm.server import ServerPlan, open_server
from fgrpo.storage.files import read_rows

COMMAND = os.environ.get("FGRPO_VLLM")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not COMMAND, reason="FGRPO_VLLM does not name a vLLM command"),
]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RECIPE = Path(__file__).parents[2] / "recipes" / "multiplication.yaml"
VLLM = {"engine": "vllm", "vllm_command": COMMAND}


@pytest.fixture(autouse=True)
def _every_core():
    torch.set_num_threads(os.cpu_count())
    yield
    torch.set_num_threads(1)


@pytest.mark.parametrize(
    "changes", [{}, {"lora_rank": 16, "lr": 3e-4}, {"max_staleness": 1}], ids=["full", "lora", "stale"]
)
def test_the_model_learns_the_multiplications(tmp_path, changes):
    run = fgrpo.train(RECIPE, out=tmp_path / "run", save_every=0, **VLLM, **changes)
    before, after = (row["pass_at_k"]["1"] for row in run.evals)
    assert before < 0.15 < 0.25 < after
    stale = changes.get("max_staleness", 0)
    assert [row["staleness"] for row in run.metrics] == [0] + [stale] * 29
    assert all(row["sampler_logprob_gap"] < 0.05 for row in run.metrics if not row["staleness"])

    if (
        "lora_rank" in changes and not torch.cuda.is_available()
    ):  # in float32, greedy samples equal our decoder's
        shared = {"model": run.out / "adapter", "data": RECIPE.with_suffix(".jsonl"), "dtype": "float32"}
        shared |= {"limit": 8, "samples": 2, "temperature": 0, "max_new_tokens": 24}
        fgrpo.evaluate(**shared, out=tmp_path / "local")
        fgrpo.evaluate(**shared, out=tmp_path / "vllm", **VLLM)
        assert samples(tmp_path / "vllm") == samples(tmp_path / "local")


def samples(folder):
    return {(row["problem_id"], row["index"]): row["tokens"] for row in read_rows(folder / "samples.jsonl")}


def test_a_prefix_cache_that_is_not_reset_is_noticed(tmp_path, monkeypatch):
    # A prompt must fill a cache block, which has 128 tokens on a CPU.
    long = " ".join(f"Rule {number}: give the product and nothing else." for number in range(20))
    settings = {
        "model": MODEL,
        "data": RECIPE.with_suffix(".jsonl"),
        "system_prompt": long,
        "dtype": "float32",
    }
    settings |= {"steps": 3, "prompts_per_step": 1, "max_new_tokens": 8, "lr": 1e-4, "temperature": 0.7}
    settings |= {"verifier": lambda completions: [index % 2 for index in range(len(completions))]}
    plan, engine = ServerPlan(MODEL, "float32", 512), EngineSettings(vllm_command=COMMAND)
    with open_server(plan, engine, ServerSettings(), tmp_path / "vllm.log") as server:
        run = fgrpo.train(**settings, endpoint=server.client.url, out=tmp_path / "reset")
        assert max(row["sampler_logprob_gap"] for row in run.metrics) < 1e-3
        with pytest.raises(fgrpo.InputError, match="--enable-lora"):
            fgrpo.train(**settings, endpoint=server.client.url, out=tmp_path / "lora", lora_rank=4)
        monkeypatch.setattr(VLLMClient, "reset_prefix_cache", lambda _: None)
        with pytest.raises(fgrpo.FgrpoError, match="old prefix cache"):
            fgrpo.train(**settings, endpoint=server.client.url, out=tmp_path / "kept")
