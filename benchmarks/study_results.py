"""Draw the studies' plots, and write their tables into the docs, from the summaries in results/.

    python benchmarks/study_results.py

A table follows a comment in a page. `<!-- claim: NAME -->` gives one of `CLAIMS`, whose labels are plain
words. `<!-- STUDY -->` gives all of a study's scores, and `<!-- STUDY: A minus B; ... -->` their differences.
`STUDY at best` gives them at the best temperatures, `STUDY on NAME` on a source of `extra_eval_data`, and
`STUDY control` the differences at equal pass@1.
"""

import json
import re
from dataclasses import replace
from functools import partial, reduce
from operator import getitem
from pathlib import Path

import numpy as np

from fgrpo.analysis.statistics import mean_over_seeds
from fgrpo.reporting import study_figures
from fgrpo.reporting.figures import BASE_LINE, COLOURS, label_points, save_figure, style
from fgrpo.reporting.study import read_summary
from fgrpo.study.learning_rates import curve_scores

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / name for name in ("README.md", "docs/results.md", "results/studies.md", "results/searches.md")
]
IMAGES = ROOT / "docs/images"
MAZES = {"": "Mazes with one path", "-loops": "Mazes with loops"}
TASKS = {"countdown": "Countdown"} | {f"frontier{kind}": title for kind, title in MAZES.items()}
METHODS = {
    "base": "Before RL",
    "grpo": "GRPO",
    "matched-lr-1": "GRPO at half the learning rate",
    "dr-grpo": "Dr. GRPO",
    "entropy": "GRPO with an entropy bonus",
    "kl": "GRPO with a KL penalty",
    "gamma-0.5": "F-GRPO, gamma 0.5",
    "gamma-1": "F-GRPO, gamma 1",
    "gamma-2": "F-GRPO, gamma 2",
    "maxrl": "MaxRL",
    "pass-at-4": "Pass@k Training, k = 4",
    "smoothing": "Differential Smoothing",
}
FINAL = {"final-countdown": "Countdown", "final-maze": MAZES[""], "final-loops": MAZES["-loops"]}
FINAL_ARMS = {
    "base": "Before RL",
    "grpo": "GRPO",
    "grpo-half-rate": "GRPO at half the learning rate",
    "grpo-kl": "GRPO with `--kl-coef 0.1`",
    "gamma-1": "F-GRPO, gamma 1",
    "fixed": "`--algorithm recommended`",
    "fixed-replay": "`recommended` with replay",
    "stopping-replay": "`recommended` with replay and groups that stop early",
    "fixed-half": "`recommended`, with half the rollouts",
    "stopping-replay-half": "Replay and groups that stop early, with half the rollouts",
}
WORDS = "final-word-problems"
WORD_ARMS = {arm: label for arm, label in FINAL_ARMS.items() if not arm.endswith(("-half", "fixed-replay"))}
WORD_ARMS["maxrl-gamma-2-kl"] = "MaxRL with gamma 2 and `--kl-coef 0.1`"


def study(name):
    return read_summary(ROOT / "results" / name)


def summary(name):
    return json.loads((ROOT / "results" / name / "summary.json").read_text())


def by_seed(name, arm, k, *view):
    """Return an arm's pass@k in each seed, over all starting models. `view` has the keys below the arm."""
    values = []
    for path in sorted((ROOT / "results" / name).rglob("summary.json")):
        stored = json.loads(path.read_text())
        found = reduce(getitem, view, stored["arms"][arm])["by_seed"][f"pass@{k}"]
        values += found * len(stored["seeds"]) if arm == "base" else found
    return 100 * np.array(values)


def score(name, arm, k, *view, minus=None):
    """Format an arm's pass@k, or its difference from another's.

    A score's interval is that of its change from the starting model, since those differ more than the arms.
    """
    values = by_seed(name, arm, k, *view)
    change, spread = mean_over_seeds((values - by_seed(name, minus or "base", k, *view)).tolist())
    mean = f"{change:+z.1f}" if minus else f"{values.mean():.1f}"
    return mean if arm == "base" or spread is None else f"{mean} ± {spread:.1f}"


