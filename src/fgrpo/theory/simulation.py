"""`fgrpo simulate`: a grid of categorical runs, each stored as it ends."""

import json
import os
from concurrent.futures import as_completed
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from loky import ProcessPoolExecutor, cpu_count

from fgrpo.disk import (
    CONFIG,
    FORMAT_VERSION,
    append_rows,
    claimed,
    read_config,
    read_rows,
    write_config,
    write_rows,
    write_text,
)
from fgrpo.progress import progress
from fgrpo.stopping import follow
from fgrpo.theory.categorical import trajectory
from fgrpo.theory.settings import Grid, SimulationSettings

KIND, TRAJECTORIES = "simulation", "trajectories.jsonl"
Row = dict[str, Any]


def simulate(settings: SimulationSettings) -> tuple[list[Row], list[Row]]:
    """The grid's trajectories, and for each group size and gamma the means over seeds at the last step."""
    folder = Path(settings.out).expanduser()
    sizes, gammas, seeds = (
        sorted(set(axis)) for axis in (settings.group_sizes, settings.gammas, settings.seeds)
    )
    grid = list(product(sizes, gammas, seeds))
    with claimed(folder, KIND):
        runs = {_key(row): row for row in read_rows(folder / TRAJECTORIES)}
        if runs and (folder / CONFIG).exists():
            settings.check_unchanged(read_config(folder), Grid.model_fields, f"add to {settings.out}")
        write_config(folder, KIND, settings.model_dump())
        write_rows(folder / TRAJECTORIES, runs.values())  # without a line that was cut off
        missing = [key for key in reversed(grid) if key not in runs]  # the slowest first
        pool = ProcessPoolExecutor(
            max(1, min(len(missing), settings.workers or cpu_count())),
            initializer=_start,
            initargs=(os.getpid(),),
        )
        try:
            with progress("runs", len(grid) - len(missing), len(grid)) as advance:
                for future in as_completed([pool.submit(trajectory, settings, *key) for key in missing]):
                    append_rows(folder / TRAJECTORIES, [row := future.result()])
                    runs[_key(row)] = row
                    advance(f"N = {row['group_size']:,}")
        finally:
            pool.shutdown(kill_workers=True)
        summary = [
            {
                "group_size": size,
                "gamma": gamma,
                **{
                    name: fmean(runs[size, gamma, seed][name][-1] for seed in seeds)
                    for name in ("correct_mass", "retained_mass")
                },
            }
            for size, gamma in product(sizes, gammas)
        ]
        stored = {"format_version": FORMAT_VERSION, "seeds": seeds, "results": summary}
        write_text(folder / "summary.json", json.dumps(stored, indent=1) + "\n")
    return [runs[key] for key in grid], summary


def _key(row: Row) -> tuple[Any, ...]:
    return row["group_size"], row["gamma"], row["seed"]


def _start(parent: int) -> None:
    follow(parent)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Adam's moments decay into them, and some CPUs then crawl
