"""Each command says how much it may sample, and `--dry-run` does only that and the checks."""

import pytest
from transformers import AutoModelForCausalLM

import fgrpo
from fgrpo.cli.main import main
from fgrpo.runtime import progress


def never(completion):
    return False


def broken(completion):
    raise KeyError("gold")


@pytest.fixture
def commands(model_folder, sums, other_sums, tmp_path):
    job = {"data": sums, "max_new_tokens": 2, "out": tmp_path / "out"}
    run = job | {"model": model_folder, "eval_data": other_sums, "steps": 3, "eval_every": 2, "group_size": 2}
    search = {"k": 4, "weights": [0.5], "temperatures": [2], "exhaustive": True}
    return {
        "train": lambda **more: fgrpo.train(**run, **more),
        "eval": lambda **more: fgrpo.evaluate(model=model_folder, **job, temperatures=[2], samples=3, **more),
        "recover": lambda **more: fgrpo.recover(
            model_folder, base_model=model_folder, **job, **search, **more
        ),
        "sweep": lambda **more: fgrpo.sweep(
            **run, arms={"a": {}, "b": {"group_size": 3}}, seeds=[0, 1], **more
        ),
    }


@pytest.mark.parametrize(
    ("name", "samples"),
    [
        ("train", 3 * 8 * 2 + 3 * 6 * 8),
        ("eval", 2 * 6 * 3),
        ("recover", (2 + 3) * 3 * 4),
        ("sweep", 2 * 3 * 8 * (2 + 3) + (1 + 4 * 2) * 6 * 8),
    ],
)
def test_a_dry_run_checks_and_counts_without_weights(commands, name, samples, tmp_path, monkeypatch):
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", None)
    budget = commands[name](verifier=never, dry_run=True)
    assert (budget["samples"], budget["tokens"]) == (samples, 2 * samples)
    with pytest.raises(fgrpo.InputError, match=r"failed on every trial completion.*KeyError"):
        commands[name](verifier=broken, dry_run=True)
    with pytest.raises(fgrpo.InputError, match="Cannot run 'no-vllm'"):
        commands[name](verifier=never, engine="vllm", vllm_command="no-vllm", dry_run=True)
    assert not (tmp_path / "out").exists()


def test_the_budget_is_what_is_drawn_if_nothing_stops_early(commands, tmp_path, caplog):
    caplog.set_level("INFO")
    run = commands["train"](verifier=never)
    drawn = sum(row["rollouts"] for row in run.metrics) + sum(
        row["problems"] * row["samples"] for row in run.evals
    )
    assert f"up to {drawn} samples and {2 * drawn} tokens" in caplog.text


def test_the_command_prints_the_budget(model_folder, sums, tmp_path, capsys):
    flags = f"--data {sums} --samples 256 --max-new-tokens 9 --out {tmp_path}/out --dry-run"
    main(f"eval --model {model_folder} {flags}".split())
    assert "up to 1,536 samples and 13,824 tokens" in capsys.readouterr().out


def test_a_log_shows_the_time_left(monkeypatch, capsys):
    now = [0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    with progress.progress("steps", 2, 10) as advance:
        now[0] = 60
        advance("fine", 2)
    assert "steps 4/10  0:03:00 left  fine" in capsys.readouterr().err
