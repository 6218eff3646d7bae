"""The arguments and results of calls. Fields mean what their namesakes in attention.proto mean."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from os import PathLike
from typing import Any, NamedTuple, TypeAlias, TypedDict

# A NumPy array or a PyTorch tensor. Naming the second would need PyTorch installed.
Tensor: TypeAlias = Any
# "f32", "f16" or "bf16", or NumPy's or PyTorch's dtype.
DTypeLike: TypeAlias = Any
File: TypeAlias = str | PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Tls:
    """How to connect over TLS. The files are PEM."""

    ca: File | None = None
    """The certificates to trust. Default: the system's."""
    cert: File | None = None
    """The client's own certificate chain, for a daemon with --tls-client-ca."""
    key: File | None = None
    """Its private key."""
    server_name: str | None = None
    """The name that the daemon's certificate must have, if not the address's host."""


class Layer(NamedTuple):
    """One layer's shape. With a `window` or a `chunk`, it gives back the pages that it can no longer see.

    `v_dim` is the width of v and out, by default `head_dim`. With `chunk`, a token sees only the positions since the
    last multiple of that. Under `latent` there is no v: the values are the first `v_dim` of each key.
    """

    kv_heads: int
    head_dim: int
    v_dim: int | None = None
    window: int = 0
    chunk: int = 0
    latent: bool = False


def first_seen(layer: Layer, position: int) -> int:
    """The oldest position that the token at this one attends to."""
    if layer.chunk:
        return position - position % layer.chunk
    return max(position + 1 - layer.window, 0) if layer.window else 0


class PageTable(NamedTuple):
    """Puts a sequence in the scheduler's pages. The first `keep` entries stay, and `pages` replace the rest."""

    pages: Iterable[int]
    keep: int = 0


class Row(NamedTuple):
    """One sequence's share of a step: `tokens` consecutive tokens, the first at `position`.

    By default they follow what the layer holds or, in a step that appends nothing, are the last that it holds.
    `parents` makes them a tree: for each, the index of an earlier one, or -1 for the cached prefix.
    """

    sequence: int
    position: int | None = None
    tokens: int = 1
    rewind: bool = False
    page_table: PageTable | None = None
    rope_position: int | None = None
    parents: Iterable[int] | None = None


class KeptPath(NamedTuple):
    """Of a sequence's tokens from `position` on, those to keep: counted from there, and rising."""

    sequence: int
    position: int
    tokens: Iterable[int]


class Rope(NamedTuple):
    """Rotates a step's q and k: pair i turns by position * inv_freq[i] radians."""

    inv_freq: Iterable[float]
    interleaved: bool = False
    magnitude: float = 1.0


class StepOptions(TypedDict, total=False):
    """The keywords of `Cache.append_attend` and `Cache.submit`."""

    layer: int
    scale: float | None
    window: int | None
    softcap: float | None
    sinks: Iterable[float] | None
    rope: Rope | None
    cache_scales: tuple[float, float] | None
    output_dtype: DTypeLike
    skip_read_back: bool
    return_lse: bool


class Outputs(tuple[Tensor, ...]):
    """Unpacks as `out, k_rd, v_rd`, and then `lse` if there is one. What the step does not have is None."""

    out: Tensor
    k_rd: Tensor
    v_rd: Tensor
    lse: Tensor
    free_pages: int

    def __new__(cls, out: Tensor, k_rd: Tensor, v_rd: Tensor, lse: Tensor, free_pages: int) -> Outputs:
        self = super().__new__(cls, (out, k_rd, v_rd) if lse is None else (out, k_rd, v_rd, lse))
        self.out, self.k_rd, self.v_rd, self.lse, self.free_pages = out, k_rd, v_rd, lse, free_pages
        return self

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.out, self.k_rd, self.v_rd, self.lse, self.free_pages


@dataclass(frozen=True)
class SequenceInfo:
    id: int
    lengths: list[int]  # by layer; empty in the scheduler's pages
    pages: int
    firsts: list[int] = field(default_factory=list)  # by layer, if any has a window: the first position held
    swapped: bool = False


@dataclass(frozen=True)
class NameInfo:
    name: str
    sequences: int
    pages: int
    lease: int  # in seconds; 0 never ends
    tag: int
    detached: bool


@dataclass(frozen=True)
class Contents:
    """What a saved cache has, or what of it was restored."""

    names: int
    sequences: int
    published_pages: int
    bytes: int


@dataclass(frozen=True)
class LayerGroup:
    """Layers that are alike, and so have their pages together."""

    shape: Layer  # with its v_dim filled in
    layers: list[int]
    page_bytes: int  # in all of them
    used_pages: int
    free_pages: int  # that it could still take, if no other group took any


@dataclass(frozen=True)
class CacheInfo:
    """Where layers differ, the heads are those of layer 0, and the pages those that every group can have at once."""

    layers: int
    kv_heads: int
    head_dim: int
    dtype: str  # "bf16", "f16" or "fp8"
    page_size: int
    pages: int
    scheduler_pages: int
    free_pages: int


@dataclass(frozen=True)
class Limits:
    rows: int
    tokens: int
    q_heads: int
    context: int
    sequences: int
    message_bytes: int


@dataclass(frozen=True)
class Description:
    version: str
    backend: str  # "cuda" or "cpu"
    device: str
    cache: CacheInfo
    limits: Limits
    batch_invariant: bool
    groups: list[LayerGroup] = field(default_factory=list)
    host_cache_size: int = 0  # in bytes

    @property
    def layers(self) -> list[Layer]:
        """Each layer's shape."""
        shapes = {layer: group.shape for group in self.groups for layer in group.layers}
        usual = Layer(self.cache.kv_heads, self.cache.head_dim, self.cache.head_dim)
        return [shapes.get(layer, usual) for layer in range(self.cache.layers)]
