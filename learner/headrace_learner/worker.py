"""A background thread for which only the newest job matters."""

import logging
import threading
from collections.abc import Callable

logger = logging.getLogger(__name__)

Job = Callable[[], bool]


class Worker:
    """A job that returns False runs again after `retry_seconds`, unless a newer one has come by then."""

    def __init__(self, retry_seconds: float) -> None:
        self._retry_seconds = retry_seconds
        self._changed = threading.Condition()
        self._next: Job | None = None
        self._busy = self._closed = False
        # A daemon, unlike an executor's threads, so that a job which hangs cannot stop an exit.
        threading.Thread(target=self._run, name="headrace-worker", daemon=True).start()

    def give(self, job: Job) -> None:
        with self._changed:
            self._next = job
            self._changed.notify_all()

    def wait(self, timeout_seconds: float | None) -> bool:
        """Until the newest job has been tried once."""
        with self._changed:
            return self._changed.wait_for(lambda: not (self._busy or self._next), timeout_seconds)

    def close(self) -> None:
        with self._changed:
            self._closed, self._next = True, None
            self._changed.notify_all()

    def _run(self) -> None:
        job: Job | None = None
        while True:
            with self._changed:
                self._busy = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._next or self._closed, self._retry_seconds if job else None)
                if self._closed:
                    return
                job, self._next, self._busy = self._next or job, None, True
            try:
                if job and job():
                    job = None
            except Exception:  # If this thread ended while busy, `wait` would never return.
                logger.exception("a background job was given up")
                job = None
