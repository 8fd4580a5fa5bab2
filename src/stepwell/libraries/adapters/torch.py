"""PyTorch. A tensor counts by its elements, whatever storage it is a view of."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from ..interface import (
    Adapter,
    Attributes,
    Buffer,
    DigestContext,
    Digester,
    Extent,
    Generator,
    GlobalGenerator,
    LazyModule,
    OptionAccess,
    OptionValues,
    Parts,
    PickleContext,
    Refusal,
    Taker,
    Traits,
    memory_at,
)
from ._numeric import POOL_WORDS, hashing, sample_stride

torch = LazyModule("torch")


def _tensor(value: Any, context: DigestContext) -> tuple[object, ...]:
    if isinstance(value, torch.nn.parameter.UninitializedTensorMixin):
        return context.split_object(value)
    gradient = value.grad if value.is_leaf and not context.stored else None
    return (
        type(value),
        (str(value.dtype), str(value.layout), value.device.type, value.requires_grad),
        _content(value.detach()),
        Attributes(context.attributes(value), grad=gradient),
        *(() if context.stored else _autograd(value)),
    )


def _autograd(tensor: Any) -> Iterator[object]:
    """Yield what a backward pass would call, which pickle leaves out: hooks, and the history."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        yield from (getattr(tensor, name, None) or {}).values()
    nodes = [tensor.grad_fn] if tensor.grad_fn else []
    for node in nodes:
        yield node.name(), getattr(node, "variable", None)
        for name in (each for each in dir(node) if each.startswith("_saved_")):
            with suppress(RuntimeError):  # A backward pass has freed it.
                saved = getattr(node, name)
                for each in saved if type(saved) is tuple else [saved]:
                    yield _content(each.detach()) if isinstance(each, torch.Tensor) else str(each)
        nodes += (each for each, _ in node.next_functions if each and each not in nodes)


def _content(tensor: Any) -> Parts:
    if tensor.is_nested:
        return Parts(map(_content, tensor.unbind()))
    shape = tuple(tensor.shape)
    if tensor.is_meta:
        return Parts((shape,))
    if tensor.is_quantized:
        return Parts((*_quantization(tensor), _content(tensor.int_repr())))
    if tensor.is_mkldnn:
        return _content(tensor.to_dense())
    if tensor.layout != torch.strided:
        entries = tensor.to_sparse_coo().coalesce()
        return Parts((shape, _content(entries.indices()), _content(entries.values())))
    dense = tensor.cpu().resolve_conj().resolve_neg().contiguous()
    hasher = hashing.blake3()
    if size := dense.numel() * dense.element_size():
        # Going through NumPy would leave out bfloat16, and stop the storage from being resized.
        address = dense.data_ptr()
        if not address:
            raise Refusal("its elements are not in memory")
        hasher.update(memory_at(address, size))
    return Parts((shape, hasher.digest()))


def _quantization(tensor: Any) -> tuple[object, ...]:
    if tensor.qscheme() == torch.per_tensor_affine:
        return tensor.q_scale(), tensor.q_zero_point()
    scales, zeros = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return tensor.q_per_channel_axis(), _content(scales), _content(zeros)


class _TensorBuffer(Buffer):
    """Looks at the memory and the gradients of a tensor. A sparse or lazy one raises for both."""

    def state(self, value: Any, sampled: bool, digest: Digester) -> tuple[object, ...]:
        with suppress(RuntimeError, ValueError):
            elements = value.detach().reshape(-1)[:: sample_stride(value.numel(), sampled)]
            dense = elements.cpu().contiguous()
            address, size = dense.data_ptr(), dense.numel() * dense.element_size()
            content = hashing.blake3(memory_at(address, size) if address and size else b"")
            return str(value.shape), str(value.dtype), value.requires_grad, content.digest()
        return ()

    def owner(self, value: Any) -> int:
        with suppress(RuntimeError, ValueError):
            return int(value.untyped_storage().data_ptr())
        return 0

    def extent(self, value: Any) -> Extent | None:
        with suppress(RuntimeError):  # A nested tensor has no strides.
            size = value.element_size()
            return Extent(value.data_ptr(), size, tuple(each * size for each in value.stride()))
        return None

    def is_trainable(self, value: Any) -> bool:
        return bool(value.requires_grad and value.is_leaf)

    def has_gradient(self, value: Any) -> bool:
        return value.grad is not None

    def on_gradient(self, value: Any, note: Callable[[Any], None]) -> Callable[[], object] | None:
        with suppress(AttributeError, RuntimeError, ValueError):  # An old PyTorch has no such hook.
            remove: Callable[[], object] = value.register_post_accumulate_grad_hook(note).remove
            return remove
        return None


def _reduce_storage(storage: Any, context: PickleContext) -> Any:
    """Keep tied weights tied. Each tensor wraps its memory anew, so pickle would copy it twice."""
    is_wrapper = type(storage) is torch.TypedStorage
    return context.once((storage._cdata, storage.dtype), storage) if is_wrapper else NotImplemented


