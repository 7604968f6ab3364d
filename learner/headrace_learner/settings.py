"""Every key of `headrace.toml`, with its default and its meaning."""

import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, PositiveInt, ValidationInfo, field_validator, model_validator

from headrace_learner.join.timing import reach_back
from headrace_learner.plugins import NAME_PATTERN
from headrace_learner.section import Section
from headrace_learner.space_settings import SpacesSettings
from headrace_schemas.decisions import Rules
from headrace_schemas.errors import HeadraceError
from headrace_schemas.spaces import Spaces
from headrace_schemas.topics import Topics

# Where an algorithm's defaults differ from those below, which are DQN's.
_ALGORITHM_DEFAULTS: dict[str, dict[str, dict[str, Any]]] = {
    "dqn": {},
    "sac": {
        "algorithm": {"n_step": 3, "learning_rate": 2e-3, "target_rate": 0.02},
        "replay": {"priority_exponent": 0.0},
        "training": {"replay_ratio": 0.5},
    },
    "bandit": {
        "algorithm": {
            "learning_rate": 3e-3,
            "weight_decay": 1.0,
            "batch_size": 64,
            "hidden": (128,),
            "target_rate": 0.1,
        },
        "replay": {"priority_exponent": 0.0},
        "training": {"min_steps": 20, "replay_ratio": 2.0, "round_updates": 16},
        "exploration": {"start": 0.05},
    },
}
_PRETRAIN_UPDATES = 10_000


def redacted(text: str) -> str:
    """`text` without the user names and passwords of any URLs in it."""
    return re.sub(r"(?<=://)[^/\s]*@", "", text)


def _plugin_name(name: str | None, *built_in: str) -> str | None:
    if not (name is None or name in built_in or re.fullmatch(NAME_PATTERN, name)):
        raise ValueError(f"expected {''.join(f'{known}, ' for known in built_in)}module:object, got {name!r}")
    return name


class KafkaSettings(Section):
    bootstrap_servers: str = Field(default="localhost:9092", min_length=1)
    """Brokers to ask first, separated by commas."""
    partitions: int = Field(default=4, ge=1, le=10_000)
    """Partitions of the transitions topic, when the learner creates it."""
    retention_days: float = Field(default=30.0, gt=0, le=36_500)
    """How long new topics keep steps, rejections and the journal."""


class AlgorithmSettings(Section):
    name: str | None = Field(default=None, examples=["dqn"])
    """`dqn`, `sac`, `bandit` or `module:Class`. By default `dqn` for a discrete action, and `sac` for a box."""
    network: str | None = Field(default=None, examples=["my_networks:Encoder"])
    """Your own torch network, as `module:object`. It comes before the hidden layers."""
    closeness: float = Field(default=0.0, ge=0, le=1)
    """How closely the policy keeps to logged actions, from 0 (not at all) to 1 (it only imitates them)."""
    gamma: float = Field(default=0.99, ge=0, le=1)
    """The discount for each step."""
    n_step: int = Field(default=5, ge=1, le=100)
    """How many rewards are summed before an estimate takes over. 1 unless the strategy is `immediate`."""
    learning_rate: float = Field(default=1e-3, gt=0, le=1)
    """Adam's step size."""
    weight_decay: float = Field(default=0.0, ge=0, le=10)
    """Each update shrinks the weights by this times the learning rate."""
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
    options: dict[str, JsonValue] = {}  # noqa: RUF012 (pydantic copies it)
    """Settings of a plug-in algorithm's own."""

    @field_validator("name", "network")
    @classmethod
    def _names_code(cls, name: str | None, info: ValidationInfo) -> str | None:
        return _plugin_name(name, *(_ALGORITHM_DEFAULTS if info.field_name == "name" else ()))

    @model_validator(mode="after")
    def _options_have_a_reader(self) -> Self:
        if self.options and ":" not in (self.name or ""):
            raise ValueError("options are only for a plug-in algorithm")
        return self

    @property
    def uses_plugins(self) -> bool:
        return bool(self.network) or ":" in (self.name or "")


class RewardSettings(Section):
    function: str | None = Field(default=None, examples=["my_rewards:shape"])
    """Your own function from raw steps to named terms, as `module:object`. Training uses their scaled sum."""
    scales: dict[str, float] = {}  # noqa: RUF012 (pydantic copies it)
    """What each term is multiplied by; 1 if it is not named."""
    window_seconds: float | None = Field(default=None, ge=0.001, le=1e9, examples=[600])
    """How long a decision waits for its rewards. `decide` needs it."""
    combine: Literal["sum", "first", "max"] = "sum"
    """How a decision's rewards become one: `sum`, `first` or `max`."""
    default: float = Field(default=0.0, ge=-1e15, le=1e15)
    """The reward of a decision that gets none."""
    quiet_seconds: float | None = Field(default=None, ge=0.001, le=1e9, examples=[1800])
    """An episode with no decision this long ends as truncated. By default three windows, at most a day."""
    memory_seconds: float | None = Field(default=None, gt=0, le=1e10, examples=[3600])
    """How long an id is remembered, to know retries and late rewards. By default four windows, and at least an hour."""

    @field_validator("function")
    @classmethod
    def _names_code(cls, name: str | None) -> str | None:
        return _plugin_name(name)

    @model_validator(mode="after")
    def _has_terms(self) -> Self:
        if self.scales and not self.function:
            raise ValueError("scales needs a function, whose terms it names")
        if self.window_seconds and self.memory_seconds and self.memory_seconds < 2 * self.window_seconds:
            raise ValueError(f"memory_seconds must be at least two windows, {2 * self.window_seconds:g}")
        return self

    def rules(self) -> Rules:
        """As the joiner takes them."""
        if (window := self.window_seconds) is None:
            raise HeadraceError("rewards.window_seconds: required for decisions: how long each waits for its rewards")
        times = window, self.memory_seconds or max(4 * window, 3600), self.quiet_seconds or min(3 * window, 86_400)
        window, memory, quiet = (round(1000 * seconds) for seconds in times)
        return Rules(0, 0, window, memory, quiet, self.combine, self.default)


