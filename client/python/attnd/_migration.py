"""A copy of a sequence in another group, which catches up with it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np

from attnd._cache import Pending
from attnd._calls import Read, Step
from attnd._errors import BadPosition, NoSequence
from attnd._group import Group
from attnd._roster import COPY_ID, Roster
from attnd._shard import Shard
from attnd._tensors import Dense, DType
from attnd._types import Row

_OTHER_FIELDS_BYTES = 256


class Migration:
    """16 bits hold every value of a cache exactly, FP8's at a scale of 1, so the copy has the same bytes."""

    def __init__(
        self,
        roster: Roster,
        sequence: int,
        target: Group,
        chunk_bytes: int,
        settled: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """`settled` holds the cluster's lock, with no step under way."""
        self._settled = settled
        self.sequence = sequence
        self.source = roster.homes[sequence]
        self.target = target
        self.is_released = False
        self._roster = roster
        self._cache = target.shards[0].description.cache
        self._dtype = DType.f16 if self._cache.dtype == "f16" else DType.bf16
        self._scales = (1.0, 1.0) if self._cache.dtype == "fp8" else None
        self._copied = [0] * self._cache.layers  # as far as the copy is right, or is about to be
        self._writes: list[tuple[Shard, Pending]] = []

        limits = [shard.description.limits for shard in self.source.shards + target.shards]
        most_bytes = min(chunk_bytes, *(each.message_bytes - _OTHER_FIELDS_BYTES for each in limits))
        token_bytes = 4 * target.kv_heads * self._cache.head_dim
        self.chunk_tokens = max(1, min(most_bytes // token_bytes, *(each.tokens for each in limits)))

    def rewind(self, layer: int, position: int) -> None:
        """Under the roster's lock, before any shard drops a token."""
        self._copied[layer] = min(self._copied[layer], position)

    def tokens_behind(self) -> int:
        """Of all layers."""
        with self._roster.lock:
            return sum(self._lengths()) - sum(self._copied)

    def catch_up(self) -> None:
        """Copies, once over the layers, what they hold when their turn comes. Steps may run meanwhile."""
        for layer in range(self._cache.layers):
            with self._roster.lock:
                chunks = -(-(self._lengths()[layer] - self._copied[layer]) // self.chunk_tokens)
            for _ in range(chunks):
                self._copy_chunk(layer)
        self._finish_writes()

    def publish(self) -> None:
        """Leaves the sequence whole in both groups. No step may be in flight."""
        self.catch_up()
        lengths = self._lengths()
        if not any(lengths):  # only an append starts a sequence
            self._write(0, 0, *np.zeros((2, 1, self.target.kv_heads * self._cache.head_dim), np.int16))
            self._finish_writes()
        for shard in self.target.shards:
            shard.conform({COPY_ID: lengths})
        for shard in self.target.shards:
            shard.fork(COPY_ID, [self.sequence])

    def _lengths(self) -> list[int]:
        if self.is_released or (lengths := self._roster.lengths.by_layer(self.sequence)) is None:
            raise NoSequence(f"sequence {self.sequence} was released while it was being moved")
        return lengths

    def _copy_chunk(self, layer: int) -> None:
        with self._roster.lock:
            position = self._copied[layer]
            tokens = min(self._lengths()[layer] - position, self.chunk_tokens)
            self._copied[layer] += tokens
        if tokens == 0:
            return
        read = Read(self.sequence, layer, position, tokens, self._scales, self._dtype)
        try:
            replies = [shard.read_bytes(read) for shard in self.source.shards]
        except BadPosition:  # it was rewound meanwhile
            with self._roster.lock:
                self.rewind(layer, position)
        else:
            self._write(layer, position, *self.source.join_read(read, replies))

    def _write(self, layer: int, position: int, k: np.ndarray, v: np.ndarray) -> None:
        shape = (len(k), self.target.kv_heads, self._cache.head_dim)
        keys, values = (Dense(self._dtype, side.view(np.int16).reshape(shape)) for side in (k, v))
        rows = [Row(COPY_ID, position, len(k), rewind=True)]
        step = Step(
            rows, None, keys, values, None, False, self._dtype, layer, cache_scales=self._scales, skip_read_back=True
        )
        self._finish_writes()
        for part in self.target.split(step):
            if (pending := part.shard.start_unless_reserved(part.step)) is None:
                with self._settled():
                    pending = part.shard.start(part.step)
            self._writes.append((part.shard, pending))

    def _finish_writes(self) -> None:
        while self._writes:
            shard, pending = self._writes.pop()
            shard.finish(pending)
