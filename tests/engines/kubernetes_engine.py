"""This runs a cluster of one real node. Its pods can reach `NODE_ADDRESS`, and have no DNS."""

import json
import os
import resource
import signal
import subprocess
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from engines.base import NODE_ADDRESS, Engine
from engines.images import PYTHON_IMAGE, SHELL_IMAGE, Image, python_image, shell_image
from engines.jobs import until
from engines.network import add_node_address
from engines.sandbox import ADMIN_PATH, pod_network, removing_bridge
from servers.processes import BINARIES, free_port, require_isolation

PROGRAMS = BINARIES.parent / "kubernetes" / "bin"

_PAUSE_IMAGE = "localhost/pause:test"
_CONTROLLERS = {"cpu", "cpuacct", "cpuset", "memory", "devices", "freezer", "blkio", "pids"}


class Node:
    """This is the tests' own way to the cluster, apart from the code under test."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.env = {
            "PATH": f"{PROGRAMS}:{ADMIN_PATH}",
            "HOME": str(folder),
            "KUBECONFIG": str(folder / "kubeconfig"),
        }

    @classmethod
    def of(cls, engine: Engine) -> "Node":
        return cls(Path(engine.env["KUBECONFIG"]).parent)

    def kubectl(self, *arguments: str, feed: object = None) -> str:
        return self._run(["kubectl", *arguments], json.dumps(feed).encode())

    def get(self, *arguments: str) -> list[dict]:
        found = json.loads(self.kubectl("get", *arguments, "--output=json"))
        return found.get("items", [found])

    def create(self, kind: str, name: str, api: str = "v1", **fields: object) -> None:
        manifest = {"apiVersion": api, "kind": kind, "metadata": {"name": name}, **fields}
        self.kubectl("create", "--filename=-", feed=manifest)

    def load(self, image: Image, name: str) -> None:
        """Load an image onto the node, as `kind load` does."""
        socket = f"--address={self.folder}/containerd.sock"
        self._run(
            ["ctr", socket, "--namespace=k8s.io", "images", "import", "-"], image.archive(name)
        )

    def requests(self) -> list[dict]:
        """List all that Stepwell has asked of the API server."""
        events = map(json.loads, (self.folder / "audit.log").read_text().splitlines())
        return [event for event in events if event.get("userAgent") == "stepwell"]

    def submitted(self) -> int:
        made = [event for event in self.requests() if event["responseStatus"]["code"] == 201]
        jobs = [event for event in made if event["objectRef"]["resource"] == "jobs"]
        return sum(event["requestObject"]["spec"]["completions"] for event in jobs)

    def live_pods(self) -> list[dict]:
        """List the pods whose container runs or may yet start. Their phase lags by a second."""

        def is_live(pod: dict) -> bool:
            state = pod["status"].get("containerStatuses", [{}])[0].get("state", {})
            is_over = "terminated" in state or "deletionTimestamp" in pod["metadata"]
            return "running" in state or not (is_over or pod["status"]["phase"] == "Failed")

        return list(filter(is_live, self.get("pods", "--all-namespaces")))

    def evict(self) -> None:
        """Evict the pods, as `kubectl drain` does."""
        for pod in self.live_pods():
            where = {key: pod["metadata"][key] for key in ("name", "namespace")}
            path = "/api/v1/namespaces/{namespace}/pods/{name}/eviction".format(**where)
            eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": where}
            self.kubectl("create", f"--raw={path}", "--filename=-", feed=eviction)

    def _run(self, command: list[str], feed: bytes) -> str:
        done = subprocess.run(command, env=self.env, input=feed, capture_output=True)
        if done.returncode:
            raise RuntimeError(f"{command}: {done.stderr.decode()}")
        return done.stdout.decode()


@contextmanager
def start(folder: Path) -> Iterator[Engine]:
    require_isolation()
    if not (PROGRAMS / "kubelet").exists():
        raise RuntimeError("Kubernetes is missing. Run tests/engines/install_kubernetes.sh.")
    add_node_address()
    node, ports = Node(folder), [str(free_port()) for _ in range(3)]
    _write_logins(folder, ports[0])
    _write_settings(folder)
    pause = Image(shell_image().layers, ("sleep", "2147483647"))
    images = {_PAUSE_IMAGE: pause, SHELL_IMAGE: shell_image(), PYTHON_IMAGE: python_image()}
    for number, (name, image) in enumerate(images.items()):
        (folder / f"{number}.tar").write_bytes(image.archive(name))
    with removing_bridge("pods0"), _own_cgroups() as cgroups, _running(node, ports, cgroups):
        yield Engine(
            "kubernetes",
            target={"backend": "kubernetes", "image": PYTHON_IMAGE},
            env={"KUBECONFIG": node.env["KUBECONFIG"]},
            submitted=node.submitted,
            active=lambda: len(node.live_pods()),
            preempt=node.evict,
            can={
                "memory": {"memory": "300Mi"},
                "timeout": {"time": "3s"},
                "image": {"image": f"localhost/no-such-image@sha256:{'0' * 64}"}
                | {"image_pull_policy": "Never"},
                "unschedulable": {"cpus": 999, "schedule_timeout": "1s"},
            },
        )


@contextmanager
def _running(node: Node, ports: list[str], cgroups: dict[str, Path]) -> Iterator[None]:
    join = 'for folder in $CGROUPS; do echo $$ >"$folder/cgroup.procs"; done; exec "$@"'
    apart = ["--mount", "--pid", "--uts", "--ipc", "--cgroup", "--kill-child", "--mount-proc"]
    script = [Path(__file__).with_name("kubernetes_node.sh"), NODE_ADDRESS, *ports, *cgroups]
    env = node.env | {"CGROUPS": " ".join(map(str, cgroups.values()))}
    log = node.folder / "node.log"

    def is_ready() -> bool:
        assert process.poll() is None, log.read_text()
        if not (node.folder / "kubelet.log").exists():
            return False
        with suppress(RuntimeError):
            found, _ = node.get("node/node", "serviceaccount/default")
            states = {each["type"]: each["status"] for each in found["status"]["conditions"]}
            return states["Ready"] == "True" and not found["spec"].get("taints")
        return False

    command = ["sh", "-ec", join, "sh", "unshare", *apart, *script]
    with (
        log.open("wb") as out,
        subprocess.Popen(command, cwd=node.folder, env=env, stdout=out, stderr=out) as process,
    ):
        try:
            until(is_ready, 150)
            yield
        finally:
            process.send_signal(signal.SIGKILL)


@contextmanager
def _own_cgroups() -> Iterator[dict[str, Path]]:
    """Make a child of each cgroup that this process is in, by its controllers."""
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    name = f"stepwell-{uuid.uuid4().hex[:8]}"
    folders = {
        controllers: Path(f"/sys/fs/cgroup/{controllers.removeprefix('name=')}{path}", name)
        for _, controllers, path in lines
        if {*controllers.split(",")} & {*_CONTROLLERS, "name=systemd"}
    }
    if "cpuset" not in folders:
        raise RuntimeError("The test cluster needs cgroup v1, alone or beside v2.")

    def are_removed() -> bool:
        with suppress(OSError):  # until the last of the processes is gone
            for top in folders.values():
                for folder, _, _ in os.walk(top, topdown=False):
                    os.rmdir(folder)
        return not any(folder.exists() for folder in folders.values())

    try:
        for folder in folders.values():
            folder.mkdir()
        for setting in ("cpuset.cpus", "cpuset.mems"):
            inherited = (folders["cpuset"].parent / setting).read_text()
            (folders["cpuset"] / setting).write_text(inherited)
        yield folders
    finally:
        until(are_removed)


def _write_logins(folder: Path, port: str) -> None:
    certificate = ["-subj", "/CN=cluster", "-addext", f"subjectAltName=IP:{NODE_ADDRESS}"]
    files = ["-keyout", "tls.key", "-out", "tls.crt"]
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *certificate, *files]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    token = uuid.uuid4().hex
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    server = {"server": f"https://{NODE_ADDRESS}:{port}"}
    server["certificate-authority"] = str(folder / "tls.crt")
    config = {
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
    }
    (folder / "kubeconfig").write_text(json.dumps(config))


def _write_settings(folder: Path) -> None:
    (folder / "networks").mkdir()
    network = pod_network("pods0", "10.202.0.0/24", folder)
    (folder / "networks/pods.conflist").write_text(json.dumps(network))
    (folder / "containerd.toml").write_text(f"""
        version = 2
        root = "{folder}/containerd"
        grpc.address = "{folder}/containerd.sock"
        plugins."io.containerd.internal.v1.opt".path = "/run/opt"
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{_PAUSE_IMAGE}"
        disable_apparmor = true
        restrict_oom_score_adj = true
        cni = {{bin_dir = "/usr/lib/cni", conf_dir = "{folder}/networks"}}
        registry.config_path = "{folder}/registries"
    """)
    kubelet = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "address": NODE_ADDRESS,
        "port": free_port(),
        "healthzPort": 0,
        "containerRuntimeEndpoint": f"unix://{folder}/containerd.sock",
        "cgroupDriver": "cgroupfs",
        "evictionHard": {"memory.available": "100Mi"},
        "failSwapOn": False,
        "imageGCHighThresholdPercent": 100,
        "makeIPTablesUtilChains": False,
        "maxOpenFiles": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
        "oomScoreAdj": 0,
        "resolvConf": "",
        "volumePluginDir": "/run/flex",
    }
    (folder / "kubelet.json").write_text(json.dumps(kubelet))
    jobs = [{"group": "batch", "resources": ["jobs"]}]
    rules = [
        {"level": "Request", "verbs": ["create"], "resources": jobs},
        {"level": "None", "verbs": ["watch", "update"]},
        {"level": "None", "users": ["system:apiserver"]},
        {"level": "Metadata"},
    ]
    policy = {"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": rules}
    (folder / "audit.json").write_text(json.dumps(policy | {"omitStages": ["RequestReceived"]}))
