"""The process that talks to Ray for the driver. Its arguments are a socket and an address.

A handle is `<overseer>/<key>`.
"""

import json
import os
import socket
import sys
import uuid
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import ray

from stepwell.backends.ray import overseer, placement, process

_NAMESPACE = "stepwell"
_PATIENCE = 120
_LOST = {"phase": "ended", "cause": "lost", "message": "the Ray cluster no longer knows the job"}


class Client:
    def __init__(self, address: str) -> None:
        for module in (overseer, placement, process):
            ray.cloudpickle.register_pickle_by_value(module)
        options = {"include_dashboard": False} if address == "local" else {}
        ray.init(address, namespace=_NAMESPACE, log_to_driver=False, **options)
        self._actors: dict[str, Any] = {}
        self._own = ""

    def submit(self, order: dict[str, Any]) -> list[str]:
        answers = self._ask("submit", {self._own: order}) if self._own else {}
        if not answers:
            self._own = f"overseer-{uuid.uuid4().hex[:12]}"
            options = {"name": self._own, "lifetime": "detached", "num_cpus": 0}
            on_head = {"node:__internal_head__": 0.001}
            actor = ray.remote(overseer.StepwellOverseer).options(resources=on_head, **options)
            self._actors[self._own] = actor.remote()
            keys = ray.get(self._actors[self._own].submit.remote(order), timeout=_PATIENCE)
            answers = {self._own: keys}
        return [f"{self._own}/{key}" for key in answers[self._own]]

    def find(self, name: str) -> list[str]:
        answers = self._ask("find", dict.fromkeys(ray.util.list_named_actors(), name))
        return [f"{actor}/{key}" for actor, keys in answers.items() for key in keys]

    def poll(self, handles: Sequence[str]) -> list[overseer.State]:
        answers = self._ask("poll", _by_actor(handles))
        parts = (handle.partition("/") for handle in handles)
        return [answers.get(actor, {}).get(key, _LOST) for actor, _, key in parts]

    def cancel(self, handles: Sequence[str]) -> None:
        self._ask("cancel", _by_actor(handles))

    def release(self, handles: Sequence[str]) -> None:
        self._ask("release", _by_actor(handles))

    def close(self) -> None:
        retirements = [actor.retire.remote() for actor in self._actors.values()]
        if retirements:
            ray.wait(retirements, num_returns=len(retirements), timeout=5)
        ray.shutdown()

    def _ask(self, method: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """Call each overseer with its argument. Those that are gone are left out."""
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
                answers[name] = ray.get(call, timeout=_PATIENCE)
        return answers


def _by_actor(handles: Sequence[str]) -> dict[str, list[str]]:
    keys = defaultdict(list)
    for handle in handles:
        actor, _, key = handle.partition("/")
        keys[actor].append(key)
    return keys


def serve(descriptor: int, address: str) -> None:
    """Answer each line of JSON with another, until the driver closes the socket or dies."""
    os.set_inheritable(descriptor, False)
    client = None
    with socket.socket(fileno=descriptor) as channel, suppress(ConnectionError):
        for line in channel.makefile("rb"):
            method, argument = json.loads(line)
            try:
                client = client or Client(address)
                answer = {"value": getattr(client, method)(argument)}
            except Exception as error:
                cause = getattr(error, "cause", None) or error
                answer = {"error": str(cause) or type(cause).__name__, "connected": bool(client)}
            channel.sendall(json.dumps(answer).encode() + b"\n")
    if client:
        client.close()


if __name__ == "__main__":
    serve(int(sys.argv[1]), sys.argv[2])
