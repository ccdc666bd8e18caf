"""Defaults for the process that PyTorch runs in. It reads their variables once, as it loads."""

import os
import sys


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
