"""Arrays, tensors and tables in memory: whether two are views of the same, and whether one changed.

No library is imported here before one of its objects has been met.
"""

import ctypes
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

from blake3 import blake3

from stepwell.fingerprint.values.digest import digest_value
from stepwell.fingerprint.values.names import lineage, per_class
from stepwell.model.errors import UnhashableError

# Their other objects, such as an index or a dtype, are constants.
LIBRARIES = ("numpy", "pandas", "polars", "pyarrow")
_SAMPLED_ELEMENTS = 4096
_SAMPLED_COLUMNS = 100
# Beyond this, views count as overlapping if their bounds do.
_MOST_EXACT_TESTS = 10_000

_State = Callable[[Any, bool], tuple[object, ...]]


def _stride(size: int, sampled: bool) -> int:
    """It is odd, so that a sample doesn't keep to one column of a matrix."""
    return (size // _SAMPLED_ELEMENTS | 1) if sampled else 1


def _array_state(value: Any, sampled: bool) -> tuple[object, ...]:
    import numpy as np

    array, hasher = np.asarray(value), blake3()
    # A file that is mapped may be far larger than memory.
    stride = _stride(array.size, sampled or isinstance(value, np.memmap))
    if not array.flags.writeable and isinstance(value, np.memmap):
        return (array.shape,)
    if stride > 1 or array.size <= _SAMPLED_ELEMENTS:
        pieces: Iterable[Any] = [array.flat[::stride]]
    else:
        flags: Any = ["external_loop", "buffered", "refs_ok"]
        pieces = np.nditer(array, flags, buffersize=1 << 16)
    for piece in pieces:  # of objects, the bytes are their addresses
        hasher.update(piece.tobytes() if array.dtype.kind != "T" else repr([*piece]).encode())
    return str(array.shape), str(array.dtype), hasher.digest()


def _tensor_state(tensor: Any, sampled: bool) -> tuple[object, ...]:
    with suppress(RuntimeError, ValueError):  # it is sparse, or has no elements yet
        elements = tensor.detach().reshape(-1)[:: _stride(tensor.numel(), sampled)]
        dense = elements.cpu().contiguous()
        size = dense.numel() * dense.element_size()
        address = dense.data_ptr()
        content = (
            memoryview((ctypes.c_ubyte * size).from_address(address)).cast("B")
            if address and size
            else b""
        )
        return shape(tensor), str(tensor.dtype), tensor.requires_grad, blake3(content).digest()
    return ()


def _column_state(column: Any, sampled: bool) -> tuple[object, ...]:
    import numpy as np
    import pandas as pd

    if isinstance(column.dtype, np.dtype):
        return _array_state(column.to_numpy(), sampled)
    array = column.array
    if isinstance(array, pd.arrays.ArrowExtensionArray):
        # Arrow's memory never changes, so any edit shows as other memory.
        chunks = array.__arrow_array__().chunks
        return (str([(c.offset, len(c), [b and b.address for b in c.buffers()]) for c in chunks]),)
    return _digest_state(array, sampled)


def _pandas_state(table: Any, sampled: bool) -> tuple[object, ...]:
    step = table.shape[-1] // _SAMPLED_COLUMNS + 1 if sampled else 1
    chosen = table.iloc[:, ::step] if table.ndim > 1 and step > 1 else table
    columns = (column for _, column in chosen.items()) if table.ndim > 1 else [table]
    names = table.columns if table.ndim > 1 else [table.name]
    labels = _digest_state(table.index, True), table.index.names, list(names), table.attrs
    return repr(labels), *(each for column in columns for each in _column_state(column, sampled))


def _digest_state(table: Any, sampled: bool) -> tuple[object, ...]:
    stride = _stride(len(table) * 16, sampled)
    with suppress(UnhashableError):
        return len(table), digest_value(table[::stride], root="").digest
    return ()


def _polars_state(table: Any, _: bool) -> tuple[object, ...]:
    return _digest_state(table, True)  # the little that polars does in place shows in a sample


def _sparse_state(matrix: Any, _: bool) -> tuple[object, ...]:
    """SciPy sorts a matrix's entries as it reads them, so their order mustn't count."""
    data = getattr(matrix, "data", None)
    is_plain = getattr(getattr(data, "dtype", None), "kind", "O") in "biuf"
    bits = int(data.view(f"u{min(data.itemsize, 8)}").sum()) if is_plain else 0  # type: ignore[union-attr]
    return str(matrix.shape), matrix.nnz, bits


_STATES: dict[str, _State] = {
    "numpy.ndarray": _array_state,
    "torch.Tensor": _tensor_state,
    "pandas.DataFrame": _pandas_state,
    "pandas.Series": _pandas_state,
    "polars.DataFrame": _polars_state,
    "polars.Series": _polars_state,
    "scipy._spbase": _sparse_state,
}


@per_class
def _family(kind: type) -> str:
    return next((name for name in lineage(kind) if name in _STATES), "")


def is_buffer(kind: type) -> bool:
    return bool(_family(kind))


def state(value: object, sampled: bool) -> tuple[object, ...]:
    """Scalars and objects that stay the same for as long as the value does."""
    return _STATES[_family(type(value))](value, sampled)


def shape(value: Any) -> str:
    try:
        return "x".join(map(str, value.shape))
    except RuntimeError:  # a lazy layer's parameter has none yet
        return ""


def trainable(values: Iterable[Any]) -> list[Any]:
    tensors = (each for each in values if _family(type(each)) == "torch.Tensor")
    return [each for each in tensors if each.requires_grad and each.is_leaf]


def is_optimizer_of(objects: Iterable[object], shared: Sequence[object]) -> bool:
    """Whether the objects have an optimizer among them, and the shared ones are just parameters."""
    if _family(type(shared[0])) != "torch.Tensor" or len(trainable(shared)) < len(shared):
        return False
    return any("torch.Optimizer" in lineage(kind) for kind in set(map(type, objects)))


def is_mode(kind: type, name: str) -> bool:
    """Whether the attribute is the flag of `model.eval()`, which each user sets for itself."""
    return name == "training" and "torch.Module" in lineage(kind)


@contextmanager
def gradients_of(tensors: Iterable[Any]) -> Iterator[set[int]]:
    """Gives the ids of those that get a gradient meanwhile, even if that is cleared again."""
    reached: set[int] = set()
    with ExitStack() as hooks:
        for tensor in tensors:
            with suppress(
                AttributeError, RuntimeError, ValueError
            ):  # an old PyTorch, or a lazy layer
                hook = tensor.register_post_accumulate_grad_hook(lambda t: reached.add(id(t)))
                hooks.callback(hook.remove)
        yield reached


class View(NamedTuple):
    """Where the elements of an array or a tensor lie."""

    start: int
    end: int
    value: Any


def owner_of(value: Any) -> int:
    """A number that all the views of one piece of memory have in common, or 0."""
    family = _family(type(value))
    if family == "numpy.ndarray":
        while getattr(value, "base", None) is not None:
            value = value.base
        return id(value)
    with suppress(RuntimeError, ValueError):  # it is sparse, or has no elements yet
        return int(value.untyped_storage().data_ptr()) if family == "torch.Tensor" else 0
    return 0


def _view(value: Any) -> View | None:
    if _family(type(value)) == "numpy.ndarray":
        if type(value).__name__ != "ndarray" or value.dtype.kind in "OT" or value.dtype.hasobject:
            return None
        if not value.flags.writeable:  # it comes back as a copy that can be written
            return None
        first, size, strides = value.__array_interface__["data"][0], value.itemsize, value.strides
    else:
        try:
            first, size = value.data_ptr(), value.element_size()
            strides = [stride * size for stride in value.stride()]
        except RuntimeError:  # a nested tensor has no strides
            return None
    if 0 in value.shape:
        return None
    spans = [(length - 1) * stride for length, stride in zip(value.shape, strides, strict=True)]
    start = first + sum(span for span in spans if span < 0)
    return View(start, first + sum(span for span in spans if span > 0) + size, value)


def _by_owner(values: Iterable[object]) -> dict[int, list[object]]:
    found: dict[int, list[object]] = defaultdict(list)
    for value in values:
        found[owner_of(value)].append(value)
    found.pop(0, None)
    return found


def _views(values: Iterable[object]) -> list[View]:
    return list(filter(None, map(_view, values)))


def _overlap(one: View, other: View) -> bool:
    if one.end <= other.start or other.end <= one.start:
        return False
    if _family(type(one.value)) != "numpy.ndarray":
        return True
    import numpy as np

    try:  # columns of one matrix lie between each other
        return bool(np.shares_memory(one.value, other.value, max_work=100_000))
    except np.exceptions.TooHardError:
        return True


def overlapping(values: Iterable[object], others: Iterable[object]) -> Iterator[object]:
    """Those of the values that have an element in common with one of the others."""
    theirs = _by_owner(others)
    for owner, own in _by_owner(values).items() if theirs else ():
        if owner not in theirs:
            continue
        views, rivals = _views(own), _views(theirs[owner])
        if len(views) * len(rivals) <= _MOST_EXACT_TESTS:
            yield from (v.value for v in views if any(_overlap(v, rival) for rival in rivals))
        else:
            start, end = min(each.start for each in rivals), max(each.end for each in rivals)
            yield from (view.value for view in views if start < view.end and view.start < end)


def view_groups(values: Sequence[object]) -> list[list[View]]:
    """The sets of these values that lie in one stretch of memory and overlap, in the same order."""
    position = {id(each): index for index, each in enumerate(values)}
    groups: list[list[View]] = []
    for sharing in (each for each in _by_owner(values).values() if each[1:]):
        end = 0
        for view in sorted(_views(sharing), key=lambda each: each.start):
            if view.start >= end:
                groups.append([])
            groups[-1].append(view)
            end = max(end, view.end)
    kept = (
        sorted(group, key=lambda view: position[id(view.value)])
        for group in groups
        if group[1:]
        if len(group) ** 2 > _MOST_EXACT_TESTS
        or any(_overlap(one, other) for n, one in enumerate(group) for other in group[:n])
    )
    return sorted(kept, key=lambda group: position[id(group[0].value)])


def layout(values: Sequence[Any]) -> list[object]:
    """Which of these values are views of the same memory, and how. It is empty if none are."""
    position = {id(each): index for index, each in enumerate(values)}
    return [
        [(position[id(v.value)], v.start - group[0].start, _strides(v.value)) for v in group]
        for group in view_groups(values)
    ]


def _strides(value: Any) -> tuple[int, ...]:
    return tuple(value.strides if hasattr(value, "strides") else value.stride())
