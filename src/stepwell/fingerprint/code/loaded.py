"""Evidence of the top-level code that really ran, where its source was not pinned."""

import marshal
import sys
from importlib.util import MAGIC_NUMBER
from types import CodeType, FrameType

_PYC_HEADER_BYTES = 16


def running_script(namespace: dict[str, object] | None) -> FrameType | None:
    """The frame of a module's top-level code, if that is still running."""
    found = None
    for top in sys._current_frames().values():
        frame: FrameType | None = top
        while frame is not None:
            if frame.f_globals is namespace and frame.f_code.co_name == "<module>":
                found = frame
            frame = frame.f_back
    return found


def executed_code(namespace: dict[str, object]) -> CodeType | None:
    """The code that is running in this namespace, or else what its `.pyc` holds."""
    if frame := running_script(namespace):
        return frame.f_code
    try:
        with open(str(namespace["__cached__"]), "rb") as file:
            data = file.read()
        code = marshal.loads(data[_PYC_HEADER_BYTES:]) if data.startswith(MAGIC_NUMBER) else None
    except (KeyError, OSError, ValueError, EOFError):
        return None
    return code if isinstance(code, CodeType) else None
