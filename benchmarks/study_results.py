"""Draw the studies' plots, and write their tables into docs/results.md, from the summaries in results/.

    python benchmarks/study_results.py

A table follows a comment in the page: `<!-- STUDY -->` for the scores, or `<!-- STUDY: A minus B; ... -->`.
`STUDY at best` gives them at the best temperatures, and `STUDY control` the differences at equal pass@1.
"""

import re
from pathlib import Path

from fgrpo.reporting.charts import Chart
from fgrpo.reporting.plotting import save_chart
from fgrpo.reporting.study import read_summary

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/results.md"
MAZES = {"": "Mazes with one path", "-loops": "Mazes with loops"}


def study(name):
    return read_summary(ROOT / "results" / name)


def with_tables(text):
    def table(found):
        report = study(found["study"]).at_best if found["view"] == " at best" else study(found["study"])
        if found["view"] == " control":
            made = report.control.differences()
        elif found["pairs"]:
            made = report.differences([pair.split(" minus ") for pair in found["pairs"].split("; ")])
        else:
            made = report.scores()
        rows = [f"| {' | '.join(row)} |\n" for row in [made.header, *made.rows]]
        return "".join([found[1], rows[0], "|---" * len(made.header) + "|\n", *rows[1:]])

    mark = r"<!-- (?P<study>[\w-]+)(?P<view> at best| control)?(?:: (?P<pairs>.*?))? -->"
    return re.sub(rf"({mark}\n)(?:\|.*\n)*", table, text)


def draw_frontiers(reports):
    charts = [report.frontier(title) for report, title in zip(reports, MAZES.values(), strict=True)]
    legend = [(re.sub("^gamma", "F-GRPO, gamma", label), style) for label, style in charts[0].legend]
    both = Chart("The frontier", [chart.panels[0] for chart in charts], legend)
    save_chart(both, ROOT / "docs/images/frontier.png", dpi=130)


def draw():
    reports = [study(f"frontier{kind}") for kind in MAZES]
    draw_frontiers([report.at_best for report in reports])
    panels = [
        r.control.panel(title, r.at_best.arms) for r, title in zip(reports, MAZES.values(), strict=True)
    ]
    control = Chart("Learning rates", panels, reports[0].control.chart().legend)
    save_chart(control, ROOT / "docs/images/learning-rates.png", dpi=130)
    save_chart(study("group-size").group_size_chart(), ROOT / "docs/images/group-size.png", dpi=100)


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text()))
    draw()