class ReplaySettings(Section):
    capacity: int = Field(default=1_000_000, ge=1, le=2**26)
    """How many of the newest steps are kept and drawn from."""
    memory_mb: float = Field(default=2048.0, ge=1)
    """The memory for steps, on the training device, and their buffers. Older steps rotate in from disk."""
    priority_exponent: float = Field(default=0.5, ge=0, le=1)
    """α: a step is drawn in proportion to its last error to this power. 0 draws uniformly."""
    importance_exponent: float = Field(default=1.0, ge=0, le=1)
    """β: how much of the bias from priorities is corrected. Below 1, actions with noisy rewards are misvalued."""


class TrainingSettings(Section):
    min_steps: int = Field(default=1000, ge=1)
    """Updates start once this many steps are stored."""
    replay_ratio: float = Field(default=0.25, ge=0, le=1000)
    """The most updates for each stored step. 0 only stores."""
    pretrain_updates: int = Field(default=0, ge=0)
    """Updates before the first version, however few the steps. With `algorithm.closeness`, 10,000 by default."""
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
        return _plugin_name(name)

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
    """The learner serves `/metrics` on this port."""
    prometheus_host: str = Field(default="127.0.0.1", min_length=1)
    """And on this address."""


class Recipe(Section):
    """The settings that decide the weights. The journal and each version carry them."""

    seed: int = Field(default=0, ge=0, lt=2**63)
    """Seeds the first weights and every draw from the store."""
    algorithm: AlgorithmSettings = AlgorithmSettings()
    replay: ReplaySettings = ReplaySettings()
    training: TrainingSettings = TrainingSettings()
    rewards: RewardSettings = RewardSettings()

    @property
    def plugins(self) -> set[str]:
        names = self.algorithm.name, self.algorithm.network, self.rewards.function
        return {name for name in names if name and ":" in name}

    def for_spaces(self, spaces: Spaces) -> Self:
        """With the algorithm named, and its defaults in every key that was not given."""
        usual = "dqn" if spaces.discrete else "sac"
        name = self.algorithm.name or usual
        if name in _ALGORITHM_DEFAULTS and (name == "sac") == spaces.discrete:
            hint = ", with algorithm.gamma = 0 for one-step decisions" if name == "bandit" else ""
            raise HeadraceError(f"algorithm.name: {name} cannot choose from {spaces.action}; use {usual}{hint}")
        defaults = _ALGORITHM_DEFAULTS.get(name, _ALGORITHM_DEFAULTS[usual])
        sections = [key for key in ("algorithm", "replay", "training", "exploration") if hasattr(self, key)]
        values = {key: dict(defaults.get(key, {})) for key in sections}
        if isinstance(self, Settings) and self.rollout.strategy != "immediate":
            # Steps come from a version that may be long out of date, and a longer return would learn its habits.
            values["algorithm"]["n_step"] = 1
        if self.algorithm.closeness:
            # Priorities would make rare actions look common to the network that imitates the logs.
            values["replay"]["priority_exponent"], values["training"]["pretrain_updates"] = 0.0, _PRETRAIN_UPDATES
            if name == "sac":  # A copy of a rule has to be exact, which takes less noise.
                values["algorithm"]["batch_size"] = 256
        for key, section in values.items():
            section |= getattr(self, key).model_dump(exclude_unset=True)
        values["algorithm"] |= {"name": name} | ({"gamma": 0.0, "n_step": 1} if name == "bandit" else {})
        return self.model_copy(update={key: getattr(self, key).model_copy(update=values[key]) for key in values})


# The keys that shape the weights. A checkpoint cannot be resumed with other values.
SHAPE_KEYS = ("algorithm.name", "algorithm.network", "algorithm.hidden", "algorithm.layer_norm", "algorithm.dueling")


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
    alerts: AlertSettings = AlertSettings()
    metrics: MetricSettings = MetricSettings()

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
        quick = {"interval_seconds": 0.1, "quiet_seconds": 60.0, "canary_episodes": 400}
        return given | {"exploration": start | exploration, "rollout": quick | rollout}

    @model_validator(mode="after")
    def _joins_can_be_rebuilt(self) -> Self:
        if (
            self.rewards.window_seconds
            and (days := reach_back(self.rewards.rules()) / 86.4e6) > self.kafka.retention_days
        ):
            raise ValueError(f"kafka.retention_days: expected at least {math.ceil(days)} for the times under [rewards]")
        return self

    def resolved(self) -> Self:
        """As the learner uses them. For a simulator, this makes the environment."""
        return self.for_spaces(self.spaces.resolve())

    @property
    def topics(self) -> Topics:
        return Topics(self.name)

    @property
    def loop_dir(self) -> Path:
        return self.data_dir / self.name

    @property
    def recipe(self) -> Recipe:
        return Recipe(**{key: getattr(self, key) for key in Recipe.model_fields})
