"""NumPy. An array counts by its elements, whatever its strides, padding or order in memory."""

from __future__ import annotations

import io
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any, BinaryIO
from weakref import WeakSet

from ..interface import (
    Adapter,
    Attributes,
    Buffer,
    DigestContext,
    Digester,
    Extent,
    FileFormat,
    Generator,
    GlobalGenerator,
    LazyModule,
    OptionAccess,
    OptionValues,
    Parts,
    PickleContext,
    Traits,
    memory_at,
    pool_at,
)
from ._numeric import (
    ARRAY_SEEDED,
    POOL_WORDS,
    SAMPLED_ELEMENTS,
    hashing,
    sample_stride,
)

np = LazyModule("numpy")

# A block stays in the processor's cache between the search for NaN and the hash.
_BLOCK_BYTES = 1 << 19
_X87_MANTISSA_BITS = 63
_X87_BYTES = 10
_MAX_NPY_HEADER = 4000  # NumPy refuses to load a header that is much longer.
_MAPPED_BYTES = 16 << 20
_MOST_MAPS = 32  # Each holds a descriptor.
_maps: WeakSet[Any] = WeakSet()
_BULK_BYTES = 1 << 20
_PROTOCOL = 5
# NumPy takes 128 bits from the system for an unseeded generator, and people choose smaller seeds.
_LARGEST_CHOSEN_SEED = 1 << 96
# A generator that has drawn more than two to this power passes for a seeded one.
_LARGEST_BLOCK = 22
_ERRORS = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}
_PRINTING = {
    "edgeitems": 3,
    "threshold": 1000,
    "floatmode": "maxprec",
    "precision": 8,
    "suppress": False,
    "linewidth": 75,
    "nanstr": "nan",
    "infstr": "inf",
    "sign": "-",
    "formatter": None,
    "legacy": False,
}


def split_elements(array: Any, context: DigestContext) -> Parts:
    """Return the dtype, shape and content of a plain array."""
    dtype = array.dtype
    if dtype.names is not None:
        fields = Attributes({name: split_elements(array[name], context) for name in dtype.names})
        titles = tuple(dtype.fields[name][2:] for name in dtype.names)
        return Parts((dtype.type, array.shape, fields, titles))
    described = _dtype(dtype, context)
    if dtype.kind not in "OSUT":
        return Parts((*described, array.shape, digest_elements(array)))
    flat, roots_before = array.reshape(-1), context.roots_removed
    cells = context.cells(flat.size, lambda start, stop: flat[start:stop].tolist())
    if dtype.kind in "SU" and context.roots_removed > roots_before:
        described = (dtype.kind,)  # The width follows from the length of the root.
    return Parts((*described, array.shape, cells))


def digest_elements(array: Any) -> bytes:
    """Digest elements of a fixed size in row order."""
    hasher = hashing.blake3()
    if array.nbytes:
        for block in _blocks(array):
            hasher.update(_significant_bytes(block))
    return bytes(hasher.digest())


def _canonical_blocks(array: Any) -> Iterator[tuple[Any, bool]]:
    """Yield the bytes that a digest is made of, and whether the array has just those."""
    for block in _blocks(array):
        piece = _significant_bytes(block)
        is_view = not isinstance(piece, bytes) and np.may_share_memory(piece, block)
        yield piece, is_view or bytes(piece) == block.tobytes()


def _blocks(array: Any) -> Iterator[Any]:
    """Yield flat pieces, which are views if the array is contiguous, and otherwise small copies."""
    if array.flags.c_contiguous:
        array = array.reshape(-1)
    rows = _BLOCK_BYTES // (array.nbytes // len(array))
    if rows == 0 and array.ndim > 1:
        for row in array:
            yield from _blocks(row)
        return
    rows = max(rows, 1)
    for start in range(0, len(array), rows):
        yield np.ascontiguousarray(array[start : start + rows]).reshape(-1)


def _significant_bytes(block: Any) -> Any:
    dtype = block.dtype
    if dtype.kind in "fc":
        if not dtype.isnative:
            block = block.astype(dtype.newbyteorder("="))
        block = block.view(block.real.dtype)
        # The sign and payload of a NaN depend on the processor and on the operation that gave it.
        if (missing := np.isnan(block)).any():
            block = block.copy()
            block[missing] = np.nan
        if block.itemsize > _X87_BYTES and np.finfo(block.dtype).nmant == _X87_MANTISSA_BITS:
            return block.view(np.uint8).reshape(len(block), -1)[:, :_X87_BYTES].tobytes()
    return block.view(np.uint8)


