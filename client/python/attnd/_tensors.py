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


class Dense(NamedTuple):
    """A row-major tensor. `data` is a NumPy array, with int16 in place of bf16, or an aligned CUDA tensor."""

    dtype: DType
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
    dtype = dtype_of(f"{name}.dtype", tensor.dtype)
    if tensor.ndim != 3:
        raise Malformed(f"{name}.shape is {tuple(tensor.shape)}, but must be [tokens, heads, head_dim]")
    if stays_on_gpu:
        tensor = tensor.contiguous()
        return Dense(dtype, tensor.clone() if tensor.data_ptr() % 16 else tensor)
    if isinstance(tensor, np.ndarray):
        array = np.ascontiguousarray(tensor)
        return Dense(dtype, array.view(np.int16) if dtype is DType.bf16 else array)
    tensor = tensor.detach().contiguous()
    return Dense(dtype, (tensor.view(sys.modules["torch"].int16) if dtype is DType.bf16 else tensor).numpy(force=True))


def from_bytes(data: Any, dtype: DType, shape: tuple[int, ...], device: Device) -> Tensor:
    """`data` is a writable buffer, which the result keeps."""
    if device is None:
        return np.ndarray(shape, _TO_NUMPY[dtype], data)
    array = np.ndarray(shape, np.int32 if dtype is DType.f32 else np.int16, data)
    return sys.modules["torch"].from_numpy(array).view(torch_dtype(dtype)).to(device)
