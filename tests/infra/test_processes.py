import signal
import sys

import pytest

from headrace_infra.processes import Child, interrupt_on_signals, stop_on_signals
from tests.support.waiting import wait_until


def test_a_child_that_ignores_sigterm_is_killed(tmp_path):
    source = "import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN); print('ready', flush=True); signal.pause()"
    child = Child([sys.executable, "-c", source], tmp_path / "log")
    wait_until(lambda: child.last_lines() == "ready", "the child to start")
    assert child.stop(0.05) == -signal.SIGKILL


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_asks_for_a_stop_only_within_the_block(number):
    before = signal.getsignal(number)
    with stop_on_signals() as stop:
        signal.raise_signal(number)
        assert stop.wait(30)
    assert signal.getsignal(number) is before


def test_only_the_first_signal_interrupts():
    with interrupt_on_signals():
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
