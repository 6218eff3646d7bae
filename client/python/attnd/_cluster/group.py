"""The shards that hold a sequence between them: how tensors are divided by K/V head, and joined again."""

from __future__ import annotations

import dataclasses
import itertools
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from attnd._calls import RawOutputs, Read, Step
from attnd._cluster.shard import Shard
from attnd._errors import AttndError, Malformed, Refused, refusal
from attnd._tensors import Dense, DType, size_of
from attnd._types import Description, Limits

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
            self.shard.call(self.shard.session.reserve, self.step)
        except AttndError as error:
            raise self.explain(error) from None

    def explain(self, error: AttndError) -> AttndError:
        """Puts a refusal in the whole step's terms."""
        if not isinstance(error, Refused):
            return error
        text = re.sub(r"rows\[(\d+)\]", lambda found: f"rows[{self.rows[int(found[1])]}]", str(error))
        explained = refusal(f"{text}, at {self.shard.address!r}", error.reason, self.shard.address)
        explained.group = self.group
        return explained


def _slice(dense: Dense | None, tokens: Any, heads: slice) -> Dense | None:
    if dense is None:
        return None
    shape = (dense.shape[0] if tokens is ALL else len(tokens), heads.stop - heads.start, dense.shape[2])
    return Dense(dense.dtype, shape, None if dense.data is None else np.ascontiguousarray(dense.data[tokens, heads]))


class Group:
    def __init__(self, label: str, shards: list[Shard]) -> None:
        self.label = label
        self.shards = shards
        self.sequences: set[int] = set()  # those that are being started too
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
        q_heads_each = step.q.shape[1] // self.kv_heads if step.q else 0
        parts = []
        for shard, (first, end) in zip(self.shards, itertools.pairwise(self._bounds), strict=True):
            q_heads, kv_heads = slice(first * q_heads_each, end * q_heads_each), slice(first, end)
            q, k, v = (
                _slice(step.q, tokens, q_heads),
                _slice(step.k, tokens, kv_heads),
                _slice(step.v, tokens, kv_heads),
            )
            sinks = step.sinks[q_heads] if step.q else step.sinks
            own = step._replace(rows=[step.rows[i] for i in rows], q=q, k=k, v=v, device=None, sinks=sinks)
            parts.append(Part(self.label, shard, own, rows, tokens, q_heads, kv_heads))
        return parts

    def join_read(self, read: Read, replies: list[tuple[Any, Any]]) -> tuple[Any, Any]:
        head_bytes = self.shards[0].description.cache.head_dim * size_of(read.output_dtype)
        widths = [shard.description.cache.kv_heads * head_bytes for shard in self.shards]
        k, v = (
            np.hstack(
                [np.frombuffer(data, np.uint8).reshape(-1, width) for width, data in zip(widths, side, strict=True)]
            )
            for side in zip(*replies, strict=True)
        )
        return k.ravel(), v.ravel()


def check_divisible(step: Step, kv_heads: int) -> None:
    """The rules that a shard cannot see broken in its own part."""
    tokens = sum(row.tokens for row in step.rows)
    for name, dense in [("q", step.q), ("k", step.k), ("v", step.v)]:
        if dense is None:
            continue
        length, heads, _ = dense.shape
        if length != tokens:
            raise Malformed(f"{name}.shape[0] is {length}, but the rows have {tokens} tokens")
        if (heads == 0 or heads % kv_heads != 0) if name == "q" else heads != kv_heads:
            rule = "a multiple of " if name == "q" else ""
            raise Malformed(f"{name}.shape[1] is {heads}, but must be {rule}the cache's {kv_heads} K/V heads")
    if step.q and step.sinks and len(step.sinks) != step.q.shape[1]:
        raise Malformed(f"options.sinks has {len(step.sinks)} values, but q has {step.q.shape[1]} heads")


def join(step: Step, parts: list[Part], replies: list[RawOutputs], free_pages: int) -> RawOutputs:
    def joined(index: int, dtype: DType, shape: tuple[int, ...]) -> Any:
        whole = np.empty((*shape[:2], math.prod(shape[2:]) * size_of(dtype)), np.uint8)
        for part, reply in zip(parts, replies, strict=True):
            heads = part.kv_heads if index in (1, 2) else part.q_heads
            piece = np.frombuffer(reply[:4][index], np.uint8)
            whole[part.tokens, heads] = piece.reshape(-1, heads.stop - heads.start, whole.shape[2])
        return whole

    out, k_rd, v_rd, lse = (result and joined(index, *result) for index, result in enumerate(step.results()))
    return out, k_rd, v_rd, lse, free_pages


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
