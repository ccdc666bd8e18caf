import numpy as np

from fgrpo.reporting.charts import Line, Panel, style
from fgrpo.reporting.contents import Run
from fgrpo.reporting.figures import training


def test_the_error_bars_of_a_score_end_at_0_and_100():
    panel = Panel("", "")
    panel.percent_error_bars(np.array([5.0]), np.array([90.0]), [10.0], [30.0], "black")
    assert (panel.extent("x"), panel.extent("y")) == ((0, 15), (60, 100))


def test_the_axis_of_a_flat_curve_is_negative_only_if_the_curve_is():
    extents = [Panel("", "", lines=[Line([1, 2], [y, y], style(1))]).extent("y") for y in (0, 0.5, 3, -2)]
    assert extents == [(0, 1), (0, 1.5), (2, 4), (-3, -1)]


def test_training_curves_give_scores_in_percent_like_the_tables():
    metrics = [{"step": step, "success_rate": rate, "entropy": 0.5} for step, rate in [(1, 0.25), (2, 0.5)]]
    evals = [{"step": step, "pass_at_k": {"1": 0.125, "256": 0.75, "1024": 1}} for step in (0, 2)]
    chart = training({"run": Run({}, metrics, evals, [])}, {"run": style(1)})
    assert {panel.title: list(panel.lines[0].y) for panel in chart.panels} == {
        "Held-out pass@1 (%)": [12.5, 12.5],
        "Held-out pass@256 (%)": [75, 75],
        "Success rate (%)": [25, 50],
        "Entropy (nats per token)": [0.5, 0.5],
    }
