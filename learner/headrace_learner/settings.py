"""Every key of `headrace.toml`, with its default and its meaning."""

import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationInfo, field_validator, model_validator

from headrace_schemas.spaces import MAX_ACTIONS, MAX_OBSERVATION_VALUES, Spaces
from headrace_schemas.topics import Topics

BACKSLASH_HINT = "write a path with backslashes in 'single quotes', or with forward slashes"


def redacted(text: str) -> str:
    """`text` without the user names and passwords of any URLs in it."""
    return re.sub(r"(?<=://)[^/\s]*@", "", text)


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _no_silent_misreads(cls, given: Any, info: ValidationInfo) -> Any:
        """Strict mode would refuse the environment's strings too, so what lax mode gets wrong is refused here."""
        for value in given if isinstance(given, list) else [given]:
            if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation is not bool:
                raise ValueError(f"is not a switch, but got {str(value).lower()}")
            if isinstance(value, str) and any(character < " " for character in value):
                raise ValueError(f"got a control character in {value!r}; {BACKSLASH_HINT}")
        return given


class KafkaSettings(Section):
    bootstrap_servers: str = Field(default="localhost:9092", min_length=1)
    """Brokers to ask first, separated by commas."""
    partitions: int = Field(default=4, ge=1, le=10_000)
    """Partitions of the transitions topic, when the learner creates it."""
    retention_days: float = Field(default=30.0, gt=0, le=36_500)
    """How long new topics keep steps, rejections and the journal."""


class BoxSettings(Section):
    type: Literal["box"]
    shape: tuple[PositiveInt, ...]

    @field_validator("shape")
    @classmethod
    def _fits_a_message(cls, shape: tuple[int, ...]) -> tuple[int, ...]:
        if math.prod(shape) > MAX_OBSERVATION_VALUES:
            raise ValueError(f"expected at most {MAX_OBSERVATION_VALUES:,} values, got {list(shape)}")
        return shape


class DiscreteSettings(Section):
    type: Literal["discrete"]
    n: int = Field(ge=2, le=MAX_ACTIONS)


class SpacesSettings(Section):
    env: str | None = Field(default=None, examples=["CartPole-v1"])
    """A Gymnasium id. It stands for `observation` and `action`, and marks the loop as a simulation."""
    observation: BoxSettings | None = Field(default=None, examples=[{"type": "box", "shape": [4]}])
    """What the policy sees."""
    action: DiscreteSettings | None = Field(default=None, examples=[{"type": "discrete", "n": 2}])
    """What the policy chooses from."""

    @field_validator("observation", "action", mode="before")
    @classmethod
    def _supported_type(cls, given: Any, info: ValidationInfo) -> Any:
        supported = "box" if info.field_name == "observation" else "discrete"
        if isinstance(given, dict) and given.get("type", supported) != supported:
            raise ValueError(f"type {given['type']!r} is not supported; this release takes {supported!r}")
        return given

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        given = (self.env is not None, self.observation is not None, self.action is not None)
        if given not in ((True, False, False), (False, True, True)):
            raise ValueError("give either env, or both observation and action")
        return self

    def resolve(self) -> Spaces:
        if self.observation and self.action:
            return Spaces.of(self.observation.shape, self.action.n)
        from headrace_agents.environments import spaces_of  # Gymnasium is slow to import.

        return spaces_of(str(self.env))


class AlgorithmSettings(Section):
    name: Literal["dqn"] = "dqn"
    """The algorithm."""
    gamma: float = Field(default=0.99, ge=0, le=1)
    """The discount for each step."""
    n_step: int = Field(default=5, ge=1, le=100)
    """How many rewards are summed before the target network's estimate takes over."""
    learning_rate: float = Field(default=2e-3, gt=0, le=1)
    """Adam's step size."""
    batch_size: int = Field(default=128, ge=1, le=65_536)
    """Steps drawn for each update."""
    hidden: tuple[Annotated[int, Field(ge=1, le=16_384)], ...] = (64, 64)
    """The width of each hidden layer."""
    layer_norm: bool = True
    """Normalise each hidden layer, which keeps Q values from running away."""
    double: bool = True
    """The online network picks the next action, and the target network values it."""
    dueling: bool = True
    """Learn a state's value and each action's advantage apart."""
    target_rate: float = Field(default=0.03, gt=0, le=1)
    """The share of the way that the target network moves to the online one, for each update."""


