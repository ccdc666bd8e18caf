import numpy as np

from fgrpo.reporting.charts import Panel


def test_the_error_bars_of_a_score_end_at_0_and_100():
    panel = Panel("", "")
    panel.percent_error_bars(np.array([5.0]), np.array([90.0]), [10.0], [30.0], "black")
    assert (panel.extent("x"), panel.extent("y")) == ((0, 15), (60, 100))
