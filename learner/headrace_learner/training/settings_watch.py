"""Notices edits to the settings file, and says which can be applied to a running loop."""

import time
from pathlib import Path

from headrace_learner.alerts import Alerts
from headrace_learner.settings import SHAPE_KEYS, Settings
from headrace_learner.settings_file import SettingsError, differences, load_settings
from headrace_schemas.errors import HeadraceError

_LOOK_SECONDS = 0.5
_FIXED_KEYS = ("name", "data_dir", "spaces", "kafka", "metrics", *SHAPE_KEYS)


class SettingsWatch:
    def __init__(self, path: Path, alerts: Alerts) -> None:
        self._path, self._alerts = path, alerts
        self._judged = self._last_seen = self._read()
        self._look_at = 0.0

    def changed(self, current: Settings) -> Settings | None:
        """New settings to restart with. A file that cannot be used raises an alert instead."""
        if time.monotonic() < self._look_at:
            return None
        self._look_at = time.monotonic() + _LOOK_SECONDS
        previous, self._last_seen = self._last_seen, self._read()
        # A half-written file can be valid, so the same bytes must be seen twice.
        if self._last_seen != previous or self._last_seen == self._judged:
            return None
        self._judged = self._last_seen
        try:
            settings = load_settings(self._path).resolved()
            changes = differences(current, settings)
            if fixed := [text for key, text in changes.items() if key.startswith(_FIXED_KEYS)]:
                raise SettingsError(f"these cannot change in a running loop: {'; '.join(fixed)}")
        except HeadraceError as error:
            self.refuse(str(error))
            return None
        self._alerts.clear("settings")
        return settings if changes else None

    def refuse(self, reason: str) -> None:
        self._alerts.set("settings", f"the edited settings are refused, and the old ones stay: {reason}")

    def _read(self) -> bytes | None:
        try:
            return self._path.read_bytes()
        except OSError:
            return None
