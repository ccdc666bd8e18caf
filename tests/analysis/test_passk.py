from fractions import Fraction
from math import comb

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fgrpo
from fgrpo.analysis.passk import exact_pass_at_k, pass_curves, powers_of_two_up_to


@given(st.data())
def test_matches_exact_arithmetic(data):
    n = data.draw(st.integers(1, 2000))
    c, k = data.draw(st.integers(0, n)), data.draw(st.integers(1, n))
    assert fgrpo.pass_at_k(n, c, k) == pytest.approx(
        float(1 - Fraction(comb(n - c, k), comb(n, k))), rel=1e-12
    )


def test_one_success_among_k_samples_is_exactly_one():
    assert fgrpo.pass_at_k(4, 1, 4) == 1


def test_is_unbiased():
    n, p, k = 10, 0.2, 4
    mean = sum(comb(n, c) * p**c * (1 - p) ** (n - c) * fgrpo.pass_at_k(n, c, k) for c in range(n + 1))
    assert mean == pytest.approx(1 - (1 - p) ** k)


@pytest.mark.parametrize("arguments", [(4, 1, 5), (4, 5, 1), (4, 1, 0), (4, 0.5, 1)])
def test_refusals(arguments):
    with pytest.raises(ValueError, match="must"):
        fgrpo.pass_at_k(*arguments)


def test_exact_form_at_the_extremes():
    assert exact_pass_at_k(np.array([0, 1e-20, 0.5, 1]), 2).tolist() == pytest.approx(
        [0, 2e-20, 0.75, 1], abs=0
    )


def test_doublings():
    assert (powers_of_two_up_to(1), powers_of_two_up_to(8), powers_of_two_up_to(12)) == (
        [1],
        [1, 2, 4, 8],
        [1, 2, 4, 8, 12],
    )


def test_curves_hold_every_k():
    counts = [(9, 0), (9, 1), (9, 9), (12, 5)]
    expected = [[fgrpo.pass_at_k(n, c, k) for k in range(1, 10)] for n, c in counts]
    np.testing.assert_allclose(pass_curves(*np.array(counts).T, 9), expected, atol=1e-14)
