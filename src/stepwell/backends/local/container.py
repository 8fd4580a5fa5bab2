"""The backend of a `local` target with an image: each job is a container, named by its handle.

It drives Docker and podman through the command line that they share.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from stepwell.authoring.context import Container, bind_mount
from stepwell.backends import cloud_access, preamble
from stepwell.backends.images import SILENT_MEMORY_KILL, parse_reference, under_init
from stepwell.backends.local.target import LocalTarget
from stepwell.backends.protocol import (
    ADDRESS_VARIABLE,
    INDEX_VARIABLE,
    UPLOAD_SECONDS,
    Backend,
    JobRequest,
    JobState,
    Place,
)
from stepwell.model.errors import StepwellError, UsageError

_LABEL = "stepwell.job"
_STARTING_SECONDS = 120
_OWN_OPTIONS = ("--rm", "--name", "--restart", "--detach", "-d", "--entrypoint")
_ABSENT = r"(?i)no such (container|image|object)|no container with|image not known"
# Given by name, these would steer the client itself.
_CLIENT_PLACE = r"PATH|HOME|TMPDIR|SSL_CERT_(FILE|DIR)|(XDG|LD|DYLD)_.*"
_CLIENT_VARIABLE = rf"(?i){_CLIENT_PLACE}|.*_PROXY|(DOCKER|CONTAINERS?|STORAGE)_.*"


class ContainerBackend(Backend[LocalTarget]):
    """Runs jobs, and commands, in containers on this machine that mount the project in place."""

    target_type = LocalTarget
    in_place = True
    poll_seconds = 0.25
    # This is False for a command that brings its own image, and its own mounts.
    shows_project = True

    def __init__(self, target: LocalTarget, place: Place) -> None:
        super().__init__(target, place)
        self._images: dict[str, dict[str, Any]] = {}
        self._first_seen: dict[str, float] = {}
        # The engine doesn't keep why a container ended, so notes tell any process that polls.
        self._notes = place.local / "containers"

    def check(self) -> None:
        parse_reference(self.target.image or "")
        _installed(self.target.engine)
        if taken := self._given(*_OWN_OPTIONS):
            raise UsageError(
                f"`options` can't hold {taken}, as Stepwell starts and removes the containers",
                "Take it out. To choose the program that runs the steps, set `python`.",
            )

    def image(self) -> str:
        name = self.target.image or ""
        found = self._describe(name)
        self._images[pinned := _pinned(name, found)] = found
        return pinned

    def for_command(self, name: str, image: str, env_names: Sequence[str], gpus: str) -> Container:
        """Describe a container in which a task runs its command. `release` ends it.

        `gpus` are this machine's, as in CUDA_VISIBLE_DEVICES. The named variables are taken from
        the process that starts the container.
        """
        names = [f"--env={name}" for name in env_names if name != "CUDA_VISIBLE_DEVICES"]
        own = [f"--name={name}", f"--label={_LABEL}={name}", "--entrypoint=", "--stop-timeout=0"]
        shared = self._options(image, gpus, {*env_names})
        before, places = _restoring(self.target.env)
        if self._client_folder != self.place.root:
            before += ["/bin/sh", "-c", 'cd "$0" && exec "$@"', str(self._client_folder)]
        start = [*before, self._docker.program, "run", *own, *names, *places, *shared]
        config = self._describe(image)["Config"]
        return Container(start, image, config.get("Entrypoint") or [], config.get("Cmd") or [])

    def submit(self, request: JobRequest) -> list[str]:
        clouds = cloud_access.cloud_variables(self.place.store)
        variables = clouds | dict(request.env)
        gpus = variables.pop("CUDA_VISIBLE_DEVICES", "")
        passing, env, feed = by_name(variables)
        image = request.image or self.image()
        options = [
            *("run", "--detach", "--pull=never", f"--label={_LABEL}={request.name}"),
            f"--entrypoint={self.target.python or 'python3'}",
            f"--stop-timeout={round(self.target.grace) + UPLOAD_SECONDS}",
            *passing,
            *(_mount(path, "readonly") for path in {*cloud_access.login_files(clouds).values()}),
            *self._network(variables),
            *self._for_nodes_and_packages(),
            *self._options(image, gpus, variables.keys()),
        ]
        # By its id, an image is found even after its tag has moved on.
        command = [self._describe(image)["Id"], *under_init(request.arguments)]
        handles = _handles(request.name, request.count)
        attempt = partial(self._docker.attempt, env=env, feed=feed, cwd=self._client_folder)

        def start(index: int) -> None:
            own = [f"--name={handles[index]}", f"--env={INDEX_VARIABLE}={index}"]
            answer = attempt(*options, *own, *command)
            if answer.returncode in (126, 127):
                self._note(handles[index], "image", _complaint(answer))
            elif answer.returncode:
                hint = "Check the target's `options`, `gpus`, `cpus` and `memory`."
                raise self._docker.failure("run", _complaint(answer), hint)

        try:
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(start, range(request.count)))
        except StepwellError:
            self.release(handles)
            raise
        return handles

    def find(self, name: str) -> list[str]:
        asked = ["--all", f"--filter=label={_LABEL}={name}", "--format={{.Names}}"]
        names = self._docker.call("ps", *asked).split()
        indexes = [int(found.rpartition(".")[2]) for found in names if found != name]
        return _handles(name, max(indexes) + 1, True) if indexes else names

    def poll(self, handles: Sequence[str]) -> list[JobState]:
        found = self._docker.inspect("container", handles) if handles else []
        containers = {container["Name"].lstrip("/"): container for container in found}
        return [self._state(handle, containers.get(handle)) for handle in handles]

    def cancel(self, handles: Sequence[str]) -> None:
        states = zip(handles, self.poll(handles), strict=True)
        if live := [handle for handle, state in states if state.phase != "ended"]:
            for handle in live:
                self._note(handle, "cancelled")
            self._docker.begin("stop", *live)

    def release(self, handles: Sequence[str]) -> None:
        if handles:
            hurry = ["--time=0"] * (self._docker.name == "podman")
            self._docker.call("rm", "--force", "--volumes", *hurry, *handles)
        for handle in handles:
            (self._notes / handle).unlink(missing_ok=True)

    @cached_property
    def _docker(self) -> "Docker":
        return Docker(self.target.engine)

    @property
    def _client_folder(self) -> Path:
        """Return where to start the client, as podman drops a file there when memory runs out."""
        return self._notes if self._docker.is_podman and self.target.memory else self.place.root

    def _describe(self, image: str) -> dict[str, Any]:
        """Inspect an image. As with `docker run`, it is pulled only if the engine lacks it."""
        if image in self._images:
            return self._images[image]
        found, reason = self._docker.inspect("image", [image]), "the engine doesn't have it"
        if not found and not parse_reference(image).is_local:
            reason = _complaint(self._docker.attempt("pull", "--quiet", image, timeout=None))
            found = self._docker.inspect("image", [image])
        if not found:
            raise StepwellError(
                f"the image {image} can't be pulled: {reason}",
                f"Correct its name, build it, or run `{self._docker.name} login` for its registry.",
            )
        return found[0]

    def _options(self, image: str, gpus: str, variables: Iterable[str]) -> list[str]:
        """Return the options that jobs and commands share. The user's come last, and so win."""
        try:
            self._notes.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StepwellError(f"can't make {self._notes}: {error.strerror}") from None
        folders = [self.place.root, self.place.local]
        if not cloud_access.cloud_of(self.place.store):
            folders.append(Path(self.place.store))
        project = [*map(_mount, _outermost(folders)), f"--workdir={self.place.root}"]
        set_by_image = self._describe(image)["Config"].get("Env") or ()
        return [
            *(project if self.shows_project else ()),
            # The alternative, under SELinux, is to relabel the user's files for good.
            "--security-opt=label=disable",
            *self._user({*variables, *(pair.partition("=")[0] for pair in set_by_image)}),
            *self._limits(),
            *self._gpus(gpus),
            *self.target.options,
        ]

    def _user(self, variables: set[str]) -> list[str]:
        """Choose the user in the container whose files will belong to the driver's user."""
        if self._given("--user", "-u", "--userns"):
            return []
        if self._docker.is_rootless:
            return ["--user=0:0"]
        options = [f"--user={os.getuid()}:{os.getgid()}"]
        options += [f"--group-add={group}" for group in os.getgroups()]
        options += ["--userns=host"] * self._docker.remaps_users
        # The image doesn't know this user, and libraries need a name and somewhere for caches.
        stand_ins = {"HOME": "/tmp", "USER": "stepwell"} if os.getuid() else {}
        return options + [f"--env={k}={v}" for k, v in stand_ins.items() if k not in variables]

    def _limits(self) -> list[str]:
        options = []
        if cpus := self.target.cpus:
            options.append(f"--cpus={min(cpus, self._docker.cpus or cpus)}")
        if (memory := self.target.memory) and not self._given("--memory", "-m"):
            options += [f"--memory={int(memory)}", f"--memory-swap={int(memory)}"]
        if not self._given("--ipc"):
            # Pools of data loaders fail with the usual 64 MB. Only what is used takes memory.
            options.append(f"--shm-size={int(memory or 8 << 30)}")
        return options

    def _gpus(self, gpus: str) -> list[str]:
        """Pass the GPUs on. Inside they are numbered from 0, so CUDA_VISIBLE_DEVICES stays out."""
        devices = [device.strip() for device in gpus.split(",") if device.strip() not in ("", "-1")]
        if self._docker.is_podman:
            return [f"--device=nvidia.com/gpu={device}" for device in devices]
        return [f'--gpus="device={",".join(devices)}"'] if devices else []

    def _network(self, variables: dict[str, str]) -> list[str]:
        clouds = cloud_access.ENDPOINT_VARIABLES
        is_needed = any(cloud_access.loopback_endpoint(cloud, variables) for cloud in clouds)
        is_needed = is_needed or self.target.nodes > 1
        return ["--network=host"] if is_needed and not self._given("--network", "--net") else []

    def _for_nodes_and_packages(self) -> list[str]:
        is_shared = not self._given("--network", "--net")
        options = [f"--env={ADDRESS_VARIABLE}=127.0.0.1"] * (self.target.nodes > 1 and is_shared)
        if self.target.has_packages:  # They are installed once for the machine.
            options += _mount(cache := preamble.cache()), f"--env=STEPWELL_CACHE={cache}"
        return options

    def _given(self, *names: str) -> str:
        """Return the first of the user's options that is one of these."""
        words = (re.match(r"--[\w-]+|-\w|", option) for option in self.target.options)
        return next((word[0] for word in words if word and word[0] in names), "")

    def _note(self, handle: str, cause: str, message: str = "") -> None:
        try:
            self._notes.mkdir(parents=True, exist_ok=True)
            (self._notes / handle).write_text(f"{cause} {message}", "utf-8")
        except OSError as error:
            raise StepwellError(f"can't write in {self._notes}: {error.strerror}") from None

    def _state(self, handle: str, container: dict[str, Any] | None) -> JobState:
        state = container["State"] if container else {}
        if state.get("Status") in ("running", "paused", "stopping"):
            return JobState("running")
        try:
            noted, _, message = (self._notes / handle).read_text("utf-8").partition(" ")
        except OSError:
            noted = message = ""
        code = state.get("ExitCode", 0)
        if noted == "cancelled":
            return JobState("ended", "cancelled", code)
        if noted == "image":
            return JobState("ended", "image", 127, message)
        if container is None:
            return JobState("ended", "lost", message="the engine no longer has the container")
        if state["Status"] in ("created", "configured", "initialized"):
            waited = time.monotonic() - self._first_seen.setdefault(handle, time.monotonic())
            if waited < _STARTING_SECONDS and not state.get("Error"):
                return JobState("pending", message="the container is starting")
            return JobState("ended", "lost", message=state.get("Error") or "it was never started")
        if code == 0:
            return JobState("ended")
        output = self._docker.attempt("logs", "--tail=40", handle)
        ended = JobState("ended", "exit", code, log=output.stdout[-2000:] + output.stderr[-4000:])
        if state.get("OOMKilled"):
            return ended._replace(cause="memory", message="OOMKilled")
        if code == 128 + signal.SIGKILL and container["HostConfig"].get("Memory"):
            return ended._replace(cause="memory", message=SILENT_MEMORY_KILL)
        return ended


