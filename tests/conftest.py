import signal

import pytest
from support.projects import Project

pytest_plugins = ["servers.fixtures"]

# A shell starts background commands with Ctrl-C ignored, which the tests' children would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def project(tmp_path):
    """An empty project, in a folder whose name needs quoting."""
    return Project(tmp_path / "my projé")
