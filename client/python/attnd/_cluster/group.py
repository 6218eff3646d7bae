"""The shards that hold a sequence between them: how tensors are divided by K/V head, and joined again."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from attnd._calls import RawOutputs, Read, Step
from attnd._cluster.layout import Division, Heads, divide
from attnd._cluster.shard import Shard
from attnd._errors import AttndError, Malformed, Refused, refusal
from attnd._tensors import Dense, DType, size_of
from attnd._types import Description

ALL = slice(None)


class Part(NamedTuple):
    """A shard's share of a step."""

    group: str
    shard: Shard
    step: Step
    rows: Sequence[int]  # these index the whole step
    tokens: Any
    q_heads: Heads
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


def _count(heads: Heads) -> int:
    return heads.stop - heads.start if isinstance(heads, slice) else len(heads)


def _index(tokens: Any, heads: Heads) -> tuple[Any, Heads]:
    return tokens if tokens is ALL or isinstance(heads, slice) else tokens[:, None], heads


def _slice(dense: Dense | None, tokens: Any, heads: Heads) -> Dense | None:
    if dense is None:
        return None
    shape = (dense.shape[0] if tokens is ALL else len(tokens), _count(heads), dense.shape[2])
    data = None if dense.data is None else np.ascontiguousarray(dense.data[_index(tokens, heads)])
    return Dense(dense.dtype, shape, data)


def _place_of(layers: list[Division], shard: int) -> str:
    """Names the heads that a shard has. Keys and saved files depend on this text."""
    heads = ((layer.kv_heads[shard], layer.shape.kv_heads) for layer in layers)
    return " ".join(f"{own.start}:{own.stop}/{count}" for own, count in heads)


class Group:
    def __init__(self, label: str, shards: list[Shard]) -> None:
        self.label = label
        self.shards = shards
        self.sequences: set[int] = set()  # those that are being started too
        self.tag = 0  # that the shards' names carry
        self.layers = divide([shard.description for shard in shards])
        self.places = [_place_of(self.layers, i) for i in range(len(shards))]

    @property
    def failed_shard(self) -> Shard | None:
        return next((shard for shard in self.shards if shard.failure), None)

    @property
    def free_pages(self) -> int:
        return 0 if self.failed_shard else min(shard.free_pages for shard in self.shards)

    def describe(self) -> list[Description]:
        """The shards as they were last seen. A group that has lost one has no room."""
        described = []
        for shard in self.shards:
            cache, kinds = (
                dataclasses.replace(shard.description.cache, free_pages=self.free_pages),
                shard.description.groups,
            )
            if self.failed_shard:
                kinds = [dataclasses.replace(kind, free_pages=0) for kind in kinds]
            described.append(dataclasses.replace(shard.description, cache=cache, groups=kinds))
        return described

    def split(self, step: Step, rows: Sequence[int] | None = None, tokens: Any = ALL) -> list[Part]:
        """Divides those rows, which have those of the step's tokens."""
        rows = range(len(step.rows)) if rows is None else rows
        layer = self.layers[step.layer]
        parts: list[Part] = []
        of_q = layer.q_heads(step.q.shape[1] if step.q else 0)
        for shard, q_heads, kv_heads in zip(self.shards, of_q, layer.kv_heads, strict=True):
            q, k, v = (
                _slice(step.q, tokens, q_heads),
                _slice(step.k, tokens, kv_heads),
                _slice(step.v, tokens, kv_heads),
            )
            sinks = tuple(np.array(step.sinks)[q_heads].tolist()) if step.q and step.sinks else step.sinks
            own = step._replace(rows=[step.rows[i] for i in rows], q=q, k=k, v=v, device=None, sinks=sinks)
            if layer.is_replicated and parts:
                own = own._replace(skip_read_back=True)
            parts.append(Part(self.label, shard, own, rows, tokens, q_heads, kv_heads))
        return parts

    def readers_of(self, layer: int) -> list[Shard]:
        """A layer that the cache lacks is for a daemon to refuse."""
        return self.shards[:1] if layer >= len(self.layers) or self.layers[layer].is_replicated else self.shards

    def join_read(self, read: Read, replies: list[tuple[Any, Any]]) -> tuple[Any, Any]:
        shape, kv_heads, _ = self.layers[read.layer]

        def joined(side: int, dim: int) -> Any:
            widths = (_count(heads) * dim * size_of(read.output_dtype) for heads in kv_heads)
            pieces = zip(replies, widths, strict=False)
            return np.hstack([np.frombuffer(each[side], np.uint8).reshape(-1, width) for each, width in pieces]).ravel()

        return joined(0, shape.head_dim), None if shape.latent else joined(1, shape.v_dim or shape.head_dim)


def check_divisible(step: Step, layers: list[Division]) -> None:
    """The rules that a shard cannot see broken in its own part."""
    if step.layer >= len(layers):
        raise Malformed(f"layer is {step.layer}, but must be below {len(layers)}")
    layer = layers[step.layer]
    kv_heads, tokens = layer.shape.kv_heads, sum(row.tokens for row in step.rows)
    for name, dense in [("q", step.q), ("k", step.k), ("v", step.v)]:
        if dense is None:
            continue
        length, heads, _ = dense.shape
        if length != tokens:
            raise Malformed(f"{name}.shape[0] is {length}, but the rows have {tokens} tokens")
        if (heads == 0 or heads % kv_heads != 0) if name == "q" else heads != kv_heads:
            rule = "a multiple of " if name == "q" else ""
            raise Malformed(f"{name}.shape[1] is {heads}, but must be {rule}the cache's {kv_heads} K/V heads")
    if step.q and layer.is_replicated and step.q.shape[1] < (least := kv_heads * len(layer.kv_heads)):
        raise Malformed(f"q.shape[1] is {step.q.shape[1]}, but must be at least {least} for these shards to divide")
    if step.q and step.sinks and len(step.sinks) != step.q.shape[1]:
        raise Malformed(f"options.sinks has {len(step.sinks)} values, but q has {step.q.shape[1]} heads")


def join(step: Step, parts: list[Part], replies: list[RawOutputs], free_pages: int) -> RawOutputs:
    def joined(index: int, dtype: DType, shape: tuple[int, ...]) -> Any:
        whole = np.empty((*shape[:2], math.prod(shape[2:]) * size_of(dtype)), np.uint8)
        for part, reply in zip(parts, replies, strict=True):
            if reply[:4][index] is None:  # of a replicated layer, only the first shard reads back
                continue
            heads = part.kv_heads if index in (1, 2) else part.q_heads
            piece = np.frombuffer(reply[:4][index], np.uint8)
            whole[_index(part.tokens, heads)] = piece.reshape(-1, _count(heads), whole.shape[2])
        return whole

    out, k_rd, v_rd, lse = (result and joined(index, *result) for index, result in enumerate(step.results()))
    return out, k_rd, v_rd, lse, free_pages