def _handles(name: str, count: int, is_array: bool = False) -> list[str]:
    return [f"{name}.{index}" for index in range(count)] if count > 1 or is_array else [name]


def _pinned(image: str, found: dict[str, Any]) -> str:
    """Pin the image, by a registry's digest if it has one, since a cluster knows it by that."""
    asked = parse_reference(image)
    if asked.digest:
        return image
    known = [parse_reference(pinned) for pinned in found.get("RepoDigests") or ()]
    # podman lists the digests of both an image and its index, and says which was pulled.
    known.sort(key=lambda it: (it.digest != found.get("Digest"), it.name != asked.name, it))
    pulled = (f"{it.name}@{it.digest}" for it in known if not it.is_local)
    return next(pulled, f"sha256:{found['Id'].removeprefix('sha256:')}")


def _outermost(folders: Sequence[Path]) -> list[Path]:
    """Add the places that the folders' links lead to, and drop those within another."""
    paths = {*folders, *(folder.resolve() for folder in folders)}
    return sorted(path for path in paths if path.exists() and not paths & {*path.parents})


def _mount(path: str | Path, *options: str) -> str:
    return bind_mount(path, path, *options)


def _installed(engine: str | None) -> list[str]:
    """Return the programs that may serve as the client, best first."""
    names = [engine] if engine else ["docker", "podman"]
    programs = [path for path in map(shutil.which, names) if path]
    if not programs:
        raise UsageError(
            f"a local target with an image needs {' or '.join(names)}, which isn't on PATH",
            "Install Docker or podman, or take `image` out to run the step on this machine.",
        )
    return programs


