"""The demo: one warmed-up maze model, trained by GRPO and by F-GRPO with all else equal."""

import json
from pathlib import Path
from typing import Any

from fgrpo.errors import InputError
from fgrpo.storage.files import write_text
from fgrpo.storage.folders import FORMAT_VERSION
from fgrpo.training.run import train

# Chosen on seeds from 100 up, which are never reported.
SHARED: dict[str, Any] = {"data": "maze:11", "sampling_batch_size": 256}
SFT: dict[str, Any] = {"model": "maze:small", "sft_steps": 1000, "steps": 0}
RL: dict[str, Any] = {"steps": 200, "prompts_per_step": 32, "group_size": 8, "lr": 1e-4, "eval_every": 25}
GAMMAS = {"grpo": 0.0, "fgrpo": 1.0}


def run_demo(out: Path, seed: int) -> dict[str, Any]:
    """Write a run for each arm and `summary.json` in `out`. An interrupted demo continues."""
    if out.is_dir() and not (out / "base").is_dir() and any(out.iterdir()):
        raise InputError(f"{out} holds files that are not a demo's. Choose another --out.")
    base = train(out=out / "base", seed=seed, resume=True, **SHARED, **SFT)
    runs = {"base": base}
    for arm, gamma in GAMMAS.items():
        runs[arm] = train(
            model=base.model, out=out / arm, gamma=gamma, seed=seed, resume=True, **SHARED, **RL
        )
    summary = {
        "format_version": FORMAT_VERSION,
        "seeds": [seed],
        "arms": {arm: {"pass_at_k": run.evals[-1]["pass_at_k"]} for arm, run in runs.items()},
    }
    write_text(out / "summary.json", json.dumps(summary, indent=2) + "\n")
    return summary
