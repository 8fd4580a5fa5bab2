"""This gives a project whose steps go to a real engine, and a gate that can hold them."""

import json
import threading
import uuid
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from engines.base import NODE_ADDRESS
from servers.processes import Minio

SECRET = "s3cr3t-for-the-target"
GATE = """
def gate(name, wait=True):
    from urllib.request import urlopen
    urlopen(f"{os.environ['GATE']}/arrive/{name}").read()
    while wait and urlopen(f"{os.environ['GATE']}/ask/{name}").read() != b"open":
        time.sleep(0.1)
"""


class NodeMinio(Minio):
    """This server listens on every address of the tests' namespace."""

    def command(self):
        command, env = super().command()
        return [word.removeprefix("127.0.0.1") for word in command], env

    def new_store(self):
        name = f"test{uuid.uuid4().hex[:12]}"
        self.make_bucket(name)
        env = self.client_env(f"http://{NODE_ADDRESS}:{self.port}")
        return name, env | {"AWS_EC2_METADATA_DISABLED": "true"}


class Gate(ThreadingHTTPServer):
    def __init__(self, address):
        super().__init__((address, 0), _Answer)
        self.url = f"http://{address}:{self.server_port}"
        self.arrivals = Counter()
        self.opened = set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Steps are killed in the middle of requests."""


class _Answer(BaseHTTPRequestHandler):
    def do_GET(self):
        _, verb, name = self.path.split("/")
        self.server.arrivals[name] += verb == "arrive"
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"open" if name in self.server.opened else b"shut")

    def log_message(self, *_):
        pass


def configure(project, store, env, **targets):
    """Secrets stand in the file as references, as they should."""
    project.env |= env | {"TARGET_TOKEN": SECRET}
    shared = {name: f"${{{name}}}" for name in [*env, "TARGET_TOKEN"]}
    compute = {
        tag: {"grace": 5, **target, "env": shared | target.get("env", {})}
        for tag, target in targets.items()
    }
    project.write("stepwell.yaml", json.dumps({"store": store, "compute": compute}, indent=1))
