"""What the joiners have committed: for a new owner of a shard, and for operators."""

import logging
import math
import time
from collections import Counter

from msgspec.structs import replace

from headrace_infra.kafka import Cluster
from headrace_infra.reading import PartitionReader, decode_or_skip
from headrace_schemas.decisions import SHARDS, JoinProgress, Place, ShardProgress
from headrace_schemas.records import now_micros
from headrace_schemas.topics import Topics

logger = logging.getLogger(__name__)

# Longer than a dead joiner's transaction can stay open.
_HIDDEN_SECONDS = 45
_ALARMING_SHARE, _ALARMING_COUNT = 0.05, 3
_SILENT_SECONDS = 60
_SHOWN = ("decisions", "transitions", "defaulted", "quiet", "rewards", "late", "unmatched", "duplicates")


class Progress:
    """The newest commit of each shard of one decisions topic."""

    def __init__(self) -> None:
        self.topic_id: str | None = None
        self.shards: dict[int, ShardProgress] = {}
        self._committed_at: dict[int, int] = {}

    @classmethod
    def read(cls, cluster: Cluster, topics: Topics) -> "Progress":
        progress = cls()
        with PartitionReader(cluster, topics.joins) as reader:
            for message in reader.read():
                if record := decode_or_skip(message, JoinProgress):
                    progress.add(record)
        return progress

    def add(self, record: JoinProgress) -> None:
        if record.topic_id != self.topic_id:
            self.topic_id, self.shards = record.topic_id, {}
        for shard in record.shards:
            self.shards[shard.shard], self._committed_at[shard.shard] = shard, record.created_at

    @property
    def counts(self) -> dict[str, int]:
        counts = sum((Counter(shard.counts) for shard in self.shards.values()), Counter[str]())
        rare = {name: counts[name] for name in ("unordered", "stray", "malformed", "missed") if counts[name]}
        return {name: counts[name] for name in _SHOWN} | {"open": counts["decisions"] - counts["closed"]} | rare

    def alerts(self, watching_since: int) -> dict[str, str | None]:
        """By key; None where all is well. `watching_since` is when a joiner could first have been expected."""
        recent = [part for shard in self.shards.values() for part in shard.recent]
        rewards, late, unmatched = (
            sum(getattr(part, name) for part in recent) for name in ("rewards", "late", "unmatched")
        )
        alerts: dict[str, str | None] = dict.fromkeys(("late", "unmatched", "malformed", "missed", "silent"))
        if late + unmatched >= max(_ALARMING_COUNT, _ALARMING_SHARE * rewards):
            rules = next(iter(self.shards.values())).rules[-1]
            if late:
                alerts["late"] = (
                    f"{_share(late, rewards)} of recent rewards came after the window of {rules.window / 1000:g} s, "
                    f"and are not trained on. rewards.window_seconds = "
                    f"{_rounded_up(max(part.longest_delay for part in recent) / 1000):g} would have caught them."
                )
            if unmatched:
                alerts["unmatched"] = (
                    f"{_share(unmatched, rewards)} of recent rewards match no decision. Their ids are wrong, or they "
                    f"need a window above rewards.memory_seconds ({rules.memory / 1000:g}). See `headrace rewards`."
                )
        if any(part.malformed for part in recent):
            alerts["malformed"] = "some recent decisions or rewards do not fit this loop. See `headrace rewards`."
        if missed := self.counts.get("missed"):
            alerts["missed"] = (
                f"Kafka deleted {missed} offsets of decisions before they were joined; raise retention.ms"
            )
        oldest = min(max(self._committed_at.get(shard, 0), watching_since) for shard in range(SHARDS))
        if now_micros() - oldest > _SILENT_SECONDS * 10**6:
            alerts["silent"] = f"no joiner has reported on some decisions for {_SILENT_SECONDS} s; is one running?"
        return alerts


def committed_progress(
    cluster: Cluster, topics: Topics, topic_id: str, places: dict[int, Place]
) -> list[ShardProgress]:
    """Each shard's record from no earlier than its place. Another joiner's open transaction can hide it for a while."""
    deadline = time.monotonic() + _HIDDEN_SECONDS
    while True:
        progress = Progress.read(cluster, topics)
        known = progress.shards if progress.topic_id == topic_id else {}
        found = [known.get(shard, ShardProgress(shard)) for shard in places]
        if all(entry.place >= places[entry.shard] for entry in found):
            return found
        if time.monotonic() > deadline:
            logger.error("%s has lost commits, so joining goes on from the group's offsets", topics.joins)
            return [replace(entry, place=max(entry.place, places[entry.shard])) for entry in found]
        time.sleep(0.1)


def _share(count: int, rewards: int) -> str:
    """In steps of 5%, so that an alert is not logged anew with each reward."""
    return f"about {max(5, min(100, round(20 * count / max(count, rewards)) * 5))}%"


def _rounded_up(seconds: float) -> float:
    """To two digits."""
    unit = 10.0 ** (math.floor(math.log10(seconds)) - 1)
    return round(math.ceil(seconds / unit) * unit, 6)
