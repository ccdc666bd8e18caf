"""Against a real vLLM, whose command FGRPO_VLLM names. On a CPU, these take about half an hour."""

import os
import shlex
import socket
import time
from collections import defaultdict
from contextlib import nullcontext, suppress
from itertools import product
from pathlib import Path

import pytest
import tiny
import torch
from gpu_check.models import save_tiny
from transformers import AutoModelForCausalLM, AutoTokenizer

import fgrpo
from fgrpo.rollout.vllm import sampler
from fgrpo.rollout.vllm.client import VLLMClient
from fgrpo.rollout.vllm.sampler import VLLMSampler
from fgrpo.rollout.vllm.server import ServerPlan, server_environment
from fgrpo.runtime.worker_pool import ProcessGroup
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


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A run's settings for a tiny model, whose heads are wide enough for vLLM."""
    folder = tmp_path_factory.mktemp("small")
    rows = [{"prompt": f"{number} + 1 =", "answer": "0"} for number in range(12)]
    return {
        "model": save_tiny(folder / "model"),
        "data": tiny.write_rows(folder / "data.jsonl", rows),
        "verifier": lambda completion: completion[:1] < "\x80",
        "max_new_tokens": 4,
        "dtype": "float32",
    }


@pytest.fixture(scope="module")
def endpoint(small):
    """A server that the user has started, as docs/vllm.md says."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --dtype float32 --max-model-len 512 --no-enable-chunked-prefill"
    flags += " --logprobs-mode processed_logprobs --generation-config vllm --gpu-memory-utilization 0.3"
    command = [*shlex.split(COMMAND), "serve", small["model"], *flags.split()]
    group = ProcessGroup(command, env=server_environment(ServerPlan("", "", 0)))
    try:
        while group.process.poll() is None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(1)
        yield f"http://127.0.0.1:{port}"
    finally:
        group.close()


@pytest.fixture
def train(small, endpoint, tmp_path):
    usual = small | {"endpoint": endpoint, "steps": 3, "prompts_per_step": 2, "lr": 1e-4, "temperature": 0.7}
    return lambda out, **changes: fgrpo.train(**usual | changes, out=tmp_path / out)


def test_a_prefix_cache_that_is_not_reset_is_noticed(train, monkeypatch):
    long = {"prompt_template": "x" * 300 + "{prompt}", "lr": 1e-3}  # a cache block has 128 tokens on a CPU
    assert max(row["sampler_logprob_gap"] for row in train("reset", **long).metrics) < 1e-3
    with pytest.raises(fgrpo.InputError, match="--enable-lora"):
        train("lora", lora_rank=4)
    monkeypatch.setattr(VLLMClient, "reset_prefix_cache", lambda _: None)
    monkeypatch.setattr(VLLMClient, "paused", lambda _: nullcontext())
    with pytest.raises(fgrpo.FgrpoError, match="old prefix cache"):
        train("kept", **long)


def test_old_weights_are_noticed_at_once_however_small_the_update(train, monkeypatch):
    reload, calls = VLLMClient.reload_weights, []
    monkeypatch.setattr(
        VLLMClient, "reload_weights", lambda *given: calls.append(1) or calls[1:] or reload(*given)
    )
    with pytest.raises(fgrpo.FgrpoError, match="checksums are wrong"):
        train("run", lr=1e-7)
    assert len(calls) == 2


def test_a_server_wakes_in_two_parts_around_a_reload(train, monkeypatch):
    monkeypatch.setattr(sampler, "VLLMSampler", lambda *a, **k: VLLMSampler(*a, **k | {"sleep_mode": True}))
    assert max(row["sampler_logprob_gap"] for row in train("run").metrics) < 1e-3


def test_a_bfloat16_server_of_our_own_follows_through_shared_memory(small, tmp_path, monkeypatch):
    reload, sources = VLLMClient.reload_weights, []
    monkeypatch.setattr(
        VLLMClient, "reload_weights", lambda own, path: sources.append(Path(path)) or reload(own, path)
    )
    job = small | VLLM | {"dtype": "bfloat16", "steps": 3, "prompts_per_step": 2, "max_staleness": 1}
    assert len(fgrpo.train(**job, lr=1e-6, out=tmp_path / "run").metrics) == 3
    assert [source.parent for source in sources] == [Path("/dev/shm")] * 4
    assert not any(source.exists() for source in sources)


def test_a_4_bit_run_is_trained_and_recovered_on_one_server_each(small, tmp_path, monkeypatch):
    job = small | VLLM | {"load_in_4bit": True}
    run = fgrpo.train(**job, lora_rank=8, lr=1e-2, steps=2, holdout=6, out=tmp_path / "run")
    assert max(row["sampler_logprob_gap"] for row in run.metrics) < 1e-3
    generate, served = VLLMSampler.generate, defaultdict(list)

    def recording(own, requests):
        for response in generate(own, requests):
            for rollout in response.rollouts:
                tokens = (*requests[response.request].prompt.tokens, *rollout.tokens)
                served[tokens].append(torch.tensor(rollout.logprobs))
            yield response

    monkeypatch.setattr(VLLMSampler, "generate", recording)
    search = {"weights": [0.3, 0.7], "temperatures": [1], "k": 8, "stop": [*"abcde"]}
    fgrpo.recover(run, **VLLM, verifier=small["verifier"], dtype="float32", **search, out=tmp_path / "out")
    assert len(list((tmp_path / "out").rglob("vllm.log"))) == 1
    for weight in (0.3, 1):  # each blend's samples have the probabilities of that blend
        fgrpo.blend(small["model"], run, weight=weight, out=tmp_path / str(weight))
    models = {weight: AutoModelForCausalLM.from_pretrained(tmp_path / str(weight)) for weight in (0.3, 1)}
    tokenizer = AutoTokenizer.from_pretrained(small["model"])
    for own, other in [(0.3, 1), (1, 0.3)]:
        found = fgrpo.load(tmp_path / f"out/search/weight-{own}/temperature-1")
        prompts = {row["problem_id"]: tokenizer.encode(row["prompt"]) for row in found.problems}
        gaps = {own: [], other: []}
        for row, weight in product(found.samples, gaps):
            prompt = prompts[row["problem_id"]]
            expected = tiny.naive_logprobs(models[weight], prompt, row["tokens"])
            draws = served[*prompt, *row["tokens"]]  # several blends may draw the same tokens
            gaps[weight].append(min((drawn - expected).abs().max().item() for drawn in draws))
        assert max(gaps[own]) < 1e-3 < 0.05 < max(gaps[other])
