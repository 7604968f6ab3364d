"""What the page shows, read from Kafka. Each view is bounded, however long the loop has run."""

from collections import Counter, defaultdict
from contextlib import closing
from itertools import islice, takewhile
from typing import Any

import msgspec
import numpy as np

from headrace_cli.reports import current_status
from headrace_infra import policies
from headrace_infra.kafka import Cluster
from headrace_infra.reading import PartitionReader, decode_or_skip
from headrace_infra.scanning import scan, spans_of
from headrace_learner.debug.search import Search
from headrace_learner.watch.fleet import GONE_SECONDS
from headrace_schemas.control import Change
from headrace_schemas.readable import rows_of
from headrace_schemas.records import AgentReport, ReturnSummary, Selection, now_micros
from headrace_schemas.selection import episodes_called
from headrace_schemas.steps import ends_episode
from headrace_schemas.topics import Topics

RANGES = {"15m": 900, "1h": 3600, "6h": 21_600, "1d": 86_400, "7d": 604_800}
_POINTS, _RUNS, _RUN_RECORDS = 240, 60, 50
_MOST_CHANGES, _MOST_AGENTS, _MOST_STEPS, _MOST_VALUES, _EPISODES = 2000, 200, 2000, 64, 12
_RECENT_MESSAGES = 500


class Views:
    def __init__(self, cluster: Cluster, topics: Topics) -> None:
        self._cluster, self._topics = cluster, topics

    def overview(self, span: str) -> dict[str, Any]:
        now = now_micros()
        status, since = current_status(self._cluster, self._topics), now - RANGES[span] * 10**6
        with PartitionReader(self._cluster, self._topics.history) as reader, closing(reader.backwards(Change)) as past:
            changes = [change for change, _ in islice(past, 12)]
            changes += takewhile(lambda one: one.created_at >= since, (one for one, _ in islice(past, _MOST_CHANGES)))
        control = policies.orders(self._cluster, self._topics)
        rollout = policies.in_force(self._cluster, self._topics)
        return {
            "name": self._topics.name,
            "now": now,
            "status": msgspec.structs.asdict(status),
            "candidate": rollout.candidate.version if rollout and rollout.candidate else None,
            "baseline": not (rollout and rollout.proven and rollout.live.version),
            "paused": control.paused,
            "exclusions": len(control.exclusions),
            "changes": [msgspec.structs.replace(change, evidence="") for change in changes],
            "returns": self._returns(since),
            **self._fleet(now),
        }

    def _returns(self, since: int) -> list[dict[str, Any]]:
        """A long range is sampled in evenly spaced runs."""
        [(start, end)] = spans_of(self._cluster, self._topics.returns, since_ms=since // 1000).values()
        stride = max(_RUN_RECORDS, (end - start) // _RUNS)
        runs = [(first, min(end, first + _RUN_RECORDS)) for first in range(start, end, stride)]
        with PartitionReader(self._cluster, self._topics.returns) as reader:
            spans = [(start, end)] if runs and stride == _RUN_RECORDS else runs
            read = (decode_or_skip(message, ReturnSummary) for span in spans for message in reader.read(*span))
            summaries = [summary for summary in read if summary and summary.time >= since]
        times = [summary.time for summary in summaries]
        width = max(1, (max(times, default=0) - min(times, default=0)) // _POINTS)
        bins: dict[tuple[int, bool], list[Any]] = defaultdict(lambda: [0, 0.0, Counter()])
        for summary in summaries:
            for part in summary.returns:
                total = bins[summary.time // width, part.candidate]
                total[0], total[1] = total[0] + part.count, total[1] + part.count * part.mean
                total[2][part.version] += part.count
        return [
            {"time": place * width, "candidate": candidate, "count": count, "mean": earned / max(count, 1)}
            | {"version": versions.most_common(1)[0][0]}
            for (place, candidate), (count, earned, versions) in sorted(bins.items())
        ]

    def _fleet(self, now: int) -> dict[str, Any]:
        topic = self._topics.agents
        spans = spans_of(self._cluster, topic, since_ms=now // 1000 - round(1000 * GONE_SECONDS))
        reports = (decode_or_skip(message, AgentReport) for message in scan(self._cluster, topic, spans))
        newest = {report.agent: report for report in reports if report}.values()
        troubled_first = sorted(newest, key=lambda one: (not (one.problem or one.environment_problem), one.agent))
        versions = Counter(report.version for report in newest)
        return {"agents": troubled_first[:_MOST_AGENTS], "versions": sorted(versions.items(), reverse=True)}

    def recent_episodes(self) -> list[dict[str, Any]]:
        """Those that have ended come first."""
        search = self._recent(Selection(), _RECENT_MESSAGES // 10)
        episodes: dict[int, dict[str, Any]] = {}
        for found in search:
            ended, (names, places) = ends_episode(found.steps), found.origins
            for place in [*np.flatnonzero(ended)[-_EPISODES:].tolist(), len(ended) - 1]:
                step = found.steps[place]
                episodes[int(step["episode"])] = {
                    "id": str(step["episode"]),
                    "agent": names[places[place]].partition("\n")[0],
                    "steps": int(step["index"]) + 1,
                    "ended": bool(ended[place]),
                    "time": int(step["event_time"]),
                }
        return sorted(episodes.values(), key=lambda one: (one["ended"], one["time"]), reverse=True)[:_EPISODES]

    def episode(self, name: str, recent: bool) -> dict[str, Any]:
        """Its last steps, and the first values of wide observations. Only if not `recent` is all the log searched."""
        selection = Selection(episodes=tuple(episodes_called(name)))
        search = self._recent(selection, _RECENT_MESSAGES) if recent else Search(self._cluster, self._topics, selection)
        rows: list[dict[str, Any]] = []
        for found in search:
            kept = found.only(np.arange(len(found.steps)) >= len(found.steps) - _MOST_STEPS)
            rows = [*rows, *map(_narrowed, rows_of(search.columns(kept)))][-_MOST_STEPS:]
        return {"id": name, "steps": sorted(rows, key=lambda row: (row["event_time"], row["index"]))}

    def _recent(self, selection: Selection, messages: int) -> Search:
        search = Search(self._cluster, self._topics, selection)
        search.spans = {number: (max(start, end - messages), end) for number, (start, end) in search.spans.items()}
        return search


def _narrowed(row: dict[str, Any]) -> dict[str, Any]:
    seen = row["observation"]
    parts = seen if isinstance(seen, dict) else {"observation": seen}
    values = [
        (f"{key}[{place}]" if isinstance(part, list) else key, value)
        for key, part in parts.items()
        for place, value in enumerate(np.ravel(part)[:_MOST_VALUES].tolist())
    ]
    return row | {"observation": values[:_MOST_VALUES], "next_observation": None}
