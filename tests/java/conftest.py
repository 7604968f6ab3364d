from contextlib import suppress

import pytest

from tests.support.java import Build, Driver, JavaError
from tests.support.publisher import StandIn


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    return Build(tmp_path_factory.mktemp("java"))


@pytest.fixture(scope="session")
def jvm(build):
    with Driver(build, build.folder / "driver.log") as driver:
        yield driver


@pytest.fixture
def java(jvm):
    yield jvm
    with suppress(JavaError):
        jvm.close(seconds=0)


@pytest.fixture
def stand_in(cluster):
    with StandIn(cluster) as made:
        yield made