def _dtype(dtype: Any, context: DigestContext) -> tuple[object, ...]:
    context.modules.add("numpy")
    # The short form says nothing of fields, of a string's missing value, or of a library's type.
    name = repr(dtype) if dtype.kind in "VT" else dtype.str
    return "dtype", name, Attributes(dtype.metadata) if dtype.metadata else None


def _array(value: Any, context: DigestContext) -> tuple[object, ...]:
    kind = type(value)
    if kind.__reduce__ is not np.ndarray.__reduce__ and context.stored:
        return context.split_object(value)
    attributes = None if kind in (np.ndarray, np.memmap) else context.attributes(value)
    if isinstance(value, np.matrix):
        attributes = None  # Its one attribute is a note to itself during indexing.
    return kind, split_elements(np.asarray(value), context), attributes


def _masked_array(value: Any, context: DigestContext) -> tuple[object, ...]:
    if value is np.ma.masked:
        return (type(value),)
    # What lies under the mask counts, since `np.asarray` and most libraries bring it out.
    return (
        type(value),
        split_elements(np.asarray(value), context),
        split_elements(np.ma.getmaskarray(value), context),
        np.asarray(value.view().fill_value).astype(value.dtype),
        value.hardmask and not context.stored,
        Attributes(item for item in vars(value).items() if not item[0].startswith("_")),
    )


def _scalar(value: Any, context: DigestContext) -> tuple[object, ...]:
    if type(value) in (np.float64, np.int64):  # Long lists are mostly made of these.
        return type(value), value.item() if value == value else None
    return type(value), split_elements(np.asarray(value), context), getattr(value, "__dict__", None)


def _text_scalar(value: Any, context: DigestContext) -> tuple[object, ...]:
    return type(value), value.__getnewargs__()


class ArrayBuffer(Buffer):
    """Looks at the memory of an array."""

    def state(self, value: Any, sampled: bool, digest: Digester) -> tuple[object, ...]:
        array, hasher = np.asarray(value), hashing.blake3()
        # A file that is mapped may be far larger than memory.
        stride = sample_stride(array.size, sampled or isinstance(value, np.memmap))
        if not array.flags.writeable and isinstance(value, np.memmap):
            return (array.shape,)
        if stride > 1 or array.size <= SAMPLED_ELEMENTS:
            pieces: Iterable[Any] = [array.flat[::stride]]
        else:
            pieces = np.nditer(array, ["external_loop", "buffered", "refs_ok"], buffersize=1 << 16)
        for piece in pieces:  # The bytes of objects are their addresses.
            hasher.update(piece.tobytes() if array.dtype.kind != "T" else repr([*piece]).encode())
        return str(array.shape), str(array.dtype), hasher.digest()

    def owner(self, value: Any) -> int:
        while getattr(value, "base", None) is not None:
            value = value.base
        return id(value)

    def extent(self, value: Any) -> Extent | None:
        if type(value).__name__ != "ndarray" or value.dtype.kind in "OT" or value.dtype.hasobject:
            return None
        if not value.flags.writeable:  # It comes back as a copy that can be written.
            return None
        return Extent(value.__array_interface__["data"][0], value.itemsize, value.strides)

    def overlaps(self, one: Any, other: Any) -> bool:
        try:  # The columns of one matrix lie between each other.
            return bool(np.shares_memory(one, other, max_work=100_000))
        except np.exceptions.TooHardError:
            return True

    def raw_memory(self, start: int, size: int) -> object:
        return np.frombuffer(memory_at(start, size), np.uint8)


class NpyFormat(FileFormat):
    """Stores an array as a .npy file. One pass over a large array gives its digest and its file."""

    codec, extension = "npy", ".npy"

    def write(self, value: Any, sink: BinaryIO, digest: Digester) -> bool:
        if type(value) is not np.ndarray or not _fits_npy(value.dtype):
            return False
        # Given a real file, NumPy writes a strided array one element at a time.
        target = sink if value.flags.forc else SimpleNamespace(write=sink.write)
        np.lib.format.write_array(target, value, allow_pickle=False)
        return True

    def read(self, source: BinaryIO) -> Any:
        size = source.seek(0, os.SEEK_END) - source.seek(0)
        is_file = isinstance(source, io.BufferedReader)
        if size < _MAPPED_BYTES or not is_file or len(_maps) >= _MOST_MAPS:
            return np.lib.format.read_array(source, allow_pickle=False)
        # All readers share the file's pages, until one of them writes to its own copy of a page.
        mapped = np.load(source.name, mmap_mode="c")
        _maps.add(mapped.base)
        # With a memmap as its base, a pool's workers would open the file, and miss any edit.
        return np.ndarray(mapped.shape, mapped.dtype, mapped.base, mapped.offset, mapped.strides)

    def is_bulk(self, value: Any) -> bool:
        if type(value) is not np.ndarray or value.nbytes < _BULK_BYTES:
            return False
        dtype = value.dtype
        is_usual = dtype.kind in "biufcmM" and np.dtype(dtype.str).type is dtype.type
        return bool(is_usual and dtype.isnative and not dtype.metadata)

    def write_bulk(self, value: Any, path: str | None) -> tuple[str, bool]:
        header = io.BytesIO()
        fields = np.lib.format.header_data_from_array_1_0(value) | {"fortran_order": False}
        np.lib.format.write_array_header_1_0(header, fields)
        errors: list[BaseException] = []

        def write(target: str) -> None:
            try:
                with open(target, "wb") as file:
                    file.write(header.getvalue())
                    value.tofile(file)
            except BaseException as error:
                errors.append(error)

        writer = None
        if path and value.flags.c_contiguous:
            writer = threading.Thread(target=write, args=(path,), name="stepwell-array")
            writer.start()
        hasher, is_canonical = hashing.blake3(header.getvalue()), True
        for block, is_unchanged in _canonical_blocks(value):
            hasher.update(block)
            is_canonical &= is_unchanged
        if writer:
            writer.join()
        if errors:
            raise errors[0]
        return hasher.hexdigest(), writer is not None and is_canonical


