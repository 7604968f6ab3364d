"""Every shard of a joiner on a log in memory, with a clock that the test moves."""

from collections import Counter
from itertools import chain

import numpy as np
from msgspec.structs import replace

from headrace_learner.join.cache import JoinCache
from headrace_learner.join.rows import Rows
from headrace_learner.join.shard import Shard
from headrace_learner.settings import RewardSettings
from headrace_schemas.decisions import (
    SHARDS,
    Closed,
    Decided,
    Forwarded,
    Outcome,
    ShardProgress,
    Tick,
    by_shard,
    encode_events,
)
from headrace_schemas.plain import episode_number
from headrace_schemas.records import encode
from headrace_schemas.steps import step_dtype
from tests.support.made_steps import SPACES, make_steps

ROWS = Rows(SPACES)
START = 1_800_000_000_000


def decided(number, episode=None, time=0, action=0, name=None, segment=0):
    """Its observation starts with `number`."""
    columns = {"episode": episode_number(episode or str(number)), "terminated": episode is None, "event_time": time}
    step = make_steps(1, observation=[number, 0], action=action, applied=action, index=segment, **columns)
    return Decided(name or f"d{number}", episode, step.tobytes()[: ROWS.step_bytes])


class Bench:
    """Times are in seconds from the start."""

    def __init__(self, folder, **rewards):
        self._cache, self.rules = JoinCache(folder), RewardSettings(**rewards).rules()
        self._log, self._now = [[] for _ in range(SHARDS)], START
        self._committed = [ShardProgress(number) for number in range(SHARDS)]
        self._rows, self.unjoined = [], []
        self.restart(lose_disk=True)

    def close(self):
        self._cache.close()

    def restart(self, lose_disk=False):
        """What was not committed is forgotten."""
        for number in range(SHARDS) if lose_disk else ():
            self._cache.wipe(bytes([number]))
        self._shards = [Shard(self._cache, ROWS, "id", progress, self.rules) for progress in self._committed]
        self._offsets = [
            shard.place.offset if shard.cached else sum(time < shard.committed.replay_from for time, _ in log)
            for shard, log in zip(self._shards, self._log, strict=True)
        ]
        self.skipped = 0 if not lose_disk else sum(self._offsets)

    def at(self, seconds):
        self._now = max(self._now, START + round(1000 * seconds))

    def send(self, seconds, *events, agent="service"):
        """An outcome with no time is made now."""
        self.at(seconds)
        events = [replace(e, time=1000 * self._now) if isinstance(e, Outcome) and not e.time else e for e in events]
        for value, _, shard in encode_events(list(events), agent):
            self.append(shard, value)

    def append(self, shard, value):
        self._log[shard].append((self._now, value))

    def work(self, numbers=range(SHARDS), most=None):
        """Handle what these shards have, and commit. With `most`, commit after that many yields, and crash."""
        for number in numbers:
            while (offset := self._offsets[number]) < len(self._log[number]):
                for _ in self._shards[number].handle(offset, *self._log[number][offset]):
                    if most is not None and (most := most - 1) < 0:
                        self._commit(range(SHARDS))
                        return self.restart()
                self._offsets[number] += 1
        return self._commit(numbers)

    def settle(self, seconds, ticking=True):
        """As a joiner that has been ticking for some seconds. One round ticks, one closes, and one stitches."""
        for earlier in range(12, 0, -2) if ticking else ():
            self.at(seconds - earlier)
            self._commit(())
        self.at(seconds)
        for _ in range(3):
            self.work()

    def _commit(self, numbers):
        shards = [self._shards[number] for number in numbers]
        progress = [shard.progress() for shard in shards]
        for shard, entry in zip(shards, progress, strict=True):
            self._rows += [row for row, _ in shard.output.alone + shard.output.stitched]
            self.unjoined += shard.output.unjoined
            self._committed[entry.shard] = entry
        for number, pieces in by_shard(piece for shard in shards for piece in shard.output.pieces):
            self.append(number, encode(Forwarded(pieces)))
        tick = encode(Tick([Closed(entry.shard, entry.place.closed) for entry in progress]))
        for number in range(SHARDS):
            self.append(number, tick)
        self._cache.write(chain.from_iterable(map(Shard.take_changes, shards, progress)))

    @property
    def steps(self):
        return np.frombuffer(b"".join(self._rows), step_dtype(SPACES))

    @property
    def rewards(self):
        """(decision number, reward) of each step, sorted."""
        return sorted(zip(self.steps["observation"][:, 0].tolist(), self.steps["reward"].tolist(), strict=True))

    @property
    def counts(self):
        return sum((Counter(progress.counts) for progress in self._committed), Counter())

    @property
    def committed(self):
        return self._committed
