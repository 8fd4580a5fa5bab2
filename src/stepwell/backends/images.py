"""This module parses the names of container images, and says how Python is started in one."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from stepwell.model.errors import UsageError

DOCKER_HUB = "docker.io"
DIGEST = r"sha256:[0-9a-f]{64}"

_HOST = r"(?:localhost|[\w-]+(?:\.[\w-]+)+|\[[0-9a-f:]+\]|[\w-]+(?=:))(?::\d{1,5})?"
_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REFERENCE = (
    rf"(?P<name>(?:(?P<host>{_HOST})/)?(?P<path>{_PART}(?:/{_PART})*))"
    rf"(?::(?P<tag>\w[\w.-]{{0,127}}))?(?:@(?P<digest>{DIGEST}))?"
)

# A container's first process ignores every signal that it has no handler for, and inherits all
# orphans. Not every engine has an init program for that, so this one stands before the job.
_INIT = """\
import os, signal, sys
job = os.posix_spawn(sys.executable, [sys.executable, *sys.argv[1:]], os.environ)
for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP:
    signal.signal(number, lambda number, _: os.kill(job, number))
while True:
    child, status = os.wait()
    if child == job:
        os._exit(128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status))
"""

SILENT_MEMORY_KILL = "it got SIGKILL under a memory limit, and the engine gave no other reason"


class ImageReference(NamedTuple):
    """This is an image's name in parts, with Docker's defaults filled in."""

    name: str  # This is as it was written, without tag and digest.
    registry: str
    repository: str
    tag: str
    digest: str

    @property
    def is_local(self) -> bool:
        """Tell whether it has no registry. podman gives what it builds the host `localhost`."""
        return self.registry == "localhost"


def parse_reference(image: str) -> ImageReference:
    if re.fullmatch(DIGEST, image):
        return ImageReference("", "localhost", "", "", image)
    parts = re.fullmatch(_REFERENCE, image, re.ASCII)
    if parts is None:
        raise UsageError(
            f"{image!r} isn't the name of an image",
            "Write it like python:3.12 or registry.example/team/train:7, with a lower-case name.",
        )
    registry, path = registry_name(parts["host"] or DOCKER_HUB), parts["path"]
    if registry == DOCKER_HUB and "/" not in path:
        path = f"library/{path}"
    return ImageReference(
        parts["name"], registry, path, parts["tag"] or "latest", parts["digest"] or ""
    )


def registry_name(host: str) -> str:
    return DOCKER_HUB if host in ("index.docker.io", "registry-1.docker.io") else host


def under_init(arguments: Sequence[str]) -> list[str]:
    """Wrap Python's arguments, so that in a container it takes signals as any process does."""
    return ["-I", "-S", "-c", _INIT, *arguments]
