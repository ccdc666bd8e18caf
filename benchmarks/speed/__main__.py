"""Run each workload on both engines, a step of one and then of the other, and print a table."""

import argparse
import json
import os
import platform
import re
import sys
from contextlib import closing
from dataclasses import replace
from importlib.metadata import version
from itertools import zip_longest
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch

import fgrpo
from fgrpo.study import demo
from fgrpo.tasks.sources import load_problems
from speed.engine import Engine, busy_programs
from speed.floor import matrix_rate
from speed.workloads import GSM8K, MODEL, Workload, workloads

Record = dict[str, Any]


def trial(workload: Workload, **options: Any) -> Record | None:
    """One step of the peer, or None if it cannot take one that way."""
    try:
        with closing(Engine("peer", workload, **options)) as engine:
            # The maze's steps are too short for one to tell.
            records = [engine.step() for _ in range(1 + workload.steps // 20)]
    except EOFError:
        print(f"{workload.name}: the peer failed with {options}", file=sys.stderr)
        return None
    print(f"{workload.name}: {options} {records[-1]}", file=sys.stderr)
    return {**options, **min(records, key=lambda record: record["seconds"])}


def trials(workload: Workload) -> list[Record]:
    if workload.evaluation:
        found = [
            trial(replace(workload, prompts=1, group_size=size), batch_size=size)
            for size in workload.micro_batches
        ]
    else:
        # The sampler and the micro-batch act on different phases, so one step tries one of each.
        pairs = zip_longest(workload.micro_batches, [False, True], fillvalue=False)
        found = [trial(workload, micro_batch=size, continuous=continuous) for size, continuous in pairs]
        if found[1] is None:
            found[1] = trial(workload, micro_batch=workload.micro_batches[1], continuous=False)
    if not any(found):
        sys.exit(f"{workload.name}: the peer failed in every trial.")
    return [record for record in found if record]


def fastest(workload: Workload, tried: list[Record]) -> Record:
    if workload.evaluation:
        return {"batch_size": min(tried, key=lambda r: r["generating"] / r["batch_size"])["batch_size"]}
    return {
        "continuous": min(tried, key=sampling)["continuous"],
        "micro_batch": min(tried, key=lambda record: record["updating"])["micro_batch"],
    }


def race(workload: Workload, options: Record) -> Record:
    rate, steps = matrix_rate(workload.dtype), []
    rival = ("ours", replace(workload, vllm=None)) if workload.vllm or workload.busy else ("peer", workload)
    with closing(Engine("ours", workload)) as ours, closing(Engine(*rival, **options)) as peer:
        for _ in range(workload.steps):
            own = ours.step()
            with busy_programs(torch.get_num_threads() if workload.busy else 0):
                steps.append({"ours": own, "peer": peer.step()})
            print(f"{workload.name}: {steps[-1]}", file=sys.stderr)
    return {
        "peer_options": options,
        "matrix_rate": max(rate, matrix_rate(workload.dtype)),
        "steps": steps,
    }


def sampling(record: Record) -> float:
    return record["seconds"] - record.get("verifying", 0) - record.get("updating", 0)


def rows(name: str, result: Record) -> list[str]:
    steps = result["steps"]
    ratios = [step["peer"]["seconds"] / step["ours"]["seconds"] for step in steps]
    floor = fmean(step["ours"]["flops"] for step in steps) / result["matrix_rate"]
    lines = []
    for side in ("peer", "ours"):
        records = [step[side] for step in steps]
        seconds, verifying, updating, syncing, active, length = (
            fmean(record.get(key, 0) for record in records)
            for key in ("seconds", "verifying", "updating", "syncing", "active", "length")
        )
        options = ", ".join(f"{key} {value}" for key, value in result["peer_options"].items())
        variants = {"vllm": ("fgrpo, local", "fgrpo, vLLM"), "busy": ("fgrpo, busy", "fgrpo, idle")}
        engines = variants.get(name.rpartition("-")[2], (options, "fgrpo"))
        cells = [
            *((name, engines[0]) if side == "peer" else ("", engines[1])),
            *(f"{value:.3g}" for value in (seconds, seconds - verifying - updating - syncing)),
            *(f"{value:.2f}" for value in (verifying, updating)),
            f"{syncing:.2f} ({syncing / seconds:.1%})" if syncing else "",
            f"{active:.0%}" if updating else "",
            f"{length:.1f}",
            f"{records[-1]['memory'] / 1e9:.2f}",
            f"{result['matrix_rate'] / 1e9:.0f}",
            f"{seconds / floor:.1f}",
            f"{median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f})" if side == "ours" else "",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def stored_trials(path: Path, workload: Workload, machine: str) -> list[Record]:
    """They take minutes, so they are made again only if something that they depend on has changed."""
    conditions = f"{machine}; {workload}"
    if not path.exists() or json.loads(path.read_text())["conditions"] != conditions:
        path.write_text(json.dumps({"conditions": conditions, "trials": trials(workload)}, indent=1))
    return json.loads(path.read_text())["trials"]


def with_data(wanted: list[Workload]) -> list[Workload]:
    """Say at once what cannot run, and not after the rest has."""
    for source in dict.fromkeys(workload.data for workload in wanted):
        try:
            load_problems(source)
        except fgrpo.InputError as error:
            print(f"Skipping the workloads on {source}; see --gsm8k. {error}", file=sys.stderr)
            wanted = [workload for workload in wanted if workload.data != source]
    return wanted or sys.exit(2)


def processor() -> str:
    """A virtual machine may hide the model's name, so the family and model numbers are given too."""
    if not (path := Path("/proc/cpuinfo")).exists():
        return platform.processor()
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)", path.read_text(), re.MULTILINE))
    return ", ".join(value if key == "model name" else f"{key} {value}" for key, value in fields.items())


def main() -> None:
    parser = argparse.ArgumentParser(prog="speed", description=__doc__)
    parser.add_argument("names", nargs="*", help="the workloads; all unless given")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--gsm8k", default=GSM8K, help="GSM8K's training problems")
    parser.add_argument(
        "--out", type=Path, default=Path("runs/bench"), help="TRL's trials are reused from here"
    )
    parser.add_argument(
        "--micro-batch", type=int, help="TRL's, in place of the fastest; smaller saves memory"
    )
    parser.add_argument(
        "--vllm",
        default=os.environ.get("FGRPO_VLLM"),
        help="vLLM's command, which adds the workloads gsm8k-vllm and gsm8k-all-active-vllm",
    )
    parser.add_argument("--steps", type=int, help="in place of each workload's own")
    arguments = parser.parse_args()
    out = arguments.out
    known = workloads(arguments.model, arguments.gsm8k, str(out / "maze" / "model"), arguments.vllm)
    if not arguments.vllm:
        print("Skipping the workloads with vLLM; see --vllm.", file=sys.stderr)
    if unknown := set(arguments.names) - set(known):
        parser.error(f"the workloads are {', '.join(known)}, not {', '.join(unknown)}")
    out.mkdir(parents=True, exist_ok=True)

    device = torch.cuda.get_device_name() if torch.cuda.is_available() else processor()
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "trl"))
    machine = f"{device}, {torch.get_num_threads()} threads, {libraries}"
    lines = []
    for workload in with_data([known[name] for name in arguments.names or known]):
        if workload.name == "maze":
            fgrpo.train(out=out / "maze", resume=True, **demo.SHARED, **demo.SFT)
        options = {}
        if not (workload.vllm or workload.busy):
            # TRL does the same work whatever the verdicts.
            alike = replace(workload, name=workload.name.removesuffix("-all-active"), all_active=False)
            options = fastest(workload, stored_trials(out / f"{alike.name}-trials.json", alike, machine))
            if arguments.micro_batch and not workload.evaluation:
                options["micro_batch"] = arguments.micro_batch
        result = race(replace(workload, steps=arguments.steps or workload.steps), options)
        (out / f"{workload.name}.json").write_text(json.dumps(result, indent=1))
        lines += rows(workload.name, result)

    print(f"{machine}\n")
    print("| Workload | Engine | Step, s | Sampling | Verifying | Updating | Syncing ", end="")
    print("| Active | Length | Peak GB | Best GFLOP/s | Floors | Ratio |")
    print("|---" * 13 + "|", *lines, sep="\n")


if __name__ == "__main__":
    main()
