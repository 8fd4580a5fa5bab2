import pytest
from projects import Project

pytest_plugins = ["servers.fixtures"]


@pytest.fixture
def project(tmp_path):
    """An empty project, in a folder whose name needs quoting."""
    return Project(tmp_path / "my projé")
