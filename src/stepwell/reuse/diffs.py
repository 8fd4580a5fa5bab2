"""How a step's source differs between two of its stored descriptions."""

from collections.abc import Callable

from stepwell.model import serial
from stepwell.model.errors import DamagedError
from stepwell.model.records import CodeDescription, Reason
from stepwell.store.store import Store

Describe = Callable[[str], CodeDescription | None]


def read_description(store: Store, digest: str) -> CodeDescription | None:
    try:
        return serial.loads_or_none(store.objects.get(digest), CodeDescription)
    except DamagedError:
        return None


def source_diff(subject: str, before: str, after: str, describe: Describe) -> str:
    """Of one function or class, between two descriptions. Empty if either is lost."""
    import difflib

    old, new = (describe(digest) if digest else None for digest in (before, after))
    if old is None or new is None:
        return ""
    old_lines, new_lines = (d.sources.get(f"code:{subject}", "").splitlines() for d in (old, new))
    return "\n".join(list(difflib.unified_diff(old_lines, new_lines, lineterm=""))[2:])


def reason_diff(reason: Reason, describe: Describe) -> str:
    is_code = reason.kind == "code"
    return source_diff(reason.subject, reason.before, reason.after, describe) if is_code else ""
