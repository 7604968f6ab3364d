"""The topics that a loop needs, and how one that an administrator made can fall short."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from headrace_schemas.decisions import SHARDS
from headrace_schemas.topics import Topics
from headrace_schemas.transitions import MAX_MESSAGE_BYTES

MOST_REPLICAS = 3
_DAY_MS, _HOUR_MS = 86_400_000, "3600000"


class TopicPlan(NamedTuple):
    name: str
    partitions: int
    replicas: int
    settings: dict[str, str]
    records: list[str]
    """Those that Headrace writes to it."""
    may_grow: bool
    """Whether any number of partitions will do."""


class Misfit(NamedTuple):
    topic: str
    problem: str
    remedy: str
    fatal: bool
    """Otherwise the loop works, but keeps less or is less safe than its settings ask."""

    def __str__(self) -> str:
        return f"{self.topic} has {self.problem}: {self.remedy}"


def plan_topics(
    topics: Topics, partitions: int, retention_days: float, joining: bool, replicas: int
) -> list[TopicPlan]:
    timed = {"cleanup.policy": "delete", "retention.ms": str(round(retention_days * _DAY_MS))}
    hourly = {"cleanup.policy": "delete", "retention.ms": _HOUR_MS, "segment.ms": _HOUR_MS}
    kept = {"cleanup.policy": "compact", "retention.ms": "-1"}
    # Compaction skips the active segment, so topics where only the newest record matters roll early.
    newest = kept | {"segment.bytes": str(2**20)}
    wanted = {
        topics.transitions: (partitions, timed, "TransitionBatch"),
        topics.rejected: (1, timed, "Rejection"),
        topics.journal: (1, timed, "JournalBranch JournalRound JournalVersion"),
        topics.returns: (1, timed, "ReturnSummary"),
        topics.agents: (1, hourly, "AgentReport"),
        # Pruned versions leave the disk once their segment has rolled.
        topics.policies: (1, kept | {"segment.bytes": str(64 * 2**20), "segment.ms": _HOUR_MS}, "PolicyVersion"),
        topics.control: (1, newest, "Control"),
        topics.guard: (1, newest, "GuardState"),
        topics.history: (1, {"cleanup.policy": "delete", "retention.ms": "-1"}, "Change"),
        topics.rollout: (1, newest, "Rollout"),
        topics.status: (1, newest, "Status"),
    }
    if joining:
        wanted[topics.decisions] = SHARDS, timed, "Events Forwarded Tick"
        wanted |= {topics.unjoined: (1, timed, "Unjoined"), topics.joins: (1, newest, "JoinProgress")}
    always = {
        # The broker's clock stamps records, so an agent with a wrong one cannot get its steps expired early.
        "message.timestamp.type": "LogAppendTime",
        "retention.bytes": "-1",
        "max.message.bytes": str(MAX_MESSAGE_BYTES),
        # With two replicas, asking for both would stop every write while one broker restarts.
        "min.insync.replicas": "2" if replicas >= MOST_REPLICAS else "1",
    }
    return [
        TopicPlan(name, count, replicas, settings | always, records.split(), name == topics.transitions)
        for name, (count, settings, records) in wanted.items()
    ]


def misfits(plan: TopicPlan, partitions: int, replicas: int, settings: Mapping[str, str | None]) -> Iterator[Misfit]:
    """A setting that the cluster does not show is taken to be right."""
    wanted = plan.settings | {"unclean.leader.election.enable": "false"}
    actual = wanted | {key: value for key, value in settings.items() if value is not None}

    def wrong(key: str, fatal: bool, more: str = "") -> Misfit:
        return Misfit(plan.name, f"{key}={actual[key]}", f"set it to {wanted[key]}{more}", fatal)

    def falls_short(key: str) -> bool:
        """Below 0 stands for no limit."""
        has, needs = int(actual[key]), int(wanted[key])
        return has >= 0 and (needs < 0 or has < needs)

    if partitions != plan.partitions and not plan.may_grow:
        count = f"{partitions} partition{'s' * (partitions != 1)}"
        yield Misfit(plan.name, count, f"create it again with {plan.partitions}", True)
    yield from (wrong(key, True) for key in ("cleanup.policy", "message.timestamp.type") if actual[key] != wanted[key])
    if falls_short("max.message.bytes"):
        yield wrong("max.message.bytes", True, " or more")
    if int(actual["min.insync.replicas"]) > replicas:
        problem = f"min.insync.replicas={actual['min.insync.replicas']}"
        yield Misfit(plan.name, problem, f"set it to no more than its replicas, {replicas}", True)
    if wanted["cleanup.policy"] == "delete":
        limits = filter(falls_short, ("retention.ms", "retention.bytes"))
        yield from (wrong(key, False, ", or records go sooner than the loop expects") for key in limits)
    risk = ", or a broker's failure can lose records"
    if replicas < plan.replicas:
        yield Misfit(plan.name, f"a replication factor of {replicas}", f"raise it to {plan.replicas}{risk}", False)
    elif falls_short("min.insync.replicas"):
        yield wrong("min.insync.replicas", False, risk)
    if actual["unclean.leader.election.enable"] != "false":
        yield wrong("unclean.leader.election.enable", False, risk)
