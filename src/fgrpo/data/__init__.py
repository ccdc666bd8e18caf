"""Reading problems and generations from files, datasets and benchmarks."""
