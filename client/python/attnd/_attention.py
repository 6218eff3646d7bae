"""Attention on the caller's own paged cache."""

from __future__ import annotations

import itertools
import reprlib
import weakref

import torch
from torch import Tensor

from attnd import _native
from attnd._calls import flag, real, whole
from attnd._errors import EngineError, Malformed
from attnd._packed import slots_of, unpack
from attnd._paths import keep_paths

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
        v_dim: int | None = None,
        chunk: int | None = 0,
        latent: bool = False,
    ) -> None:
        if v_dim == 0:
            raise Malformed("v_dim is 0, but must be positive")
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
            0 if v_dim is None else whole("v_dim", v_dim),
            0 if chunk is None else whole("chunk", chunk),
            flag("latent", latent),
        )
        self._v_dim, self._latent = int(v_dim or head_dim), bool(latent)
        self._page = page_size, kv_heads, head_dim
        self._number = next(_NUMBERS)
        _OBJECTS[self._number] = self

    def plan(
        self, page_table: Tensor, lengths: Tensor, starts: Tensor | None = None, parents: Tensor | None = None
    ) -> None:
        """Plans a step from int32 tensors, which on a GPU the host never reads.

        `page_table` is [rows, width], and must stay as it is until the step's runs are over. `lengths` is [rows], and
        counts this step's tokens. `starts` is [rows + 1]: where each row's tokens begin in q, by default one a row.
        `parents` is [tokens], and makes rows into trees: each is an earlier token of its row, or -1 for the prefix.
        """
        self._native.plan(page_table, lengths, starts, parents, self._stream())

    def run(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        cache: tuple[Tensor, Tensor | None] | Tensor,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        scale: float | None = None,
        softcap: float | None = 0.0,
        sinks: Tensor | None = None,
        cache_scales: tuple[float | Tensor, float | Tensor] | None = None,
    ) -> Tensor:
        """Appends k and v to the cache and then attends, as the last plan says. Returns `out`.

        q, k and v are [tokens, heads, head_dim], and the two caches are [pages, page_size, kv_heads, head_dim],
        but that v, its cache and `out` have v_dim. Under `latent`, v and its cache are None. A packed cache is one
        tensor of uint8, [pages, packed_page_bytes].
        """
        sides = _sides_of(cache)
        if out is None:
            out = q.new_empty((*q.shape[:-1], self._v_dim)) if isinstance(q, Tensor) else q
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

    def keep_paths(
        self, cache: tuple[Tensor, Tensor | None] | Tensor, page_table: Tensor, positions: Tensor, paths: Tensor
    ) -> None:
        """Moves each row's accepted tokens of a tree to the slots from the tree's first on, in one layer's cache.

        `positions` is [rows]: where each tree starts. `paths` is [rows, depth]: the tokens to keep, counted from there,
        and then -1. It waits for nothing, and the rows' new lengths are the caller's to set.
        """
        keys, values = _sides_of(cache)
        if isinstance(keys, Tensor) and keys.dtype == torch.uint8:
            pools = slots_of(self._packed(keys), *self._page)
        else:
            pools = [side[:, None].view(torch.uint8) for side in self._plain(keys, values)]
        keep_paths(pools, self._page[0], page_table, positions, paths)

    @property
    def packed_page_bytes(self) -> int:
        """The size of a page in a packed cache, which keeps every bit of bf16 and is quicker to read."""
        return self._native.packed_page_bytes()

    def unpack(self, cache: Tensor) -> tuple[Tensor, Tensor]:
        """A copy of a packed cache's keys and values, each [pages, page_size, kv_heads, head_dim]."""
        return unpack(self._packed(cache), *self._page)

    def check(self) -> None:
        """Waits for the current stream, and raises what was wrong with a table, a length, the starts or the parents."""
        self._native.check(self._stream())

    def _packed(self, cache: Tensor) -> Tensor:
        if not isinstance(cache, Tensor) or (cache.dtype, cache.shape[1:]) != (torch.uint8, (self.packed_page_bytes,)):
            raise Malformed(f"cache must be a tensor of uint8, [pages, {self.packed_page_bytes}]")
        return cache

    def _plain(self, keys: Tensor, values: Tensor | None) -> list[Tensor]:
        page_size, kv_heads, head_dim = self._page
        wanted = [("k_cache", keys, head_dim), ("v_cache", values, self._v_dim)]
        sides: list[Tensor] = []
        for name, side, dim in wanted[: 1 if self._latent else 2]:
            pages, page = len(keys) if sides else "pages", (page_size, kv_heads, dim)
            if not isinstance(side, Tensor) or side.shape[1:] != page or len(side) != len(keys):
                given = list(side.shape) if isinstance(side, Tensor) else reprlib.repr(side)
                raise Malformed(f"{name} is {given}, but must be a tensor of [{pages}, {page_size}, {kv_heads}, {dim}]")
            sides.append(side)
        return sides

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


def _sides_of(cache: tuple[Tensor, Tensor | None] | Tensor) -> tuple[Tensor, Tensor | None]:
    sides = (cache, None) if isinstance(cache, Tensor) and cache.dtype == torch.uint8 else cache
    if not isinstance(sides, (tuple, list)) or len(sides) != 2:
        raise Malformed("cache must be a pair of tensors, the keys and the values, or else packed pages of uint8")
    return sides[0], sides[1]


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