def _fits_npy(dtype: Any) -> bool:
    if dtype.hasobject or dtype.metadata:
        return False
    if dtype.names is None:
        return dtype.kind in "biufcmMSU" and np.dtype(dtype.str).type is dtype.type
    header = str(dtype)
    return (
        header.startswith("[")  # Otherwise it has offsets, alignment or a record type.
        and header.isascii()
        and len(header) < _MAX_NPY_HEADER
        and all(_fits_npy(dtype[name].base) for name in dtype.names)
    )


def _reduce(array: Any, context: PickleContext) -> Any:
    """Keep an array writable and keep a subclass's attributes, which NumPy's own recipe doesn't."""
    kind = type(array)
    if kind is np.ndarray:
        if array.flags.writeable and array.flags.forc:
            return NotImplemented
        return array.copy("A").__reduce_ex__(_PROTOCOL)
    methods = ("__reduce__", "__reduce_ex__")
    inherited = all(getattr(kind, each) is getattr(np.ndarray, each) for each in methods)
    if inherited and kind is not np.memmap and getattr(array, "__dict__", None):
        return context.with_attributes(np.asarray(array), kind, vars(array))
    return NotImplemented


def _rewrite(array: Any, rewrite: Callable[[Any], Any]) -> object:
    if array.dtype.kind in "UT":
        texts = rewrite(array.tolist())
        return np.array(texts, str if array.dtype.kind == "U" else array.dtype).reshape(array.shape)
    return None if array.dtype.hasobject else array


def _simplify(value: Any, most: int) -> object:
    if value.size > most:
        raise ValueError(f"JSON can't hold a {type(value).__name__}")
    return value.astype(str).tolist() if value.dtype.kind in "mM" else value.tolist()


def _system_entropy(generator: Any) -> int | None:
    """Return what the system gave to a generator that was made without a seed."""
    bits = getattr(generator, "_bit_generator", generator)
    entropy = getattr(getattr(bits, "_seed_seq", None), "entropy", None)
    return entropy if isinstance(entropy, int) and entropy >= _LARGEST_CHOSEN_SEED else None


def _is_unseeded(generator: Any) -> bool:
    return _system_entropy(generator) is not None


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _plain(each) for name, each in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state


def _state_from(bits: Any, entropy: bytes) -> dict[str, Any]:
    if type(bits).__name__ != "MT19937":
        return dict(type(bits)(int.from_bytes(entropy, "big")).state)
    # NumPy's own way to fill the pool takes longer than a brief item of a map.
    words = memoryview(hashing.blake3(entropy).digest(4 * POOL_WORDS)).cast("I").tolist()
    return {"bit_generator": "MT19937", "state": {"key": words, "pos": POOL_WORDS}}


class _NumpyBits(Generator):
    """A `BitGenerator`, which holds all the state of a `numpy.random.Generator`."""

    def state(self) -> Any:
        return _plain(self.source.state)

    def restore(self, state: Any) -> None:
        self.source.state = state

    def reseed(self, entropy: bytes) -> None:
        self.source.state = _state_from(self.source, entropy)


class _NumpySequence(Generator):
    """A `SeedSequence`, of which only the count of spawned children ever changes."""

    def state(self) -> Any:
        return _plain(self.source.state)

    def restore(self, state: Any) -> None:
        self.source.__init__(**state)

    def reseed(self, entropy: bytes) -> None:
        count = int.from_bytes(entropy[:4], "big") >> 1  # This leaves room within 32 bits.
        self.source.__init__(**{**self.source.state, "n_children_spawned": count})


