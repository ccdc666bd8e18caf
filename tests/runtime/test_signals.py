import signal
from contextlib import suppress

import pytest

from fgrpo.runtime.signals import Terminated, defer_signals, handle_sigterm


def terminate():
    signal.raise_signal(signal.SIGTERM)


def test_a_second_sigterm_spares_the_clean_up_but_counts_once_that_is_over():
    cleaned = []
    with handle_sigterm():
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
    @defer_signals()
    def failing():
        terminate()
        raise ValueError

    with handle_sigterm(), pytest.raises(Terminated):
        failing()
