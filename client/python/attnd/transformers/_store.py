"""A cache's calls, for batches of any size."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from attnd._cache import Cache
from attnd._decode import DecodeStep
from attnd._engine import Engine
from attnd._errors import UnsupportedModel
from attnd._types import Layer, Row, StepOptions, first_seen

if TYPE_CHECKING:
    from typing_extensions import Unpack

_ROW_BYTES = 64  # more than a row takes in a message
_F16_MOST = torch.finfo(torch.float16).max
_F16_LEAST = 2.0**-16  # below this, f16 has fewer bits than bf16


def _split(rows: Iterable[Row], most_rows: int, most_tokens: int) -> Iterator[tuple[list[Row], int]]:
    """Yields steps within the limits, each with its number of tokens.

    A row is cut only if no step could hold it: its second part would let a window free what its first part sees.
    """
    step: list[Row] = []
    total = 0
    for sequence, position, left, rewind, *_ in rows:
        if most_tokens - total < left <= most_tokens:
            yield step, total
            step, total = [], 0
        while left > 0:
            tokens = min(left, most_tokens - total)
            step.append(Row(sequence, position, tokens, rewind))
            position, left, total = (position or 0) + tokens, left - tokens, total + tokens
            if total == most_tokens or len(step) == most_rows:
                yield step, total
                step, total = [], 0
    if step:
        yield step, total


def check_f16_holds(layer: int, **given: torch.Tensor | None) -> None:
    """It waits for a GPU, which a model of the cache's own type is spared."""
    tensors = {name: tensor for name, tensor in given.items() if tensor is not None}
    peaks = torch.stack([tensor.detach().abs().amax().float() for tensor in tensors.values()]).tolist()
    for name, peak in zip(tensors, peaks, strict=True):
        # Small queries or keys lose bits too, but that moves a score only if the others overflow.
        if _F16_MOST < peak < math.inf or (name == "values" and 0 < peak < _F16_LEAST):
            raise UnsupportedModel(
                f"the largest of layer {layer}'s {name} is {peak:.3g}, which is out of the range of attnd's f16 cache: "
                "give attach kv_dtype='bf16', or a bf16 cache"
            )


def widths_of(shape: Layer) -> tuple[int, int]:
    """Of the keys and values in the library's cache, which for a latent layer are the latent and the rotary key."""
    v_dim = shape.v_dim or shape.head_dim
    return (v_dim, shape.head_dim - v_dim) if shape.latent else (shape.head_dim, v_dim)


class Store:
    """Tensors are [tokens, heads, head_dim], with the rows' tokens packed in order."""

    def __init__(self, cache: Cache, scales: tuple[float, float] | None) -> None:
        description = cache.describe()
        self.cache = cache
        self.shape = description.cache
        self.layers = description.layers
        self.freeing = {shape for shape in self.layers if shape.window or shape.chunk}
        self.scales = scales
        self.batch_invariant = description.batch_invariant
        self._limits = description.limits

    def step(self, rows: list[Row], q: Any = None, k: Any = None, v: Any = None, **options: Unpack[StepOptions]) -> Any:
        """Like `Cache.append_attend`, in as many steps as the limits need. Returns the output, if there is a q."""
        first = k if q is None else q
        total, heads, _ = first.shape
        if self.may_not_hold(first) and total > 0:
            check_f16_holds(options["layer"], queries=q, keys=k, values=v)
        most_tokens = self._most_tokens(options["layer"], heads, first.element_size())
        options |= {"cache_scales": self.scales, "skip_read_back": True}
        if 0 < total <= most_tokens and len(rows) <= self._limits.rows:
            return self.cache.append_attend(rows, q, k, v, **options).out
        parts, end = [], 0
        for step, tokens in _split(rows, self._limits.rows, most_tokens):
            start, end = end, end + tokens
            tensors = (None if each is None else each[start:end] for each in (q, k, v))
            parts.append(self.cache.append_attend(step, *tensors, **options).out)
        if q is None:
            return None
        return torch.cat([q.new_empty(0, heads, self.layers[options["layer"]].v_dim), *parts])

    def decode_step(self, rows: list[Row], layer: int, q: torch.Tensor) -> DecodeStep | None:
        """The quick way to run rows of one token, if the cache is an engine and they need no check and no splitting."""
        if not isinstance(self.cache, Engine) or not DecodeStep.can_run(self.cache, q.device) or self.may_not_hold(q):
            return None
        if len(rows) > min(self._limits.rows, self._most_tokens(layer, q.shape[1], q.element_size())):
            return None
        return DecodeStep(self.cache, rows, q, self.layers[layer], self.scales)

    def read(self, rows: Iterable[Row], layer: int, like: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Returns what the library caches as keys and as values."""
        shape = self.layers[layer]
        parts = [tuple(like.new_empty(0, shape.kv_heads, width) for width in widths_of(shape))]
        for [row], tokens in _split(rows, 1, self._most_tokens(layer, 0, like.element_size())):
            where: dict[str, Any] = {"layer": layer, "position": row.position, "tokens": tokens}
            k, v = self.cache.read(row.sequence, **where, cache_scales=self.scales, like=like)
            parts.append(k.split(widths_of(shape), dim=2) if shape.latent else (k, v))
        return tuple(torch.cat(side) for side in zip(*parts, strict=True))

    def may_free(self, columns: int) -> bool:
        """Whether a pass after that many columns can no longer see the first one, in a layer that gives pages back."""
        return any(columns >= (shape.window or shape.chunk) for shape in self.freeing)

    def frees_between(self, before: int, after: int) -> bool:
        """Whether a step at the second position gives back a page that one at the first needs."""
        size = self.shape.page_size
        return any(first_seen(shape, before) // size < first_seen(shape, after) // size for shape in self.freeing)

    def may_not_hold(self, tensor: torch.Tensor) -> bool:
        return self.shape.dtype == "f16" and tensor.dtype != torch.float16

    def _most_tokens(self, layer: int, q_heads: int, element_size: int) -> int:
        shape = self.layers[layer]
        heads = q_heads + 2 * shape.kv_heads
        token_bytes = heads * shape.head_dim * element_size + _ROW_BYTES
        return min(self._limits.tokens, max((self._limits.message_bytes - 1024 - 4 * heads) // token_bytes, 1))
