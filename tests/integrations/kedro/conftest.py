import pytest
from support.kedro_projects import KedroProject

collect_ignore = ["rents"]


@pytest.fixture
def project(tmp_path):
    return KedroProject(tmp_path.resolve() / "my project")
