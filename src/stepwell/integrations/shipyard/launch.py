"""Starting a task's command, in a container or directly."""

import os
import re
import selectors
import shlex
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from stepwell.authoring.context import Container, current_task
from stepwell.backends.local.docker import bind_mount, by_name
from stepwell.execute.messages import write_all
from stepwell.integrations.shipyard.node import Node
from stepwell.integrations.shipyard.recipe import (
    CONTAINER_ROOT,
    Mount,
    Recipe,
    absolute,
    expanded,
    folder_variables,
    is_within,
)

_SHELL_SYNTAX = re.compile(r"[$`\\;&|<>()*?\[{~#\n]")
_POLL_SECONDS = 0.2


def in_container(
    container: Container,
    recipe: Recipe,
    node: Node,
    command: str,
    entrypoint: list[str],
    variables: Mapping[str, str],
    shm_size: str,
) -> int:
    passing, env, feed = by_name(variables)
    top = node.variables["AZ_BATCH_TASK_DIR"] if recipe.mounts_task_only else CONTAINER_ROOT
    options = [bind_mount(node.on_host(top), top), *passing]
    options += (word for mount in recipe.mounts for word in _mounting(mount, node))
    if not recipe.starts_in_image:
        options.append(f"--workdir={node.variables['AZ_BATCH_TASK_WORKING_DIR']}")
    if shm_size:
        options.append(f"--shm-size={shm_size}")
    if recipe.user:
        options.append(f"--user={recipe.user}")
        node.open_to_all()
    options += (expanded(word, {**os.environ, **variables}) for word in recipe.run_options)
    if not command:
        program = [*entrypoint, *(container.command if recipe.entrypoint is None else ())]
    else:
        program = _program("/bin/sh", command, entrypoint)
    words = [*container.start, *options, container.image, *program]
    return _run(words, env, None, node.task, feed)


def directly(
    recipe: Recipe, node: Node, command: str, entrypoint: list[str], variables: Mapping[str, str]
) -> int:
    with ExitStack() as stack:
        for mount in recipe.mounts:
            if mount.host_path and is_within(_inside(mount, node), CONTAINER_ROOT):
                stack.enter_context(_linked(node.on_host(mount.container_path), mount, node))
        folders = folder_variables(stack.enter_context(_plain_path(node.root)), recipe.folder)
        start = folders["AZ_BATCH_TASK_WORKING_DIR"]
        shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
        # bash looks for OLDPWD, which would make a read of where the user was before.
        env = {**variables, **folders, "PWD": start, "OLDPWD": start}
        return _run(_program(shell, command, entrypoint), env, start, node.task, "")


def _program(shell: str, command: str, entrypoint: list[str]) -> list[str]:
    """Plain arguments for an entry point need no shell, which some images lack."""
    if entrypoint and not _SHELL_SYNTAX.search(command):
        return [*entrypoint, *shlex.split(command)]
    return [shell, "-c", f"{shlex.join(entrypoint)} {command}".lstrip()]


def _inside(mount: Mount, node: Node) -> str:
    return absolute(mount.container_path, node.variables)


def _host_path(mount: Mount, node: Node) -> Path:
    path = node.on_host(mount.host_path)
    with current_task().unwatched():  # the task itself hasn't asked whether it exists
        if not path.exists():
            path.mkdir(parents=True, exist_ok=True)
    return path


def _mounting(mount: Mount, node: Node) -> list[str]:
    inside = _inside(mount, node)
    if not mount.host_path:
        return [f"--volume={inside}"]
    if not mount.host_path.startswith("/"):  # one of the engine's own, by its name
        return [f"--volume={mount.host_path}:{inside}:{mount.options or 'rw'}"]
    if mount.options in ("", "rw", "ro"):
        return [bind_mount(_host_path(mount, node), inside, *["readonly"] * mount.is_read_only)]
    return [f"--volume={_host_path(mount, node)}:{inside}:{mount.options}"]


@contextmanager
def _linked(link: Path, mount: Mount, node: Node) -> Iterator[None]:
    link.parent.mkdir(parents=True, exist_ok=True)
    if link.is_dir():
        link.rmdir()
    link.symlink_to(_host_path(mount, node))
    try:
        yield
    finally:
        link.unlink(missing_ok=True)


@contextmanager
def _plain_path(folder: Path) -> Iterator[str]:
    """Job files leave the folders' variables unquoted, so their values can't have spaces."""
    if re.fullmatch(r"[\w./-]+", str(folder)):
        yield str(folder)
        return
    link = Path(tempfile.gettempdir(), f"stepwell-{os.urandom(6).hex()}")
    link.symlink_to(folder)
    try:
        yield str(link)
    finally:
        link.unlink()


def _bytes(text: str) -> bytes:
    """A job file's text is UTF-8, also where the locale knows only ASCII."""
    try:
        return os.fsencode(text)
    except UnicodeEncodeError:
        return text.encode(errors="surrogateescape")


def _run(words: list[str], env: Mapping[str, str], cwd: str | None, task: Path, feed: str) -> int:
    """Its output goes to the step's log, and to the two files that Azure Batch keeps."""
    pipe = subprocess.PIPE
    variables = {_bytes(name): _bytes(value) for name, value in {**os.environ, **env}.items()}
    with (
        open(task / "stdout.txt", "wb", buffering=0) as out,
        open(task / "stderr.txt", "wb", buffering=0) as err,
        subprocess.Popen(
            [*map(_bytes, words)], env=variables, cwd=cwd, stdin=pipe, stdout=pipe, stderr=pipe
        ) as process,
        selectors.PollSelector() as selector,
    ):
        assert process.stdin and process.stdout and process.stderr
        with process.stdin:
            process.stdin.write(_bytes(feed))
        selector.register(process.stdout, selectors.EVENT_READ, (1, out.fileno()))
        selector.register(process.stderr, selectors.EVENT_READ, (2, err.fileno()))
        ended = False
        # What it leaves running may hold the pipes open. One more read empties them.
        while selector.get_map() and not ended:
            ended = process.poll() is not None
            for key, _ in selector.select(0 if ended else _POLL_SECONDS):
                if not (data := os.read(key.fd, 1 << 20)):
                    selector.unregister(key.fileobj)
                for descriptor in key.data:
                    write_all(descriptor, data)
    return process.returncode
