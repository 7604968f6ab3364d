import pytest

from tests.support import images
from tests.support.programs import program


@pytest.fixture(scope="session")
def agent_image(tmp_path_factory):
    program("bwrap", "--unshare-user", "--unshare-pid", "--ro-bind", "/", "/", "--proc", "/proc", "true")
    program("tini")
    return images.built("agent", tmp_path_factory.mktemp("agent-image"))
