"""A recipe says what a task does, once the job's and the config's settings are worked in.

The driver makes it from the job file, and the task's process follows it.
"""

import os
import re
from collections.abc import Mapping

from msgspec import Struct

from stepwell.model import serial

# A container finds the node's folders here.
CONTAINER_ROOT = "/mnt/batch/tasks"
TASK_ID = "AZ_BATCH_TASK_ID"
WORKING_FOLDER = "AZ_BATCH_TASK_WORKING_DIR"
OWN_FOLDER = "task"
PREPARATION_FOLDER = "preparation"
VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\})")


def folder_variables(root: str, folder: str = OWN_FOLDER) -> dict[str, str]:
    """Give the variables by which Azure Batch names the folders under a node's root."""
    return {
        "AZ_BATCH_NODE_ROOT_DIR": root,
        "AZ_BATCH_NODE_SHARED_DIR": f"{root}/shared",
        "AZ_BATCH_NODE_STARTUP_DIR": f"{root}/startup",
        "AZ_BATCH_NODE_MOUNTS_DIR": f"{root}/fsmounts",
        "AZ_BATCH_JOB_PREP_DIR": f"{root}/{PREPARATION_FOLDER}",
        "AZ_BATCH_JOB_PREP_WORKING_DIR": f"{root}/{PREPARATION_FOLDER}/wd",
        "AZ_BATCH_TASK_DIR": f"{root}/{folder}",
        WORKING_FOLDER: f"{root}/{folder}/wd",
    }


def expanded(text: str, variables: Mapping[str, str]) -> str:
    """Fill in variables twice, as Shipyard's scripts did, so that a value may name another."""
    for _ in range(2):
        text = VARIABLE.sub(lambda name: variables.get(name[1] or name[2], name[0]), text)
    return text


def absolute(path: str, variables: Mapping[str, str]) -> str:
    start = variables[WORKING_FOLDER]
    return os.path.normpath(os.path.join(start, expanded(path, variables)))


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


class _RecipePart(Struct, kw_only=True, omit_defaults=True):
    """Each part of a recipe leaves out its defaults, which keeps the description short."""


class FileTransfer(_RecipePart, kw_only=True):
    """A transfer says which files are copied in or out, and how they are named."""

    local_path: str
    matching: str = ""  # The files' paths must match this regular expression.
    strip: int = 0  # This many leading folders are dropped from each path.
    rename: bool = False  # There is one file, and the destination is its new name.

    def name_of(self, path: str) -> str:
        parts = path.split("/")
        return "/".join(parts[min(self.strip, len(parts) - 1) :])


class InputTransfer(FileTransfer, kw_only=True):
    """This transfer puts files in the task's folders before the command starts."""

    argument: str  # This argument of the step holds the files.
    mode: int | None = None


class OutputTransfer(FileTransfer, kw_only=True):
    """This transfer uploads files after the command has ended."""

    container: str  # It is a URL or a path.
    prefix: str
    condition: str


class VolumeMount(_RecipePart, kw_only=True):
    """A mount shows a volume to the task, at `container_path`."""

    host_path: str  # An empty path asks for a new, empty folder.
    container_path: str
    options: str = ""

    @property
    def is_of_the_host(self) -> bool:
        return self.host_path.startswith("/") and not is_within(self.host_path, CONTAINER_ROOT)

    @property
    def is_read_only(self) -> bool:
        return "ro" in self.options.split(",")


class BlobNaming(_RecipePart, kw_only=True):
    """The tasks of a `file` factory use this to fill in and place their blobs' names."""

    container: str
    task_filepath: str
    url: str = ""  # It is the container's, and is set only if the command has {url}.

    def placeholders(self, path: str) -> dict[str, str]:
        from urllib.parse import quote

        name = path.rpartition("/")[2]
        return {
            "url": f"{self.url}/{quote(path)}",
            "file_path": path,
            "file_path_with_container": f"{self.container}/{path}",
            "file_name": name,
            "file_name_no_extension": name.partition(".")[0],
        }


class Numbering(_RecipePart, kw_only=True):
    """A numbering gives the generated ids of one task or of a factory's tasks."""

    prefix: str
    width: int
    first: int  # It leaves out the tasks of earlier `file` factories, which only the run can count.
    taken: list[int]  # The file's own ids use these numbers, which are sorted.

    def id_at(self, offset: int) -> str:
        number = self.first + offset
        for taken in self.taken:
            number += taken <= number
        return self.prefix + str(number).zfill(self.width)


class Instances(_RecipePart, kw_only=True):
    """A task on several nodes has these commands around its own."""

    count: int
    coordination: str = ""  # Every node runs this first.
    before: str = ""
    launcher: str = ""  # The task's command follows this `mpirun`.


class Recipe(_RecipePart, kw_only=True):
    """A recipe holds all that is a task's code. A change to any field makes the task run."""

    job_id: str
    task_id: str = ""
    copy: int = 0  # It is 2 for the second of a job's tasks that are otherwise the same.
    command: str = ""
    is_template: bool = False  # A factory fills in the command's placeholders.
    blob: BlobNaming | None = None
    folder: str = OWN_FOLDER
    entrypoint: list[str] | None = None  # None keeps the image's own.
    run_options: list[str] = []
    starts_in_image: bool = False  # It starts in the image's working folder.
    mounts_task_only: bool = False
    user: str = ""
    mounts: list[VolumeMount] = []
    inputs: list[InputTransfer] = []
    outputs: list[OutputTransfer] = []
    keeps_folder: bool = False  # Another task takes files from its folder.
    instances: Instances | None = None
    is_singularity: bool = False
    runs_image_script: bool = False  # The command is that script's arguments.
    apptainer_options: list[str] = []

    def description(self) -> str:
        """Give the text that counts in the key, and that a user sees when it changes."""
        fields = ((name, getattr(self, name)) for name in self.__struct_fields__)
        entries = ((n, each) for n, v in fields for each in (v if isinstance(v, list) else [v]))
        lines = (f"{name}: {serial.dumps(each).decode()}" for name, each in entries if each)
        return "\n".join([*lines, *["entrypoint: none"] * (self.entrypoint == [])])


class TaskSettings(_RecipePart, kw_only=True):
    """These settings aren't in the recipe, as they count in ways of their own or not at all."""

    name: str
    image: str = ""
    gpus: int | None = None
    nodes: int = 1
    shm_size: str = ""
    variables: dict[str, str] = {}
    inherited: list[str] = []  # It takes these variables from the environment.
    numbering: Numbering | None = None
    is_repeated: bool = False  # Only their ids tell its tasks apart, so those count.
    change_logs: dict[str, str] = {}  # Each writable volume has a log of what tasks wrote there.
