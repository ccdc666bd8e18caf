"""How many CPU cores this process may keep busy."""

import math
import os
from contextlib import suppress
from pathlib import Path

CORES_VARIABLE = "FGRPO_CORES"  # a sweep sets it to each run's share of the machine


def available_cores() -> int:
    """The cores that the scheduler and the container allow, divided among the ranks on this node."""
    if share := os.environ.get(CORES_VARIABLE):
        return int(share)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # there is no cgroup, or its quota is "max"
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE") or 1))
