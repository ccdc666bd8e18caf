"""Async verifiers and rewards. Calls wait for each other, so concurrency is shown without a clock."""

import asyncio
import json
import threading
from collections import Counter
from pathlib import Path

import pytest
from local_server import serving

import fgrpo
from fgrpo.tasks.registry import create_verifier
from fgrpo.verifiers.settings import VerifierSettings
from fgrpo.verifiers.verdict import Attempt

JUDGE = f"{Path(__file__).parents[2]}/examples/judge.py:judge"


class Crowd:
    """A verifier that answers only once so many calls have been in progress together."""

    def __init__(self, size):
        self.size, self.now, self.most, self.full = size, 0, 0, asyncio.Event()

    async def __call__(self, completion):
        self.now += 1
        self.most = max(self.most, self.now)
        if self.now == self.size:
            self.full.set()
        await self.full.wait()
        await asyncio.sleep(0.001)
        self.now -= 1
        return len(completion) % 2


def grade(function, completions, **settings):
    with create_verifier(VerifierSettings(**settings), function) as verifier:
        return [v for (v,) in verifier.grade([[Attempt(text, "1")] for text in completions])]


@pytest.mark.parametrize(("settings", "size"), [({}, 64), ({"verifier_concurrency": 5}, 5)])
def test_calls_run_together_up_to_the_limit(settings, size):
    verdicts = grade(crowd := Crowd(size), ["x" * n for n in range(100)], **settings)
    assert ([v.reward for v in verdicts], crowd.most) == ([n % 2 for n in range(100)], size)


def test_a_call_is_timed_from_its_turn_and_a_failure_costs_only_its_own_verdict():
    calls = Counter()

    async def judge(completion):
        calls[completion] += 1
        await asyncio.sleep(1000 if completion == "hangs" else 0)
        return 1 / (completion != "raises")

    verdicts = grade(judge, ["hangs", "raises", "fine"], verifier_timeout=0.05, verifier_concurrency=1)
    assert [v.failure for v in verdicts] == [
        "timed out: no result within 0.5 s",
        "ZeroDivisionError: division by zero",
        None,
    ]
    assert set(calls.values()) == {1}


def test_a_function_that_blocks_the_loop_cannot_hang_the_run():
    released = threading.Event()

    async def blocks(completion):
        return released.wait(60)

    try:
        (verdict,) = grade(blocks, ["a"], verifier_timeout=0.01)
    finally:
        released.set()
    assert "blocks the event loop" in verdict.failure


@pytest.mark.parametrize("max_successes", [None, 2])
def test_an_evaluation_keeps_a_judge_busy_and_gets_the_same_samples(
    max_successes, model_folder, sums, tmp_path
):
    job = {
        "model": model_folder,
        "data": sums,
        "samples": 6,
        "max_new_tokens": 4,
        "max_successes": max_successes,
    }
    # More calls than any one problem has samples.
    judged = fgrpo.evaluate(**job, verifier=Crowd(12), out=tmp_path / "a")
    plain = fgrpo.evaluate(**job, verifier=lambda completion: len(completion) % 2, out=tmp_path / "b")
    assert judged["benchmarks"] == plain["benchmarks"]


def test_the_example_judge_shapes_a_run(model_folder, sums, tmp_path, monkeypatch):
    together = threading.Barrier(16, timeout=40)

    def answer(method, path, body):
        together.wait()
        case = json.loads(json.loads(body)["messages"][-1]["content"])
        text = "No digit is wrong. **YES**" if case["response"][:1].isdigit() else "Yes, but no."
        return 200, {"choices": [{"message": {"role": "assistant", "content": text}}]}

    with serving(answer) as url:
        monkeypatch.setenv("JUDGE_URL", url)
        monkeypatch.setenv("JUDGE_MODEL", "judge")
        job = {"model": model_folder, "data": sums, "out": tmp_path / "run", "max_new_tokens": 3, "steps": 2}
        fgrpo.train(**job, verifier="exact_match", rewards=[f"{JUDGE}=0.5"], prompts_per_step=2, log_groups=2)
    rows = [json.loads(line) for line in (tmp_path / "run/rollouts.jsonl").read_text().splitlines()]
    assert [row["rewards"]["judge"] for row in rows] == [row["completion"][:1].isdigit() for row in rows]
    assert {row["rewards"]["judge"] for row in rows} == {0, 1}


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_reward_that_always_fails_stops_the_run_before_any_update(dry_run, model_folder, sums, tmp_path):
    async def judge(completion):
        raise ConnectionError("refused")

    job = {"model": model_folder, "data": sums, "out": tmp_path / "run", "max_new_tokens": 3}
    with pytest.raises(fgrpo.InputError, match=r"reward judge.*refused"):
        fgrpo.train(**job, verifier="exact_match", rewards=[judge], dry_run=dry_run)
    assert not (tmp_path / "run/metrics.jsonl").exists()
