"""This process talks to Ray for the driver. Its arguments are a socket and an address.

A handle is `<name of the owning actor>/<key>`.
"""

import json
import os
import socket
import sys
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import ray

from stepwell.backends.common import group_handles
from stepwell.backends.ray import cluster
from stepwell.backends.ray.backend import CLIENT_SCHEME, LOCAL

_NAMESPACE = "stepwell"
_HEAD = "node:__internal_head__"
# Data goes through the store, so Ray needs little memory for its objects.
_LOCAL_OPTIONS = {"include_dashboard": False, "object_store_memory": 100 << 20}
_ANSWER_SECONDS = 120
_LOST = {"phase": "ended", "cause": "lost", "message": "the Ray cluster no longer knows the job"}


class RayClient:
    """This carries out the driver's calls, mostly by passing them to the actors that own jobs."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._actors: dict[str, Any] = {}
        self._own = ""  # This names the actor that takes new jobs.
        ray.cloudpickle.register_pickle_by_value(cluster)

    def answer(self, method: str, argument: object) -> dict[str, Any]:
        """Call a method by name, and give its value or its error as plain data."""
        # Every connection is one more job in Ray's lists, which a reused run shouldn't leave.
        must_connect = method != "identify" or self._address.startswith(CLIENT_SCHEME)
        try:
            if must_connect and not ray.is_initialized():
                options = _LOCAL_OPTIONS if self._address == LOCAL else {}
                ray.init(self._address, namespace=_NAMESPACE, log_to_driver=False, **options)
            return {"value": getattr(self, method)(argument)}
        except Exception as error:
            cause = getattr(error, "cause", None) or error
            return {"error": str(cause) or type(cause).__name__, "connected": ray.is_initialized()}

    def identify(self, address: str) -> str:
        """Give a text that differs each time a cluster is started."""
        if address.startswith(CLIENT_SCHEME):
            return next(str(n["NodeID"]) for n in ray.nodes() if _HEAD in n["Resources"])
        found = ray._private.services.canonicalize_bootstrap_address(address)
        return str(ray._raylet.GcsClient(found).cluster_id.hex())

    def submit(self, spec: dict[str, Any]) -> list[str]:
        answers = self._ask("submit", {self._own: spec}) if self._own else {}
        if not answers:
            self._own = f"owner-{uuid.uuid4().hex[:12]}"
            options = {"name": self._own, "lifetime": "detached", "num_cpus": 0}
            actor = ray.remote(cluster.StepwellJobOwner).options(
                resources={_HEAD: 0.001}, **options
            )
            self._actors[self._own] = actor.remote()
            keys = ray.get(self._actors[self._own].submit.remote(spec), timeout=_ANSWER_SECONDS)
            answers = {self._own: keys}
        return [f"{self._own}/{key}" for key in answers[self._own]]

    def find(self, name: str) -> list[str]:
        answers = self._ask("find", dict.fromkeys(ray.util.list_named_actors(), name))
        return [f"{actor}/{key}" for actor, keys in answers.items() for key in keys]

    def poll(self, handles: Sequence[str]) -> list[cluster.StateFields]:
        answers = self._ask("poll", group_handles(handles))
        parts = (handle.partition("/") for handle in handles)
        return [answers.get(actor, {}).get(key, _LOST) for actor, _, key in parts]

    def cancel(self, handles: Sequence[str]) -> None:
        self._ask("cancel", group_handles(handles))

    def release(self, handles: Sequence[str]) -> None:
        self._ask("release", group_handles(handles))

    def close(self) -> None:
        retirements = [actor.retire.remote() for actor in self._actors.values()]
        if retirements:
            ray.wait(retirements, num_returns=len(retirements), timeout=5)
        ray.shutdown()

    def _ask(self, method: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """Call each actor with its argument. Those that are gone are left out."""
        calls, answers = {}, {}
        for name, argument in arguments.items():
            if name not in self._actors:
                try:
                    self._actors[name] = ray.get_actor(name)
                except ValueError:
                    continue
            calls[name] = getattr(self._actors[name], method).remote(argument)
        for name, call in calls.items():
            with suppress(ray.exceptions.ActorDiedError):
                answers[name] = ray.get(call, timeout=_ANSWER_SECONDS)
        return answers


def serve(descriptor: int, address: str) -> None:
    """Answer each line of JSON with another, until the driver closes the socket or dies."""
    os.set_inheritable(descriptor, False)
    client = RayClient(address)
    with socket.socket(fileno=descriptor) as channel, suppress(ConnectionError):
        for line in channel.makefile("rb"):
            answer = client.answer(*json.loads(line))
            channel.sendall(json.dumps(answer).encode() + b"\n")
    client.close()


if __name__ == "__main__":
    serve(int(sys.argv[1]), sys.argv[2])
