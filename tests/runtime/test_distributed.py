"""Two gloo processes against one. Each of them runs this file as a script."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_pre_hook

import fgrpo
from fgrpo.runtime.distributed import Distributed, distributed_from_env
from fgrpo.storage.files import read_rows


def one_mixed_group(completion, prompt):
    """Each step has one active group, so one process has nothing to back-propagate."""
    return prompt == "1+1=" and len(completion) % 2 == 1


def odd(completion):
    return len(completion) % 2


def work(folder, out):
    """Returns the gradient of every update."""
    gradients = []
    hook = register_optimizer_step_pre_hook(
        lambda optimizer, *_: gradients.append(
            torch.cat([w.grad.flatten() for w in optimizer.param_groups[0]["params"]])
        )
    )
    shared = {"model": folder / "model", "data": folder / "sums.jsonl", "max_new_tokens": 9}
    fgrpo.train(**shared, out=out / "idle", verifier=one_mixed_group, prompts_per_step=6, steps=2)
    busy = {
        "prompts_per_step": 3,
        "updates_per_step": 2,
        "kl_coef": 0.1,
        "holdout": 1,
        "dynamic_sampling": True,
    }
    busy |= {**shared, "verifier": odd, "lr": 1e-4, "log_to": "tensorboard"}
    fgrpo.train(**busy, out=out / "whole", steps=3)
    fgrpo.train(**busy, out=out / "parts", steps=2)
    run = fgrpo.train(out=out / "parts", verifier=odd, steps=3, resume=True)
    replay = shared | {"verifier": odd, "out": out / "replay", "replay_coef": 0.1, "lr": 1e-4}
    fgrpo.train(**replay, steps=1)
    fgrpo.train(**replay, steps=3, resume=True)
    fgrpo.train(
        model="maze:small",
        data="maze:5",
        out=out / "maze",
        sft_steps=1,
        sft_batch_size=3,
        steps=0,
        eval_limit=2,
    )
    hook.remove()
    for samples in (3, 7):
        summary = fgrpo.evaluate(
            **shared, out=out / "eval", samples=samples, verifier=odd, sampling_batch_size=2
        )
    return {"gradients": gradients, "metrics": run.metrics, "summary": summary}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("team")
    tiny.save(folder / "model")
    tiny.write_rows(
        folder / "sums.jsonl",
        [{"question": f"{a}+{b}=", "answer": a + b} for a in range(3) for b in range(2)],
    )
    return folder


@pytest.fixture(scope="module")
def results(folder):
    subprocess.run([*tiny.TORCHRUN, __file__, folder], check=True, env=tiny.environment(), timeout=240)
    return work(folder, folder / "one"), *(torch.load(folder / f"{rank}.pt") for rank in range(2))


def test_two_processes_give_the_gradient_of_one(folder, results):
    alone, first, second = (result["gradients"] for result in results)
    assert [row["active_groups"] for row in read_rows(folder / "two/idle/metrics.jsonl")] == [1 / 6] * 2
    assert all(gradient.any() for gradient in alone)
    torch.testing.assert_close(first, alone, atol=2e-6, rtol=1e-3)
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def test_they_leave_the_files_of_one(folder, results):
    for name in ("rollouts.jsonl", "evals.jsonl"):
        assert read_rows(folder / "two/whole" / name) == read_rows(folder / "one/whole" / name)
    for alone, together in zip(results[0]["metrics"], results[2]["metrics"], strict=True):
        assert {**together, "seconds": 0} == pytest.approx({**alone, "seconds": 0}, abs=1e-4)


def test_they_store_the_replay_of_one(folder, results):
    assert (
        read_rows(folder / "two/replay/replay.jsonl") == read_rows(folder / "one/replay/replay.jsonl") != []
    )


def test_they_resume_exactly(folder, results):
    whole, parts = (
        load_file(folder / "two" / name / "model/model.safetensors") for name in ("whole", "parts")
    )
    torch.testing.assert_close(parts, whole, atol=0, rtol=0)


def test_they_share_and_extend_an_evaluation(folder, results):
    one, two = (sorted(map(str, read_rows(folder / name / "eval/samples.jsonl"))) for name in ("one", "two"))
    assert len(one) == 6 * 7
    assert two == one
    assert results[0]["summary"] == results[1]["summary"] == results[2]["summary"]


@pytest.mark.slow
def test_the_death_of_one_ends_the_other_with_an_error(folder, tmp_path):
    """Started by hand, as on two nodes, so that no launcher does it for us."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    flags = f"-m fgrpo train --model maze:small --data maze:5 --eval-limit 2 --steps 100000 --out {tmp_path}"
    leader, other = (
        subprocess.Popen(
            [sys.executable, *flags.split()],
            env=tiny.environment() | place | {"RANK": rank},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    )
    try:
        deadline = time.monotonic() + 120
        while (
            not read_rows(tmp_path / "metrics.jsonl")
            and time.monotonic() < deadline
            and leader.poll() is None
        ):
            time.sleep(0.2)
        other.kill()
        _, said = leader.communicate(timeout=60)
    finally:
        leader.kill()
        other.kill()
        other.communicate()
    assert "on 2 cpu processes" in said
    assert (leader.returncode, "Another process of the job has died" in said, "Traceback" in said) == (
        1,
        True,
        False,
    )


def test_work_is_shared_out_evenly():
    costs = [9, 0, 5, 4, 0, 3, 3, 3]
    shares = [Distributed(rank, 3).balanced_shard(costs) for rank in range(3)]
    assert [sum(taken) for taken in zip(*shares, strict=True)] == [1] * len(costs)
    assert sorted(sum(c for c, taken in zip(costs, share, strict=True) if taken) for share in shares) == [
        8,
        9,
        10,
    ]


def test_a_stray_world_size_is_no_launch(monkeypatch):
    monkeypatch.setattr(os, "environ", {"WORLD_SIZE": "4"})
    assert distributed_from_env().world_size == 1


if __name__ == "__main__":
    root = Path(sys.argv[1])
    torch.save(work(root, root / "two"), root / f"{distributed_from_env().rank}.pt")
