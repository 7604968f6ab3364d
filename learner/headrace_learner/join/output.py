"""What a shard has made since its last commit."""

from collections import Counter, defaultdict

from msgspec.structs import replace

from headrace_schemas.decisions import Outcome, Piece, Unjoined


class Output:
    def __init__(self, shard: int) -> None:
        self.shard = shard
        self.clear()

    def clear(self) -> None:
        self.alone: dict[str, list[bytes]] = defaultdict(list)
        """The rows of one-step decisions, by agent."""
        self.stitched: list[bytes] = []
        self.pieces: list[Piece] = []
        self.unjoined: list[Unjoined] = []
        self.counts: Counter[str] = Counter()
        self.longest_delay = 0

    @property
    def waiting(self) -> bool:
        """Whether there is anything to commit."""
        return bool(self.stitched or self.pieces or any(self.counts.values()))

    def refuse(self, record: Unjoined) -> None:
        self.unjoined.append(record)
        self.counts[record.kind] += 1

    def refuse_outcome(self, record: Unjoined, outcome: Outcome, agent: str) -> None:
        about = {"decision": outcome.decision[:200], "reward_id": outcome.id[:200], "reward": outcome.reward}
        self.refuse(replace(record, **about, sender=(outcome.sender or agent)[:200], time=outcome.time))
