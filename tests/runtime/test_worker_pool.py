import os
import signal
import subprocess
import sys
import textwrap
import time

import psutil
import pytest

from fgrpo.runtime import machine
from fgrpo.runtime.worker_pool import WorkerError, WorkerPool
from fgrpo.tasks.registry import create_verifier
from fgrpo.verifiers import verifier as verifier_module
from fgrpo.verifiers.settings import VerifierSettings
from fgrpo.verifiers.verdict import Attempt, Verdict

REWARDS = """
    import multiprocessing, os, subprocess, time
    from concurrent.futures import ProcessPoolExecutor

    def square(number):
        return number * number

    def in_a_pool(completion):
        with ProcessPoolExecutor(1, multiprocessing.get_context(completion)) as pool:
            return pool.submit(square, 3).result() == 9

    def with_a_child(completion, answer):
        child = subprocess.Popen(["sleep", "600"])
        with open(answer + ".draft", "w") as file:
            file.write(str(child.pid))
        os.rename(answer + ".draft", answer)
        if completion == "crash":
            if os.fork() == 0:  # it inherits the worker's pipes
                time.sleep(600)
            os._exit(3)
        return 9**9**9 if completion == "hang" else 1
"""


@pytest.fixture
def rewards(tmp_path):
    (tmp_path / "own_rewards.py").write_text(textwrap.dedent(REWARDS))
    return f"{tmp_path}/own_rewards.py"


def ends(pid_file):
    deadline = time.monotonic() + 20
    try:
        process = psutil.Process(int(pid_file.read_text()))
        while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
            time.sleep(0.02)
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_reward_may_start_processes_in_every_way(rewards):
    settings = VerifierSettings(verifier=f"{rewards}:in_a_pool", verifier_workers=1, verifier_timeout=60)
    with create_verifier(settings) as verifier:
        (verdicts,) = verifier.grade([[Attempt(method, "") for method in ("fork", "spawn", "forkserver")]])
    assert verdicts == [Verdict(1.0, True)] * 3


@pytest.mark.parametrize(
    ("completion", "failure"),
    [("hang", "timed out: no result within "), ("crash", "its process died with status 3")],
)
def test_a_timeout_or_crash_ends_the_workers_children_too(
    rewards, short_wall_clock, tmp_path, completion, failure
):
    settings = VerifierSettings(verifier=f"{rewards}:with_a_child", verifier_workers=1, verifier_timeout=1)
    with create_verifier(settings) as verifier:
        ((failed,),) = verifier.grade([[Attempt(completion, str(tmp_path / "first"))]])
        assert failed.failure.startswith(failure)
        assert ends(tmp_path / "first")
        assert verifier.grade([[Attempt("fine", str(tmp_path / "second"))]]) == [[Verdict(1.0, True)]]
    assert ends(tmp_path / "second")


def test_a_killed_parent_takes_the_workers_children_with_it(rewards, tmp_path):
    (tmp_path / "g.jsonl").write_text(f'{{"prompt": "a", "completion": "hang", "answer": "{tmp_path}/pid"}}')
    flags = ["g.jsonl", "--out", "e", "--verifier", f"{rewards}:with_a_child", "--verifier-timeout", "600"]
    with subprocess.Popen([sys.executable, "-m", "fgrpo", "score", *flags], cwd=tmp_path) as parent:
        while not (tmp_path / "pid").exists() and parent.poll() is None:
            time.sleep(0.01)
        parent.kill()
    assert ends(tmp_path / "pid")


def test_each_worker_has_its_environment_and_errors_come_back():
    with WorkerPool([{"CARD": "7"}]) as pool:
        assert pool.submit(os.getenv, "CARD").result() == "7"
        with pytest.raises(ValueError, match="invalid literal"):
            pool.submit(int, "x").result()
        os.kill(first := pool.submit(os.getpid).result(), signal.SIGKILL)
        while psutil.Process(first).status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.01)
        assert pool.submit(os.getpid).result() != first


def test_a_failing_initializer_is_reported():
    with WorkerPool([{}], divmod) as pool, pytest.raises(WorkerError, match="TypeError"):
        pool.submit(os.getpid).result()


@pytest.mark.parametrize(
    ("environment", "expected"),
    [({}, 8), ({"LOCAL_WORLD_SIZE": "4"}, 3), ({"LOCAL_WORLD_SIZE": "16"}, 1), ({"FGRPO_CORES": "2"}, 2)],
)
def test_ranks_and_sweep_runs_divide_the_cores_among_their_verifiers(monkeypatch, environment, expected):
    counts = []
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(12), raising=False)
    monkeypatch.setattr(machine.Path, "read_text", lambda _: "max 100000")
    monkeypatch.setattr(verifier_module, "InWorkers", lambda build, count, memory: counts.append(count))
    create_verifier(VerifierSettings(verifier="math"))
    assert counts == [expected]


def test_a_containers_quota_limits_the_cores(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(machine.Path, "read_text", lambda _: "250000 100000")
    assert machine.available_cores() == 3


@pytest.mark.parametrize(("limit", "threads"), [("", 4), ("1", 1), ("6", 4), ("0", 4)])
def test_processes_share_the_cores_within_the_users_limit_on_threads(monkeypatch, limit, threads):
    monkeypatch.setattr(os, "environ", {machine.CORES_VARIABLE: "9", "OMP_NUM_THREADS": limit})
    assert machine.threads_for_each(2) == threads


def test_a_worker_has_our_arguments_and_survives_output_at_start_up(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('banner', end='', flush=True)")
    monkeypatch.setattr(sys, "argv", ["train.py", "--strict"])
    with WorkerPool([{"PYTHONPATH": str(tmp_path)}]) as pool:
        assert pool.submit(eval, "__import__('sys').argv").result() == ["train.py", "--strict"]


def test_queued_calls_do_not_delay_the_exit():
    script = (
        "import time; from fgrpo.runtime.worker_pool import WorkerPool; pool = WorkerPool([{}]); "
        "[pool.submit(time.sleep, 3600) for _ in range(2)]"
    )
    assert subprocess.run([sys.executable, "-c", script], timeout=120).returncode == 0
