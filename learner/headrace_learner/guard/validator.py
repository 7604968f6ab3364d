"""Runs one validation in a child process, so that neither a slow environment nor a crash can hold up training."""

import os
import sys
import tempfile
import time
from pathlib import Path

import msgspec

from headrace_infra.processes import Child
from headrace_learner.settings import Settings
from headrace_learner.validation.report import KAFKA_VARIABLE, Job, Report
from headrace_schemas.records import VersionRef


class Validator:
    def __init__(self, settings: Settings, candidate: VersionRef, live: VersionRef) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="headrace-validation-")
        self._path, self._seconds = Path(self._folder.name, "job.json"), settings.rollout.validation_seconds
        # The settings in force, since their file may hold an edit that the learner has refused.
        in_force = settings.model_dump_json(exclude={"checkpoints", "kafka"})
        self._path.write_bytes(msgspec.json.encode(Job(in_force, candidate, live, sys.path)))
        command = [sys.executable, "-m", "headrace_learner.validation", str(self._path)]
        environment = os.environ | {KAFKA_VARIABLE: settings.kafka.revealed()}
        self._child = Child(command, self._path.with_name("log"), environment)
        self._deadline = time.monotonic() + self._seconds

    def result(self) -> Report | str | None:
        """The report, or why there will be none. None while it runs."""
        if self._child.running:
            late = time.monotonic() > self._deadline
            return f"it took more than rollout.validation_seconds, {self._seconds:g}" if late else None
        if code := self._child.process.returncode:
            return self._child.last_lines(1)[:500] or f"it exited with {code}"
        return msgspec.json.decode(self._path.read_bytes(), type=Report)

    def close(self) -> None:
        self._child.stop(0)
        self._folder.cleanup()
