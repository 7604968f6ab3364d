"""`headrace.toml` as a whole, and the sections that decide the weights."""

import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, ValidationInfo, field_validator, model_validator

from headrace_learner.join.timing import reach_back
from headrace_learner.kafka_settings import KafkaSettings
from headrace_learner.loop_settings import (
    AlertSettings,
    CheckpointSettings,
    EnvironmentSettings,
    ExplorationSettings,
    MetricSettings,
    RolloutSettings,
)
from headrace_learner.plugins import checked_name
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
        return checked_name(name, *(_ALGORITHM_DEFAULTS if info.field_name == "name" else ()))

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
        return checked_name(name)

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
    compile: bool = True
    """On a CPU, compile the updates in the background once they have taken 20 s. It needs `g++`."""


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
