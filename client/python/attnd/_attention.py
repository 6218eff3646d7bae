"""Attention on the caller's own paged cache."""

from __future__ import annotations

import itertools
import weakref

import torch
from torch import Tensor

from attnd import _native
from attnd._calls import flag, real, whole
from attnd._errors import EngineError, Malformed
from attnd._packed import unpack

# A PyTorch op takes only tensors and numbers, so it finds its object by a number.
_OBJECTS: weakref.WeakValueDictionary[int, Attention] = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


class Attention:
    """Plans a step once, and then runs it for each layer.

    On a GPU, `plan` and `run` work in the current stream, wait for nothing, and can be captured in a CUDA graph. An
    object has one plan and one scratch, so its calls must run one after another: use an object for each stream. It must
    outlive the graphs that it is captured in.
    """

    def __init__(
        self,
        *,
        q_heads: int,
        kv_heads: int,
        head_dim: int,
        page_size: int,
        device: str | torch.device = "cuda",
        max_rows: int = 256,
        max_tokens: int = 8192,
        window: int | None = 0,
        batch_invariant: bool = False,
    ) -> None:
        self.device = _whole_device(device)
        self._gpu: int | None = self.device.index
        self._native = _native.Attention(
            self.device,
            self._gpu,
            whole("q_heads", q_heads),
            whole("kv_heads", kv_heads),
            whole("head_dim", head_dim),
            whole("page_size", page_size),
            whole("max_rows", max_rows),
            whole("max_tokens", max_tokens),
            0 if window is None else whole("window", window),
            flag("batch_invariant", batch_invariant),
        )
        self._page = page_size, kv_heads, head_dim
        self._number = next(_NUMBERS)
        _OBJECTS[self._number] = self

    def plan(self, page_table: Tensor, lengths: Tensor, starts: Tensor | None = None) -> None:
        """Plans a step from int32 tensors, which on a GPU the host never reads.

        `page_table` is [rows, width], and must stay as it is until the step's runs are over. `lengths` is [rows], and
        counts this step's tokens. `starts` is [rows + 1]: where each row's tokens begin in q, by default one a row.
        """
        self._native.plan(page_table, lengths, starts, self._stream())

    def run(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        cache: tuple[Tensor, Tensor] | Tensor,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        scale: float | None = None,
        softcap: float | None = 0.0,
        sinks: Tensor | None = None,
        cache_scales: tuple[float | Tensor, float | Tensor] | None = None,
    ) -> Tensor:
        """Appends k and v to the cache and then attends, as the last plan says. Returns `out`.

        q, k and v are [tokens, heads, head_dim], and the two caches are [pages, page_size, kv_heads, head_dim]. A
        packed cache is one tensor of uint8, [pages, packed_page_bytes].
        """
        sides = (cache, None) if isinstance(cache, Tensor) and cache.dtype == torch.uint8 else cache
        if not isinstance(sides, (tuple, list)) or len(sides) != 2:
            raise Malformed("cache must be a pair of tensors, the keys and the values, or else packed pages of uint8")
        if out is None:
            out = q.new_empty(q.shape) if isinstance(q, Tensor) else q
        scale = None if scale is None else real("scale", scale)
        softcap = 0.0 if softcap is None else real("softcap", softcap)
        scales = (None, None) if cache_scales is None else _pair_of_scales(cache_scales)
        if torch.compiler.is_compiling():
            tensors = [each if isinstance(each, Tensor) else None for each in scales]
            numbers = [None if isinstance(each, Tensor) else each for each in scales]
            torch.ops.attnd.run(self._number, q, k, v, *sides, out, lse, scale, softcap, sinks, *tensors, *numbers)
        else:  # going through the op would double the host's time
            self._native.run(q, k, v, *sides, out, lse, scale, softcap, sinks, *scales, self._stream())
        return out

    @property
    def packed_page_bytes(self) -> int:
        """The size of a page in a packed cache, which keeps every bit of bf16 and is quicker to read."""
        return self._native.packed_page_bytes()

    def unpack(self, cache: Tensor) -> tuple[Tensor, Tensor]:
        """A copy of a packed cache's keys and values, each [pages, page_size, kv_heads, head_dim]."""
        if not isinstance(cache, Tensor) or (cache.dtype, cache.shape[1:]) != (torch.uint8, (self.packed_page_bytes,)):
            raise Malformed(f"cache must be a tensor of uint8, [pages, {self.packed_page_bytes}]")
        return unpack(cache, *self._page)

    def check(self) -> None:
        """Waits for the current stream, and raises `BadPosition` if a table, a length or the starts were wrong."""
        self._native.check(self._stream())

    def _stream(self) -> int:
        # Triton and PyTorch's own compiler use this too. The public call makes an object, and takes ten times as long.
        return 0 if self._gpu is None else torch._C._cuda_getCurrentRawStream(self._gpu)


def limit_for(count: int, least: int) -> int:
    """A `max_rows` or `max_tokens`. It is a power of two, so that few objects serve steps of any size."""
    return max(1 << (count - 1).bit_length(), least)


def _whole_device(device: str | torch.device) -> torch.device:
    try:
        parsed = torch.device(device)
    except (RuntimeError, TypeError):
        parsed = torch.device("meta")
    if parsed.type == "cpu":
        return torch.device("cpu")
    if parsed.type != "cuda":
        raise Malformed(f"device is {device!r}, but must be a CUDA device or the CPU")
    if not torch.cuda.is_available():
        raise EngineError(f"device is {device!r}, but PyTorch finds no GPU: pass device='cpu' to run without one")
    return torch.device("cuda", torch.cuda.current_device() if parsed.index is None else parsed.index)


def _pair_of_scales(scales: tuple[float | Tensor, float | Tensor]) -> tuple[float | Tensor, float | Tensor]:
    if not isinstance(scales, (tuple, list)) or len(scales) != 2:
        raise Malformed("cache_scales must be a pair: the keys' scale and the values'")
    keys, values = (each if isinstance(each, Tensor) else real("one of cache_scales", each) for each in scales)
    return keys, values


@torch.library.custom_op("attnd::run", mutates_args=("k_cache", "v_cache", "out", "lse"))
def _run(
    number: int,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    out: Tensor,
    lse: Tensor | None,
    scale: float | None,
    softcap: float,
    sinks: Tensor | None,
    k_scales: Tensor | None,
    v_scales: Tensor | None,
    k_scale: float | None,
    v_scale: float | None,
) -> None:
    attention = _OBJECTS[number]
    scales = k_scale if k_scales is None else k_scales, v_scale if v_scales is None else v_scales
    attention._native.run(q, k, v, k_cache, v_cache, out, lse, scale, softcap, sinks, *scales, attention._stream())
