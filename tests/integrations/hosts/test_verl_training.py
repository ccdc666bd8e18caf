"""verl trains a tiny model from an export's unedited run.sh, on a CPU. `make test-hosts` runs this."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

import digits
import pytest
import tiny
import torch
from digits import loaded, success_rate
from isolation import isolated

import fgrpo
from fgrpo.cli.main import main
from fgrpo.storage.files import read_rows

pytestmark = pytest.mark.verl

# The model is a base model: its template ends a turn with a token that is not its EOS.
END = tiny.BOS
TEMPLATE = "{% for m in messages %}{{ m.content }}{% if m.role == 'assistant' %}<bos>{% endif %}{% endfor %}"
ON_A_CPU = """
    trainer.device=cpu ray_kwargs.ray_init.num_cpus=16 +ray_kwargs.ray_init.include_dashboard=False
    +ray_kwargs.ray_init.object_store_memory=200000000 actor_rollout_ref.rollout.name=hf
    actor_rollout_ref.actor.strategy=fsdp2 actor_rollout_ref.model.use_remove_padding=False
    +actor_rollout_ref.model.override_config.attn_implementation=sdpa
    actor_rollout_ref.actor.fsdp_config.use_torch_compile=False
    +actor_rollout_ref.rollout.agent.agent_loop_manager_class=verl_cpu.AgentLoopManager
    actor_rollout_ref.rollout.agent.num_workers=1 reward.num_workers=1 data.dataloader_num_workers=0
    transfer_queue.backend.SimpleStorage.num_data_storage_units=1
"""


class Trained(NamedTuple):
    export: Path
    records: Path
    steps: int
    groups: list[list[dict]]  # of the rollouts that reached an update


def train(folder, steps, workers, flags):
    data = tiny.write_rows(
        folder / "sums.jsonl",
        [{"question": f"{a}+{b}=", "answer": a + b} for a in range(6) for b in range(6)],
    )
    (folder / "template.jinja").write_text(TEMPLATE)
    (records := folder / "records").mkdir()
    values = {
        "model": digits.prepare(folder),
        "data": data,
        "out": (export := folder / "Ann's export"),
        "chat-template": folder / "template.jinja",
        "verifier": f"{folder}/rewards.py:digit",
        "steps": steps,
        "gpus-per-node": workers,
    }
    shared = "--holdout 4 --prompts-per-step 4 --group-size 8 --max-new-tokens 4 --verifier-workers 0"
    words = [str(word) for key, value in values.items() for word in (f"--{key}", value)]
    main(["export", "--to", "verl", *words, *shared.split(), "--eval-samples", "8", *flags])
    with tempfile.TemporaryDirectory() as sockets, (folder / "output.txt").open("w") as output:
        environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(Path(__file__).parent),
            "VERL_USE_EXTERNAL_MODULES": "verl_cpu",
            "VERL_CPU_RECORDS": str(records),
            "RAY_TMPDIR": sockets,  # pytest's folders are too long for a socket's path
            "HOME": sockets,  # Ray would leave files in the user's
            "RAY_USAGE_STATS_ENABLED": "0",
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
            "TORCHDYNAMO_DISABLE": "1",
        }
        command = isolated([export / "run.sh", *ON_A_CPU.split(), f"+ray_kwargs.ray_init.num_gpus={workers}"])
        options = {"stdout": output, "stderr": output, "cwd": folder, "start_new_session": True}
        with subprocess.Popen(command, env=environment, **options) as script:
            try:
                script.wait(900)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(script.pid, signal.SIGKILL)
    assert script.returncode == 0, (folder / "output.txt").read_text()[-6000:]
    groups = defaultdict(list)
    for row in read_rows(records / "updates.jsonl"):
        text = tiny.tokenizer().decode([token for token in row["responses"] if token not in (tiny.EOS, END)])
        groups[row["uid"]].append(row | {"text": text, "correct": text[:1].isdigit()})
    return Trained(export, records, steps, list(groups.values()))


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    """With its shaping reward, the sum does not show which rollouts are correct."""
    folder = tmp_path_factory.mktemp("full")
    flags = (
        f"--gamma 1 --lr 5e-3 --save-every 4 --keep-checkpoints 2 --rewards {folder}/rewards.py:letters=0.1"
    )
    return train(folder, 12, 1, flags.split())


@pytest.fixture(scope="module")
def lora(tmp_path_factory):
    flags = (
        "--algorithm dapo --gamma 2 --dynamic-sampling --updates-per-step 2 --overlong-buffer 2 "
        "--overlong-penalty 2 --kl-coef 0.01 --lora-rank 4 --lora-alpha 12 --lr 1e-2 --save-every 2"
    )
    return train(tmp_path_factory.mktemp("lora"), 4, 2, flags.split())


@pytest.fixture(params=["full", "lora"])
def run(request):
    return request.getfixturevalue(request.param)


def check_advantages(run, gamma, reward):
    """The paper's formula, on verdicts and rewards that are worked out again from the tokens."""
    assert [len(group) for group in run.groups] == [8] * 4 * run.steps
    for group in run.groups:
        rewards = [reward(row) for row in group]
        assert [sum(row["rm_scores"]) for row in group] == pytest.approx(rewards, abs=1e-6)
        weight = (1 - fmean(row["correct"] for row in group)) ** gamma
        for row, own in zip(group, rewards, strict=True):
            wanted = weight * (own - fmean(rewards)) / (stdev(rewards) + 1e-6)
            assert row["advantages"] == pytest.approx([wanted] * len(row["responses"]), abs=1e-4)


def test_it_learns(full):
    digits.check_learned(full.export.parent / "base", full.export)


