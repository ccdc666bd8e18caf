"""Commands on a stand-in CUDA device. on_standin.py runs them, in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or torch.version.cuda is not None or not torch.__version__.startswith("2.13"),
    reason="the stand-in needs the CPU build of torch 2.13 on Linux",
)
HERE = Path(__file__).parent


def test_what_would_go_wrong_on_a_card(tmp_path):
    variables = tiny.environment()
    variables["PYTHONPATH"] += os.pathsep + str(HERE.parent / "benchmarks")
    variables.pop("CUDA_VISIBLE_DEVICES", None)
    subprocess.run([sys.executable, HERE / "on_standin.py", tmp_path], env=variables, check=True, timeout=600)
    found = json.loads((tmp_path / "found.json").read_text())

    for name in ("float32", "bfloat16", "lora", "plain", "eval", "forgetting"):
        assert (found[name]["faults"], found[name]["left"]) == ([], 0), name
        assert found[name].get("grad_norm", 1) > 0
    for name in ("float32", "bfloat16", "lora"):
        inner = {f"model/{file}.py" for file in ("attention", "decoding", "kernels", "prefix")}
        assert not inner & set(found[name]["waits"]), name
        # Only the test of the unmodified model may use the quadratic kernel: 3 rows, twice, in 2 layers.
        assert sum(calls for kind, calls in found[name]["attention"].items() if "math" in kind) <= 12, name
        assert not [kind for kind in found[name]["attention"] if "copies" in kind or "cuDNN" in kind], name
    assert found["float32"]["grad_norm"] == pytest.approx(found["cpu"], rel=1e-4)
    assert found["against the plain model"]["passed"]
    assert "illegal memory access" in found["device error"]
    assert found["rows"] == 1024

    # Other processes hold a quarter of the card, and half of the other one.
    assert found["plans"] == {
        "eval": ["0", False, pytest.approx(0.75 - 0.08, abs=1e-3)],
        "train": ["0", True, pytest.approx(0.75 - 0.15 - 1 / 85, abs=1e-3)],
        "stale": ["0", False, pytest.approx(0.75 - 0.15 - 1 / 85, abs=1e-3)],
        "other card": ["1", False, pytest.approx(0.5 - 0.08)],
    }
    for traced in found["traces"]:
        assert traced["estimate"] == pytest.approx(traced["peak"], rel=0.1)
