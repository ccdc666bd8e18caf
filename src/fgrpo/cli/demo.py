from pathlib import Path

from fgrpo.cli.output import print_paths
from fgrpo.reporting.publish import PAGE, publish


def demo(*, out: Path | None = None, seed: int = 0) -> None:
    """Compare GRPO and F-GRPO on mazes and recover what GRPO lost, in a few minutes and with no download.

    Args:
        out: The folder for the runs, their summary, plot and reports. The default is runs/demo-SEED.
        seed: The random seed for the starting weights, the order of the mazes and the samples.
    """
    from fgrpo.reporting.demo import ARMS, draw_demo
    from fgrpo.reporting.recovery import read_recovery
    from fgrpo.reporting.tables import Table
    from fgrpo.study.demo import run_demo

    out = (out or Path(f"runs/demo-{seed}")).expanduser()
    arms = run_demo(out, seed)["arms"]
    ks = ("1", "8", "256")
    rows = [[label, *(f"{100 * arms[arm]['pass_at_k'][k]:.1f}" for k in ks)] for arm, label in ARMS.items()]
    print("Held-out mazes solved (%)")
    print(Table(["", *(f"pass@{k}" for k in ks)], rows).as_text())
    publish([out], out / PAGE)
    print("\n`fgrpo recover` then blended the GRPO model with the warm start.")
    print(read_recovery(recovered := out / "recovered").brief())
    publish([recovered], recovered / PAGE)
    print_paths(Plot=draw_demo(out), Report=out / PAGE, Recovery=recovered / PAGE)