def best(name, arm, k, minus=None):
    return score(name, arm, k, "best_temperature", minus=minus)


def final_claim(name, arms=FINAL_ARMS):
    yield ["", "pass@1", "pass@256", "pass@1 at temperature 1"]
    for arm in arms:
        yield [FINAL_ARMS[arm], best(name, arm, 1), best(name, arm, 256), score(name, arm, 1)]


def tasks_claim():
    columns = [(1, "best_temperature"), (256, "best_temperature"), (1,)]
    yield ["", *FINAL.values()]
    for arm in [*FINAL_ARMS][:6]:
        means = [[f"{by_seed(name, arm, *column).mean():.1f}" for column in columns] for name in FINAL]
        yield [FINAL_ARMS[arm], *map(" / ".join, means)]


def differences_claim(comparisons):
    """Each comparison is a label, an arm, the arms whose best it is compared with, and k."""
    yield ["", *(f"{task} (n = {len(by_seed(name, 'base', 1))})" for name, task in FINAL.items())]
    for label, arm, rivals, k in comparisons:
        cells = []
        for name in FINAL:
            means = {rival: by_seed(name, rival, k, "best_temperature").mean() for rival in rivals}
            cells.append(best(name, arm, k, minus=max(means, key=means.get)))
        yield [label, *cells]


def targets(arm):
    return [
        ("pass@1, against GRPO at its better rate", arm, ["grpo", "grpo-half-rate"], 1),
        ("pass@256, against the starting model", arm, ["base"], 256),
    ]


def both(label, arm, rival):
    return [(f"pass@{k}{label}", arm, [rival], k) for k in (1, 256)]


def equal_pass_at_1_claim():
    def gap(found):
        if not found:
            return "No equal pass@1"
        return f"{100 * found['difference']:+.1f} ± {100 * (found['interval'][1] - found['difference']):.1f}"

    yield ["Task", "At temperature 1", "At the best temperatures"]
    for name, task in TASKS.items():
        control = summary(name)["learning_rate_control"]
        yield [
            task,
            *(gap(control[f"differences{view}"]["gamma-1"]) for view in ("", "_at_best_temperature")),
        ]


def mazes_claim():
    yield ["", "pass@1, one path", "pass@256, one path", "pass@1, with loops", "pass@256, with loops"]
    for arm, method in METHODS.items():
        yield [method, *(best(f"frontier{kind}", arm, k) for kind in MAZES for k in (1, 256))]


WORD_COLUMNS = {
    "pass@1": (1, "best_temperature"),
    "pass@64": (64, "best_temperature"),
    "pass@1 at temperature 1": (1,),
    "pass@64 on the second task": (64, "extra_eval_data", "sums"),
}


def word_problems_claim():
    yield ["", *WORD_COLUMNS]
    for arm, label in WORD_ARMS.items():
        yield [label, *(score(WORDS, arm, *column) for column in WORD_COLUMNS.values())]


def word_problem_differences_claim():
    yield ["", *WORD_COLUMNS]
    for arm, rival in [
        *((arm, "grpo") for arm in ("grpo-half-rate", "gamma-1", "fixed", "grpo-kl")),
        ("gamma-1", "grpo-half-rate"),
        ("stopping-replay", "fixed"),
        ("grpo-kl", "fixed"),
        ("maxrl-gamma-2-kl", "grpo-kl"),
    ]:
        cells = (score(WORDS, arm, *column, minus=rival) for column in WORD_COLUMNS.values())
        yield [f"{arm} minus {rival}", *cells]


def algorithms_claim():
    yield ["Algorithm", "pass@1", "pass@256"]
    for arm in ("grpo", "dapo", "cispo"):
        yield [arm.upper(), *(score("algorithms", f"f{arm}", k, minus=arm) for k in (1, 256))]


