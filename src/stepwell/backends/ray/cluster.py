"""This runs on the Ray cluster: a task for each job, and an actor that owns the tasks.

A task dies with the process that started it, so the driver leaves that to a detached actor on the
head node. This module is sent by value and must use nothing else of Stepwell's, so that Ray's own
Python needn't have it.
"""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

StateFields = dict[str, Any]  # These are the fields of a `JobState`.

# An actor whose driver never came back ends after this long without a call.
_EMPTY_SECONDS = 10 * 60
_ABANDONED_SECONDS = 24 * 3600

# Nodes that were started together with the head may still be joining.
_FIXED_CLUSTER_SECONDS = 10
_GROWING_CLUSTER_SECONDS = 20 * 60

_LOG_BYTES = 8192
_POLL_SECONDS = 0.5

# This script ends the job when its input closes, as it also does if Ray kills the worker.
_WATCHDOG = """
read _
kill -TERM "$1"
left=$2
while [ "$left" -gt 0 ] && kill -0 "$1"; do sleep 1; left=$((left - 1)); done
kill -KILL "-$1"
rm -rf "$3"
"""


def _ended(cause: str, message: str = "", code: int = 0, log: str = "") -> StateFields:
    return {"phase": "ended", "cause": cause, "message": message, "code": code, "log": log}


@dataclass
class _RayJob:
    """This is what the owner knows of one job and of its Ray task."""

    spec: dict[str, Any]
    index: int
    task: Any
    group: Any = None  # The nodes of one step share this placement group.
    node: str = ""  # This is set once it has begun.
    stop_cause: str = ""  # This is set once it must stop.
    unfit_since: float | None = None  # Since then, no live node could hold it.
    ending: StateFields | None = None


def stepwell_job(owner: Any, key: str) -> tuple[int, str] | None:
    """Run one job as a Ray task. It fetches its spec, which keeps secrets out of Ray's records."""
    begun = ray.get(owner.begin.remote(key, ray.get_runtime_context().get_node_id()))
    if begun is None:
        return None
    spec, index = begun
    answer = owner.must_stop.remote(key)

    def must_stop() -> bool:
        nonlocal answer
        try:
            if ray.get(answer, timeout=0.1):
                return True
        except ray.exceptions.GetTimeoutError:
            return False
        except ray.exceptions.ActorUnavailableError:
            pass
        answer = owner.must_stop.remote(key)
        return False

    address = (
        {spec["address_variable"]: ray.util.get_node_ip_address()} if spec["nodes"] > 1 else {}
    )
    return run_process(
        [os.path.expanduser(spec["python"] or sys.executable), *spec["arguments"]],
        {**spec["env"], spec["index_variable"]: str(index), **address},
        spec["grace"],
        must_stop,
    )


