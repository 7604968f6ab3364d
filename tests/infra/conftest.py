import pytest

from tests.support.publisher import StandIn


@pytest.fixture
def stand_in(cluster):
    with StandIn(cluster) as made:
        yield made
