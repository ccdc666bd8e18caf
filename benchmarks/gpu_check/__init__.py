"""`make gpu-check`: correctness, speed and memory on this machine's GPU. docs/gpu.md has the method."""
