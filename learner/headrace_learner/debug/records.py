"""The loop's other topics, as plain values."""

from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

import msgspec

from headrace_infra.kafka import Cluster
from headrace_infra.reading import decode_or_skip, offset_of
from headrace_infra.scanning import Place, scan, spans_of
from headrace_schemas.control import Change
from headrace_schemas.decisions import Events, Forwarded, Tick, Unjoined
from headrace_schemas.errors import HeadraceError
from headrace_schemas.records import JOURNAL, AgentReport, Rejection, Rollout, Selection
from headrace_schemas.topics import Topics

_KINDS: dict[str, tuple[type[msgspec.Struct], ...]] = {
    "rejected": (Rejection,),
    "decisions": (Events, Forwarded, Tick),
    "unjoined": (Unjoined,),
    "history": (Change,),
    "journal": JOURNAL,
    "rollout": (Rollout,),
    "agents": (AgentReport,),
}
_FILTERS = {
    "agents": {"rejected", "decisions", "agents"},
    "senders": {"decisions", "unjoined"},
    "versions": {"history", "agents"},
    "episodes": set(),
}


def read_records(
    cluster: Cluster, topics: Topics, name: str, selection: Selection, place: Place
) -> Generator[dict[str, Any], None, None]:
    """Times are the log's."""
    for field, names in _FILTERS.items():
        if getattr(selection, field) and name not in names:
            raise HeadraceError(f"--{field[:-1]} does not apply to the {name} topic")
    wanted = {field[:-1]: values for field in _FILTERS if (values := getattr(selection, field))}
    topic, rejections = getattr(topics, name), set()
    with closing(scan(cluster, topic, spans_of(cluster, topic, place, (selection.since or 0) // 1000))) as messages:
        for message in messages:
            time = 1000 * message.timestamp()[1]
            if (selection.until is None or time < selection.until) and (
                record := decode_or_skip(message, *_KINDS[name])
            ):
                if isinstance(record, Rejection):  # A crash or a repair reads the topic again, and repeats them.
                    if (key := (record.partition, record.offset, record.reason)) in rejections:
                        continue
                    rejections.add(key)
                for row in _rows(record):
                    if all(row.get(key) in values for key, values in wanted.items()):
                        yield {"arrived": time, "partition": message.partition(), "offset": offset_of(message)} | row


def _rows(record: msgspec.Struct) -> Iterator[dict[str, Any]]:
    if isinstance(record, Events):
        blank = dict.fromkeys(("event", "decision", "episode", "reward", "applied", "sender")) | {"agent": record.agent}
        for made in record.decisions:
            yield blank | {"event": "decision", "decision": made.id, "episode": made.episode}
        for one in record.outcomes:
            facts = {"decision": one.decision, "reward": one.reward, "applied": one.applied}
            yield (
                blank
                | facts
                | {"event": "applied" if one.reward is None else "reward", "sender": one.sender or record.agent}
            )
        yield from (blank | {"event": "end", "episode": ending.episode} for ending in record.endings)
    elif isinstance(record, JOURNAL):
        facts = msgspec.to_builtins(record)
        yield {
            "record": type(record).__name__,
            "branch": facts.pop("branch"),
            "facts": msgspec.json.encode(facts).decode(),
        }
    elif not isinstance(record, Forwarded | Tick):
        yield {key: value for key, value in msgspec.to_builtins(record).items() if key != "spaces"}
