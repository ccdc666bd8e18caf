"""Draw the studies' plots, and write their tables into docs/results.md, from the summaries in results/.

    python benchmarks/study_results.py

A table follows a comment in the page: `<!-- STUDY -->` for the scores, or `<!-- STUDY: A minus B; ... -->`.
"""

import re
from pathlib import Path

from matplotlib.figure import Figure

from fgrpo.reporting.study import read_summary

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/results.md"
FRONTIERS = {"frontier": "Mazes with one path", "frontier-loops": "Mazes with loops"}


def study(name):
    return read_summary(ROOT / "results" / name)


def with_tables(text):
    def table(found):
        pairs = [pair.split(" minus ") for pair in found[3].split("; ")] if found[3] else None
        made = study(found[2]).differences(pairs) if pairs else study(found[2]).scores()
        rows = [f"| {' | '.join(row)} |\n" for row in [made.header, *made.rows]]
        return "".join([found[1], rows[0], "|---" * len(made.header) + "|\n", *rows[1:]])

    return re.sub(r"(<!-- ([\w-]+)(?:: (.*?))? -->\n)(?:\|.*\n)*", table, text)


def draw():
    figure = Figure(figsize=(12, 4.6), layout="constrained")
    for panel, (name, title) in zip(figure.subplots(1, 2), FRONTIERS.items(), strict=True):
        study(name).frontier(panel)
        panel.set_title(f"{title} (pass@1 {100 * study(name).arms['base']['pass_at_k']['1']:.1f} before RL)")
    handles, labels = panel.get_legend_handles_labels()
    labels = ["before RL", *(re.sub("^gamma", "F-GRPO, gamma", label) for label in labels[1:])]
    figure.legend(handles, labels, loc="outside right upper", frameon=False)
    figure.savefig(ROOT / "docs/images/frontier.png", dpi=110)
    study("group-size").group_size_figure().savefig(ROOT / "docs/images/group-size.png", dpi=110)


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text()))
    draw()
