"""The cache interface: the layers of a DynamicCache, with their keys and values in attnd.

A layer changes its class as it moves in and out, so whoever holds it or its cache sees no difference. Attending moves
it in. Whatever needs its tensors moves it out, and from there on it is the library's own in every way.
"""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from attnd._errors import AttndError, UnsupportedModel
from attnd._types import Row
from attnd.transformers._mask import Real, rows_of
from attnd.transformers._sequence import Sequence
from attnd.transformers._store import Store

ORDINARY_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)


@dataclass(frozen=True)
class Place:
    """Where a layer's tokens are."""

    store: Store
    index: int  # the layer in attnd
    sequences: tuple[Sequence, ...]
    like: torch.Tensor  # of the model's dtype and device
    first_kept: int  # the columns before it had left a sliding window when the layer moved in, and hold zeros

    @cached_property
    def ids(self) -> tuple[int, ...]:
        return tuple(sequence.id for sequence in self.sequences)

    def whole_rows(self, real: Real) -> list[Row]:
        return rows_of(self.ids, [0] * len(real), real.sum(axis=1).tolist())

    def mark_written(self, tokens: list[int]) -> None:
        for sequence, count in zip(self.sequences, tokens, strict=True):
            if count > 0:
                sequence.mark_written()

    def unclaim(self, but_rows: Container[int] = ()) -> None:
        for row, sequence in enumerate(self.sequences):
            if row not in but_rows:
                sequence.claimed.discard(self.index)


def _tensor(name: str) -> Any:
    """The caller may write to what it reads, so the tensors become the layer's only copy."""

    def get(layer: PagedLayer) -> Any:
        return getattr(layer.move_out(), name)

    def put(layer: PagedLayer, tensor: torch.Tensor) -> None:
        setattr(layer.move_out(), name, tensor)

    return property(get, put)


class PagedLayer(DynamicLayer):
    place: Place
    real: Real  # steps rewind to it, so cropping needs no call
    cumulative_length: int

    keys = _tensor("keys")
    values = _tensor("values")

    def hold(self, real: Real) -> None:
        self.real, self.cumulative_length = real, real.shape[1]

    def update(self, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """Only attention other than attnd's calls this."""
        return self.move_out().update(*args, **kwargs)

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def reset(self) -> None:
        self.place.unclaim()
        self._make_empty()

    def crop(self, tokens_to_remove: int) -> None:
        left = self.cumulative_length + int(tokens_to_remove)
        if tokens_to_remove > 0 or left <= 0:  # the library's versions differ on the first; the second frees the rows
            self.hold(self.real[:, : max(left, 0)])
            self.move_out().crop(max(tokens_to_remove, 0))
        elif (first := self.place.first_kept) and left - self.get_max_length() + 1 < first:
            raise UnsupportedModel(
                "attnd cannot crop this cache, whose older tokens left its sliding window while it held tensors: "
                "call its activate_past_recording() before it is filled"
            )
        else:
            self.hold(self.real[:, :left])

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        """A row that is chosen more than once is forked."""
        before, index = self.place.sequences, self.place.index
        rows = torch.arange(len(before))[indices.cpu() if torch.is_tensor(indices) else indices].tolist()
        heirs = {row: iter([before[row], *before[row].copies(index, n - 1)]) for row, n in Counter(rows).items()}
        self.place.unclaim(but_rows=heirs)
        self.place = replace(self.place, sequences=tuple(next(heirs[row]) for row in rows))
        self.hold(self.real[rows])

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.real)).repeat_interleave(repeats))

    def __copy__(self) -> PagedLayer:
        twin = self._alias()
        forks = (sequence.copies(self.place.index, 1)[0] for sequence in self.place.sequences)
        twin.place = replace(self.place, sequences=tuple(forks))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> PagedLayer:
        return copy.copy(self)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """What is saved is an ordinary layer, which loads without attnd."""
        ordinary = self._alias()._read_back()
        return object.__new__, (type(ordinary),), vars(ordinary)

    def move_out(self) -> DynamicLayer:
        place = self.place
        ordinary = self._read_back()
        place.unclaim()
        return ordinary

    def _read_back(self) -> DynamicLayer:
        """Padding has no keys or values in attnd, and reads as zeros."""
        place, real = self.place, self.real
        try:
            packed = place.store.read(place.whole_rows(real), place.index, place.like)
        except AttndError as error:
            error.args = (f"attnd could not return this cache's keys and values ({error}): start with an empty one",)
            raise
        padded = place.like.new_zeros(2, *real.shape, *packed[0].shape[1:])
        padded[:, torch.from_numpy(real.copy())] = torch.stack(packed)
        ordinary = self._make_empty()
        ordinary.update(*padded.transpose(2, 3))
        if place.first_kept:
            ordinary.keys, ordinary.values = (
                t[:, :, place.first_kept - real.shape[1] :] for t in _tensors_of(ordinary)
            )
        return ordinary

    def _make_empty(self) -> DynamicLayer:
        layer: Any = self
        del layer.place, layer.real, layer.cumulative_length
        layer.__class__ = DynamicSlidingWindowLayer if self.is_sliding else DynamicLayer
        layer.keys, layer.values, layer.is_initialized = None, None, False
        if self.is_sliding:
            layer.cumulative_length = 0
        return self

    def _alias(self) -> PagedLayer:
        alias = object.__new__(type(self))
        vars(alias).update(vars(self))
        return alias