def test_shaping_changes_the_advantages_and_not_the_weight(full):
    check_advantages(full, 1, lambda row: row["correct"] + 0.1 * sum(map(str.isalpha, row["text"][1:])))
    rows = [row for group in full.groups for row in group]
    assert len({round(sum(row["rm_scores"]), 3) for row in rows}) > 4


def test_the_recommended_setting_carries_a_shaping_reward(tmp_path):
    flags = f"--algorithm recommended --rewards {tmp_path}/rewards.py:letters=0.4"
    bonuses = set()
    for group in train(tmp_path, 3, 1, flags.split()).groups:
        rate = fmean(row["correct"] for row in group)
        for row in group:
            side = fmean(sum(other["rm_scores"]) for other in group if other["correct"] == row["correct"])
            bonuses.add(bonus := sum(row["rm_scores"]) - side)
            wanted = (1 - rate) ** 4 * (row["correct"] - rate) / (rate + 1e-6) + bonus
            assert row["advantages"] == pytest.approx([wanted] * len(row["responses"]), abs=1e-4)
    assert max(bonuses) > 0.1


def test_dapo_on_two_workers_keeps_only_mixed_groups(lora):
    check_advantages(lora, 2, lambda row: row["correct"] - max(0, len(row["responses"]) - 2))
    assert all(0 < sum(row["correct"] for row in group) < 8 for group in lora.groups)
    shards = lora.export.glob("checkpoints/global_step_4/actor/model_world_size_2_rank_*.pt")
    assert len(list(shards)) == 2


def test_a_rollout_stops_at_its_end_of_turn(run):
    responses = [row["responses"] for group in run.groups for row in group]
    assert not any(END in response[:-1] for response in responses)
    assert any(response[-1] == END and len(response) < 4 for response in responses)


def test_the_folder_loads_as_the_model_that_verl_last_sampled_from(run):
    sampled, tokens = tiny.model(), torch.tensor([tiny.tokenizer().encode("1+2=3")])
    sampled.load_state_dict(torch.load(run.records / f"sampled-{run.steps}.pt"))
    wanted = sampled(tokens).logits
    torch.testing.assert_close(loaded(run.export)(tokens).logits, wanted, atol=1e-2, rtol=0)
    assert (loaded(run.export.parent / "base")(tokens).logits - wanted).abs().max() > 0.1


def test_a_lora_checkpoint_holds_no_weights_that_load_as_random_ones(lora):
    from transformers import AutoModelForCausalLM

    actor = lora.export / "checkpoints/global_step_4/actor"
    with pytest.raises(OSError, match="no file named"):
        AutoModelForCausalLM.from_pretrained(actor / "huggingface")
    assert (
        AutoModelForCausalLM.from_pretrained(actor / "lora_adapter").peft_config["default"].lora_alpha == 12
    )


def test_shards_from_elsewhere_load_after_the_command_that_we_print(lora, tmp_path):
    leave_out = shutil.ignore_patterns("lora_adapter")
    copy = shutil.copytree(lora.export / "checkpoints", tmp_path / "copy", ignore=leave_out)
    with pytest.raises(fgrpo.InputError, match="holds only shards") as refusal:
        loaded(copy)
    _, *arguments = shlex.split(str(refusal.value).splitlines()[-1])
    subprocess.run([sys.executable, *arguments], check=True, timeout=300)
    tokens = torch.tensor([tiny.tokenizer().encode("7+8=")])
    folders = copy, lora.export, lora.export.parent / "base"
    merged, trained, base = (loaded(folder)(tokens).logits for folder in folders)
    assert (merged - trained).abs().max() < 0.03  # the merger rounds the weights to bfloat16
    assert (merged - base).abs().max() > 0.1


def test_eval_takes_the_checkpoints_with_the_runs_settings(run, tmp_path):
    data, out = run.export.parent / "sums.jsonl", tmp_path / "evaluation"
    summary = fgrpo.evaluate(model=run.export, data=data, out=out, checkpoints=True, samples=16)
    steps = [8, 12] if run.steps == 12 else [2, 4]
    assert list(summary["models"]) == [f"Ann's export, step {step}" for step in steps]
    rows = read_rows(next(out.glob(f"*step-{run.steps}/*/samples.jsonl")))
    assert len(rows) == 4 * 16  # the problems that verl trained on are left out
    assert all(row["correct"] == row["completion"][:1].isdigit() for row in rows)


def test_report_shows_the_rollouts_success_rate(run, tmp_path):
    (found,) = fgrpo.report(run.export, out=tmp_path / "report.html").summary["runs"].values()
    rows = [row for group in run.groups for row in group]
    rates = [fmean(row["correct"] for row in rows if row["step"] == n + 1) for n in range(run.steps)]
    assert [row["success_rate"] for row in found["metrics"]] == pytest.approx(rates)
    assert {"reward", "focal_weight", "entropy", "length_mean", "clip_share"} <= set(found["metrics"][0])
    assert [row["step"] for row in found["evals"]] == [0, run.steps]


def test_recover_finds_the_base_and_the_held_out_problems(run, tmp_path):
    options = {"k": 4, "weights": [0.5], "temperatures": [1.0], "verifier_workers": 0}
    fgrpo.recover(run.export, out=tmp_path / "recovered", **options)
    record = json.loads((tmp_path / "recovered/model/blend.json").read_text())
    assert record["base"] == str(run.export.parent / "base")
    low, high = sorted(map(success_rate, (run.export.parent / "base", run.export)))
    assert low - 0.02 <= success_rate(tmp_path / "recovered") <= high + 0.02
