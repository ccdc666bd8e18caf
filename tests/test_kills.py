"""Real signals to real processes. `benchmarks/kills.py` has the harness, and more kills."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

KILLS = Path(__file__).parents[1] / "benchmarks/kills.py"


@pytest.mark.parametrize(
    ("name", "train", "evaluate", "sweep"),
    [
        ("KILL", 1, 0, 0),
        pytest.param("KILL", 5, 3, 0, marks=pytest.mark.slow),
        pytest.param("KILL", 0, 0, 2, marks=pytest.mark.slow),
        pytest.param("TERM", 3, 2, 2, marks=pytest.mark.slow),
        pytest.param("INT", 3, 2, 2, marks=pytest.mark.slow),
    ],
)
def test_work_that_was_stopped_ends_as_if_unbroken(name, train, evaluate, sweep):
    flags = f"--signal {name} --train {train} --eval {evaluate} --sweep {sweep}".split()
    done = subprocess.run([sys.executable, KILLS, *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert sum(count["kills"] for count in json.loads(done.stdout).values()) == train + evaluate + sweep


@pytest.mark.slow
def test_a_worker_deep_in_a_power_does_not_outlive_a_killed_parent(tmp_path):
    (tmp_path / "v.py").write_text(
        "import os\ndef stuck(completion):\n"
        "    open('pid', 'w').write(str(os.getpid())); os.rename('pid', 'stuck')\n    return 9 ** 9 ** 9"
    )
    (tmp_path / "g.jsonl").write_text('{"prompt": "a", "completion": "2", "answer": 2}')
    flags = ["g.jsonl", "--out", "e", "--verifier", "v.py:stuck", "--verifier-timeout", "1"]
    with subprocess.Popen([sys.executable, "-m", "fgrpo", "score", *flags], cwd=tmp_path) as parent:
        while not (tmp_path / "stuck").exists() and parent.poll() is None:
            time.sleep(0.01)
        worker = psutil.Process(int((tmp_path / "stuck").read_text()))
        os.kill(parent.pid, signal.SIGKILL)
    deadline = time.monotonic() + 30
    while (alive := _running(worker)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not alive

    # The folder that the killed command left is no obstacle.
    again = [sys.executable, "-m", "fgrpo", "score", "g.jsonl", "--out", "e"]
    assert subprocess.run(again, cwd=tmp_path, capture_output=True).returncode == 0


def _running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
