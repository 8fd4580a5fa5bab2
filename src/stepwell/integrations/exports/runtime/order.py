"""What an export tells each task, and what the platform adds when a run starts."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple, get_origin
from urllib.parse import quote, unquote

import msgspec
from msgspec import Struct

from stepwell.model import serial
from stepwell.model.errors import UsageError

# A map may be split into batches, which are gathered again.
Role = Literal["whole", "split", "batch", "gather"]

# For a platform whose inputs can be neither missing nor empty.
REQUIRED, EMPTY = "<required>", "<empty>"
_PARAMETER = "param:"


class ExportedTaskSpec(Struct, kw_only=True, omit_defaults=True):
    """It stands in the exported file, so it holds no secret."""

    platform: str
    step: str = ""
    role: Role = "whole"
    file: str  # relative to the root
    pipeline: str = ""
    options: dict[str, list[str]] = {}  # of the file's format
    store: str
    store_may_move: bool = False  # none was named, so the task's STEPWELL_STORE comes first
    code: str = ""  # the digest of the list of uploaded files, unless the image has them
    root: str  # the exporter's; of uploaded code only its last part
    shape: str  # a digest of the graph
    frozen: dict[str, str] = {}  # parameters that were given to the export, and can't change
    labels: dict[str, str] = {}
    experiment: str
    profile: str | None = None
    layout: str
    observe: str = "auto"
    sections: dict[str, Any] = {}
    targets: list[str] = []
    image: str = ""
    python: str = "python3"
    resources: dict[str, int | float] = {}
    max_parallel: int | None = None
    grace: float | None = None
    env: dict[str, str] = {}  # those that a platform would alter, or that are part of a key
    secrets: list[str] = []  # folders with a file for each variable
    # Where nothing starts after a failed task, steps defer failing, and exit steps answer for all.
    on_failure: Literal["fail", "defer", "answer"] = "fail"
    end_mark: str = ""  # if set, what the platform adds comes on standard input, parted by this

    def words(self) -> list[str]:
        """They mean nothing to a shell, to Kubernetes or to a platform's templates."""
        fields = msgspec.to_builtins(self)
        return [
            f"--{name}={escaped(each if _is_text(name) else serial.dumps(each).decode())}"
            for name, each in fields.items()
        ]


class RuntimeArgs(NamedTuple):
    """Text from the platform, as it is."""

    run: str
    params: dict[str, str]
    labels: dict[str, str]
    batch: int
    output: str  # a file that the platform waits for


def escaped(text: str) -> str:
    return quote(text, safe="/:@,+", errors="surrogateescape")


def parameter_key(name: str) -> str:
    return _PARAMETER + escaped(name)


def read_order(words: Iterable[str]) -> ExportedTaskSpec:
    pairs = (word[2:].partition("=") for word in words if word.startswith("--"))
    texts = {name: unquote(text, errors="surrogateescape") for name, _, text in pairs}
    try:
        fields = {
            name: text if _is_text(name) else serial.loads(text.encode(), object)
            for name, text in texts.items()
        }
        return msgspec.convert(fields, ExportedTaskSpec)
    except (ValueError, msgspec.MsgspecError) as error:
        raise UsageError(
            f"the task's command isn't as it was exported: {error}", "Export the pipeline again."
        ) from None


def read_given(words: Iterable[str]) -> RuntimeArgs:
    """From words like `key=text`."""
    pairs = (word.partition("=") for word in words if not word.startswith("--"))
    texts = {key: text for key, _, text in pairs}
    params = {
        unquote(key.removeprefix(_PARAMETER)): "" if text == EMPTY else text
        for key, text in texts.items()
        if key.startswith(_PARAMETER) and text != REQUIRED
    }
    labels, batch = _labels(texts.get("labels", "")), int(float(texts.get("batch", 0)))
    return RuntimeArgs(texts.get("run", ""), params, labels, batch, texts.get("output", ""))


def _is_text(field: str) -> bool:
    kind = ExportedTaskSpec.__annotations__[field]
    return kind is str or get_origin(kind) is get_origin(Role)


def _labels(text: str) -> dict[str, str]:
    labels: Mapping[str, object] | None
    if text.lstrip().startswith("{"):
        labels = serial.loads_or_none(text.encode(errors="surrogateescape"), dict[str, object])
    else:
        pairs = [entry.strip().partition("=") for entry in text.split(",") if entry.strip()]
        labels = {key: each for key, _, each in pairs} if all(p[1] for p in pairs) else None
    if labels is None:
        raise UsageError(
            "the run's labels can't be read", 'Write them like build=41,team=a or {"build": "41"}.'
        )
    return {k: v if isinstance(v, str) else serial.dumps(v).decode() for k, v in labels.items()}