class StepwellJobOwner:
    """This actor starts the tasks and keeps their states. A job's key is `<name>/<index>`."""

    def __init__(self) -> None:
        self._jobs: dict[str, _RayJob] = {}
        self._me = ray.get_runtime_context().current_actor
        # Workers can be reused even with GPUs, since only their children touch those.
        self._task = ray.remote(max_retries=0, max_calls=0)(stepwell_job)
        self._has_autoscaler = _has_autoscaler()
        self._nodes: dict[str, dict[str, Any]] = {}
        self._draining: tuple[float, set[str]] = (0, set())
        self._last_call = time.monotonic()
        threading.Thread(target=self._end_when_abandoned, daemon=True).start()

    def submit(self, spec: dict[str, Any]) -> list[str]:
        self._last_call = time.monotonic()
        self._known_nodes()
        needs = dict(spec["needs"])
        options = {
            "name": spec["title"] or spec["name"],
            "num_cpus": needs.pop("CPU", 0),
            "num_gpus": needs.pop("GPU", 0),
            "memory": needs.pop("memory", None),
            "resources": needs,
            "runtime_env": spec["runtime_env"] or None,
        }
        keys = [f"{spec['name']}/{index}" for index in range(spec["count"])]
        group, place = None, {"label_selector": spec["labels"]}
        for index, key in enumerate(keys):
            if (nodes := spec["nodes"]) > 1:
                group = group if index % nodes else _placement_group(spec)
                strategy = PlacementGroupSchedulingStrategy(group, index % nodes)
                place = {"scheduling_strategy": strategy}
            task = self._task.options(**options, **place).remote(self._me, key)
            self._jobs[key] = _RayJob(spec, index, task, group)
        return keys

    def find(self, name: str) -> list[str]:
        return [key for key, job in self._jobs.items() if job.spec["name"] == name]

    def poll(self, keys: Sequence[str]) -> dict[str, StateFields]:
        self._last_call = time.monotonic()
        jobs = {key: self._jobs[key] for key in keys if key in self._jobs}
        unended = {job.task: job for job in jobs.values() if not job.ending}
        for task in ray.wait(list(unended), num_returns=len(unended), timeout=0)[0]:
            unended[task].ending = _ending(unended[task])
        for group in {job.group.id: job.group for job in jobs.values() if job.group}.values():
            members = [job for job in self._jobs.values() if job.group is group]
            if all(job.ending for job in members):  # Another step may be waiting for its room.
                ray.util.remove_placement_group(group)
                for job in members:
                    job.group = None
        are_waiting = any(not job.node and not job.ending for job in jobs.values())
        nodes = self._known_nodes() if are_waiting else []
        refused = _refused_by_autoscaler() if are_waiting and self._has_autoscaler else []
        return {key: self._state(job, nodes, refused) for key, job in jobs.items()}

    def cancel(self, keys: Sequence[str]) -> None:
        for job in filter(None, map(self._jobs.get, keys)):
            if job.node:
                job.stop_cause = "cancelled"
            elif not job.ending:
                _withdraw(job, _ended("cancelled"))

    def release(self, keys: Sequence[str]) -> None:
        for key in keys:
            if (job := self._jobs.pop(key, None)) and job.group:
                ray.util.remove_placement_group(job.group)

    def retire(self) -> None:
        """End this actor, unless it has jobs for a later driver to find."""
        if not self._jobs:
            ray.actor.exit_actor()

    def begin(self, key: str, node: str) -> tuple[dict[str, Any], int] | None:
        """Give a task its spec and index, or None if it was withdrawn or Ray tries it again."""
        job = self._jobs.get(key)
        if job is None or job.ending or job.node:
            return None
        job.node = node
        return job.spec, job.index

    def must_stop(self, key: str) -> bool:
        now = self._last_call = time.monotonic()
        if now > self._draining[0]:
            self._draining = now + 1, set(ray._private.state.state.get_draining_nodes())
        job = self._jobs.get(key)
        if job and not job.stop_cause and job.node in self._draining[1]:
            job.stop_cause = "preempted"
        return job is None or bool(job.stop_cause)

    def _known_nodes(self) -> list[dict[str, Any]]:
        """List the nodes, with what the dead ones had, which Ray forgets and may come back."""
        for node in ray.nodes():
            known = node if node["Alive"] else self._nodes.get(node["NodeID"], node)
            self._nodes[node["NodeID"]] = {**known, "Alive": node["Alive"]}
        return list(self._nodes.values())

    def _state(
        self, job: _RayJob, nodes: list[Any], refused: list[dict[str, float]]
    ) -> StateFields:
        if job.ending or job.node:
            return job.ending or {"phase": "running"}
        spec = job.spec
        may_grow = self._has_autoscaler and spec["needs"] not in refused
        lack = shortage(spec["needs"], spec["labels"], nodes, may_grow, spec["nodes"])
        if lack is None:
            job.unfit_since = None
            return {"phase": "pending", "message": "waiting for room on a Ray node"}
        job.unfit_since = job.unfit_since or time.monotonic()
        chosen = spec["schedule_timeout"]
        if time.monotonic() - job.unfit_since < (lack.patience if chosen is None else chosen):
            return {"phase": "pending", "message": f"waiting for a new node, as {lack.message}"}
        return _withdraw(job, _ended("unschedulable", lack.message))

    def _end_when_abandoned(self) -> None:
        while time.monotonic() - self._last_call < (
            _ABANDONED_SECONDS if self._jobs else _EMPTY_SECONDS
        ):
            time.sleep(60)
        ray.kill(self._me)


def _placement_group(spec: dict[str, Any]) -> Any:
    """Reserve room for all nodes at once, on as many machines as the cluster has."""
    labels = {"bundle_label_selector": [spec["labels"]] * spec["nodes"]} if spec["labels"] else {}
    return ray.util.placement_group([spec["needs"]] * spec["nodes"], "SPREAD", **labels)


def _withdraw(job: _RayJob, ending: StateFields) -> StateFields:
    job.ending = ending
    ray.cancel(job.task)
    return ending


def _ending(job: _RayJob) -> StateFields:
    errors = ray.exceptions
    try:
        outcome = ray.get(job.task)
    except errors.RayError as error:
        causes = {
            errors.OutOfMemoryError: "memory",
            errors.RuntimeEnvSetupError: "image",
            errors.TaskUnschedulableError: "unschedulable",
            errors.NodeDiedError: "preempted",
            errors.LocalRayletDiedError: "preempted",
            # The job is a process of its own, so only the node's end takes its worker.
            errors.WorkerCrashedError: "preempted",
        }
        cause = next((cause for kind, cause in causes.items() if isinstance(error, kind)), "lost")
        lines = str(error).strip().splitlines() or [type(error).__name__]
        if cause == "image":
            message = f"Ray can't set up its `runtime_env`: {lines[-1]}"
            hint = "Correct the target's `runtime_env`."
            return _ended(cause, message, log="\n".join(lines[-20:])) | {"hint": hint}
        return _ended(job.stop_cause or cause, " ".join(lines[:2])[:500])
    if outcome is None:
        return _ended("preempted", "its Ray node went away")
    code, log = outcome
    if job.stop_cause:
        message = "its Ray node is being drained" if job.stop_cause == "preempted" else ""
        return _ended(job.stop_cause, message, code, log)
    return _ended("exit", code=code, log=log if code else "")


