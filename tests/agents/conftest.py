import logging

import pytest

from tests.support.publisher import StandIn


@pytest.fixture
def stand_in(cluster):
    """A loop with version 1 live, and no exploration."""
    with StandIn(cluster) as made:
        made.publish()
        yield made


@pytest.fixture
def agent(stand_in):
    return stand_in.agent(agent_id="tester", seed=0)


@pytest.fixture
def errors(caplog):
    """Gives what has been logged at error level."""
    return lambda: "\n".join(record.getMessage() for record in caplog.records if record.levelno >= logging.ERROR)
