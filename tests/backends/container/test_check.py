import pytest
from engines.jobs import make_backend

from stepwell.backends.local.container import by_name
from stepwell.model.errors import StepwellError, UsageError


@pytest.fixture
def backend(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    return lambda **keys: make_backend({"backend": "local", "image": "tools", **keys}, tmp_path)


@pytest.fixture
def idle_docker(tmp_path):
    (tmp_path / "docker").write_text("#!/bin/sh\necho 'Cannot connect' >&2; exit 1\n")
    (tmp_path / "docker").chmod(0o755)


def test_an_engine_must_be_installed(backend):
    with pytest.raises(UsageError, match="needs docker or podman"):
        backend().check()


def test_an_engine_need_run_only_once_it_is_used(backend, idle_docker):
    backend().check()
    with pytest.raises(StepwellError, match=r"no container engine answers .docker: Cannot connect"):
        backend().image()


def test_options_that_would_hide_or_retry_a_container(backend, idle_docker):
    with pytest.raises(UsageError, match="can't hold --restart"):
        backend(options=["--restart=always"]).check()


def test_variables_neither_show_nor_steer_the_client():
    passed = by_name({"TOKEN": "a\nb", "DOCKER_HOST": "theirs"})
    options = ["--env=TOKEN", "--env-file=/dev/stdin"]
    assert passed == (options, {"TOKEN": "a\nb"}, "DOCKER_HOST=theirs\n")
