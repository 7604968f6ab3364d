"""Conditions that need an operator. Each is logged when it starts, and shown in the status while it lasts."""

import logging
import math
import time

logger = logging.getLogger(__name__)

_EVENT_SECONDS = 24 * 3600


class Alerts:
    """Safe to use from any thread."""

    def __init__(self) -> None:
        self._active: dict[str, tuple[str, float]] = {}
        self.others: dict[str, str] = {}
        """Those of other ranks, which log their own."""

    def set(self, key: str, message: str) -> None:
        """A condition, which lasts until it is cleared."""
        if self._active.get(key, ("",))[0] != message:
            logger.error("%s", message)
        self._active[key] = message, math.inf

    def event(self, key: str, message: str) -> None:
        """Something that happened once. It stays in view for a day."""
        logger.error("%s", message)
        self._active[key] = message, time.monotonic() + _EVENT_SECONDS

    def clear(self, key: str) -> None:
        if ended := self._active.pop(key, None):
            logger.info("resolved: %s", ended[0])

    def forget(self, prefix: str) -> None:
        """Drop conditions that no longer apply, without calling them resolved."""
        for key in [key for key in list(self._active) if key.startswith(prefix)]:
            self._active.pop(key, None)

    def set_if(self, key: str, message: object) -> None:
        """Anything false clears it."""
        self.set(key, str(message)) if message else self.clear(key)

    @property
    def active(self) -> dict[str, str]:
        now = time.monotonic()
        return {key: message for key, (message, until) in list(self._active.items()) if until > now} | self.others

    @property
    def keys(self) -> list[str]:
        return list(self.active)

    @property
    def messages(self) -> tuple[str, ...]:
        return tuple(self.active.values())
