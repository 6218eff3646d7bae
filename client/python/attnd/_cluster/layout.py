"""Which of each layer's heads a group's shards have, and what the shards are together."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from attnd._types import Description, Layer, LayerGroup, Limits

Heads: TypeAlias = slice | list[int]


class Division(NamedTuple):
    """Of one layer. A latent head cannot be cut, so shards with the same latent layer each have the whole of it."""

    shape: Layer  # of the whole
    kv_heads: tuple[slice, ...]  # by shard
    is_replicated: bool

    @classmethod
    def of(cls, shares: Sequence[Layer]) -> Division:
        if len(shares) > 1 and shares[0].latent and len(set(shares)) == 1:
            return cls(shares[0], (slice(0, shares[0].kv_heads),) * len(shares), True)
        bounds = [0, *itertools.accumulate(share.kv_heads for share in shares)]
        slices = tuple(itertools.starmap(slice, itertools.pairwise(bounds)))
        return cls(shares[0]._replace(kv_heads=bounds[-1]), slices, False)

    def q_heads(self, count: int) -> list[Heads]:
        """By shard, for a step with that many."""
        if self.is_replicated:
            by_kv_head = np.arange(count).reshape(self.shape.kv_heads, count // self.shape.kv_heads)
            return [share.ravel().tolist() for share in np.array_split(by_kv_head, len(self.kv_heads), 1)]
        each = count // self.shape.kv_heads
        return [slice(heads.start * each, heads.stop * each) for heads in self.kv_heads]

    def most_q_heads(self, limits: Sequence[int]) -> int:
        """If the shards have those limits."""
        each: int = min(limit // (heads.stop - heads.start) for limit, heads in zip(limits, self.kv_heads, strict=True))
        return each * self.shape.kv_heads * (len(limits) if self.is_replicated else 1)


def divide(shards: Sequence[Description]) -> list[Division]:
    """By layer."""
    return [Division.of(shares) for shares in zip(*(shard.layers for shard in shards), strict=True)]


def _join_kind(shape: Layer, layers: list[int], groups: list[list[Description]]) -> LayerGroup:
    """Layers that are alike in the whole may differ on a shard, and the other way round."""

    def kinds(shard: Description) -> list[LayerGroup]:
        return [kind for kind in shard.groups for layer in layers if layer in kind.layers]

    by_group = [[kind for shard in shards for kind in kinds(shard)] for shards in groups]
    return LayerGroup(
        shape,
        layers,
        page_bytes=sum(kind.page_bytes // len(kind.layers) for kind in by_group[0]),
        used_pages=sum(max(kind.used_pages for kind in each) for each in by_group),
        free_pages=sum(min(kind.free_pages for kind in each) for each in by_group),
    )


def describe(groups: list[list[Description]]) -> Description:
    """A group has as much room as its smallest shard, and a step must fit every shard."""
    every = [shard for shards in groups for shard in shards]
    divisions = [divide(shards) for shards in groups]
    cache = dataclasses.replace(
        every[0].cache,
        kv_heads=divisions[0][0].shape.kv_heads,
        pages=sum(min(shard.cache.pages for shard in shards) for shards in groups),
        free_pages=sum(min(shard.cache.free_pages for shard in shards) for shards in groups),
    )
    least = {field: min(getattr(shard.limits, field) for shard in every) for field in Limits.__annotations__}
    least["q_heads"] = min(
        layer.most_q_heads([shard.limits.q_heads for shard in shards])
        for shards, layers in zip(groups, divisions, strict=True)
        for layer in layers
    )
    least["sequences"] = sum(min(shard.limits.sequences for shard in shards) for shards in groups)
    kinds: dict[Layer, list[int]] = {}
    for index, layer in enumerate(divisions[0] if all(shard.groups for shard in every) else ()):
        kinds.setdefault(layer.shape, []).append(index)
    return dataclasses.replace(
        every[0],
        device=", ".join(dict.fromkeys(shard.device for shard in every)),
        cache=cache,
        limits=Limits(**least),
        groups=[_join_kind(shape, layers, groups) for shape, layers in kinds.items()],
        host_cache_size=sum(shard.host_cache_size for shard in every),
    )
