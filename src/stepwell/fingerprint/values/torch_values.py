"""PyTorch tensors by their elements, whatever storage they are views of."""

import ctypes
from typing import Any

import torch
from blake3 import blake3

from stepwell.fingerprint.values.objects import own_attributes, split_object
from stepwell.fingerprint.values.parts import Attributes, Parts, Refusal, Splitter, Survey


def _tensor(value: Any, survey: Survey) -> tuple[object, ...]:
    if isinstance(value, torch.nn.parameter.UninitializedTensorMixin):
        return split_object(value, survey)
    gradient = value.grad if value.is_leaf and not survey.stored else None
    return (
        type(value),
        (str(value.dtype), str(value.layout), value.device.type, value.requires_grad),
        _content(value.detach()),
        Attributes(own_attributes(value), grad=gradient),
    )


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
    hasher = blake3()
    if size := dense.numel() * dense.element_size():
        # Going through NumPy would leave out bfloat16, and stop the storage from being resized.
        address = dense.data_ptr()
        if not address:
            raise Refusal("its elements are not in memory")
        hasher.update(memoryview((ctypes.c_ubyte * size).from_address(address)).cast("B"))
    return Parts((shape, hasher.digest()))


def _quantization(tensor: Any) -> tuple[object, ...]:
    if tensor.qscheme() == torch.per_tensor_affine:
        return tensor.q_scale(), tensor.q_zero_point()
    scales, zeros = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return tensor.q_per_channel_axis(), _content(scales), _content(zeros)


SPLITTERS: dict[str, Splitter] = {"torch.Tensor": _tensor}
