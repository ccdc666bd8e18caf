"""Name a GPU for another process."""

import os


def visible_gpu(index: int) -> str:
    """Return the value of CUDA_VISIBLE_DEVICES that selects this process's GPU with that index."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[index].strip() if visible else str(index)
