import pytest

from tests.support import images
from tests.support.programs import program


@pytest.fixture(scope="session")
def agent_image(tmp_path_factory):
    for name in ("bwrap", "tini"):
        program(name)
    return images.built("agent", tmp_path_factory.mktemp("agent-image"))
