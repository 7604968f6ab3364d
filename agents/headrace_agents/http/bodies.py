"""The JSON of requests and answers. The OpenAPI document is made from these types."""

from typing import Annotated, Any

from msgspec import Meta, Struct

MAX_BATCH = 1000

Id = Annotated[str | int, Meta(description="1 to 200 printable characters. A whole number stands for its digits.")]
Observation = Annotated[Any, Meta(extra_json_schema={"$ref": "#/components/schemas/Observation"})]
Action = Annotated[Any, Meta(extra_json_schema={"$ref": "#/components/schemas/Action"})]


class Decide(Struct, forbid_unknown_fields=True):
    """A retry with the same `id` counts once. Decisions that share an `episode_id` are one episode."""

    observation: Observation
    id: Id | None = None
    episode_id: Id | None = None
    mask: list[bool | int] | None = None


class DecideBatch(Struct, forbid_unknown_fields=True):
    decisions: Annotated[list[Decide], Meta(max_length=MAX_BATCH)]


class Decision(Struct):
    id: str
    action: Action
    probability: float | None
    version: int


class Decisions(Struct):
    decisions: list[Decision]


class Reward(Struct, forbid_unknown_fields=True):
    """A retry with the same `reward_id` counts once. Without one, each request counts."""

    decision_id: Id
    reward: float
    reward_id: Id | None = None
    sender: str | None = None


class RewardBatch(Struct, forbid_unknown_fields=True):
    rewards: Annotated[list[Reward], Meta(max_length=MAX_BATCH)]


class Applied(Struct, forbid_unknown_fields=True):
    decision_id: Id
    action: Action


class End(Struct, forbid_unknown_fields=True):
    episode_id: Id
    observation: Observation = None
    truncated: bool = False


class Accepted(Struct):
    accepted: int


class State(Struct):
    """Events that are not in Kafka yet are `waiting`."""

    version: int
    waiting: int
    lost: int


class Problem(Struct):
    error: str
    field: str | None = None
