"""The demo's figure."""

from pathlib import Path

from matplotlib.figure import Figure

from fgrpo.reporting.charts import COLOURS
from fgrpo.reporting.plotting import tidy
from fgrpo.storage.files import read_rows

ARMS = {"base": "Warm start", "grpo": "GRPO", "fgrpo": "F-GRPO"}


def draw_demo(folder: Path) -> Path:
    """pass@k at the end, and how pass@1 and pass@256 got there."""
    figure = Figure(figsize=(11, 3.5), layout="constrained")
    by_k, *by_step = figure.subplots(1, 3)
    for (arm, label), colour in zip(ARMS.items(), COLOURS, strict=False):
        rows = read_rows(folder / arm / "evals.jsonl")
        final = {int(k): 100 * value for k, value in rows[-1]["pass_at_k"].items()}
        style = "--" if arm == "base" else ".-"
        by_k.plot(list(final), list(final.values()), style, color=colour, label=label)
        for axes, k in zip(by_step, (1, 256), strict=True):
            if arm == "base":
                axes.axhline(final[k], linestyle=style, color=colour)
            else:
                values = [100 * row["pass_at_k"][str(k)] for row in rows]
                axes.plot([row["step"] for row in rows], values, style, color=colour)
            axes.set(title=f"pass@{k} during training", xlabel="step", ylabel=f"pass@{k} (%)")

    by_k.set_xscale("log", base=2)
    ticks = list(final)[::2]
    by_k.set_xticks(ticks, map(str, ticks))
    by_k.set(
        title=f"After training, on {rows[-1]['problems']:,} held-out mazes", xlabel="k", ylabel="pass@k (%)"
    )
    figure.legend(loc="outside upper center", ncols=len(ARMS), frameon=False)
    for axes in figure.axes:
        tidy(axes)
    figure.savefig(path := folder / "pass_at_k.png", dpi=130)
    return path
