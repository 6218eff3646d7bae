"""The shards that hold a sequence between them: how tensors are divided by K/V head, and joined again."""

from __future__ import annotations

import dataclasses
import itertools
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from attnd._calls import Read, Step
from attnd._errors import AttndError, Malformed, Refused, refusal
from attnd._shard import Shard
from attnd._tensors import Dense, DType, from_bytes, size_of
from attnd._types import Description, Limits, Outputs

ALL = slice(None)


class Part(NamedTuple):
    """A shard's share of a step."""

    group: str
    shard: Shard
    step: Step
    rows: Sequence[int]  # these index the whole step
    tokens: Any
    q_heads: slice
    kv_heads: slice

    def reserve(self) -> None:
        try:
            self.shard.reserve(self.step)
        except AttndError as error:
            raise self.explain(error) from None

    def explain(self, error: AttndError) -> AttndError:
        """Puts a refusal in the whole step's terms."""
        if not isinstance(error, Refused):
            return error
        text = re.sub(r"rows\[(\d+)\]", lambda found: f"rows[{self.rows[int(found[1])]}]", str(error))
        explained = refusal(error.reason, f"{text}, at {self.shard.address!r}")
        explained.group = self.group
        return explained


class Group:
    def __init__(self, label: str, shards: list[Shard], tag: int) -> None:
        self.label = label
        self.shards = shards
        self.tag = tag  # what its shards' names all carry, or 0 if they have not been together
        self._bounds = [0, *itertools.accumulate(shard.description.cache.kv_heads for shard in shards)]
        self.kv_heads = self._bounds[-1]

    @property
    def failed_shard(self) -> Shard | None:
        return next((shard for shard in self.shards if shard.failure), None)

    @property
    def free_pages(self) -> int:
        return 0 if self.failed_shard else min(shard.free_pages for shard in self.shards)

    def split(self, step: Step, rows: Sequence[int] | None = None, tokens: Any = ALL) -> list[Part]:
        """Divides those rows, which have those of the step's tokens."""
        rows = range(len(step.rows)) if rows is None else rows
        q_heads_each = step.q.data.shape[1] // self.kv_heads if step.q else 0
        parts = []
        for shard, (first, end) in zip(self.shards, itertools.pairwise(self._bounds), strict=True):
            q_heads, kv_heads = slice(first * q_heads_each, end * q_heads_each), slice(first, end)
            q, k, v = (
                dense and Dense(dense.dtype, np.ascontiguousarray(dense.data[tokens, heads]))
                for dense, heads in [(step.q, q_heads), (step.k, kv_heads), (step.v, kv_heads)]
            )
            sinks = step.sinks[q_heads] if step.q else step.sinks
            own = step._replace(rows=[step.rows[i] for i in rows], q=q, k=k, v=v, device=None, sinks=sinks)
            parts.append(Part(self.label, shard, own, rows, tokens, q_heads, kv_heads))
        return parts

    def join_read(self, read: Read, replies: list[tuple[Any, Any]]) -> tuple[Any, Any]:
        """Gives the bytes of k and of v as [tokens, bytes a token]."""
        head_bytes = self.shards[0].description.cache.head_dim * size_of(read.output_dtype)
        shapes = [(read.tokens, shard.description.cache.kv_heads * head_bytes) for shard in self.shards]
        k, v = (
            np.hstack([np.ndarray(shape, np.uint8, data) for shape, data in zip(shapes, side, strict=True)])
            for side in zip(*replies, strict=True)
        )
        return k, v


def check_divisible(step: Step, kv_heads: int) -> None:
    """The rules that a shard cannot see broken in its own part."""
    tokens = sum(row.tokens for row in step.rows)
    for name, dense in [("q", step.q), ("k", step.k), ("v", step.v)]:
        if dense is None:
            continue
        length, heads, _ = dense.data.shape
        if length != tokens:
            raise Malformed(f"{name}.shape[0] is {length}, but the rows have {tokens} tokens")
        if (heads == 0 or heads % kv_heads != 0) if name == "q" else heads != kv_heads:
            rule = "a multiple of " if name == "q" else ""
            raise Malformed(f"{name}.shape[1] is {heads}, but must be {rule}the cache's {kv_heads} K/V heads")
    if step.q and step.sinks and len(step.sinks) != step.q.data.shape[1]:
        raise Malformed(f"options.sinks has {len(step.sinks)} values, but q has {step.q.data.shape[1]} heads")


def join(step: Step, parts: list[Part], replies: list[Outputs], free_pages: int) -> Outputs:
    def joined(name: str, dtype: DType, shape: tuple[int, ...]) -> Any:
        data = np.empty(math.prod(shape) * size_of(dtype), np.uint8)
        whole = from_bytes(data, dtype, shape, None)
        for part, reply in zip(parts, replies, strict=True):
            whole[part.tokens, part.q_heads if name in ("out", "lse") else part.kv_heads] = getattr(reply, name)
        return from_bytes(data, dtype, shape, step.device)

    results = zip(("out", "k_rd", "v_rd", "lse"), step.results(), strict=True)
    out, k_rd, v_rd, lse = (result and joined(name, *result) for name, result in results)
    return Outputs(out, k_rd, v_rd, lse, free_pages)


def describe(groups: list[Group]) -> Description:
    """A group has as much room as its smallest shard, and a step must fit every shard."""
    by_group = [[shard.description for shard in group.shards] for group in groups]
    every = [description for group in by_group for description in group]
    kv_heads = groups[0].kv_heads
    cache = dataclasses.replace(
        every[0].cache,
        kv_heads=kv_heads,
        pages=sum(min(each.cache.pages for each in group) for group in by_group),
        free_pages=sum(group.free_pages for group in groups),
    )
    least = {field: min(getattr(each.limits, field) for each in every) for field in Limits.__annotations__}
    least["q_heads"] = kv_heads * min(each.limits.q_heads // each.cache.kv_heads for each in every)
    least["sequences"] = sum(min(each.limits.sequences for each in group) for group in by_group)
    device = ", ".join(dict.fromkeys(each.device for each in every))
    return dataclasses.replace(every[0], device=device, cache=cache, limits=Limits(**least))