CLAIMS = {
    **{name: partial(final_claim, name) for name in FINAL},
    "tasks": tasks_claim,
    "headline": partial(final_claim, "final-countdown", [*FINAL_ARMS][:6]),
    "recommended": partial(
        differences_claim, targets("fixed") + both(", against GRPO with a KL term", "fixed", "grpo-kl")
    ),
    "candidate": partial(
        differences_claim,
        targets("stopping-replay")
        + both(" with half the rollouts, against `recommended` with all", "stopping-replay-half", "fixed")
        + both(", against `recommended`", "stopping-replay", "fixed"),
    ),
    "parts": partial(
        differences_claim,
        both(" from replay", "fixed-replay", "fixed")
        + both(" from stopping early as well", "stopping-replay", "fixed-replay"),
    ),
    "weight": partial(differences_claim, both("", "gamma-1", "grpo-half-rate")),
    "equal-pass-at-1": equal_pass_at_1_claim,
    "mazes": mazes_claim,
    "word-problems": word_problems_claim,
    "word-problem-differences": word_problem_differences_claim,
    "algorithms": algorithms_claim,
}


def markdown(header, *rows):
    lines = [f"| {' | '.join(row)} |\n" for row in [header, *rows]]
    return "".join([lines[0], "|---" * len(header) + "|\n", *lines[1:]])


def with_tables(text):
    def table(found):
        if found["study"] == "claim":
            return found[1] + markdown(*CLAIMS[found["pairs"]]())
        report = study(found["study"])
        if found["view"] == " at best":
            report = report.at_best
        elif found["source"]:
            report = report.on_extra_data[found["source"]]
        if found["view"] == " control":
            made = report.control_differences()
        elif found["pairs"]:
            made = report.differences([pair.split(" minus ") for pair in found["pairs"].split("; ")])
        else:
            made = report.scores()
        return found[1] + markdown(*made.texts())

    mark = r"<!-- (?P<study>[\w-]+)(?P<view> at best| control| on (?P<source>\w+))?(?:: (?P<pairs>.*?))? -->"
    return re.sub(rf"({mark}\n)(?:\|.*\n)*", table, text)


def draw_countdown():
    """Draw the control's curves and the recommended setting. Bars would hide them, so each seed is a dot."""
    report = study("countdown")
    figure = study_figures.learning_rates(views := report.control_views(), bars=False)
    own = style(len(figure.legend) + 1, linestyle="none")
    legend = [*figure.legend, ("recommended", own)]
    curves = report.control["curves"] | {"recommended": ["recommended"]}
    rate = study_figures.format_rate(report.arms["recommended"]["settings"]["lr"])
    dot = {"linestyle": "none", "marker": ".", "alpha": 0.4}

    def draw_panel(panel, view, axes):
        axes.axhline(100 * view.arms["base"]["pass_at_k"]["256"], **BASE_LINE)
        runs = {name: 100 * curve_scores(curve, view.arms, 256) for name, curve in curves.items()}
        for name, look in legend:
            axes.plot(*runs[name].reshape(-1, 2).T, color=look["color"], **dot)
        panel.draw(axes)
        axes.plot(*(mean := runs["recommended"].mean(0)).T, **own)
        label_points(axes, mean, [rate], own)

    pairs = zip(figure.panels, views.values(), strict=True)
    panels = [replace(panel, draw=partial(draw_panel, panel, view)) for panel, view in pairs]
    more = [("base", BASE_LINE), ("one seed", dot | {"color": COLOURS[0]})]
    save_figure(replace(figure, panels=panels, legend=legend + more), IMAGES / "countdown.png", dpi=130)


def draw():
    draw_countdown()
    mazes = {title: study(f"frontier{kind}").at_best for kind, title in MAZES.items()}
    frontier = study_figures.frontier(mazes, "{}")
    legend = [(re.sub("^gamma", "F-GRPO, gamma", label), look) for label, look in frontier.legend]
    save_figure(replace(frontier, legend=legend), IMAGES / "frontier.png", dpi=130)
    save_figure(study_figures.learning_rates(mazes, "{}"), IMAGES / "learning-rates.png", dpi=130)
    save_figure(study_figures.group_sizes(study("group-size")), IMAGES / "group-size.png", dpi=100)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(with_tables(page.read_text()))
    draw()
