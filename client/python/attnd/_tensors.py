"""Between the caller's arrays or tensors and dense bytes. It never imports PyTorch: a caller with a tensor has."""

from __future__ import annotations

import sys
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from attnd._errors import Malformed
from attnd._types import DTypeLike, Tensor

if TYPE_CHECKING:
    import torch

# Where results belong: on a PyTorch device or, if None, in NumPy arrays.
Device: TypeAlias = "torch.device | None"


class DType(IntEnum):
    """With the contract's numbers."""

    f32 = 1
    f16 = 2
    bf16 = 3
    fp8 = 4


_LONG_NAMES = {DType.f32: "float32", DType.f16: "float16", DType.bf16: "bfloat16"}
_TO_NUMPY: dict[DType, Any] = {DType.f32: np.float32, DType.f16: np.float16, DType.bf16: ml_dtypes.bfloat16}
_FROM_NUMPY = {np.dtype(scalar): dtype for dtype, scalar in _TO_NUMPY.items()}
_FROM_TEXT = {text: dtype for dtype, name in _LONG_NAMES.items() for text in (dtype.name, name, f"torch.{name}")}
_KNOWN: dict[Any, DType] = {}  # the dtypes of the tensors that have come so far


class Dense(NamedTuple):
    """A row-major tensor. `data` is a NumPy array, a PyTorch tensor on the host or aligned on the GPU, or None."""

    dtype: DType
    shape: tuple[int, ...]
    data: Any


def size_of(dtype: DType) -> int:
    return 4 if dtype is DType.f32 else 2


def dtype_of(name: str, dtype: DTypeLike) -> DType:
    found = _FROM_NUMPY.get(np.dtype(dtype)) if isinstance(dtype, (np.dtype, type)) else _FROM_TEXT.get(str(dtype))
    if found is None:
        raise Malformed(f"{name} is {dtype}, but must be float32, float16 or bfloat16")
    return found


def torch_dtype(dtype: DType) -> Any:
    return getattr(sys.modules["torch"], _LONG_NAMES[dtype])


def device_of(name: str, tensor: Tensor) -> Device:
    if isinstance(tensor, np.ndarray):
        return None
    if "torch" in sys.modules and isinstance(tensor, sys.modules["torch"].Tensor):
        device: Device = tensor.device
        return device
    raise Malformed(f"{name} is a {type(tensor).__name__}, but must be a NumPy array or a PyTorch tensor")


def make_dense(name: str, tensor: Tensor, stays_on_gpu: bool) -> Dense:
    """Copies only what is strided, misaligned, or on a device where it cannot stay."""
    dtype, shape = _KNOWN.get(tensor.dtype) or _learn(name, tensor.dtype), tensor.shape
    if len(shape) != 3:
        raise Malformed(f"{name}.shape is {tuple(shape)}, but must be [tokens, heads, head_dim]")
    if isinstance(tensor, np.ndarray):
        return Dense(dtype, shape, np.ascontiguousarray(tensor))
    if not stays_on_gpu and not tensor.is_cpu:
        tensor = tensor.cpu()
    tensor = tensor.contiguous()
    return Dense(dtype, shape, tensor.clone() if stays_on_gpu and tensor.data_ptr() % 16 else tensor)


def copy_as_array(dense: Dense) -> Dense:
    """For a tensor on the host. The array's type has the right size, and may be no more than that."""
    data = dense.data
    if not isinstance(data, np.ndarray):
        data = data.detach().view(getattr(sys.modules["torch"], f"int{8 * size_of(dense.dtype)}")).numpy()
    return Dense(dense.dtype, dense.shape, data.copy())


def _learn(name: str, dtype: Any) -> DType:
    return _KNOWN.setdefault(dtype, dtype_of(f"{name}.dtype", dtype))


def from_bytes(data: Any, dtype: DType, shape: tuple[int, ...], device: Device) -> Tensor:
    """`data` is a writable buffer, which the result keeps."""
    if device is None:
        return np.ndarray(shape, _TO_NUMPY[dtype], data)
    torch = sys.modules["torch"]
    kind = getattr(torch, _LONG_NAMES[dtype])
    if not shape[0]:
        return torch.empty(shape, dtype=kind, device=device)
    tensor = torch.frombuffer(data, dtype=kind).resize_(*shape)  # which costs half of a view
    return tensor if device == tensor.device else tensor.to(device)
