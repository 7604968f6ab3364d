"""Keeps a joiner running: starts it again from its last commit after a fault or a change of settings."""

import gc
import hashlib
import logging
import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from confluent_kafka import KafkaException
from filelock import FileLock, Timeout

from headrace_infra import probes
from headrace_infra.folders import private_dir, write_private
from headrace_infra.kafka import UnavailableError
from headrace_learner.alerts import Alerts
from headrace_learner.join.cache import CacheError
from headrace_learner.join.joiner import Joiner
from headrace_learner.settings import Settings
from headrace_learner.settings_file import load_settings
from headrace_learner.training.settings_watch import SettingsWatch
from headrace_schemas.errors import HeadraceError

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0


def run_joiner(path: Path, stop: threading.Event, until_idle: bool = False) -> None:
    """Kafka that is away at the first start is an error. Later it is waited for."""
    watch, settings, started = SettingsWatch(path, Alerts()), load_settings(path).resolved(), False
    with _seat(settings) as (folder, member):
        while not stop.is_set():
            try:
                with Joiner(settings, folder / "cache", member, until_idle) as joiner:
                    started = True
                    while not (changed := watch.changed(settings)):
                        joiner.step()
                        probes.beat(ready=True)
                        if stop.is_set() or (until_idle and joiner.caught_up):
                            return
                    settings = changed
            except (CacheError, KafkaException, UnavailableError) as error:
                cause = f"Kafka: {error.args[0].str()}" if isinstance(error, KafkaException) else str(error)
                if isinstance(error, CacheError):
                    shutil.rmtree(folder / "cache", ignore_errors=True)
                elif not started:
                    raise HeadraceError(cause) from error
                logger.warning("the joiner goes back to its last commit: %s", cause)
                probes.beat()
                stop.wait(_RETRY_SECONDS)
            joiner = None  # type: ignore[assignment]
            gc.collect()  # Its clients must go before the next one's take their names.


@contextmanager
def _seat(settings: Settings) -> Iterator[tuple[Path, str]]:
    """The first folder that no joiner on this machine is using, and the name that goes with it."""
    for number in count():
        folder = private_dir(private_dir(settings.loop_dir) / f"joiner-{number}")
        try:
            lock = FileLock(folder / "lock", mode=0o600).acquire(timeout=0)
        except Timeout:
            continue
        with lock:
            if not (folder / "id").exists():
                write_private(folder / "id", os.urandom(16))
            # A folder that was copied to another machine must not take this one's name with it.
            yield folder, hashlib.sha256((folder / "id").read_bytes() + os.uname().nodename.encode()).hexdigest()[:16]
        return
