"""Joins one shard's decisions with their outcomes. All times are the log's, in milliseconds."""

from collections.abc import Iterator
from operator import itemgetter

from msgspec import Struct, field

from headrace_learner.join.cache import JoinCache, Names, Queue, Table
from headrace_learner.join.output import Output
from headrace_learner.join.rows import Rows
from headrace_learner.join.timing import grace
from headrace_schemas.decisions import Decided, Ending, Events, Outcome, Piece, Rules, Unjoined
from headrace_schemas.errors import MalformedError
from headrace_schemas.steps import FINITE, MAX_MAGNITUDE

MAX_OUTCOMES = 1000
_MAX_SENDERS = 32


class _Window(Struct, array_like=True, gc=False):
    """What is known under one decision id."""

    opened: int
    """0 while only outcomes have come."""
    forget_at: int
    outcomes: dict[str, tuple[int, float | bytes | None, int, str]]
    """By id: the sender's time; a reward, an applied action, or None if it was late; how long it waits; the sender."""
    retry: bytes | None = None
    """The newest step that came again under this id."""


class _Arrivals(Struct, array_like=True):
    """What one message leaves to be done when its window closes."""

    time: int
    agent: str
    decisions: list[Decided]
    early: list[Outcome]
    endings: list[Ending]
    trace: str


class WindowsState(Struct):
    closed: int = 0
    clock: int = 0
    """The log's, but for the grace after a gap, when it stands still."""
    held_until: int = 0
    waiting: list[int] = field(default_factory=lambda: [0, 0])
    remembered: list[int] = field(default_factory=lambda: [0, 0])


