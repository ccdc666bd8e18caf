"""Training, evaluating and sweeping through a mock of vLLM. test_real_vllm.py uses the real one."""

import hashlib
import shutil
import subprocess
import threading

import pytest
import tiny
import torch
from mock_vllm import COMMAND, MockVLLM
from safetensors.torch import load_file

import fgrpo
from fgrpo.cli.main import main
from fgrpo.redaction import redacted
from fgrpo.rollout.vllm import sampler as vllm_sampler
from fgrpo.rollout.vllm import weights
from fgrpo.rollout.vllm.sampler import VLLMSampler
from fgrpo.storage.files import read_rows
from fgrpo.training import setup
from fgrpo.training.trackers import open_trackers

SIZES = {"prompts_per_step": 2, "group_size": 4, "max_new_tokens": 3, "lr": 1e-2, "steps": 3}


def starts_low(completion):
    return completion[:1] in ("0", "1", "2", "3", "4", "5", "6")


@pytest.fixture
def server(model_folder):
    with MockVLLM(model_folder) as mock:
        threading.Thread(target=mock.serve_forever, args=(0.01,), daemon=True).start()
        yield mock
        mock.shutdown()


@pytest.fixture
def train(server, model_folder, sums, tmp_path):
    usual = {"model": model_folder, "data": sums, "verifier": starts_low, "endpoint": server.url, **SIZES}
    return lambda out="run", **changes: fgrpo.train(**{**usual, "out": tmp_path / out, **changes})


def same_weights(first, second):
    a, b = (load_file(run / "model" / "model.safetensors") for run in (first, second))
    return all(torch.allclose(a[name], b[name], atol=1e-3) for name in a)


@pytest.mark.parametrize("changes", [{}, {"lora_rank": 2}, {"dynamic_sampling": True, "updates_per_step": 2}])
def test_the_server_follows_the_trainer(train, server, changes):
    run = train(temperature=0.7, holdout=2, eval_samples=2, lr=1e-3, **changes)
    assert [(row["sampler_logprob_gap"] < 1e-4, row["staleness"]) for row in run.metrics] == [(True, 0)] * 3
    assert [row["step"] for row in run.evals] == [0, 3]
    assert server.calls.count("/v1/load_lora_adapter" if "lora_rank" in changes else "/collective_rpc") == 4
    assert server.calls.count("/reset_prefix_cache") == 4
    assert server.calls.count("/v1/unload_lora_adapter") == 3 * ("lora_rank" in changes)
    assert not (run.out / ".vllm-weights").exists()


@pytest.mark.parametrize("changes", [{"lr": 1e-7}, {"lora_rank": 2, "lr": 0.1}, {"max_staleness": 1}])
def test_a_reload_that_changes_nothing_stops_the_run(train, server, tmp_path, changes):
    server.ignores_reloads = True
    with pytest.raises(fgrpo.FgrpoError, match="not sampling from the weights"):
        train(**changes)
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["step-000001"]
    server.ignores_reloads = False
    assert len(train(resume=True, **changes).metrics) == 3


def test_lora_can_follow_a_full_run_on_the_same_server(train, server):
    train("full")
    assert train("lora", lora_rank=2, steps=1).metrics[0]["sampler_logprob_gap"] < 1e-4


def test_lora_on_fused_experts_is_refused_with_advice(train, tmp_path):
    moe = tiny.save(tmp_path / "moe", tiny.model("qwen3_moe", num_experts=4, num_experts_per_tok=2))
    with pytest.raises(fgrpo.InputError, match="lora_targets"):
        train(model=moe, lora_rank=2)


def test_the_gap_is_logged_when_no_group_is_active(train):
    run = train(verifier=lambda completion: 0, steps=1)
    assert (run.metrics[0]["active_groups"], run.metrics[0]["sampler_logprob_gap"] < 1e-4) == (0, True)


@pytest.mark.parametrize("limit", [1, 2])
def test_sampling_runs_ahead_by_max_staleness_and_skips_no_problem(train, server, limit):
    def problems(run):
        return [(row["step"], row["problem_id"]) for row in read_rows(run.out / "rollouts.jsonl")]

    ahead = train(max_staleness=limit, steps=4, log_groups=2)
    assert [row["staleness"] for row in ahead.metrics] == [min(step, limit) for step in range(4)]
    assert server.calls.count("/v1/completions") == 4 * 2 + 4  # each group once, and a check after each sync
    assert ahead.metrics[-1]["sampler_logprob_gap"] > 0.01
    train("resumed", max_staleness=limit, steps=2, log_groups=2)
    assert problems(train("resumed", steps=4, resume=True)) == problems(ahead)
    assert problems(train("fresh", steps=4, log_groups=2)) == problems(ahead)


def test_dynamic_sampling_keeps_to_max_staleness(train):
    run = train(max_staleness=1, dynamic_sampling=True, steps=8, lr=1e-3, group_size=2)
    assert len({row["rollouts"] for row in run.metrics}) > 1
    assert max(row.get("staleness", 0) for row in run.metrics) == 1