class _TorchGenerator(Generator):
    """A `torch.Generator`, of any device."""

    is_tracked = False
    # The state that checkpoints hold has the position and the pool here, in words of 8 bytes.
    _POSITION = slice(16, 24)
    _POOL = slice(24, 24 + 8 * POOL_WORDS)

    def state(self) -> Any:
        return self.source.get_state().tolist()

    def restore(self, state: Any) -> None:
        self.source.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))

    def reseed(self, entropy: bytes) -> None:
        if self.source.device.type != "cpu":
            self.source.manual_seed(int.from_bytes(entropy[:7], "big"))
            return
        # Only 32 bits of a seed would count, which is too few for a large map.
        state = bytearray(self.source.manual_seed(self.source.initial_seed()).get_state().tolist())
        state[self._POOL] = hashing.blake3(entropy).digest(8 * POOL_WORDS)
        _TorchGenerator.restore(self, state)


class _GlobalTorch(_TorchGenerator, GlobalGenerator):
    """The CPU's generator. Those of the GPUs follow it, as they do for `torch.manual_seed`."""

    name, home = "torch", ("torch", "default_generator")
    seeder = "torch.random", "manual_seed"
    stands_for_process = False
    # PyTorch takes at least 53 bits from the system, and people choose smaller seeds.
    _LARGEST_CHOSEN_SEED = 1 << 32

    def restore(self, state: Any) -> None:
        super().restore(state)
        self._seed_devices(self.source.initial_seed())

    def reseed(self, entropy: bytes) -> None:
        super().reseed(entropy)
        self._seed_devices(int.from_bytes(entropy[:7], "big"))

    def is_seeded(self) -> bool:
        # A seed of any size waits here for CUDA to start, also in a build without CUDA.
        waiting = getattr(torch.cuda, "_lazy_seed_tracker", None)
        call = getattr(waiting, "manual_seed_all_cb", None)
        seeds = [cell.cell_contents for cell in call[0].__closure__ or ()] if call else []
        seed = self.source.initial_seed()
        return bool(seed < self._LARGEST_CHOSEN_SEED or seed in seeds)

    def is_fresh(self) -> bool:
        return self.is_seeded() and not any(self.state()[self._POSITION])

    def unseed(self) -> None:
        self.source.seed()
        if torch.version.cuda:
            torch.cuda.seed_all()

    def may_have_drawn_elsewhere(self) -> bool:
        return bool(torch.cuda.is_initialized() or torch.backends.mps.is_built())

    def _seed_devices(self, seed: int) -> None:
        if torch.version.cuda or torch.version.hip:
            torch.cuda.manual_seed_all(seed)
        if torch.backends.mps.is_built():
            torch.mps.manual_seed(seed)


def _read_options(torch: Any) -> OptionValues:
    return {
        "dtype": torch.get_default_dtype(),
        "device": str(torch.get_default_device()) if torch._C._len_torch_function_stack() else None,
        "precision": torch.get_float32_matmul_precision(),
        "grad": torch.is_grad_enabled(),
        "deterministic": (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        ),
    }


def _default_options(torch: Any) -> OptionValues:
    modes = {"grad": True, "deterministic": (False, False)}
    return {"dtype": torch.float32, "device": None, "precision": "highest", **modes}


def _write_options(torch: Any, options: OptionValues) -> None:
    setters = {
        "dtype": torch.set_default_dtype,
        "device": torch.set_default_device,
        "precision": torch.set_float32_matmul_precision,
        "grad": torch.set_grad_enabled,
        "deterministic": lambda on: torch.use_deterministic_algorithms(on[0], warn_only=on[1]),
    }
    for name, value in options.items():
        setters[name](value)


ADAPTER = Adapter(
    classes={
        "Tensor": Traits(
            split=_tensor,
            buffer=_TensorBuffer(),
            has_identity=True,
            rewrite=lambda tensor, _: tensor,
            has_shape=True,
        ),
        "TypedStorage": Traits(reduce=_reduce_storage),
        "Generator": Traits(generator=_TorchGenerator),
        "Module": Traits(modes=("training",)),
        "Optimizer": Traits(is_optimizer=True),
    },
    has_bulk_objects=True,
    styles=(("<seeds>", r"torch\.(cuda\.|random\.)?manual_seed"),),
    global_generators=(_GlobalTorch,),
    options=OptionAccess(_read_options, _default_options, _write_options, scoped=("grad",)),
    draw_patterns=(r"torch\.(rand|normal|nn\.[A-Z])",),
    caches=(
        ("XDG_CACHE_HOME", "torch/"),
        ("XDG_CACHE_HOME", "torch_extensions/"),
    ),
    scratch_patterns=(r"/dev/shm/torch_.*", r".*/(torchinductor_|torch-shm-dir-).*"),
    loads_native_pools=True,
    limit_threads=lambda count: torch.set_num_threads(count),
    dependent_processes=("pt_data_worker",),
    keeps_no_state=True,
    only_stamps=True,
    shows_its_files=True,
    variables=("ATEN_*", "CUBLAS_*", "CUDA_*", "CUDNN_*", "MKL_CBWR", "ONEDNN_*", "PYTORCH_*"),
    path_takers=(
        Taker("torch", "from_file"),
        Taker("torch.serialization", "save load"),
        Taker("torch.jit._serialization", "save load"),
        Taker("torch.jit._script", "save", "RecursiveScriptModule"),
    ),
    model_caches=(("XDG_CACHE_HOME", "torch/hub/"), ("TORCH_HOME", "hub/")),
)
