"""What an agent acts on, and its copy on local disk for a start with Kafka away."""

import logging
import time
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from headrace_agents.policy import Policy
from headrace_infra.folders import write_private
from headrace_infra.policies import Model
from headrace_schemas.errors import HeadraceError
from headrace_schemas.records import Manifest
from headrace_schemas.stored import StoredFormat

logger = logging.getLogger(__name__)

_SAVE_SECONDS = 5.0


class Serving(NamedTuple):
    """Replaced whole, so that one read gives a policy and an exploration level that belong together."""

    policy: Policy
    rollout: int
    exploration: float


class _Cached(Struct, frozen=True):
    manifest: Manifest
    onnx: bytes
    rollout: int
    exploration: float


_FORMAT = StoredFormat("policy-cache", 1, _Cached)


class PolicyCache:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._saved: Serving | None = None
        self._due_at = 0.0

    def load(self) -> Serving | None:
        try:
            cached = _FORMAT.decode(self._path.read_bytes(), self._path)
            self._saved = Serving(Policy(Model(cached.manifest, cached.onnx)), cached.rollout, cached.exploration)
        except FileNotFoundError:
            return None
        except (HeadraceError, OSError) as error:
            logger.error("cannot use the cached policy: %s", error)
            return None
        return self._saved

    def save(self, serving: Serving, now: bool = False) -> None:
        """Writes at most every few seconds, so call it again while nothing changes."""
        if serving is self._saved or (time.monotonic() < self._due_at and not now):
            return
        self._saved, self._due_at = serving, time.monotonic() + _SAVE_SECONDS
        try:
            cached = _Cached(*serving.policy.model, serving.rollout, serving.exploration)
            write_private(self._path, _FORMAT.encode(cached))
        except OSError as error:
            logger.error("cannot cache version %d: %s", serving.policy.version, error)
