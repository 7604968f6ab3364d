"""Spans of time that follow from the rules, in milliseconds."""

from headrace_schemas.decisions import Place, Rules

# Each shard's clock is its own broker's.
_CLOCK_MARGIN = 60_000
_LEAST_TICK_INTERVAL, IDLE_TICK_INTERVAL, _TICK_MARGIN = 200, 5000, 2000
_MOST_SLACK = 10_000
_LEAST_PERIOD = 3_600_000


def tick_interval(rules: Rules) -> int:
    return min(max(rules.window // 10, _LEAST_TICK_INTERVAL), IDLE_TICK_INTERVAL)


def grace(gap: int, rules: Rules) -> int:
    """How long windows stay open after the log has had no message for `gap`.

    Ticks leave no such gap while a window is open, so either no joiner ran or Kafka was away.
    Then rewards are waiting in agents' spools.
    """
    return min(gap, _MOST_SLACK) if gap > tick_interval(rules) + _TICK_MARGIN else 0


def slack(rules: Rules) -> int:
    """How much later than a later decision of its episode a decision may reach the log, and still be put before it."""
    return min(rules.window, _MOST_SLACK)


def period(rules: Rules) -> int:
    """An episode that has lasted a whole period is cut at its end, so a rebuild need not go back to its start."""
    return max(_LEAST_PERIOD, 4 * rules.quiet)


def longest_wait(rules: Rules) -> int:
    """From a decision of an episode to its step, if the joiner keeps up."""
    return rules.window + slack(rules) + rules.quiet + 2 * tick_interval(rules)


def needed_from(place: Place, rules: Rules, has_episodes: bool) -> int:
    """Open windows need the ids remembered as they opened. Open episodes need their period, and the one before."""
    oldest_period = (place.stitched - 2 * rules.quiet) // period(rules) - 1
    stitching = oldest_period * period(rules) - 2 * rules.quiet if has_episodes else place.stitched
    return min(place.closed - rules.memory, stitching) - _CLOCK_MARGIN


def reach_back(rules: Rules) -> int:
    """The most of the log that a joiner which keeps up needs for a rebuild."""
    return rules.window + max(rules.memory, slack(rules) + 2 * period(rules) + 4 * rules.quiet) + _CLOCK_MARGIN