class PagedSlidingWindowLayer(PagedLayer, DynamicSlidingWindowLayer):
    pass


def _tensors_of(layer: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return layer.keys, layer.values


def _free_sequences(layers: list[Any], store: Store, index: int, rows: int) -> tuple[Sequence, ...]:
    """Another layer's if they have room for this one, and otherwise new ones."""
    for layer in layers:
        if isinstance(layer, PagedLayer) and layer.place.store.cache is store.cache and len(layer.real) == rows:
            sequences = layer.place.sequences
            if not any(index in sequence.claimed for sequence in sequences):
                return sequences
    return tuple(Sequence(store.cache) for _ in range(rows))


def move_in(layer: Any, siblings: list[Any], store: Store, index: int, real: Real, like: torch.Tensor) -> PagedLayer:
    """Turns an ordinary layer, whose columns `real` describes, into layer `index` of the store."""
    if type(layer) not in ORDINARY_LAYERS:
        raise UnsupportedModel(
            f"attnd holds the keys and values, so it cannot use a {type(layer).__name__}: "
            "pass an ordinary DynamicCache or none"
        )
    rows, columns = real.shape
    kept = min(layer.keys.shape[2], columns) if columns else 0
    place = Place(store, index, _free_sequences(siblings, store, index, rows), like.new_empty(0), columns - kept)
    if columns:
        shape = (rows, store.shape.kv_heads, kept, store.shape.head_dim)
        if not layer.keys.shape == layer.values.shape == shape:
            raise UnsupportedModel(
                f"the cache has keys of {list(layer.keys.shape)} and values of {list(layer.values.shape)}, "
                f"but attnd needs {list(shape)} for this model and batch"
            )
        whole = (torch.nn.functional.pad(t.detach().to(like), (0, 0, columns - kept, 0)) for t in _tensors_of(layer))
        k, v = (tensor.transpose(1, 2)[torch.from_numpy(np.array(real))] for tensor in whole)
        store.step(place.whole_rows(real), None, k, v, layer=index)
        place.mark_written(real.sum(axis=1).tolist())
    for sequence in place.sequences:
        sequence.claim(index)
    layer.lazy_initialization(place.like, place.like)
    del layer.keys, layer.values
    layer.__class__ = PagedSlidingWindowLayer if layer.is_sliding else PagedLayer
    paged: PagedLayer = layer
    paged.place = place
    paged.hold(real)
    return paged