class _NumpyLegacy(Generator):
    """A `RandomState`, which keeps a spare normal number beside its `BitGenerator`."""

    def state(self) -> Any:
        return _plain(self.source.get_state(legacy=False))

    def restore(self, state: Any) -> None:
        self.source.set_state(state)

    def reseed(self, entropy: bytes) -> None:
        state = _state_from(self.source._bit_generator, entropy)
        self.source.set_state({**state, "has_gauss": 0, "gauss": 0.0})

    def mark(self) -> object:
        bits = self.source._bit_generator
        if type(bits).__name__ != "MT19937":
            return self.state()
        return bytes(pool_at(bits.ctypes.state_address, 4 * (POOL_WORDS + 1)))

    def inner_sources(self) -> Iterator[object]:
        yield self.source._bit_generator
        yield self.source._bit_generator._seed_seq


class _GlobalNumpy(_NumpyLegacy, GlobalGenerator):
    """The `RandomState` behind the functions of `numpy.random`."""

    name, home = "numpy.random", ("numpy.random.mtrand", "_rand")
    seeder = "numpy.random", "seed"

    def restore(self, state: Any) -> None:
        if _system_entropy(self.source) is not None:
            self.source._bit_generator.__init__(0)
        super().restore(state)

    def is_seeded(self) -> bool:
        # `seed` drops the entropy that the generator was made from, and `set_state` doesn't.
        entropy = _system_entropy(self.source)
        return not (entropy and _follows_from(self.source._bit_generator, entropy, self.mark()))

    def is_fresh(self) -> bool:
        pool = self.state()["state"]
        if pool.get("pos") != POOL_WORDS:
            return False
        first, second = pool["key"][:2]
        return bool(
            first == ARRAY_SEEDED or second == (1812433253 * (first ^ first >> 30) + 1) % 2**32
        )

    def unseed(self) -> None:
        self.source._bit_generator.__init__()
        self.source.set_state({**self.source._bit_generator.state, "has_gauss": 0, "gauss": 0.0})


_last_answer: tuple[object, bool] = None, False


def _follows_from(bits: Any, entropy: int, mark: object) -> bool:
    """Tell whether drawing alone has brought a `BitGenerator` from its entropy to its state."""
    global _last_answer
    if _last_answer[0] != (entropy, mark):
        original, copy = type(bits)(entropy), type(bits)(0)
        copy.state = bits.state
        first, second = copy.random_raw(2)
        blocks = (original.random_raw(1 << size) for size in range(10, _LARGEST_BLOCK))
        is_found = any(((each[:-1] == first) & (each[1:] == second)).any() for each in blocks)
        _last_answer = (entropy, mark), is_found
    return _last_answer[1]


def _read_options(numpy: Any) -> OptionValues:
    printing = numpy.get_printoptions()
    return {**numpy.geterr(), **{name: printing[name] for name in _PRINTING}}


def _write_options(numpy: Any, options: OptionValues) -> None:
    options = _read_options(numpy) | options
    numpy.seterr(**{name: options[name] for name in _ERRORS})
    numpy.set_printoptions(**{name: options[name] for name in _PRINTING})


ADAPTER = Adapter(
    classes={
        "ndarray": Traits(
            split=_array,
            buffer=ArrayBuffer(),
            format=NpyFormat(),
            reduce=_reduce,
            rewrite=_rewrite,
            has_shape=True,
            simplify=_simplify,
        ),
        "MaskedArray": Traits(split=_masked_array),
        "generic": Traits(split=_scalar, simplify=_simplify),
        "character": Traits(split=_text_scalar),
        "str_": Traits(rewrite=lambda text, rewrite: type(text)(rewrite(str(text)))),
        "dtype": Traits(split=_dtype),
        "ufunc": Traits(is_constant=True),
        "Generator": Traits(holds_generator=True, is_unseeded=_is_unseeded),
        "BitGenerator": Traits(generator=_NumpyBits, is_unseeded=_is_unseeded),
        "RandomState": Traits(generator=_NumpyLegacy, is_unseeded=_is_unseeded),
        "SeedSequence": Traits(generator=_NumpySequence),
    },
    has_constant_objects=True,
    has_bulk_objects=True,
    styles=(("<seeds>", r"numpy\.random\.seed"),),
    global_generators=(_GlobalNumpy,),
    options=OptionAccess(_read_options, lambda _: _ERRORS | _PRINTING, _write_options),
    draw_patterns=(r"numpy\.random\.(?!default_rng|[A-Z])",),
    shows_its_files=True,
    loads_native_pools=True,
    keeps_no_state=True,
    only_stamps=True,
    variables=("NPY_*",),
)
