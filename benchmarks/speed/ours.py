"""`fgrpo.train` and `fgrpo.evaluate`, as users call them, with a clock on their phases."""

from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import fgrpo
from fgrpo.model.loading import load_policy
from fgrpo.model.prompts import PromptRenderer
from fgrpo.model.settings import PromptSettings, RuntimeSettings
from fgrpo.rollout.vllm.sampler import MainProcessSampler
from fgrpo.storage.files import read_rows
from fgrpo.tasks.sources import load_problems
from fgrpo.training.learner import Learner
from fgrpo.training.loop import Trainer
from fgrpo.verifiers.verifier import Verifier
from speed.engine import Clock
from speed.floor import forward_flops
from speed.workloads import Workload, alternating


def train(clock: Clock, workload: Workload) -> None:
    step, update = Trainer.step, Learner.update
    batches = []

    def timed_step(trainer: Trainer, number: int) -> None:
        policy = trainer.learner.policy
        with clock.step():
            step(trainer, number)
            metrics = trainer.monitor.metrics[-1]
            with clock.phase("counting"):
                for item in batches.pop():
                    prompt, tokens = item.group.prompt.tokens, [c.tokens for c in item.group.rollouts]
                    trained = [row for row, a in zip(tokens, item.advantages, strict=True) if a]
                    clock.record["flops"] += forward_flops(policy, prompt, tokens)
                    clock.record["flops"] += 3 * forward_flops(policy, prompt, trained)
            clock.record["seconds"] -= clock.record.pop("counting")
            clock.record.update(active=metrics["active_groups"], length=metrics["length_mean"])

    def timed_update(learner: Learner, batch: Any, *more: Any) -> dict[str, float]:
        batches.append(batch)
        with clock.phase("updating"):
            return update(learner, batch, *more)

    Trainer.step, Learner.update = timed_step, timed_update
    clock.time(MainProcessSampler, "sync", "syncing")
    engine = {"engine": "vllm", "vllm_command": workload.vllm} if workload.vllm else {}
    _time_verifier(clock)
    with TemporaryDirectory() as out:
        fgrpo.train(
            **_settings(workload, out),
            **engine,
            prompts_per_step=workload.prompts,
            group_size=workload.group_size,
            verifier=alternating if workload.all_active else None,
            gamma=0,
            steps=10**6,
            save_every=0,
            eval_every=0,
            holdout=0,  # the peer trains on every problem
        )


def evaluate(clock: Clock, workload: Workload) -> None:
    clock.note_memory_before(Verifier, "__exit__")
    _time_verifier(clock)
    while True:
        with TemporaryDirectory() as out, clock.step():
            fgrpo.evaluate(**_settings(workload, out), samples=workload.group_size, limit=workload.prompts)
            with clock.phase("counting"):
                _count_samples(clock, workload, Path(out))
            clock.record["seconds"] -= clock.record.pop("counting")


def _time_verifier(clock: Clock) -> None:
    """Count the time spent waiting for verdicts."""
    submit = Verifier.submit
    Verifier.submit = lambda *args: clock.phase("verifying")(submit(*args))


def _count_samples(clock: Clock, workload: Workload, out: Path) -> None:
    samples = defaultdict(list)
    for row in read_rows(out / "samples.jsonl"):
        samples[row["problem_id"]].append(row["tokens"])
        clock.record["length"] += len(row["tokens"]) / (workload.prompts * workload.group_size)
    policy = load_policy(RuntimeSettings(), workload.model)
    render = PromptRenderer(policy.tokenizer, PromptSettings())
    for problem in load_problems(workload.data).problems[: workload.prompts]:
        clock.record["flops"] += forward_flops(policy, render(problem).tokens, samples[problem.id])


def _settings(workload: Workload, out: str) -> dict[str, Any]:
    shared = {"model": workload.model, "data": workload.data, "max_new_tokens": workload.max_new_tokens}
    return {**shared, "out": out, "dtype": workload.dtype, **dict(workload.ours)}
