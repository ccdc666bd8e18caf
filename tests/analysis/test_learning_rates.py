import numpy as np
import pytest

from fgrpo.analysis.learning_rates import difference_at_equal_pass_at_1, pareto_front


def on_line(xs, height, slope=-2):
    return np.array([[x, height + slope * x] for x in xs])


def test_the_front_has_the_points_that_nothing_beats():
    points = np.random.default_rng(0).integers(8, size=(30, 2))
    kept = {tuple(p) for p in points if not ((points >= p).all(1) & (points > p).any(1)).any()}
    assert [*map(tuple, points[pareto_front(points)])] == sorted(kept)


def test_a_lower_rate_in_disguise_gains_nothing():
    found = difference_at_equal_pass_at_1(on_line([1, 2, 3], 90)[None], on_line([2.5, 4, 5], 90)[None])
    assert found == ((2.5, 3), pytest.approx(0, abs=1e-9), None)


def test_the_gap_is_the_area_between_the_curves_without_a_collapsed_rate():
    ours, theirs = np.array([[[0.0, 10], [2, 10 - 1e-9], [4, 4]]]), np.array([[[0.0, 8], [4, 4], [1, 0]]])
    assert difference_at_equal_pass_at_1(ours, theirs).difference == pytest.approx((34 - 24) / 4)


def test_curves_that_do_not_overlap_are_not_extrapolated():
    assert difference_at_equal_pass_at_1(on_line([1, 2], 90)[None], on_line([3, 4], 90)[None]) is None


@pytest.mark.parametrize("noise", [(1, 0.01), (0.01, 1), (1, 1)])
def test_the_interval_covers_the_noise_in_both_scores(noise):
    rng, hits = np.random.default_rng(0), []
    for _ in range(400):
        ours, theirs = (
            on_line(xs, height) + rng.normal(size=(3, 3, 2)) * noise
            for xs, height in [([10, 20, 30], 93), ([14, 22, 33], 90)]
        )
        found = difference_at_equal_pass_at_1(ours, theirs)
        hits.append(abs(found.difference - 3) <= found.half_width)
    assert np.mean(hits) == pytest.approx(0.95, abs=0.03)
