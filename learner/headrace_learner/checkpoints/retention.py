"""Which checkpoints to keep as they age."""

from headrace_learner.checkpoints.manifest import CheckpointId
from headrace_learner.loop_settings import CheckpointSettings

_HOUR = 3_600_000_000


def to_keep(created_at: dict[CheckpointId, int], settings: CheckpointSettings) -> set[CheckpointId]:
    """The newest few, and the first of each of the latest hours, days and weeks that have any.

    Periods without a checkpoint do not count, so a learner that was off for a month loses no history.
    """
    newest_first = sorted(created_at, reverse=True)
    kept = set(newest_first[: settings.keep_last])
    for hours, count in ((1, settings.keep_hourly), (24, settings.keep_daily), (168, settings.keep_weekly)):
        first_of = {created_at[checkpoint] // (hours * _HOUR): checkpoint for checkpoint in newest_first}
        kept.update(first_of[period] for period in sorted(first_of, reverse=True)[:count])
    return kept