def _has_autoscaler() -> bool:
    """Look for an autoscaler, as Ray has no call for it. Without one, the monitor has no config."""
    import psutil  # It comes with Ray.

    address = f"--gcs-address={ray.get_runtime_context().gcs_address}"
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        if address in words and any(word.endswith("/monitor.py") for word in words):
            return any(word.startswith("--autoscaling-config") for word in words)
    return True  # It is elsewhere, as with KubeRay.


def _refused_by_autoscaler() -> list[dict[str, float]]:
    """List the requests that no kind of node fits. Only the autoscaler's second version tells."""
    from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply

    answer = ray._private.worker.global_worker.gcs_client.get_cluster_status(timeout_s=10)
    requests = GetClusterStatusReply.FromString(
        answer
    ).autoscaling_state.infeasible_resource_requests
    return [dict(request.resources_bundle) for request in requests]


class Shortage(NamedTuple):
    """No live node could hold a job. Ray itself would let such a task wait for ever."""

    message: str
    patience: float  # After this many seconds of it, the job is given up.


def shortage(
    needs: Mapping[str, float],
    labels: Mapping[str, str],
    nodes: Sequence[Mapping[str, Any]],
    may_grow: bool,
    count: int = 1,
) -> Shortage | None:
    """Say what is lacking, or None if a live node is large enough, even if it is busy.

    `nodes` is as in `ray.nodes()`.
    """
    fitting = [node for node in nodes if _fits(needs, labels, node)]
    room = sum(
        min((node["Resources"][name] // amount for name, amount in needs.items()), default=count)
        for node in fitting
        if node["Alive"]
    )
    if room >= count:
        return None
    live = [node for node in nodes if node["Alive"]]
    most = {name: max((n["Resources"].get(name, 0) for n in live), default=0) for name in needs}
    wanted = ", ".join(f"{name}={_amount(name, needs[name])}" for name in needs)
    message = f"no Ray node has {wanted}"
    if room:
        message = f"the Ray cluster has room for {room:g} of {count} nodes with {wanted}"
    if labels:
        message += " with the labels " + ", ".join(f"{k}={v}" for k, v in labels.items())
    if scarce := [
        f"{name}={_amount(name, most[name])}" for name in needs if most[name] < needs[name]
    ]:
        message += f" (the most on one node is {', '.join(scarce)})"
    # A node that fitted and has gone may well be replaced.
    is_hopeful = may_grow or any(not node["Alive"] for node in fitting)
    return Shortage(message, _GROWING_CLUSTER_SECONDS if is_hopeful else _FIXED_CLUSTER_SECONDS)


def _fits(needs: Mapping[str, float], labels: Mapping[str, str], node: Mapping[str, Any]) -> bool:
    is_large = all(node["Resources"].get(name, 0) >= amount for name, amount in needs.items())
    return is_large and all(_matches(rule, node["Labels"].get(key)) for key, rule in labels.items())


def _matches(rule: str, value: str | None) -> bool:
    """Match a label against one of Ray's selectors: `a`, `in(a,b)`, or either after `!`."""
    body = rule.removeprefix("!")
    choices = body[3:-1].split(",") if body.startswith("in(") else [body]
    return (value in [choice.strip() for choice in choices]) != rule.startswith("!")


def _amount(name: str, amount: float) -> str:
    return f"{amount / 2**30:.3g}Gi" if name == "memory" else f"{amount:g}"


def run_process(
    command: Sequence[str], env: Mapping[str, str], grace: int, must_stop: Callable[[], bool]
) -> tuple[int, str]:
    """Run a job's process on this node, and return its exit code and the end of its output."""
    with (
        tempfile.TemporaryDirectory(prefix="stepwell-", ignore_cleanup_errors=True) as folder,
        tempfile.TemporaryFile() as log,
    ):
        try:
            job = subprocess.Popen(
                command,
                cwd=folder,
                env={**os.environ, **env},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            return 127, f"{command[0]} can't be started on {os.uname().nodename}: {error}"
        code = _watch(job, grace, folder, must_stop)
        log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_BYTES))
        return 128 - code if code < 0 else code, log.read().decode(errors="replace")


def _watch(
    job: "subprocess.Popen[bytes]", grace: int, folder: str, must_stop: Callable[[], bool]
) -> int:
    with subprocess.Popen(
        ["/bin/sh", "-c", _WATCHDOG, "stepwell-watchdog", str(job.pid), str(grace), folder],
        stdin=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as watchdog:
        assert watchdog.stdin
        while job.returncode is None:
            try:
                job.wait(_POLL_SECONDS)
            except subprocess.TimeoutExpired:
                if must_stop():
                    watchdog.stdin.close()
        for group in (watchdog.pid, job.pid):
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(group, signal.SIGKILL)
    return job.returncode