class Windows:
    def __init__(self, cache: JoinCache, prefix: bytes, state: WindowsState, rows: Rows, output: Output) -> None:
        self._state, self._rows, self._output = state, rows, output
        self._windows = Table(cache, prefix + b"w", _Window)
        self._waiting = Queue(cache, prefix + b"a", _Arrivals, state.waiting)
        self._remembered = Queue(cache, prefix + b"m", Names, state.remembered)
        self.tables = self._windows, self._waiting.table, self._remembered.table

    @property
    def idle(self) -> bool:
        return self._waiting.empty

    def move_clock(self, before: int, now: int, rules: Rules) -> None:
        """The log's clock has gone from `before` to `now`."""
        state, held = self._state, grace(now - before, rules)
        if held and self._waiting.first_time + rules.window < now + held:
            state.clock, state.held_until = max(state.clock, min(now, state.held_until)), now + held
        elif now >= state.held_until:
            state.clock = now

    def advance(self, rules: Rules) -> Iterator[int]:
        """Close what is due. Yields how much work was done, wherever a commit may come."""
        now = self._state.clock
        yield from self.close_through(now - rules.window - 1, rules)
        while self._remembered.first_time <= now:
            for name in (names := self._remembered.pop().names):
                if (window := self._windows.get(name)) and self._forgotten(window, now):
                    self._windows.changed[name] = None
            yield len(names)

    def close_through(self, through: int, rules: Rules) -> Iterator[int]:
        while (time := self._waiting.first_time) <= through:
            work = 0
            while self._waiting.first_time == time:
                work += self._close(self._waiting.pop(), rules)
            self._state.closed = max(self._state.closed, int(time))
            yield work
        self._state.closed = max(self._state.closed, through)

    def take(self, events: Events, now: int, rules: Rules, trace: str) -> None:
        forget_at = now + rules.memory
        fresh = [decision for decision in events.decisions if self._open(decision, events.agent, now, forget_at)]
        names = [decision.id for decision in events.decisions]
        early = [outcome for outcome in events.outcomes if self._attach(outcome, events.agent, now, rules, names)]
        self._output.counts["decisions"] += len(fresh)
        if fresh or early or events.endings:
            self._waiting.push(_Arrivals(now, events.agent, fresh, early, events.endings, trace))
        if names:
            self._remembered.push(Names(forget_at, names))

    def _when(self, sent_micros: int, now: int) -> int:
        """An event counts as of its arrival. While windows are held, it may have been sent at any time in the gap."""
        return min(max(sent_micros // 1000, self._state.clock), now)

    def _find(self, name: str, now: int, forget_at: int) -> _Window:
        window = self._windows.get(name)
        if window is None or self._forgotten(window, now):
            window = _Window(0, forget_at, {})
        self._windows.changed[name] = window
        return window

    def _forgotten(self, window: _Window, now: int) -> bool:
        """One that is still open never is, whatever has become of the rules."""
        return window.forget_at <= now and window.opened <= self._state.closed

    def _open(self, decision: Decided, agent: str, now: int, forget_at: int) -> bool:
        """Returns whether the decision is new."""
        if len(decision.step) != self._rows.step_bytes:
            reason = f"step: expected {self._rows.step_bytes} bytes for this loop's spaces, got {len(decision.step)}"
            self._output.refuse(
                Unjoined("malformed", reason, self._output.shard, decision.id[:200], sender=agent[:200])
            )
            return False
        window = self._find(decision.id, when := self._when(self._rows.time(decision.step), now), forget_at)
        window.forget_at = forget_at
        if not window.opened:
            window.opened = now
            if window.outcomes:  # A later outcome keeps the id known, but a rebuild would not see the older ones.
                window.outcomes = {name: kept for name, kept in window.outcomes.items() if kept[2] > when}
            return True
        self._output.counts["duplicates"] += 1
        if window.opened > self._state.closed:
            window.retry = max(window.retry or decision.step, decision.step, key=self._rows.time)
        return False

    def _attach(self, outcome: Outcome, agent: str, now: int, rules: Rules, remember: list[str]) -> bool:
        """Returns whether the outcome is new, and has come before its decision."""
        output, when, forget_at = self._output, self._when(outcome.time, now), now + rules.memory
        try:
            value = outcome.reward if outcome.applied is None else self._rows.pack_action(outcome.applied)
            if value is None or (outcome.applied is not None and outcome.reward is not None):
                raise MalformedError("expected either a reward or an applied action")
            if not abs(outcome.reward or 0) <= MAX_MAGNITUDE:
                raise MalformedError(f"reward: expected a number that is {FINITE}, got {outcome.reward}")
        except MalformedError as error:
            output.refuse_outcome(Unjoined("malformed", str(error), output.shard), outcome, agent)
            return False
        window = self._find(outcome.decision, when, forget_at)
        if not window.opened:
            window.forget_at = forget_at
            remember.append(outcome.decision)
        if known := window.outcomes.get(outcome.id):
            window.outcomes[outcome.id] = *known[:2], forget_at, known[3]
            output.counts["duplicates"] += 1
            return False
        if len(window.outcomes) >= MAX_OUTCOMES:
            reason = f"expected at most {MAX_OUTCOMES:,} rewards for one decision"
            output.refuse_outcome(Unjoined("malformed", reason, output.shard), outcome, agent)
            return False
        window.outcomes[outcome.id] = outcome.time, value, forget_at, (outcome.sender or agent)[:200]
        output.counts["rewards"] += outcome.reward is not None
        if window.opened and (window.opened <= self._state.closed or when > window.opened + rules.window):
            window.outcomes[outcome.id] = outcome.time, None, forget_at, ""
            output.longest_delay = max(output.longest_delay, delay := max(when - window.opened, 1))
            late = Unjoined("late", "its decision's window had closed", output.shard, delay_seconds=delay / 1000)
            output.refuse_outcome(late, outcome, agent)
        return not window.opened

    def _close(self, arrivals: _Arrivals, rules: Rules) -> int:
        output, rows = self._output, self._rows
        output.link(arrivals.trace)
        for decision in arrivals.decisions:
            step, origin = self._settle(decision, arrivals.agent[:200], rules)
            if decision.episode is None:
                output.alone.append((step + rows.observation(step), origin))
            else:
                piece = Piece(decision.episode, decision.id, arrivals.time, rows.time(step), step, False, origin)
                output.pieces.append(piece)
        output.counts["closed"] += len(arrivals.decisions)
        for outcome in arrivals.early:
            window = self._windows.get(outcome.decision)
            if not (window and 0 < window.opened <= arrivals.time + rules.window):
                unmatched = Unjoined("unmatched", "no decision with this id is known", output.shard)
                output.refuse_outcome(unmatched, outcome, arrivals.agent)
        for ending in arrivals.endings:
            last = ending.observation if len(ending.observation) == rows.observation_bytes else b""
            output.pieces.append(Piece(ending.episode, "", arrivals.time, ending.time, last, ending.truncated))
        return len(arrivals.decisions) + len(arrivals.early) + len(arrivals.endings)

    def _settle(self, decision: Decided, agent: str, rules: Rules) -> tuple[bytes, str]:
        """The step with its reward, and its origin."""
        window, step, rows = self._windows.get(decision.id), decision.step, self._rows
        assert window is not None
        # A caller retries because it missed the first answer, so if the answers differ it has acted on the last.
        if (
            window.retry
            and rows.time(window.retry) > rows.time(step)
            and rows.action(window.retry) != rows.action(step)
        ):
            step = rows.at_time(window.retry, rows.time(step))
        rewards, applied, names = [], None, [agent]
        for _, value, _, sender in sorted(window.outcomes.values(), key=itemgetter(0)):
            if isinstance(value, bytes):
                applied = value
            elif value is not None:
                rewards.append(value)
                if len(names) <= _MAX_SENDERS and sender not in names[1:]:
                    names.append(sender)
        if not rewards:
            self._output.counts["defaulted"] += 1
            return rows.rewarded(step, rules.default, applied), agent
        combined = sum(rewards) if rules.combine == "sum" else rewards[0] if rules.combine == "first" else max(rewards)
        return rows.rewarded(step, combined, applied), "\n".join(names)
