"""Draw the studies' plots, and write their tables into docs/results.md, from the summaries in results/.

    python benchmarks/study_results.py

A table follows a comment in the page: `<!-- STUDY -->` for the scores, or `<!-- STUDY: A minus B; ... -->`.
`STUDY at best` gives them at the best temperatures, `STUDY on NAME` on a source of `extra_eval_data`, and
`STUDY control` the differences at equal pass@1.
"""

import re
from dataclasses import replace
from pathlib import Path

from fgrpo.reporting.charts import COLOURS, Chart, Line, Rule, Style, style
from fgrpo.reporting.learning_rates import format_rate
from fgrpo.reporting.plotting import save_chart
from fgrpo.reporting.study import read_summary
from fgrpo.study.learning_rates import curve_scores

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/results.md"
MAZES = {"": "Mazes with one path", "-loops": "Mazes with loops"}


def study(name):
    return read_summary(ROOT / "results" / name)


def with_tables(text):
    def table(found):
        report = study(found["study"])
        if found["view"] == " at best":
            report = report.at_best
        elif found["source"]:
            report = report.on_extra_data[found["source"]]
        if found["view"] == " control":
            made = report.control.differences()
        elif found["pairs"]:
            made = report.differences([pair.split(" minus ") for pair in found["pairs"].split("; ")])
        else:
            made = report.scores()
        rows = [f"| {' | '.join(row)} |\n" for row in [made.header, *made.rows]]
        return "".join([found[1], rows[0], "|---" * len(made.header) + "|\n", *rows[1:]])

    mark = r"<!-- (?P<study>[\w-]+)(?P<view> at best| control| on (?P<source>\w+))?(?:: (?P<pairs>.*?))? -->"
    return re.sub(rf"({mark}\n)(?:\|.*\n)*", table, text)


def draw_frontiers(reports):
    charts = [report.frontier(title) for report, title in zip(reports, MAZES.values(), strict=True)]
    legend = [(re.sub("^gamma", "F-GRPO, gamma", label), style) for label, style in charts[0].legend]
    both = Chart("The frontier", [chart.panels[0] for chart in charts], legend)
    save_chart(both, ROOT / "docs/images/frontier.png", dpi=130)


def draw_countdown():
    """Draw the control's curves and the recommended setting. Bars would hide them, so each seed is a dot."""
    report = study("countdown")
    chart, base = report.control.chart(), Style(COLOURS[0], "dashed")
    chart.legend.append(("recommended", own := replace(style(len(chart.legend) + 1), line="none")))
    curves = report.summary["learning_rate_control"]["curves"] | {"recommended": ["recommended"]}
    rate = format_rate(report.arms["recommended"]["settings"]["lr"])
    for panel, view in zip(chart.panels, [report, report.at_best], strict=True):
        runs = {name: 100 * curve_scores(curve, view.arms, 256) for name, curve in curves.items()}
        seeds = [
            Line(*runs[name].reshape(-1, 2).T, Style(look.colour, "none", ".", faint=True))
            for name, look in chart.legend
        ]
        means = [line for line in panel.lines if not line.style.faint]
        panel.lines = [*seeds, *means, Line(*runs["recommended"].mean(0).T, own, [rate])]
        panel.rules.append(Rule("y", 100 * view.arms["base"]["pass_at_k"]["256"], base))
    chart.legend += [("base", base), ("one seed", Style(COLOURS[0], "none", ".", faint=True))]
    save_chart(chart, ROOT / "docs/images/countdown.png", dpi=130)


def draw():
    draw_countdown()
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
