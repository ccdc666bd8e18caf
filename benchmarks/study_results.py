"""Draw the studies' plots, and write their tables into docs/results.md, from the summaries in results/.

    python benchmarks/study_results.py

A table follows a comment in the page: `<!-- STUDY -->` for the scores, or `<!-- STUDY: A minus B; ... -->`.
"""

import re
from pathlib import Path

from fgrpo.reporting.charts import Chart
from fgrpo.reporting.plotting import save_chart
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
    charts = [study(name).frontier(title) for name, title in FRONTIERS.items()]
    legend = [(re.sub("^gamma", "F-GRPO, gamma", label), style) for label, style in charts[0].legend]
    both = Chart("The frontier", [chart.panels[0] for chart in charts], legend)
    save_chart(both, ROOT / "docs/images/frontier.png", dpi=130)
    save_chart(study("group-size").group_size_chart(), ROOT / "docs/images/group-size.png", dpi=100)


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text()))
    draw()
