"""What the machine offers: its cores and GPUs, and the variables that PyTorch reads at import."""

import gc
import math
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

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


def threads_for_each(processes: int) -> int:
    """Return an equal share of the cores, or OMP_NUM_THREADS if the user has set that lower."""
    share, limit = max(1, available_cores() // processes), os.environ.get("OMP_NUM_THREADS", "")
    return min(share, int(limit) or share) if limit.isdecimal() else share


def visible_gpu(index: int) -> str:
    """Return the value of CUDA_VISIBLE_DEVICES that selects this process's GPU with that index."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[index].strip() if visible else str(index)


def device_memory(device: Any) -> float:
    if device.type == "cuda":
        import torch

        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if os.name == "posix" else math.inf


def available_memory(device: Any) -> float:
    """Return what this process can have on a device: what is free, and what it holds already."""
    if device.type != "cuda":
        return device_memory(device)
    import torch

    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)


def free_share(gpus: str) -> float | None:
    """Return the smallest free share of these GPUs' memory, or None if torch cannot see them."""
    # In a process of its own, since they may be hidden from this one, and asking takes memory on each.
    script = (
        "from torch import cuda; "
        "print(min(free / total for free, total in map(cuda.mem_get_info, range(cuda.device_count()))))"
    )
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": gpus}
    asked = subprocess.run(
        [sys.executable, "-P", "-c", script], env=variables, capture_output=True, check=False
    )
    return None if asked.returncode else float(asked.stdout.split()[-1])


def release_gpu_memory() -> None:
    """A model's layers refer to themselves, so only the garbage collector frees them."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


@contextmanager
def releasing_gpu_memory() -> Iterator[None]:
    """As a decorator, it runs once the function's own variables are gone."""
    try:
        yield
    finally:
        release_gpu_memory()


def set_torch_defaults() -> None:
    """It sets no variable if torch is already imported, and keeps any value that the user has set."""
    # Once glibc has freed a block this large, it reuses smaller ones without new page faults: mallopt(3).
    bytes(31 * 2**20)
    if "torch" in sys.modules:
        return
    # By default an idle thread spins for milliseconds, which on a busy machine starves the one it waits for.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    # oneDNN keeps a kernel for each shape. Shapes seldom recur, and 1,024 old kernels fragment the heap.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")
