"""Child processes that never outlive their parent, and signals that ask for a clean stop."""

import ctypes
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_STDERR = 2


class Child:
    """A process whose output goes to `log`, or else to this one's stderr.

    It has a session of its own, so Ctrl-C reaches only the parent, which stops its children in order.
    On Linux it also gets SIGTERM when the thread that started it dies, even by SIGKILL.
    """

    def __init__(self, command: Sequence[str | Path], log: Path | None, env: Mapping[str, str] | None = None) -> None:
        self.log = log
        prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
        with log.open("ab") if log else nullcontext(_STDERR) as output:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=env,
                start_new_session=True,
                preexec_fn=(lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)) if prctl else None,
            )

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    def last_lines(self, count: int = 15) -> str:
        return "\n".join(self.log.read_text(errors="replace").splitlines()[-count:]) if self.log else ""

    def stop(self, grace_seconds: float = 30.0) -> int:
        self.process.terminate()
        try:
            return self.process.wait(grace_seconds)
        except subprocess.TimeoutExpired:
            self.process.kill()
            return self.process.wait()


@contextmanager
def stop_on_signals() -> Iterator[threading.Event]:
    """Within the block, a signal sets the event instead of interrupting whatever is running."""
    stop = threading.Event()
    # A handler runs between two bytecodes of the main thread, which may hold the event's lock just then.
    with _handling(lambda: threading.Thread(target=stop.set).start()):
        yield stop


@contextmanager
def interrupt_on_signals() -> Iterator[Callable[[], None]]:
    """Within the block, the first signal raises `KeyboardInterrupt`, and later ones leave the clean-up alone.

    Gives a function that ignores signals from then on, for a clean-up that no signal started.
    """
    armed = [True]

    def interrupt() -> None:
        if armed:
            armed.clear()
            raise KeyboardInterrupt

    with _handling(interrupt):
        yield armed.clear


@contextmanager
def _handling(handler: Callable[[], None]) -> Iterator[None]:
    # Under nohup SIGHUP is ignored, and must stay so.
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    numbers = [signal.SIGINT, signal.SIGTERM, *hangup]
    before = {number: signal.signal(number, lambda *_: handler()) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
