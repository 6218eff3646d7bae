"""A decode step of a model in this process, for a host that has no time to spare."""

from __future__ import annotations

from collections.abc import Callable

import torch

from attnd import _native
from attnd._calls import make_scales
from attnd._engine import Engine
from attnd._tensors import dtype_of
from attnd._types import Layer, Row


class DecodeStep:
    """Rows of one token each, which are run for every layer.

    A layer costs one allocation and one launch. Python checks little of what it is given, so this is not for users.
    Tensors are [rows, heads, 1, head_dim], and must be like the q and the layer that it is made with.
    """

    def __init__(
        self, engine: Engine, rows: list[Row], q: torch.Tensor, shape: Layer, scales: tuple[float, float] | None
    ) -> None:
        size, heads, _, dim = q.shape
        self._submit: Callable[..., _native.Work] = engine._engine.submit
        self._rows = rows
        self._scales = make_scales(scales)
        self._dtype = int(dtype_of("q.dtype", q.dtype))
        kv_heads, v_dim = shape.kv_heads, shape.v_dim or dim
        self._shapes = (size, heads, dim), (size, kv_heads, dim), (size, kv_heads, v_dim), (size, 1, heads, v_dim)
        self._like = q.shape, (size, kv_heads, 1, dim), q.dtype, q.dtype, q.get_device()
        self._like_v = None if shape.latent else ((size, kv_heads, 1, v_dim), q.dtype)
        self._gpu: int | None = q.device.index

    @staticmethod
    def can_run(engine: Engine, device: torch.device) -> bool:
        """The engine works on the tensors where they lie, and a default stream is that of the current GPU."""
        if not engine._takes_cuda:
            return device.type == "cpu"
        return device.type == "cuda" and device.index == engine._gpu == torch.cuda.current_device()

    def run(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor | None,
        layer: int,
        scale: float | None,
        window: int,
        softcap: float | None,
        sinks: list[float] | None,
    ) -> torch.Tensor | None:
        """Returns [rows, 1, heads, v_dim]. If a tensor does not suit, it does nothing and returns None."""
        like_v = None if v is None else (v.shape, v.dtype)
        if (q.shape, k.shape, q.dtype, k.dtype, q.get_device()) != self._like or like_v != self._like_v:
            return None
        q, k, v = q.contiguous(), k.contiguous(), None if v is None else v.contiguous()
        if (q.data_ptr() | k.data_ptr() | (0 if v is None else v.data_ptr())) % 16:
            return None
        dtype, (q_shape, k_shape, v_shape, out_shape) = self._dtype, self._shapes
        # The fields of a `Step` and of its `Dense` tensors. Plain tuples are several times quicker to make.
        tensors = (dtype, q_shape, q), (dtype, k_shape, k), None if v is None else (dtype, v_shape, v)
        options = layer, scale, window, softcap or 0.0, sinks or (), None, self._scales, True, False
        step, out = (self._rows, *tensors, None, dtype, *options), q.new_empty(out_shape)
        if self._gpu is None:
            self._submit(step, [out, None, None, None]).wait(None)
        else:
            self._submit(step, [out, None, None, None], torch._C._cuda_getCurrentRawStream(self._gpu))
        return out