class ReplaySettings(Section):
    capacity: int = Field(default=1_000_000, ge=1, le=2**26)
    """How many of the newest steps are kept and drawn from."""
    memory_mb: float = Field(default=2048.0, ge=1)
    """The memory for steps, on the training device, and their buffers. Older steps rotate in from disk."""
    priority_exponent: float = Field(default=0.5, ge=0, le=1)
    """α: a step is drawn in proportion to its last error to this power. 0 draws uniformly."""
    importance_exponent: float = Field(default=0.5, ge=0, le=1)
    """β: how much of the bias from priorities is corrected."""


class TrainingSettings(Section):
    min_steps: int = Field(default=1000, ge=1)
    """Updates start once this many steps are stored."""
    replay_ratio: float = Field(default=0.25, ge=0, le=1000)
    """The most updates for each stored step. 0 only stores."""
    round_updates: int = Field(default=32, ge=1, le=1024)
    """The most updates in one round."""
    device: str = Field(default="auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    """`auto` takes a CUDA GPU if there is one. Or `cpu`, `cuda`, `cuda:1`."""
    gpu_memory_mb: float | None = Field(default=None, gt=0, examples=[8192])
    """A cap on what torch may allocate on the GPU."""
    threads: int = Field(default=1, ge=1, le=1024)
    """CPU threads for torch. More than one helps only wide networks."""


class ExplorationSettings(Section):
    schedule: Literal["linear", "exponential", "constant"] = "linear"
    """`linear`, `exponential`, or `constant`, which stays at `start`."""
    start: float = Field(default=0.1, ge=0, le=1)
    """ε with no steps stored. With `spaces.env`, a schedule that decays starts at 1.0 by default."""
    end: float = Field(default=0.05, ge=0, le=1)
    """ε from `steps` on. By default never above `start`."""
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
    strategy: Literal["immediate"] = "immediate"
    """`immediate` makes every version live as it is published."""
    interval_seconds: float = Field(default=10.0, ge=0)
    """The least time between versions. With `spaces.env` the default is 0.1."""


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


class Recipe(Section):
    """The settings that decide the weights. The journal and each version carry them."""

    seed: int = Field(default=0, ge=0, lt=2**63)
    """Seeds the first weights and every draw from the store."""
    algorithm: AlgorithmSettings = AlgorithmSettings()
    replay: ReplaySettings = ReplaySettings()
    training: TrainingSettings = TrainingSettings()


# The keys that shape the weights. A checkpoint cannot be resumed with other values.
SHAPE_KEYS = ("algorithm.name", "algorithm.hidden", "algorithm.layer_norm", "algorithm.dueling")


class Settings(Recipe):
    name: str
    """Prefixes the topics."""
    data_dir: Path = Path("data")
    """Holds the store and checkpoints, in a folder named after the loop. Relative to the settings file."""
    kafka: KafkaSettings = KafkaSettings()
    spaces: SpacesSettings
    exploration: ExplorationSettings = ExplorationSettings()
    rollout: RolloutSettings = RolloutSettings()
    checkpoints: CheckpointSettings = CheckpointSettings()
    environments: EnvironmentSettings = EnvironmentSettings()

    @field_validator("name")
    @classmethod
    def _names_topics(cls, name: str) -> str:
        return Topics(name).name

    @model_validator(mode="before")
    @classmethod
    def _simulator_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Random actions and a stream of versions are free in a simulator, and costly anywhere else."""
        spaces, exploration, rollout = (given.get(key, {}) for key in ("spaces", "exploration", "rollout"))
        if not all(isinstance(section, dict) for section in (spaces, exploration, rollout)):
            return given
        if "env" not in spaces:
            return given
        start = {} if exploration.get("schedule") == "constant" else {"start": 1.0}
        return given | {"exploration": start | exploration, "rollout": {"interval_seconds": 0.1} | rollout}

    @property
    def topics(self) -> Topics:
        return Topics(self.name)

    @property
    def loop_dir(self) -> Path:
        return self.data_dir / self.name

    @property
    def recipe(self) -> Recipe:
        return Recipe(**{key: getattr(self, key) for key in Recipe.model_fields})
