from pathlib import Path

from fgrpo.cli.output import print_pass_at_k


def demo(*, out: Path | None = None, seed: int = 0) -> None:
    """Compare GRPO and F-GRPO on mazes, in a few minutes and with no download.

    Args:
        out: The folder for the three runs, summary.json and the plot; runs/demo-SEED unless set.
        seed: Decides the starting weights, the order of the mazes and the samples.
    """
    from fgrpo.report.demo import ARMS, draw_demo
    from fgrpo.training.demo import run_demo

    out = (out or Path(f"runs/demo-{seed}")).expanduser()
    arms = run_demo(out, seed)["arms"]
    print("Held-out mazes solved (%)")
    print_pass_at_k({label: arms[arm]["pass_at_k"] for arm, (label, _) in ARMS.items()}, ["1", "8", "256"])
    print(f"Plot: {draw_demo(out)}")
