import signal
from contextlib import suppress

import pytest

from fgrpo.stopping import Terminated, stoppable, uninterrupted


def terminate():
    signal.raise_signal(signal.SIGTERM)


def test_a_second_sigterm_spares_the_clean_up_but_counts_once_that_is_over():
    cleaned = []
    with stoppable():
        with suppress(Terminated):
            try:
                terminate()
            finally:
                terminate()
                cleaned.append(True)
        with pytest.raises(Terminated):
            terminate()
    assert cleaned


def test_a_held_signal_outlasts_an_error():
    @uninterrupted()
    def failing():
        terminate()
        raise ValueError

    with stoppable(), pytest.raises(Terminated):
        failing()
