"""These test what is particular to Kubernetes, on a real cluster."""

import json
import uuid

import pytest
from engines import image_registry
from engines.images import digest, python_image, shell_image
from engines.jobs import only_on, until
from engines.kubernetes_engine import Node

from stepwell.model.errors import StepwellError

pytestmark = only_on("kubernetes")


@pytest.fixture
def node(engine):
    return Node.of(engine)


@pytest.fixture
def namespace(node):
    node.create("Namespace", name := f"team-{uuid.uuid4().hex[:6]}")
    until(lambda: node.get("serviceaccounts", f"--namespace={name}"))
    return name


def test_every_key_reaches_the_pod(jobs, node, namespace, tmp_path):
    inside = f"--namespace={namespace}"
    node.kubectl("create", "serviceaccount", "trainer", inside)
    node.kubectl("create", "secret", "generic", "db", "--from-literal=password=p", inside)
    gpu = json.dumps({"status": {"capacity": {"nvidia.com/gpu": "1"}}})
    node.kubectl("patch", "node/node", "--subresource=status", "--type=merge", f"--patch={gpu}")
    (tmp_path / "data.txt").write_text("on the node")
    backend = jobs.backend(
        namespace=namespace,
        service_account="trainer",
        cpus=0.25,
        memory="200Mi",
        gpus=1,
        node_selector={"kubernetes.io/hostname": "node"},
        tolerations=["spot=true:NoSchedule"],
        volumes=[f"{tmp_path}:/data:ro"],
        secrets={"DB_PASSWORD": "db/password"},
        patch={"containers": [{"workingDir": "/data"}]},
    )
    code = "tell([open('data.txt').read(), os.environ['DB_PASSWORD'], os.environ['TOKEN']])"
    handles = jobs.submit(backend, jobs.request(code, env={"TOKEN": "hush-hush"}))
    [state] = jobs.ended(backend, handles)
    assert jobs.told == [["on the node", "p", "hush-hush"]], state

    [pod] = node.get("pods", inside)
    limits = {"cpu": "250m", "memory": "200Mi", "nvidia.com/gpu": "1"}
    assert pod["spec"]["containers"][0]["resources"]["limits"] == limits
    assert pod["spec"]["serviceAccountName"] == "trainer"
    assert "hush-hush" not in json.dumps(node.get("jobs,pods", inside))
    backend.release(handles)
    until(
        lambda: [it["metadata"]["name"] for it in node.get("jobs,pods,secrets", inside)] == ["db"]
    )


def test_a_mistyped_patch_is_refused(jobs):
    with pytest.raises(StepwellError, match="priorityClasName"):
        jobs.submit(jobs.backend(patch={"priorityClasName": "high"}), "pass")


def test_a_busy_node_is_waited_for_and_polled_in_bulk(jobs, node):
    room = json.dumps({"status": {"capacity": {"example.com/seat": "1"}}})
    node.kubectl("patch", "node/node", "--subresource=status", "--type=merge", f"--patch={room}")
    backend = jobs.backend(resources={"example.com/seat": 1}, schedule_timeout=0, grace=0)
    until(lambda: "example.com/seat" in node.get("node/node")[0]["status"]["allocatable"])
    handles = jobs.submit(backend, jobs.request("tell(0); time.sleep(600)", count=6))
    jobs.hear()
    before = len(node.requests())
    waiting = [state for state in backend.poll(handles) if "Insufficient" in state.message]
    assert [state.phase for state in waiting] == ["pending"] * 5
    assert len(node.requests()) - before <= 4


def test_a_request_over_the_quota_is_unschedulable(jobs, node, namespace):
    node.kubectl("create", "quota", "small", "--hard=cpu=1", f"--namespace={namespace}")
    until(lambda: node.get("quota", f"--namespace={namespace}")[0]["status"])
    backend = jobs.backend(namespace=namespace, cpus=2, schedule_timeout=0)
    [state] = jobs.ended(backend, jobs.submit(backend, "pass"))
    assert state.cause == "unschedulable"
    assert "exceeded quota" in state.message


def test_a_loaded_image_is_pinned_at_once_and_without_a_job(jobs, node, engine):
    before = engine.submitted()
    for version in (b"1", b"2"):
        node.load(image := shell_image().plus({"version": version}), "localhost/loaded:dev")
        assert jobs.backend(image="localhost/loaded:dev").image() == digest(image.config)
    assert engine.submitted() == before
    with pytest.raises(StepwellError, match="can't be pulled: ErrImageNeverPull"):
        jobs.backend(image="localhost/absent:dev").image()


def test_a_private_tag_is_pinned_by_its_registry(jobs, node, namespace, tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    with image_registry.start(tmp_path) as registry:
        pinned = registry.push(python_image().plus({"version": b"old"}), "team/train", "7")
        keys = {"image": f"{registry.host}/team/train:7", "namespace": namespace}
        node.kubectl(
            *("create", "secret", "generic", "pull", f"--namespace={namespace}"),
            "--type=kubernetes.io/dockerconfigjson",
            f"--from-literal=.dockerconfigjson={registry.docker_config}",
        )
        backend, before = jobs.backend(**keys, image_pull_secrets="pull"), len(node.requests())
        assert backend.image() == pinned
        assert {request["verb"] for request in node.requests()[before:]} == {"get"}

        moved = registry.push(shell_image(), "team/train", "7")
        handles = backend.submit(jobs.request("tell(open('/version').read())", image=pinned))
        assert jobs.ended(backend, handles)[0].cause == "exit"
        assert jobs.told == ["old"]

        # With the driver's login alone the tag is known, and the node's pull fails.
        (tmp_path / "config.json").write_text(registry.docker_config)
        backend = jobs.backend(**keys)
        assert backend.image() == moved
        assert jobs.ended(backend, jobs.submit(backend, "pass"))[0].cause == "image"


def test_a_driver_in_a_pod_needs_few_rights(jobs, node, namespace, tmp_path, monkeypatch):
    inside, image = f"--namespace={namespace}", jobs.backend().image()
    rights = {"jobs": "create,get,list,patch,delete", "pods": "list,delete", "secrets": "create"}
    for kind, verbs in rights.items():
        node.kubectl("create", "role", kind, f"--resource={kind}", f"--verb={verbs}", inside)
        account = f"--serviceaccount={namespace}:default"
        node.kubectl("create", "rolebinding", kind, f"--role={kind}", account, inside)
    (tmp_path / "token").write_text(node.kubectl("create", "token", "default", inside).strip())
    (tmp_path / "namespace").write_text(namespace)
    [endpoint] = node.get("endpointslices/kubernetes")
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", endpoint["endpoints"][0]["addresses"][0])
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(endpoint["ports"][0]["port"]))
    client = "kubernetes.config.incluster_config"
    monkeypatch.setattr(f"{client}.SERVICE_TOKEN_FILENAME", str(tmp_path / "token"))
    monkeypatch.setattr(f"{client}.SERVICE_CERT_FILENAME", str(node.folder / "tls.crt"))
    monkeypatch.setattr(
        "stepwell.backends.kubernetes.backend._OWN_NAMESPACE", tmp_path / "namespace"
    )

    for cpus, cause in [(0.1, "exit"), (999, "unschedulable")]:
        backend = jobs.backend(image=image, cpus=cpus, schedule_timeout=0)
        [state] = jobs.ended(backend, jobs.submit(backend, "pass"))
        assert (state.cause, state.code) == (cause, 0)
    assert len(node.get("jobs", inside)) == 2
