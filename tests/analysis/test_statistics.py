import numpy as np
import pytest
from interval_coverage import coverage
from scipy import stats
from scipy.stats import hypergeom

import fgrpo
from fgrpo.analysis.statistics import (
    clustered_mean,
    crossover,
    detectable_difference,
    mean_interval,
    paired_bootstrap,
    seeds_needed,
    subsampled,
    subsampling_test,
)


def test_on_right_or_wrong_scores_the_interval_is_jeffreys():
    found = mean_interval([np.array([[1.0]] * 4 + [[0.0]] * 26)])
    assert [found.low[0], found.high[0]] == pytest.approx(stats.beta.ppf([0.025, 0.975], 4.5, 26.5))


def test_no_success_still_leaves_doubt():
    found = mean_interval([np.zeros((30, 1))])
    assert found.low[0] == found.value[0] == 0
    assert 0.05 < found.high[0] < 0.12


def test_a_suite_weighs_benchmarks_equally():
    assert mean_interval([np.ones((10, 1)), np.zeros((500, 1))]).value[0] == 0.5


@pytest.mark.parametrize("case", [("hard", 60, 200, 1, None), ("mixed", 30, 200, 3, 8)])
def test_intervals_cover_the_truth_about_95_times_in_100(case):
    scores, changes, band = np.split(coverage(*case), [3, 6])
    assert [scores.mean(), changes.mean()] == pytest.approx([0.95] * 2, abs=0.04)
    assert band.item() >= 0.92


def test_the_band_holds_on_few_problems_that_are_nearly_all_solved():
    assert coverage("mixed", 30, 100, 1, None)[-1] >= 0.95


def test_on_many_problems_the_bootstrap_agrees_with_the_t_test():
    differences = np.random.default_rng(0).normal(0.01, 0.1, (400, 1))
    found, expected = paired_bootstrap([differences]), stats.ttest_1samp(differences[:, 0], 0)
    assert [found.low[0], found.high[0]] == pytest.approx(list(expected.confidence_interval()), abs=1e-3)


def test_two_lost_problems_prove_nothing():
    assert paired_bootstrap([np.array([[-1.0]] * 2 + [[0.0]] * 28)]).p_value[0] > 0.05


def test_subsampling_matches_drawing_samples_by_hand():
    rng, successes = np.random.default_rng(0), np.array([0, 1, 5, 16])
    by_hand = [
        np.mean([fgrpo.pass_at_k(4, int((rng.permutation(16)[:4] < c).sum()), 2) for c in successes])
        for _ in range(2000)
    ]
    found = subsampled([(np.full(4, 16), successes)], 4, [1, 2], seed=0)
    assert (found[:, 1].mean(), found[:, 1].std()) == pytest.approx(
        (np.mean(by_hand), np.std(by_hand)), abs=0.006
    )
    assert found[:, 0].mean() == pytest.approx(successes.mean() / 16, abs=0.002)


def test_subsampling_many_equal_problems_gives_the_hypergeometric_distribution_of_their_sum():
    successes = np.repeat([0, 1, 30, 63, 64], 200)
    found = subsampled([(np.full(1000, 64), successes)], 16, [1], seed=0)[:, 0]
    spread = hypergeom(64, successes[200:800], 16).var().sum() ** 0.5 / (16 * 1000)
    assert found.mean() == pytest.approx(successes.mean() / 64, abs=1e-5)
    assert np.quantile(found - found.mean(), [0.025, 0.975]) / spread == pytest.approx([-1.96, 1.96], abs=0.1)


def test_subsampling_tells_unequal_models_from_equal_ones():
    def draws(successes, seed):
        return subsampled([(np.full(20, 64), np.full(20, successes))], 16, [1], seed)

    assert subsampling_test(draws(10, 0), draws(10, 1)).p_value[0] > 0.9
    assert subsampling_test(draws(10, 0), draws(25, 1)).p_value[0] < 0.001


@pytest.mark.parametrize(
    ("difference", "k"),
    [([2, 1, -1, -2], 3), ([-1, 1, 0, -1], 4), ([-1, -1], 1), ([1, -1, 0], None), ([0], None)],
)
def test_crossover(difference, k):
    assert crossover(np.array(difference)) == k


def test_copies_within_a_problem_do_not_narrow_the_interval():
    values = [[float(value)] for value in range(10)]
    assert clustered_mean(values) == (4.5, pytest.approx(clustered_mean([v * 50 for v in values])[1]))
    assert clustered_mean(values[:2]) == (0.5, None)


def test_a_detectable_difference_is_found_four_times_in_five():
    difference = detectable_difference(2, 4)
    differences = np.random.default_rng(0).normal(difference, 2, (20_000, 4))
    assert (stats.ttest_1samp(differences, 0, axis=1).pvalue < 0.05).mean() == pytest.approx(0.8, abs=0.01)
    assert (seeds_needed(2, difference + 0.01), seeds_needed(2, difference - 0.01)) == (4, 5)
