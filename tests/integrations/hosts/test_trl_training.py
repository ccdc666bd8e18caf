"""TRL's sharded and asynchronous trainers train a tiny model on a CPU. `make test-hosts` runs this."""

import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean, pstdev, stdev

import digits
import pytest
import tiny

import fgrpo

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent


def check_advantages(groups, deviation):
    """The paper's formula at gamma 1. A group holds each rollout's first token and advantage."""
    for group in groups:
        rewards = [float(token in digits.DIGITS) for token, _ in group]
        rate = fmean(rewards)
        wanted = [(1 - rate) * (reward - rate) / (deviation(rewards) + 1e-4) for reward in rewards]
        assert [advantage for _, advantage in group] == pytest.approx(wanted, abs=2e-3)


def test_fsdp2_on_two_processes(tmp_path):
    base = digits.prepare(tmp_path)
    command = [*tiny.TORCHRUN, HERE / "trl_fsdp.py", tmp_path]
    subprocess.run(command, check=True, env=tiny.environment(), timeout=600)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    assert [rank["share_held"] for rank in ranks] == pytest.approx([0.5, 0.5], abs=0.01)
    steps = [first + second for first, second in zip(*(rank["rollouts"] for rank in ranks), strict=True)]
    assert len(steps) == 12
    check_advantages([step[start : start + 8] for step in steps for start in (0, 8, 16)], stdev)
    digits.check_learned(base, tmp_path / "out")


def test_the_asynchronous_trainer(tmp_path):
    base = digits.prepare(tmp_path)
    template = (
        "{% for m in messages %}{{ m.content }}{% if m.role == 'assistant' %}<eos>{% endif %}{% endfor %}"
    )
    tiny.tokenizer(chat_template=template).save_pretrained(base)
    command = [sys.executable, HERE / "trl_async.py", tmp_path]
    subprocess.run(command, check=True, env=tiny.environment(), timeout=600)
    groups = defaultdict(list)
    for group, *sample in json.loads((tmp_path / "samples.json").read_text()):
        groups[group].append(sample)
    whole = [group for group in groups.values() if len(group) == 8]  # TRL drops rollouts that grew stale
    assert len(whole) >= 24  # of up to 120; how many are whole depends on the timing
    check_advantages(whole, pstdev)
    digits.check_learned(base, tmp_path / "out", 0.05)  # LoRA leaves the small output layer as it is
    (run,) = fgrpo.report(tmp_path / "out").summary["runs"].values()
    assert all(row["focal_weight"] == pytest.approx(1 - row["success_rate"]) for row in run["metrics"][:1])
