"""Time and memory to load 40,000 and 400,000 problems, and to refuse files that are past a limit.

    python benchmarks/loading.py

Each load is a process of its own, capped at 3 GB and 60 s. CPU time and peak memory leave the imports out.
"""

import csv
import gzip
import json
import random
import resource
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pyarrow as pa
from pyarrow import parquet

from fgrpo.errors import InputError
from fgrpo.tasks.sources import load_problems

BOMBS = {
    "a row of 4 GB.jsonl.gz": ('{"problem": "', "a"),
    "a row of 4 GB.csv.gz": ("problem\n", "a"),
    "4 GB of blanks.jsonl.gz": ("", " "),
    "4 billion open brackets.json.gz": ("", "["),
    "500 million rows.jsonl.gz": ("", '{"a":1}\n'),
}


def write(path, count):
    rng = random.Random(0)
    words = [f"{rng.getrandbits(20):x}" for _ in range(5000)]
    rows = [{"problem": " ".join(rng.choices(words, k=40)), "answer": str(i)} for i in range(count)]
    if path.suffix == ".parquet":
        parquet.write_table(pa.Table.from_pylist(rows), path)
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([("problem", "answer"), *(row.values() for row in rows)])
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def load(path):
    resource.setrlimit(resource.RLIMIT_DATA, (3 * 10**9, 3 * 10**9))
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
    before, began = psutil.Process().memory_info().rss, time.process_time()
    try:
        outcome = f"{len(load_problems(path).problems):,} problems"
    except InputError as error:
        outcome = str(error).replace(path, "refused")[:70]
    peak = 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    print(
        f"{Path(path).name:34}{time.process_time() - began:6.1f} s {(peak - before) / 1e6:6.0f} MB  {outcome}"
    )


def main():
    with TemporaryDirectory() as scratch:
        for suffix in ("jsonl", "csv", "parquet"):
            for count in (40_000, 400_000):
                write(path := Path(scratch, f"{count}.{suffix}"), count)
                subprocess.run([sys.executable, __file__, path], check=True)
        for name, (opening, filler) in BOMBS.items():
            megabyte = gzip.compress((filler * (10**6 // len(filler))).encode())
            (path := Path(scratch, name)).write_bytes(gzip.compress(opening.encode()) + 4000 * megabyte)
            subprocess.run([sys.executable, __file__, path], check=True)


if __name__ == "__main__":
    load(sys.argv[1]) if sys.argv[1:] else main()
