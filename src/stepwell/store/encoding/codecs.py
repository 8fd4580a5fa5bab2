"""Values as files: in an open format where they come back the same, else pickled."""

from collections.abc import Callable, Sequence
from typing import BinaryIO

from stepwell.model.errors import DamagedError, StepwellError
from stepwell.store.encoding.formats import FORMATS
from stepwell.store.encoding.summaries import describe, jsonable

__all__ = ["decode", "describe", "encode", "extension", "jsonable"]

_PICKLE = "pickle"


def encode(
    value: object,
    sink: BinaryIO,
    *,
    external: Callable[[object], int | None],
    arrays: Sequence[object] = (),
) -> str:
    """Write a value, and name the codec that reads it.

    `external` gives an index for each object that the caller stores by itself. `arrays` are the
    arrays and tensors in the value, of which some may be views of others.
    """
    kind = type(value)
    name = f"{kind.__module__.partition('.')[0]}.{kind.__name__}"
    start = sink.tell()
    for codec, form in FORMATS.items():
        if form.holds == name:
            if form.write(value, sink):
                return codec
            sink.seek(start)
            sink.truncate()
    from stepwell.store.encoding.pickling import dump

    dump(value, sink, external, arrays)
    return _PICKLE


def decode(codec: str, source: BinaryIO, *, external: Callable[[int], object]) -> object:
    """Read a value. It shares nothing with the source, so the caller may change it."""
    if codec != _PICKLE and codec not in FORMATS:
        raise StepwellError(
            f"A stored value is in the format {codec!r}, which this Stepwell doesn't know.",
            "Upgrade Stepwell.",
        )
    try:
        if codec in FORMATS:
            return FORMATS[codec].read(source)
        from stepwell.store.encoding.unpickling import load

        return load(source, external)
    except (StepwellError, MemoryError):
        raise
    except ImportError as error:
        raise StepwellError(
            f"A stored value needs a module that can't be imported: {error}",
            "Install it here, or run the step that made the value again with --refresh.",
        ) from error
    except Exception as error:  # unpickling runs any class's own code
        raise DamagedError(
            f"A stored value ({codec}) can't be loaded: {type(error).__name__}: {error}",
            "Run the step that made it again with --refresh. If that doesn't help, its class "
            "doesn't survive pickling: give it a __reduce__ method, or return plain data.",
        ) from error


def extension(codec: str) -> str:
    return FORMATS[codec].extension if codec in FORMATS else ".pkl"