def by_name(variables: Mapping[str, str]) -> tuple[list[str], dict[str, str], str]:
    """Pass variables with no value on a command line.

    It returns options for `run`, the client's own variables, and the client's input.
    """
    piped = [
        name
        for name, value in variables.items()
        if re.fullmatch(_CLIENT_VARIABLE, name) and value.isprintable()
    ]
    named = {name: value for name, value in variables.items() if name not in piped}
    options = [f"--env={name}" for name in named] + ["--env-file=/dev/stdin"] * bool(piped)
    return options, named, "".join(f"{name}={variables[name]}\n" for name in piped)


def _restoring(variables: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """Keep variables such as PATH from steering a client that is started with them.

    It returns the words before the client, which give it the driver's own values back, and the
    options for `run`, which give the container the target's.
    """
    places = [name for name in variables if re.fullmatch(_CLIENT_PLACE, name)]
    unset = [word for name in places if name not in os.environ for word in ("-u", name)]
    reset = [f"{name}={os.environ[name]}" for name in places if name in os.environ]
    before = [shutil.which("env") or "env", *unset, *reset] if places else []
    return before, [f"--env={name}={variables[name]}" for name in places]


class Docker:
    """The command-line client of the first installed engine that answers, Docker's or podman's."""

    def __init__(self, engine: str | None) -> None:
        complaints = []
        for self.program in _installed(engine):
            answer = self.attempt("info", "--format", "{{json .}}")
            # Docker's client describes itself, and may exit with 0, though no engine answered.
            info = json.loads(answer.stdout) if answer.stdout.startswith("{") else {}
            if info.get("ServerVersion") or info.get("host"):
                break
            complaints.append(f"{self.name}: {_complaint(answer)}")
        else:
            raise StepwellError(
                f"no container engine answers ({'; '.join(complaints)})",
                "Start Docker, or install podman. `docker info` or `podman info` must work.",
            )
        security = " ".join(info.get("SecurityOptions") or ())
        self.is_podman = "host" in info or "BuildahVersion" in info
        self.is_rootless = "rootless" in security or bool(
            info.get("host", {}).get("security", {}).get("rootless")
        )
        self.remaps_users = "name=userns" in security
        self.cpus: int = info.get("NCPU") or info.get("host", {}).get("cpus", 0)

    @property
    def name(self) -> str:
        return os.path.basename(self.program)

    def attempt(
        self,
        *arguments: str,
        env: Mapping[str, str] | None = None,
        feed: str = "",
        timeout: float | None = 120,
        cwd: str | os.PathLike[str] = "/",
    ) -> subprocess.CompletedProcess[str]:
        try:
            return subprocess.run(
                [self.program, *arguments],
                env={**os.environ, **(env or {})},
                input=feed,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=timeout,
                cwd=cwd,
                # Ctrl-C may end a pull, but mustn't leave a container half made.
                start_new_session=timeout is not None,
            )
        except subprocess.TimeoutExpired:
            raise self.failure(arguments[0], f"no answer in {timeout} s") from None
        except (OSError, ValueError) as error:
            raise self.failure(arguments[0], str(error)) from None

    def call(self, *arguments: str) -> str:
        """Run a command and return its output. It is no failure if some named things are gone."""
        answer = self.attempt(*arguments)
        if answer.returncode and not re.search(_ABSENT, answer.stderr):
            raise self.failure(arguments[0], _complaint(answer))
        return answer.stdout

    def inspect(self, kind: str, names: Sequence[str]) -> list[dict[str, Any]]:
        """Describe those of the containers or images that exist."""
        found: list[dict[str, Any]] | None = json.loads(self.call(kind, "inspect", *names) or "[]")
        return found or []

    def begin(self, *arguments: str) -> None:
        """Start a command that takes its time, and goes on if the driver ends."""
        nowhere = subprocess.DEVNULL
        try:
            process = subprocess.Popen(
                [self.program, *arguments],
                stdin=nowhere,
                stdout=nowhere,
                stderr=nowhere,
                start_new_session=True,
            )
        except OSError as error:
            raise self.failure(arguments[0], str(error)) from None
        threading.Thread(target=process.wait, daemon=True).start()

    def failure(self, command: str, reason: str, hint: str = "") -> StepwellError:
        return StepwellError(
            f"`{self.name} {command}` failed: {reason}",
            hint or f"Check that `{self.name} info` works.",
        )


def _complaint(answer: subprocess.CompletedProcess[str]) -> str:
    """Return the client's error on one line, without its warnings and its advice."""
    noise = r"(?i)\s*$|time=.*level=warn|WARN|(See|Run) '.*--help'|Usage:|Trying to pull"
    lines = [line.strip() for line in answer.stderr.splitlines() if not re.match(noise, line)]
    text = re.sub(r"^(docker: )?(Error[^:]*: )?", "", " ".join(lines))
    return text[-1000:] or f"exit status {answer.returncode}"
