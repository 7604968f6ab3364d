"""What a validation is given, and what it finds."""

from typing import Literal

from msgspec import Struct

from headrace_schemas.records import VersionRef

KAFKA_VARIABLE = "HEADRACE_VALIDATION_KAFKA"
"""Gives the child the settings under [kafka], whose secrets must not be written to the job's file."""


class Job(Struct):
    settings: str
    candidate: VersionRef
    live: VersionRef
    module_path: list[str]


class Finding(Struct, frozen=True):
    """An estimate has a 95% interval. One of a difference is the version's, less that of what it is compared with."""

    check: str
    result: Literal["passed", "failed", "advisory", "cannot tell"]
    detail: str
    estimate: float | None = None
    low: float | None = None
    high: float | None = None
    effective_samples: float | None = None


class Report(Struct, frozen=True):
    version: int
    live: int
    steps: int
    """How many logged steps it was judged on. It had trained on none of them."""
    findings: list[Finding]

    @property
    def passed(self) -> bool:
        return all(finding.result != "failed" for finding in self.findings)

    @property
    def surely_better(self) -> bool:
        """In the environment, than what it was compared with."""
        lows = [finding.low or 0 for finding in self.findings if finding.check == "episodes difference"]
        return self.passed and max(lows, default=0) > 0

    @property
    def summary(self) -> str:
        failed = [
            f"{one.check}: {'' if one.estimate is None else f'{one.estimate:.4g}, '}{one.detail}"
            for one in self.findings
            if one.result == "failed"
        ]
        return "; ".join(failed) or "it passed validation"