@pytest.mark.parametrize(
    ("route", "config", "changes", "flag"),
    [
        ("/server_info", {}, {}, "VLLM_SERVER_DEV_MODE=1"),
        ("/v1/load_lora_adapter", {}, {"lora_rank": 2}, "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
        (None, {"lora_config": None}, {"lora_rank": 2}, "--enable-lora"),
        (None, {}, {"lora_rank": 20}, "--max-lora-rank 32"),
        (None, {"logprobs_mode": "raw_logprobs"}, {"temperature": 0.5}, "--logprobs-mode processed_logprobs"),
        (None, {"max_model_len": 5}, {}, "--max-model-len 7"),
    ],
)
def test_a_flag_that_the_users_server_lacks_is_named(train, server, route, config, changes, flag):
    server.missing_routes = [route]
    (server.config if "lora_config" in config else server.config["model_config"]).update(config)
    with pytest.raises(fgrpo.InputError, match=flag):
        train(**changes)


def test_settings_that_need_vllm_say_so(train):
    for changes in [{"engine": "local"}, {"endpoint": None, "max_staleness": 1}]:
        with pytest.raises(fgrpo.InputError, match="needs --engine vllm"):
            train(**changes)


@pytest.mark.slow
def test_a_run_survives_its_servers_death(train, tmp_path):
    own = {"endpoint": None, "engine": "vllm", "vllm_command": COMMAND}
    with pytest.raises(fgrpo.FgrpoError, match="no room for the KV cache"):
        train(**own, vllm_args="--fail")
    with pytest.raises(fgrpo.FgrpoError, match=r"(?s)status 3.*vllm\.log.*fell off the bus"):
        train(**own, vllm_args="--die-at-reload 3")
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["step-000002"]
    assert same_weights(train(resume=True).out, train("unbroken").out)


@pytest.mark.slow
def test_two_ranks_share_one_server_and_learn_what_one_does(train, model_folder, sums, tmp_path):
    (tmp_path / "reward.py").write_text("def low(completion):\n    return '0' <= completion[:1] <= '6'\n")
    shared = {
        "verifier": f"{tmp_path / 'reward.py'}:low",
        "verifier_workers": 0,
        "holdout": 1,
        "max_staleness": 1,
    }
    values = {"model": model_folder, "data": sums, "out": tmp_path / "two", **SIZES, **shared, "lr": 1e-3}
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in values.items()]
    command = [*tiny.TORCHRUN, "-m", "fgrpo", "train", *flags, "--engine=vllm", f"--vllm-command={COMMAND}"]
    command += ["--vllm-args", "--enforce-eager"]
    subprocess.run(command, check=True, env=tiny.environment(), timeout=300)
    assert (tmp_path / "two" / "vllm.log").read_text().count("pids") == 1
    one, two = train("one", **shared, lr=1e-3).metrics, read_rows(tmp_path / "two" / "metrics.jsonl")
    for name in ("success_rate", "grad_norm", "sampler_logprob_gap", "staleness"):
        assert [row[name] for row in two] == pytest.approx([row[name] for row in one], rel=1e-2, abs=1e-5)


@pytest.mark.slow
def test_an_evaluation_of_a_run_or_adapter_equals_the_local_one(train, server, sums, tmp_path):
    full, lora = train("full").out, train("lora", lora_rank=2, lr=0.1).out / "adapter"

    def greedy(model, out, **changes):
        job = {"samples": 2, "temperature": 0, "max_new_tokens": 4, "verifier": starts_low}
        fgrpo.evaluate(model=model, data=sums, out=tmp_path / out, **job, **changes)
        rows = read_rows(tmp_path / out / "samples.jsonl")
        return {(row["problem_id"], row["index"]): (row["tokens"], row["completion"]) for row in rows}

    local = greedy(full, "a"), greedy(lora, "b")
    assert local[0] != local[1]
    assert greedy(full, "c", engine="vllm", endpoint=server.url) == local[0]
    assert greedy(lora, "d", engine="vllm", endpoint=server.url) == local[1]
    assert greedy(lora, "e", engine="vllm", vllm_command=COMMAND) == local[1]
    server.ignores_reloads = True
    with pytest.raises(fgrpo.FgrpoError, match="not sampling from the weights"):
        greedy(full, "f", engine="vllm", endpoint=server.url)


@pytest.mark.slow
def test_a_sweeps_runs_take_turns_on_one_server(server, model_folder, sums, tmp_path):
    values = {
        "model": model_folder,
        "data": sums,
        "out": tmp_path / "study",
        "holdout": 2,
        **SIZES,
        "steps": 1,
    }
    lines = [f"{key}: {value}" for key, value in values.items()]
    (tmp_path / "s.yaml").write_text("\n".join([*lines, "seeds: [0]", "grid: {gamma: [0, 1]}"]))
    command = ["sweep", str(tmp_path / "s.yaml"), "--endpoint", server.url, "--verifier-workers", "0"]
    with pytest.raises(SystemExit):
        main([*command, "--workers", "2"])
    main(command)
    logs = sorted(tmp_path.glob("study/runs/*/*/metrics.jsonl"))
    assert [read_rows(path)[0]["sampler_logprob_gap"] < 1e-4 for path in logs] == [True, True]


