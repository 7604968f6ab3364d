"""What a shard has made since its last commit."""

from collections import Counter

from msgspec.structs import replace

from headrace_schemas.decisions import Outcome, Piece, Unjoined

_MAX_TRACES = 128


class Output:
    def __init__(self, shard: int) -> None:
        self.shard = shard
        self.clear()

    def clear(self) -> None:
        self.alone: list[tuple[bytes, str]] = []
        """The rows of one-step decisions, each with its origin."""
        self.stitched: list[tuple[bytes, str]] = []
        self.traces: dict[str, None] = {}
        """Of the spans that sent what is here."""
        self.pieces: list[Piece] = []
        self.unjoined: list[Unjoined] = []
        self.counts: Counter[str] = Counter()
        self.longest_delay = 0

    @property
    def waiting(self) -> bool:
        """Whether there is anything to commit."""
        return bool(self.stitched or self.pieces or any(self.counts.values()))

    def link(self, trace: str) -> None:
        if trace and len(self.traces) < _MAX_TRACES:
            self.traces[trace] = None

    def refuse(self, record: Unjoined) -> None:
        self.unjoined.append(record)
        self.counts[record.kind] += 1

    def refuse_outcome(self, record: Unjoined, outcome: Outcome, agent: str) -> None:
        about = {"decision": outcome.decision[:200], "reward_id": outcome.id[:200], "reward": outcome.reward}
        self.refuse(replace(record, **about, sender=(outcome.sender or agent)[:200], time=outcome.time))
