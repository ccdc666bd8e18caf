import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_wheel_brings_its_recipes_and_pages(tmp_path):
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--target",
        tmp_path / "site",
        ROOT,
    ]
    subprocess.run(pip, check=True)
    script = (
        "import fgrpo.cli.main as cli; print(cli.__file__)\n"
        "cli.main('sweep studies/algorithms --steps 1 --sft-steps 1 --seeds 0 --only fdapo'.split())\n"
        "cli.main('train maze --steps 1 --sft-steps 1 --eval-limit 4'.split())"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(str(tmp_path / "site"))
    assert len(list(tmp_path.glob("runs/**/report.html"))) == 2
    assert (tmp_path / "site/fgrpo/recipes/multiplication.jsonl").is_file()
