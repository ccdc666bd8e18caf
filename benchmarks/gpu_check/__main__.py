"""Check fgrpo on this machine's GPU, or without one on its CPU. It needs no network."""

import argparse
import json
import sys
import time
from pathlib import Path

from fgrpo.errors import describe_error
from fgrpo.runtime.worker_pool import WorkerPool
from gpu_check import correctness, models, step

SECONDS = 570  # for everything, so that the command ends within ten minutes
CHECK_SECONDS = 120  # for one check, so that a hang leaves time for the others
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


def main(arguments: list[str] | None = None) -> int:
    deadline = time.monotonic() + SECONDS
    parser = argparse.ArgumentParser(prog="gpu_check", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check.json"))
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    parser.add_argument(
        "--shape", choices=models.SHAPES, help="of the timed model; by default the largest that fits"
    )
    parser.add_argument("--vllm-command", default="vllm")
    given = parser.parse_args(arguments)
    given.out.parent.mkdir(parents=True, exist_ok=True)

    jobs = (
        {"machine": (models.describe_machine,)} | correctness.CHECKS | {"step": (step.measure, given.shape)}
    )
    jobs["vllm"] = correctness.with_vllm, given.vllm_command
    results, pool = {}, WorkerPool([OFFLINE])
    for name, (function, *more) in jobs.items():
        began = time.monotonic()
        limit = deadline - began if name in ("step", "vllm") else min(CHECK_SECONDS, deadline - began)
        try:
            if limit <= 0:
                raise TimeoutError("no time was left")
            result = pool.submit(function, given.device, *more, timeout=limit).result()
        except Exception as error:
            result = {"passed": False, "error": describe_error(error)}
        if "error" in result or name == "step":  # a CUDA error spoils its process, and a step fills the card
            pool.close()
            pool = WorkerPool([OFFLINE])
        results[name] = result | {"seconds": round(time.monotonic() - began, 1)}
        given.out.write_text(json.dumps(results, indent=1) + "\n")
        shown = [
            f"{k} {v:.3g}" if isinstance(v, float) else f"{k} {v}"
            for k, v in result.items()
            if k not in ("passed", "profile")
        ]
        print(f"{'ok  ' if result['passed'] else 'FAIL'} {name}: {', '.join(shown)}", flush=True)
    pool.close()
    print(f"Results: {given.out}")
    return int(not all(result["passed"] for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
