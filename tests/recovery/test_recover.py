import json
import math
import shutil
from statistics import fmean

import pytest
import tiny
from mock_vllm import COMMAND
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import fgrpo
from fgrpo.cli.main import main
from fgrpo.evaluation import evaluate
from fgrpo.recovery.blend import Blender
from fgrpo.recovery.search import BlendSearch
from fgrpo.storage.files import read_rows

GRID = {"weights": [0.05, 0.7, 1], "temperatures": [0.5, 2], "k": 32}


def starts_low(completion):
    return completion[:1] in ("0", "1", "2", "3", "4")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The learning rate is so high that training does harm."""
    sizes = {"sft_steps": 60, "sft_batch_size": 16, "steps": 4, "eval_limit": 40, "stop_on_collapse": False}
    return fgrpo.train(
        model="maze:small", data="maze:7", lr=5e-3, out=tmp_path_factory.mktemp("run"), **sizes
    )


@pytest.fixture(scope="module")
def recovered(run, tmp_path_factory):
    out = tmp_path_factory.mktemp("recovered")
    return out, fgrpo.recover(run, out=out, **GRID)


def test_the_choice_is_the_best_allowed_and_is_scored_on_other_problems(run, recovered):
    out, summary = recovered
    searched = {
        (w, t): read_rows(out / f"search/weight-{w}/temperature-{t}/problems.jsonl")
        for w, t in [(1, 1), *((w, t) for w in GRID["weights"] for t in GRID["temperatures"])]
    }

    def score(point, k):
        return fmean(1 - (1 - row["success"]) ** k for row in searched[point])

    allowed = [point for point in searched if score(point, 1) >= score((1, 1), 1) - 0.01]
    assert (summary["weight"], summary["temperature"]) == max(allowed, key=lambda point: score(point, 32))
    assert summary["helped"]
    reported = read_rows(out / summary["models"]["recovered"]["evaluation"] / "problems.jsonl")
    keys = [row["key"] for row in reported + searched[1, 1]]
    assert sorted(keys) == sorted(row["key"] for row in read_rows(run.out / "heldout/latest/problems.jsonl"))

    # The written model, at the temperature that it records, has the reported probabilities.
    model, tokenizer = (kind.from_pretrained(out / "model") for kind in (AutoModelForCausalLM, AutoTokenizer))
    temperature = GenerationConfig.from_pretrained(out / "model").temperature
    for row in reported[:3]:
        path = [*tokenizer.encode(row["answer"]), tokenizer.eos_token_id]
        logprobs = tiny.naive_logprobs(model, tokenizer.encode(row["prompt"]), path, temperature)
        assert math.exp(logprobs.sum().item()) == pytest.approx(row["success"], rel=1e-3)


def test_the_page_shows_three_models_and_the_regained_problems(recovered, tmp_path):
    out, summary = recovered
    written = fgrpo.report(shutil.copytree(out, tmp_path / "moved"))
    assert summary["regained"]
    assert f"Regained: {len(summary['regained'])}<" in written.page.read_text()
    assert [line.split(",")[0] for line in written.text.splitlines()[3:6]] == ["base", "trained", "recovered"]


def test_an_interrupted_search_goes_on_where_it_stopped(run, recovered, tmp_path, monkeypatch):
    tried, original = [], BlendSearch._evaluate

    def failing(search, point, settings):
        tried.append(point)
        if len(tried) == 5:
            raise KeyboardInterrupt
        return original(search, point, settings)

    monkeypatch.setattr(BlendSearch, "_evaluate", failing)
    with pytest.raises(KeyboardInterrupt):
        fgrpo.recover(run, out=tmp_path, **GRID)
    assert fgrpo.recover(run, out=tmp_path, **GRID) == recovered[1]
    assert (len(tried), list(tmp_path.glob(".weight*"))) == (8, [])
    with pytest.raises(fgrpo.InputError, match="other k"):
        fgrpo.recover(run, out=tmp_path, **GRID | {"k": 16, "samples": 32, "exact": True})


def test_it_says_when_nothing_helps(run, tmp_path, capsys):
    flags = f"recover {run.out}/warmup --base-model {run.out} --weights 0.1 --temperatures 1 --out {tmp_path}"
    main(flags.split())
    assert "Nothing helped" in capsys.readouterr().out
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["weight"], summary["temperature"], summary["helped"]) == (1, 1, False)


@pytest.mark.parametrize(
    "engine",
    [{}, pytest.param({"engine": "vllm", "vllm_command": COMMAND}, marks=pytest.mark.slow)],
    ids=["local", "vllm"],
)
def test_a_model_from_elsewhere_by_sampling(model_folder, sums, tmp_path, engine):
    job = {"data": sums, "verifier": starts_low, "max_new_tokens": 1}
    run = fgrpo.train(model=model_folder, **job, steps=8, lr=1e-2, out=tmp_path / "run")
    trained = shutil.copytree(run.model, tmp_path / "elsewhere")
    with pytest.raises(fgrpo.InputError, match="--base-model"):
        fgrpo.recover(trained, **job, out=tmp_path / "out")
    search = {"weights": [1], "temperatures": [50], "k": 32, "base_model": model_folder}
    summary = fgrpo.recover(trained, **job, **search, **engine, out=tmp_path / "out")
    assert (summary["weight"], summary["temperature"]) == (1, 1)
    assert summary["models"]["base"]["pass_at_k"]["1"] < summary["models"]["trained"]["pass_at_k"]["1"]


def test_a_gain_too_small_to_print_is_no_help(run, tmp_path):
    summary = fgrpo.recover(run, out=tmp_path, weights=[0.7], temperatures=[2], k=32)
    assert 0 < summary["changes"]["32"]["interval"][0] < 1e-4
    assert not summary["helped"]


def test_a_recovered_model_is_evaluated_at_its_temperature(model_folder, sums, other_sums, tmp_path):
    job = {"data": sums, "verifier": starts_low, "max_new_tokens": 1}
    search = {"weights": [1], "temperatures": [3], "temperature": 0.01, "k": 16, "max_pass1_drop": 100}
    assert (
        fgrpo.recover(model_folder, base_model=model_folder, **job, **search, out=tmp_path / "r")[
            "temperature"
        ]
        == 3
    )
    job = {"data": other_sums, "verifier": starts_low, "samples": 2}
    for name, more, temperature in [("own", {}, 3), ("set", {"temperature": 0.5}, 0.5)]:
        fgrpo.evaluate(model=tmp_path / "r/model", **job, **more, out=tmp_path / name)
        config = fgrpo.load(tmp_path / name).config
        assert (config["temperature"], config["max_new_tokens"]) == (temperature, 1)
    models = fgrpo.evaluate(model=[model_folder, tmp_path / "r"], **job, out=tmp_path / "both")["models"]
    assert [list(model["temperatures"]) for model in models.values()] == [["1"], ["3"]]


def test_a_model_that_nothing_helps_is_unchanged_and_a_better_base_is_named(
    model_folder, sums, other_sums, tmp_path
):
    job = {"verifier": starts_low, "max_new_tokens": 1}
    worse = {"advantage": lambda rewards: rewards.mean(1, keepdim=True) - rewards, "lr": 1e-2}
    run = fgrpo.train(model=model_folder, data=sums, **job, **worse, steps=10, out=tmp_path / "run")
    fgrpo.recover(run, data=other_sums, **job, weights=[1], temperatures=[1], k=4, out=tmp_path / "r")
    before, after = (GenerationConfig.from_pretrained(path) for path in (run.model, tmp_path / "r/model"))
    assert after == before
    assert not after.do_sample
    assert "The base beats the written model in pass@1 and pass@4" in fgrpo.report(tmp_path / "r").text


@pytest.mark.slow
def test_the_search_drops_losers_and_chooses_as_the_exhaustive_one(run, tmp_path):
    search = {"weights": [0.05, 1], "temperatures": [0.5, 5], "k": 128, "samples": 128, "verifier_workers": 0}
    exact = fgrpo.recover(run, **search, exact=True, out=tmp_path / "exact")
    summary = fgrpo.recover(run, **search, out=tmp_path / "out")
    assert (
        (summary["weight"], summary["temperature"]) == (exact["weight"], exact["temperature"]) == (0.05, 0.5)
    )
    assert [trial["samples"] for trial in summary["trials"] if trial["temperature"] == 5] == [64, 64]
    rows = sum(len(read_rows(path)) for path in (tmp_path / "out").rglob("samples.jsonl"))
    assert summary["samples_drawn"] == rows < 0.7 * (5 + 3) * summary["problems"] * 128
    assert fgrpo.recover(run, **search, out=tmp_path / "out") == summary
    assert "k reached" in fgrpo.report(tmp_path / "out").page.read_text()


@pytest.mark.parametrize("engine", ["local", "vllm"])
@pytest.mark.slow
def test_a_lora_run_is_blended_by_scaling_its_adapter(
    model_folder, sums, other_sums, tmp_path, engine, monkeypatch
):
    job = {"verifier": starts_low, "max_new_tokens": 1}
    run = fgrpo.train(
        model=model_folder, data=sums, **job, steps=4, lr=3e-2, lora_rank=2, out=tmp_path / "run"
    )
    opened, written = [], []
    for owner, name, calls in [(evaluate, "open_sampler", opened), (Blender, "write", written)]:
        original = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *a, calls=calls, original=original: calls.append(1) or original(*a)
        )
    search = {"weights": [0.3, 0.6], "temperatures": [1], "k": 2, "max_pass1_drop": 100, "data": other_sums}
    if engine == "vllm":
        fgrpo.recover(run, **job, **search, engine=engine, vllm_command=COMMAND, out=tmp_path / "out")
    else:
        fgrpo.recover(
            run, **search, verifier="exact_match", exact=True, max_new_tokens=2, out=tmp_path / "out"
        )
        fgrpo.blend(model_folder, run, weight=0.6, out=tmp_path / "whole")
        model, tokenizer = AutoModelForCausalLM.from_pretrained(tmp_path / "whole"), tiny.tokenizer()
        for row in read_rows(tmp_path / "out/search/weight-0.6/temperature-1/problems.jsonl"):
            path = [*tokenizer.encode(row["answer"]), tiny.EOS]
            logprob = tiny.naive_logprobs(model, tokenizer.encode(row["prompt"]), path).sum().item()
            assert math.log(row["success"]) == pytest.approx(logprob, abs=1e-4)
    assert (len(opened), len(written)) == (1, 1 + (engine == "local"))
    assert (tmp_path / "out/adapter/adapter_model.safetensors").exists()
