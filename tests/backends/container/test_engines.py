"""What is particular to containers, on real podman and Docker."""

import json
import os
import signal

import pytest
from engines import image_registry
from engines.container_engine import SHELL_IMAGE, client, load
from engines.images import shell_image
from engines.jobs import only_on, until

from stepwell.model.errors import StepwellError

pytestmark = only_on("container", "docker")


def test_a_job_works_in_the_project_as_the_drivers_user(jobs, monkeypatch):
    jobs.root.chmod(0o777)
    monkeypatch.setattr(os, "getuid", lambda: 1234)
    monkeypatch.setenv("UNRELATED", "the driver's")
    code = """
        import getpass
        open("made.txt", "w").close()
        tell([os.getcwd(), getpass.getuser(), os.environ["PATH"], os.environ.get("UNRELATED")])
    """
    backend = jobs.backend()
    request = jobs.request(code, env={"PATH": "/usr/local/bin:/theirs"})
    [state] = jobs.ended(backend, jobs.submit(backend, request))
    assert jobs.told == [[str(jobs.root), "stepwell", "/usr/local/bin:/theirs", None]], state
    assert (jobs.root / "made.txt").stat().st_uid == 1234


def test_a_store_on_loopback_is_reached_with_the_drivers_login(jobs, monkeypatch, nowhere):
    keys = jobs.root.parent / 'a:b,"keys"'
    keys.write_text("[default]")
    monkeypatch.setenv("AWS_ENDPOINT_URL", nowhere)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(keys))
    code = """
        socket.create_connection(("127.0.0.1", os.environ["AWS_ENDPOINT_URL"].split(":")[2]))
        tell(open(os.environ["AWS_SHARED_CREDENTIALS_FILE"]).read())
    """
    backend = jobs.backend()
    [state] = jobs.ended(backend, jobs.submit(backend, code))
    assert jobs.told == ["[default]"], state


def test_an_image_without_python_is_named(jobs):
    backend = jobs.backend(image=SHELL_IMAGE)
    [state] = jobs.ended(backend, jobs.submit(backend, "pass"))
    assert state.cause == "image"
    assert "python3" in state.message


def test_a_private_image_is_pulled_with_the_engines_login(jobs, engine, tmp_path, monkeypatch):
    login = tmp_path / "config.json"
    login.write_text("{}")
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("REGISTRY_AUTH_FILE", str(login))
    with image_registry.start(tmp_path) as registry:
        plain_http = tmp_path / "registries.conf"
        plain_http.write_text(f'[[registry]]\nlocation = "{registry.host}"\ninsecure = true\n')
        monkeypatch.setenv("CONTAINERS_REGISTRIES_CONF", str(plain_http))
        pinned = registry.push(shell_image().plus({"private": b""}), "team/tools", "1")
        backend = jobs.backend(image=f"{registry.host}/team/tools:1")
        with pytest.raises(StepwellError, match="can't be pulled"):
            backend.image()
        login.write_text(registry.docker_config)
        assert backend.image() == pinned


def test_a_command_needs_no_python_and_follows_its_tag(engine, project):
    name, project.env = "localhost/tools:1", project.env | engine.env
    env = {"PATH": "/bin:/theirs", "HOME": "/their-home"}
    target = engine.target | {"image": name, "env": env}
    project.write("stepwell.yaml", json.dumps({"compute": {"__default__": target}}))
    project.pipeline("""
        tool = sw.command("(cat /version; env | grep ^HOME=) > {out}/said", name="tool", cache=True)

        @sw.pipeline
        def main():
            return tool()
    """)
    for version, status in [("one", "ran"), ("two", "ran"), ("one", "reused")]:
        load(engine, shell_image().plus({"version": version.encode()}), name)
        assert project.run().statuses == {"tool": status}
        assert project.cli("get", "latest", "tool", "said").stdout == f"{version}HOME=/their-home\n"
    assert "sw-" not in client(engine)("ps", "--all", "--format={{.Names}}")


def test_ctrl_c_removes_a_commands_container(engine, project):
    project.env |= engine.env
    target = engine.target | {"image": SHELL_IMAGE, "grace": 1}
    project.write("stepwell.yaml", json.dumps({"compute": {"__default__": target}}))
    project.pipeline("""
        @sw.pipeline
        def main():
            return sw.command("touch started; sleep 600", name="wait")()
    """)
    driver = project.start("run", "pipeline.py")
    until(lambda: (project.root / "started").exists() or driver.poll() is not None)
    driver.send_signal(signal.SIGINT)
    _, errors = driver.communicate(timeout=90)
    assert driver.returncode == 130, errors
    assert engine.active() == 0


def test_a_command_over_its_memory_is_named_and_leaves_nothing(engine, project):
    project.env |= engine.env
    target = engine.target | {"image": SHELL_IMAGE, "memory": "32Mi"}
    project.write("stepwell.yaml", json.dumps({"compute": {"__default__": target}}))
    project.pipeline("""
        @sw.pipeline
        def main():
            return sw.command("dd if=/dev/zero of=/dev/null bs=200M count=1", name="greedy")()
    """)
    assert "out of memory" in project.run(code=1).step("greedy")["error"]["message"]
    assert not (project.root / "oom").exists()
