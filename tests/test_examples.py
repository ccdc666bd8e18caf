"""The scripts in examples/, with a tiny random model in place of the real one."""

import runpy
import sys
from pathlib import Path

import pytest
import tiny

import fgrpo


@pytest.mark.parametrize(
    ("script", "out", "metric"),
    [
        ("own_reward", "own-reward", "reward/brevity"),
        ("code_task", "code/run", "success_rate"),
        ("tools", "tools", "tools/call_frequency"),
    ],
)
@pytest.mark.slow
def test_an_example_runs(script, out, metric, tmp_path, monkeypatch, capsys):
    model = tiny.save(tmp_path / "model", tiny.model(max_position_embeddings=2048))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [script, str(model), "1"])
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{script}.py"), run_name="__main__")
    (row,) = fgrpo.load(tmp_path / "runs" / out).metrics
    assert metric in row
    assert capsys.readouterr().out
