"""A digest of all that a model's keys and values depend on, other than the tokens.

The weights are read each time. PyTorch's version counters would miss a write through `.data` or through NumPy, which
is how trainers often update a sampler.
"""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

# A prime number of words. With a power of two, the sign bits of a negated column would cancel in pairs in every sum.
_ROW_BYTES = 8 * 1021
# What differs between calls or processes, and has no part in a forward pass.
_BYSTANDERS = {"generation_config", "name_or_path", "_name_or_path", "warnings_issued", "_is_hf_initialized"}
_BYSTANDERS |= {"_output_capturing_hooks_installed", "_loss_function", "_commit_hash"}
_BYSTANDERS |= vars(torch.nn.Module()).keys() - {"_parameters", "_buffers"}


class NotReusableError(Exception):
    """Says why token ids do not determine this call's keys and values, or do not suffice for its outputs."""


def _checksums(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes of a large tensor become the sums of its rows and columns of 64-bit words, on its own device."""
    data = tensor.detach().contiguous().view(-1).view(torch.uint8)
    rows = len(data) // _ROW_BYTES
    if rows < 2:
        return data
    aligned = data.clone() if data.storage_offset() % 8 else data
    words = aligned[: rows * _ROW_BYTES].view(torch.int64).view(rows, -1)
    return torch.cat([words.sum(0).view(torch.uint8), words.sum(1).view(torch.uint8), data[rows * _ROW_BYTES :]])


class _Reader:
    """Turns objects into nested lists of text, and sets their tensors aside."""

    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []
        self._numbers: dict[int, int] = {}  # of the tensors and configs so far, which many modules may share

    def read(self, value: Any) -> Any:
        if value is None or isinstance(value, bool | int | float | str | bytes | enum.Enum | torch.dtype):
            return value
        if isinstance(value, np.ndarray | np.generic):
            return value.dtype, value.shape, hashlib.sha256(value.tobytes()).hexdigest()
        if isinstance(value, Mapping):
            return sorted((str(name), self.read(each)) for name, each in value.items() if name not in _BYSTANDERS)
        if isinstance(value, list | tuple):
            return [self.read(each) for each in value]
        if isinstance(value, set | frozenset):
            return sorted(repr(self.read(each)) for each in value)
        if isinstance(value, types.FunctionType | types.BuiltinFunctionType | type):
            return value.__qualname__
        if isinstance(value, torch.Tensor | PreTrainedConfig) or dataclasses.is_dataclass(value):
            return self._read_once(value)
        return type(value).__qualname__

    def _read_once(self, value: Any) -> Any:
        if id(value) in self._numbers:
            return self._numbers[id(value)]
        self._numbers[id(value)] = len(self._numbers)
        if not isinstance(value, torch.Tensor):
            return self.read(getattr(value, "__dict__", None) or repr(value))
        is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
        if not is_plain or value.is_meta or value.is_quantized:
            raise NotReusableError(f"the model has a {type(value).__name__} whose contents attnd cannot read")
        self.tensors.append(value)
        return value.dtype, tuple(value.shape), value.device.type


def _check_module(module: torch.nn.Module) -> None:
    if "forward" in vars(module):
        raise NotReusableError(f"the forward method of a {type(module).__name__} has been replaced")
    # Prompt tuning adds its embeddings in there, and afterwards leaves the module's own method in its place.
    prepare = vars(module).get(name := "prepare_inputs_for_generation")
    if prepare is not None and getattr(prepare, "__func__", prepare) is not getattr(type(module), name, None):
        raise NotReusableError(f"the {name} method of a {type(module).__name__} has been replaced")
    kinds = str(vars(module).get("rope_type"))
    if "dynamic" in kinds or "longrope" in kinds:
        raise NotReusableError("the rotary frequencies depend on the prompt's length")


def salt_of(model: PreTrainedModel, scales: tuple[float, float] | None) -> bytes:
    reader, device = _Reader(), model.device.type
    autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    settings: list[Any] = [transformers.__version__, scales, autocast]
    for name, module in model.named_modules(remove_duplicate=False):
        _check_module(module)
        settings.append((name, type(module).__module__, type(module).__qualname__, reader.read(vars(module))))
    digest = hashlib.sha256(repr(settings).encode())
    by_device: dict[torch.device, list[torch.Tensor]] = {}
    for tensor in reader.tensors:
        by_device.setdefault(tensor.device, []).append(_checksums(tensor))
    for parts in by_device.values():
        digest.update(torch.cat(parts).cpu().numpy().data)
    return digest.digest()
