import json

import msgspec
import pytest

import stepwell
from stepwell.fingerprint.project import Project


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("{root}/steps.py", True),
        ("{root}/../editable/pkg/__init__.py", True),
        ("{root}/stepwell/mine.py", True),
        ("{root}/\udcff.py", True),
        ("<string>", True),
        ("<ipython-input-3-abc>", True),
        ("{root}/.venv/lib/python3.11/site-packages/lib.py", False),
        ("<frozen importlib._bootstrap>", False),
        (json.__file__, False),
        (msgspec.__file__, False),
        (stepwell.__file__, False),
    ],
    ids=lambda value: ascii(value)[-30:],
)
def test_whose_file_it_is(tmp_path, path, expected):
    assert Project(tmp_path).is_project_file(path.format(root=tmp_path)) is expected


def test_what_was_installed_beside_project_code_is_a_library(tmp_path, monkeypatch):
    (tmp_path / "lib-1.dist-info").mkdir()
    (tmp_path / "lib-1.dist-info/RECORD").write_text("lib/__init__.py,,\r\n../../bin/lib,,\r\n")
    monkeypatch.syspath_prepend(tmp_path)
    project = Project(tmp_path)
    assert not project.is_project_file(str(tmp_path / "lib/core.py"))
    assert project.is_project_file(str(tmp_path / "library.py"))


def test_a_working_tree_linked_into_site_packages_is_project_code(tmp_path, monkeypatch):
    site = tmp_path / "site-packages"
    site.mkdir()
    (site / "mine").symlink_to(tmp_path)
    monkeypatch.syspath_prepend(site)
    assert Project(tmp_path).is_project_file(str(site / "mine/core.py"))
