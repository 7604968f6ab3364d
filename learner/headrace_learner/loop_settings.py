"""The sections of `headrace.toml` that say how a loop runs. None of them decides the weights."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from headrace_learner.plugins import checked_name
from headrace_learner.section import Section


class ExplorationSettings(Section):
    schedule: Literal["linear", "exponential", "constant"] = "linear"
    """`linear`, `exponential`, or `constant`, which stays at `start`."""
    start: float = Field(default=0.1, ge=0, le=1)
    """The level with no steps stored: ε, or for a box the noise's share of the range. 1.0 with `spaces.env`."""
    end: float = Field(default=0.05, ge=0, le=1)
    """The level from `steps` on. By default never above `start`."""
    steps: int = Field(default=10_000, ge=1)
    """How many stored steps it takes to get from `start` to `end`."""

    @model_validator(mode="after")
    def _decays(self) -> Self:
        if self.schedule == "constant":
            return self
        if self.end > self.start and "end" in self.model_fields_set:
            raise ValueError(f"end ({self.end}) is above start ({self.start})")
        if self.schedule == "exponential" and min(self.start, self.end) == 0:
            raise ValueError("an exponential schedule never reaches 0: set start and end above it")
        return self

    def level(self, stored: int) -> float:
        if self.schedule == "constant":
            return self.start
        end, progress = min(self.start, self.end), min(stored / self.steps, 1.0)
        if self.schedule == "linear":
            return self.start * (1 - progress) + end * progress
        return float(self.start ** (1 - progress) * end**progress)


class RolloutSettings(Section):
    strategy: Literal["guarded", "immediate", "manual"] = "guarded"
    """`guarded` validates and canaries each version, `immediate` makes it live at once, and `manual` never does."""
    interval_seconds: float = Field(default=10.0, ge=0)
    """The least time between versions. With `spaces.env` the default is 0.1."""
    keep_versions: int = Field(default=200, ge=1, le=100_000)
    """How many of the newest versions are kept, and as many that have been live. Labelled ones always are."""
    baseline: str | None = Field(default=None, examples=["my_rules:price"])
    """The rule in use today, as `module:object`, for `headrace serve` and `headrace agent`."""
    baseline_exploration: float = Field(default=0.05, ge=0, le=1)
    """The most exploration while that rule is live."""
    validation_env: str | None = Field(default=None, examples=["CartPole-v1"])
    """A Gymnasium id in which candidates are tried first. By default, `spaces.env`."""
    validation_steps: int = Field(default=500, ge=0)
    """How many steps that it has not trained on a candidate waits for, to be validated on."""
    validation_seconds: float = Field(default=600.0, gt=0)
    """How long a validation may take."""
    canary_share: float = Field(default=0.05, gt=0, le=0.5)
    """The share of episodes that a candidate starts with."""
    canary_episodes: int = Field(default=2000, ge=1, le=10**12)
    """After this many episodes of the fleet, and each time they double, a canary ends unless its candidate leads."""
    canary_max_episodes: int = Field(default=500_000, ge=1, le=10**12)
    """After this many, it ends even so."""
    segment_steps: int = Field(default=1000, ge=1, le=10**12)
    """A longer episode counts as segments of this many steps, and each draws its version afresh."""
    segment_seconds: float = Field(default=3600.0, ge=0.001, le=1e9)
    """The same for episodes of decisions, whose segments go by the clock."""
    quiet_seconds: float = Field(default=600.0, gt=0, le=1e9)
    """An episode with no step this long counts in a canary with what it has earned. With `spaces.env`, 60."""

    @field_validator("baseline")
    @classmethod
    def _names_code(cls, name: str | None) -> str | None:
        return checked_name(name)

    @property
    def segment_micros(self) -> int:
        return round(self.segment_seconds * 10**6)


class CheckpointSettings(Section):
    interval_seconds: float = Field(default=60.0, gt=0)
    """Time between checkpoints, while training moves. One is also taken at a clean stop."""
    interval_episodes: PositiveInt | None = Field(default=None, examples=[1000])
    """Also take one whenever this many more episodes have ended."""
    mirrors: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """More places for checkpoints, besides `data_dir`: folders, or fsspec URLs such as `s3://bucket/path`."""
    keep_last: int = Field(default=3, ge=1)
    """How many of the newest checkpoints are kept."""
    keep_hourly: int = Field(default=24, ge=0)
    """For how many hours one checkpoint each is kept."""
    keep_daily: int = Field(default=7, ge=0)
    """For how many days one checkpoint each is kept."""
    keep_weekly: int = Field(default=4, ge=0)
    """For how many weeks one checkpoint each is kept."""


class EnvironmentSettings(Section):
    count: int = Field(default=1, ge=1, le=4096)
    """How many environments one `headrace agent` steps together."""
    timeout_seconds: float = Field(default=30.0, gt=0)
    """How long a call to them may take before they are replaced."""
    alert_after: int = Field(default=3, ge=1)
    """Failures in a row at which the log's warnings become errors."""


class AlertSettings(Section):
    no_data_seconds: float = Field(default=600.0, gt=0, le=1e9)
    """How long no step may come."""
    lag_seconds: float = Field(default=60.0, gt=0, le=1e9)
    """How far behind Kafka the learner may be while its lag still grows."""
    exploration_seconds: float = Field(default=3600.0, gt=0, le=1e9)
    """How long agents' exploration may stand still above its end."""
    rejected_share: float = Field(default=0.01, ge=0, le=1)
    """The share of the last ten minutes' steps that may be rejected."""


class MetricSettings(Section):
    prometheus_port: int | None = Field(default=None, ge=1, le=65_535, examples=[9464])
    """The learner serves `/metrics`, `/health` and `/ready` on this port."""
    prometheus_host: str = Field(default="127.0.0.1", min_length=1)
    """And on this address."""
    stuck_seconds: float = Field(default=120.0, ge=2)
    """How long a learner, joiner or agent may make no progress before its `/health` fails."""
