import pytest

from headrace_learner.alerts import Alerts
from headrace_learner.settings import Settings
from headrace_learner.watch.health import Health, Reading, conditions_of
from tests.support.loop import SPACES


def well(time):
    return Reading(time, 100 * time, 0, 0, time, time, max(0.05, 0.1 - time / 10**5))


def conditions(reading, seconds, **sections):
    alerts = Alerts()
    health = Health(Settings(name="a", spaces=SPACES, **sections), alerts, well(0))
    for time in range(10, seconds, 10):
        health.check(reading(time), None, [], [])
    return conditions_of(alerts)


@pytest.mark.parametrize(
    ("condition", "change", "within", "beyond"),
    [
        ("no_data", lambda time: {"stored": 1, "newest_step": 1}, 600, 620),
        ("growing_lag", lambda time: {"lag": time, "stored_through": time / 2}, 120, 140),
        ("exploration_not_decaying", lambda time: {"exploration": 0.1}, 3600, 3700),
        ("rejections", lambda time: {"rejected": 100 * max(0, time - 1000)}, 1010, 1020),
    ],
)
def test_each_condition_starts_at_its_limit_and_ends_with_its_cause(condition, change, within, beyond):
    def ill(time):
        return well(time)._replace(**change(time))

    assert (conditions(ill, within), conditions(ill, beyond)) == ((), (condition,))
    rejected = ill(beyond).rejected
    assert not conditions(lambda time: ill(time) if time < beyond else well(time)._replace(rejected=rejected), 9000)


def test_what_only_looks_like_trouble_is_none():
    assert not conditions(well, 20_000)
    assert not conditions(lambda time: well(time)._replace(lag=10**6 - time, stored_through=0, newest_step=1), 1000)
    assert not conditions(lambda time: well(time)._replace(rejected=time // 2), 1000)
    constant = {"schedule": "constant", "start": 0.3}
    assert not conditions(lambda time: well(time)._replace(exploration=0.3), 9000, exploration=constant)


def test_alerts_from_other_parts_get_their_conditions():
    alerts = Alerts()
    for key in ("checkpoints silent s3://a", "joins late", "guard shift", "memory", "joins silent"):
        alerts.set(key, key)
    assert conditions_of(alerts) == ("reward_shifting", "late_rewards", "failing_checkpoints", "memory", "other")
