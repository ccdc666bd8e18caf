"""The learning-rate control in a study's report."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fgrpo.analysis.learning_rates import pareto_front
from fgrpo.analysis.statistics import mean_over_seeds
from fgrpo.reporting.charts import Chart, Line, Panel, style
from fgrpo.reporting.tables import Table
from fgrpo.study.learning_rates import curve_scores


@dataclass(frozen=True)
class ControlReport:
    summary: Mapping[str, Any]

    @property
    def _control(self) -> Mapping[str, Any]:
        return self.summary["learning_rate_control"]

    def _views(self) -> dict[str, tuple[Mapping[str, Any], Mapping[str, Any]]]:
        """Return the arms and the differences, at the runs' temperature and at the best ones."""
        arms, own = self.summary["arms"], self.summary["settings"].get("temperature", 1)
        views = {f"temperature {own:g}": (arms, self._control["differences"])}
        if (best := self._control.get("differences_at_best_temperature")) is not None:
            views["the best temperatures"] = {n: arm["best_temperature"] for n, arm in arms.items()}, best
        return views

    def note(self) -> str:
        return (
            "A method's curve joins its learning rates, except those that another of its rates beats in both "
            f"scores. The difference in pass@{self._control['k']} is the mean gap between two curves, over "
            "the pass@1 that both cover. Nothing is extrapolated."
        )

    def differences(self) -> Table:
        k, against, rows = self._control["k"], self._control["against"], []
        for view, (arms, differences) in self._views().items():
            for name, found in differences.items():
                if found:
                    gap, (low, high) = 100 * found["difference"], 100 * np.array(found["pass_at_1"])
                    spread = f" ± {100 * found['interval'][1] - gap:.1f}" if found["interval"] else ""
                    cells = [f"{low:.1f} to {high:.1f}", f"{gap:+z.1f}{spread}"]
                else:
                    ours, theirs = (self._means(method, arms)[:, 0].max() for method in (name, against))
                    cells = ["no overlap", f"unknown; its pass@1 is {'higher' if ours > theirs else 'lower'}"]
                rows.append([f"{name} minus {against}, at {view}", *cells])
        return Table(["", "shared pass@1", f"pass@{k} at equal pass@1"], rows)

    def chart(self) -> Chart:
        panels = [self.panel(f"At {view}", arms) for view, (arms, _) in self._views().items()]
        legend = [(name, style(number)) for number, name in enumerate(self._control["curves"], 1)]
        return Chart("Learning rates", panels, legend)

    def panel(self, title: str, arms: Mapping[str, Any]) -> Panel:
        panel = Panel(title, "pass@1 (%)", f"pass@{self._control['k']} (%)")
        for number, (name, curve) in enumerate(self._control["curves"].items(), 1):
            own, (x, y) = style(number), (means := self._means(name, arms)).T
            runs = 100 * curve_scores(curve, arms, self._control["k"])
            wide, tall = np.apply_along_axis(
                lambda seeds: mean_over_seeds(seeds.tolist())[1] or 0.0, 0, runs
            ).T
            panel.percent_error_bars(x, y, wide, tall, own.colour)
            front = pareto_front(means)
            panel.lines.append(Line(x[front], y[front], replace(own, marker="")))
            panel.lines.append(Line(x, y, replace(own, line="none"), [*map(format_rate, curve.values())]))
        return panel

    def _means(self, method: str, arms: Mapping[str, Any]) -> np.ndarray:
        return 100 * curve_scores(self._control["curves"][method], arms, self._control["k"]).mean(0)


def format_rate(rate: float) -> str:
    return np.format_float_scientific(rate, 1, trim="-", exp_digits=1)