@pytest.mark.parametrize("rank", [0, 2])
def test_a_server_on_the_trainers_gpu_sleeps_once_a_step_whatever_the_turns(train, server, monkeypatch, rank):
    monkeypatch.setattr(
        vllm_sampler, "VLLMSampler", lambda *a, **k: VLLMSampler(*a, **k | {"sleep_mode": True})
    )
    train(verifier=None, environment_factory=tiny.Echo, max_new_tokens=40, steps=2, lr=1e-3, lora_rank=rank)
    full = ["/sleep?level=2", "/wake_up?tags=weights", "/wake_up?tags=kv_cache"]
    assert [p for p in server.paths if "sleep" in p or "wake" in p] == 2 * (
        ["/sleep?level=1", "/wake_up"] if rank else full
    )


def test_a_float32_trainer_refuses_a_bfloat16_server_at_the_start(train, server):
    server.config["model_config"]["dtype"] = "torch.bfloat16"
    with pytest.raises(fgrpo.InputError, match="Pass --dtype bfloat16"):
        train()
    assert "/v1/completions" not in server.calls


def test_weights_go_through_shared_memory_if_they_fit(tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "SHARED_MEMORY", shared := tmp_path / "shm")
    shared.mkdir()
    for size, ours, parent in [(10, True, shared), (10**15, True, tmp_path), (10, False, tmp_path)]:
        with weights.staging_folder(tmp_path / "w", size, ours) as folder:
            assert folder.parent == parent
            folder.mkdir(exist_ok=True)
        assert not folder.exists()


def test_checksums_of_fused_layers_and_of_a_sharded_server(model_folder):
    sent, saved = weights.file_checksums(model_folder), load_file(model_folder / "model.safetensors")
    joined = torch.cat([saved[f"model.layers.1.self_attn.{part}_proj.weight"] for part in "qkv"])
    assert (
        sent["model.layers.1.self_attn.qkv_proj.weight"]
        == hashlib.sha256(joined.numpy().tobytes()).hexdigest()
    )
    check = weights.SyncCheck()
    check.check({"w": "1"}, {"dp0:tp0:w": "a", "dp0:tp1:w": "b", "dp1:tp0:w": "a"})
    check.check({"w": "2"}, {"dp0:tp0:w": "a", "dp0:tp1:w": "c", "dp1:tp0:w": "d"})
    with pytest.raises(fgrpo.FgrpoError, match="dp1:tp0:w"):
        check.check({"w": "3"}, {"dp0:tp0:w": "e", "dp0:tp1:w": "f", "dp1:tp0:w": "d"})


@pytest.mark.slow
def test_an_environment_trains_and_evaluates_through_the_server(train, server, sums, tmp_path):
    turns = {"environment_factory": tiny.Echo, "max_new_tokens": 40, "endpoint": server.url}
    run = train(verifier=None, steps=2, lr=1e-3, **turns)
    assert all(row["sampler_logprob_gap"] < 1e-4 for row in run.metrics)
    assert any(row["tools/call_frequency"] for row in run.metrics)
    fgrpo.evaluate(
        model=run.out, data=sums, engine="vllm", samples=4, limit=3, out=tmp_path / "eval", **turns
    )
    assert max(len(row["messages"]) for row in fgrpo.load(tmp_path / "eval").samples) == 3


def test_every_key_of_a_list_is_hidden():
    assert redacted("--api-key one two --seed 3") == "--api-key REDACTED REDACTED --seed 3"


def test_a_token_reaches_the_server_and_no_file_or_tracker(train, monkeypatch):
    configs = []
    monkeypatch.setattr(
        setup,
        "open_trackers",
        lambda _, config, *rest: configs.append(config) or open_trackers([], config, *rest),
    )
    own = {"endpoint": None, "engine": "vllm", "vllm_command": COMMAND}
    run = train(**own, steps=0, vllm_args="--hf-token SESAME --x.password=MELLON")
    stored = (
        b"".join(path.read_bytes() for path in run.out.rglob("*") if path.is_file()) + str(configs).encode()
    )
    assert b"SESAME" not in stored
    assert b"MELLON" not in stored
    assert "--x.password=REDACTED" in configs[0]["vllm_args"]
    assert "token REDACTED" in (run.out / "vllm.log").read_text()  # the server had it in its environment
    shutil.rmtree(run.model)
    with pytest.raises(fgrpo.InputError, match="Pass it again"):
        train(**own, steps=1, resume=True)
