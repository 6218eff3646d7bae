"""The cache interface: the layers of a DynamicCache, with their keys and values in attnd.

A layer changes its class as it moves in and out, so whoever holds it or its cache sees no difference. Attending moves
it in. Whatever needs its tensors moves it out, and from there on it is the library's own in every way.

Where attnd gives back the pages behind a window, a cache cannot be cropped to before its last pass. One that records
its past keeps a fork from before each pass that frees a page, and a crop goes back to that fork.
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
from transformers.cache_utils import (
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionAndSlidingWindowAttentionLayer,
    LinearAttentionLayer,
)

from attnd._errors import AttndError, UnsupportedModel
from attnd._types import Row, first_seen
from attnd.transformers._mask import Real, rows_of
from attnd.transformers._sequence import Sequence
from attnd.transformers._store import Store, widths_of

_STATE: Any = LinearAttentionLayer  # for its methods, on a layer that has keys as well


@dataclass(frozen=True)
class Place:
    """Where a layer's tokens are."""

    store: Store
    index: int  # the layer in attnd
    sequences: tuple[Sequence, ...]
    like: torch.Tensor  # of the model's dtype and device
    first_kept: int  # the columns before it had left a sliding window when the layer moved in, and hold zeros
    is_computed: bool = True  # attnd's steps wrote all its tokens, and none came from tensors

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
    floor: int  # the fewest columns that its sequences can go back to
    earlier: list[PagedLayer]  # forks of it, since the last crop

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
            if left <= 0:
                self.earlier = []
            self.hold(self.real[:, : max(left, 0)])
            self.move_out().crop(max(tokens_to_remove, 0))
            return
        source = self._source_for(left)
        if source is not self:
            self.place.unclaim()
        self.place, self.floor, self.earlier = source.place, source.floor, []
        self.hold(self.real[:, :left])

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        """A row that is chosen more than once is forked."""
        before, index = self.place.sequences, self.place.index
        rows = torch.arange(len(before))[indices.cpu() if torch.is_tensor(indices) else indices].tolist()
        heirs = {row: iter([before[row], *before[row].copies(index, n - 1)]) for row, n in Counter(rows).items()}
        self.place.unclaim(but_rows=heirs)
        self.place = replace(self.place, sequences=tuple(next(heirs[row]) for row in rows))
        self.hold(self.real[rows])
        for fork in self.earlier:
            fork.batch_select_indices(indices)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.real)).repeat_interleave(repeats))

    def __copy__(self) -> PagedLayer:
        twin = self._fork()
        twin.earlier = [fork._fork() for fork in self.earlier]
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

    def _source_for(self, left: int) -> PagedLayer:
        """Itself or an earlier fork: the one whose sequences can go back to that many columns."""
        source = next((fork for fork in self.earlier if left < fork.cumulative_length), self)
        if (first := self.place.first_kept) and left - _window_of(self) + 1 < first:
            raise UnsupportedModel(
                "attnd cannot crop this cache, whose older tokens left its sliding window while it held tensors: "
                "call its activate_past_recording() before it is filled"
            )
        if left < source.floor:
            raise UnsupportedModel(
                f"attnd cannot crop this cache to {left} tokens, as its windows have freed keys that it would need: "
                "make it with DynamicCache(config=model.config), and call its activate_past_recording() first"
            )
        return source

    def _fork(self) -> PagedLayer:
        twin = self._alias()
        forks = (sequence.copies(self.place.index, 1)[0] for sequence in self.place.sequences)
        twin.place, twin.earlier = replace(self.place, sequences=tuple(forks)), []
        return twin

    def _read_into(self, padded: list[torch.Tensor], floor: int) -> None:
        """What a pass after `floor` columns, or any later one, can see."""
        place, real = self.place, self.real
        firsts = [first_seen(place.store.layers[place.index], count) for count in real[:, :floor].sum(axis=1).tolist()]
        held = real & (real.cumsum(axis=1) > np.array(firsts, np.int64)[:, None])
        try:
            packed = place.store.read(rows_of(place.ids, firsts, held.sum(axis=1).tolist()), place.index, place.like)
        except AttndError as error:
            error.args = (f"attnd could not return this cache's keys and values ({error}): start with an empty one",)
            raise
        for target, source in zip(padded, packed, strict=True):
            target[:, : held.shape[1]][torch.from_numpy(held)] = source

    def _read_back(self) -> DynamicLayer:
        """Padding has no keys or values in attnd, and reads as zeros. So do a chunked layer's finished chunks."""
        place, columns = self.place, self.cumulative_length
        shape = place.store.layers[place.index]
        reach = shape.window or shape.chunk
        needs_no_more = 0 < _window_of(self) <= reach
        is_trimmed = needs_no_more and not getattr(self, "record_past", False)
        sources = (
            [(self, columns)] if is_trimmed else [(each, min(each.floor, columns)) for each in (*self.earlier, self)]
        )
        first_held = max(sources[0][1] - reach + 1, 0) if reach else 0
        if first_held and not needs_no_more:
            raise UnsupportedModel(
                "attnd cannot return this layer's keys and values, as its window has freed the older ones: "
                "start from DynamicCache(config=model.config), whose layers need only their windows"
            )
        padded = [place.like.new_zeros(*self.real.shape, shape.kv_heads, width) for width in widths_of(shape)]
        for source, floor in sources:
            source._read_into(padded, floor)
        ordinary = self._make_empty()
        ordinary.update(*(side.transpose(1, 2) for side in padded))
        if first := max(place.first_kept, first_held):
            kept = min(columns - first, _tensors_of(ordinary)[0].shape[2])
            ordinary.keys, ordinary.values = (t[:, :, t.shape[2] - kept :] for t in _tensors_of(ordinary))
        return ordinary

    def _make_empty(self) -> DynamicLayer:
        layer: Any = self
        del layer.place, layer.real, layer.cumulative_length, layer.floor, layer.earlier
        layer.__class__ = next(ordinary for ordinary, paged in _PAGED.items() if paged is type(self))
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


class PagedHybridLayer(PagedLayer):
    """It has a recurrent state too, which stays in its tensors."""

    def reset(self) -> None:
        super().reset()
        _STATE.reset(self)

    def crop(self, tokens_to_remove: int) -> None:
        if -self.cumulative_length < tokens_to_remove <= 0:
            self._source_for(self.cumulative_length + int(tokens_to_remove))  # a refusal must leave the state alone
        _STATE.crop(self, tokens_to_remove)
        super().crop(tokens_to_remove)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        _STATE.reorder_cache(self, beam_idx)
        super().reorder_cache(beam_idx)

    def __deepcopy__(self, memo: dict[int, Any]) -> PagedLayer:
        twin = copy.copy(self)
        state = {name: each for name, each in vars(self).items() if name not in ("place", "real", "earlier")}
        vars(twin).update(copy.deepcopy(state, memo))
        return twin


class PagedFullHybridLayer(PagedHybridLayer, LinearAttentionAndFullAttentionLayer):  # type: ignore[misc,override]
    pass


class PagedSlidingHybridLayer(PagedHybridLayer, LinearAttentionAndSlidingWindowAttentionLayer):  # type: ignore[misc,override]
    pass


_PAGED: dict[type, type] = {
    DynamicLayer: PagedLayer,
    DynamicSlidingWindowLayer: PagedSlidingWindowLayer,
    LinearAttentionAndFullAttentionLayer: PagedFullHybridLayer,
    LinearAttentionAndSlidingWindowAttentionLayer: PagedSlidingHybridLayer,
}
ORDINARY_LAYERS = tuple(_PAGED)


def _window_of(layer: Any) -> int:
    return int(layer.sliding_window) if layer.is_sliding else 0


def _tensors_of(layer: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return layer.keys, layer.values


def prepare_to_free(layers: list[Any], store: Store) -> None:
    """Before a pass that may give pages back."""
    paged = [layer for layer in layers if isinstance(layer, PagedLayer) and layer.floor < layer.cumulative_length]
    if any(getattr(layer, "record_past", False) for layer in paged):
        oldest = min(paged, key=lambda layer: layer.floor)
        if not any(map(store.frees_between, oldest.real[:, : oldest.floor].sum(axis=1), oldest.real.sum(axis=1))):
            return
        for layer in paged:
            layer.earlier.append(layer._fork())
    else:
        for layer in paged:
            layer.earlier = []
    for layer in paged:
        layer.floor = layer.cumulative_length


def _free_sequences(layers: list[Any], store: Store, index: int, rows: int) -> tuple[Sequence, ...]:
    """Another layer's if they have room for this one, and otherwise new ones. A window cannot start again from 0."""
    frees = store.layers[index] in store.freeing
    for layer in layers:
        if isinstance(layer, PagedLayer) and layer.place.store.cache is store.cache and len(layer.real) == rows:
            sequences = layer.place.sequences
            if not any(index in (sequence.used if frees else sequence.claimed) for sequence in sequences):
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
    sequences, shape = _free_sequences(siblings, store, index, rows), store.layers[index]
    place = Place(store, index, sequences, like.new_empty(0), columns - kept, is_computed=columns == 0)
    if columns:
        given = [list(tensor.shape) for tensor in _tensors_of(layer)]
        if given != (needed := [[rows, shape.kv_heads, kept, width] for width in widths_of(shape)]):
            raise UnsupportedModel(
                f"the cache has keys of {given[0]} and values of {given[1]}, "
                f"but attnd needs {needed[0]} and {needed[1]} for this model and batch"
            )
        whole = (torch.nn.functional.pad(t.detach().to(like), (0, 0, columns - kept, 0)) for t in _tensors_of(layer))
        k, v = (tensor.transpose(1, 2)[torch.from_numpy(np.array(real))] for tensor in whole)
        store.step(
            place.whole_rows(real), None, *((torch.cat([k, v], dim=2), None) if shape.latent else (k, v)), layer=index
        )
        place.mark_written(real.sum(axis=1).tolist())
    return settle(layer, place, real)


def settle(layer: Any, place: Place, real: Real) -> PagedLayer:
    """Makes an ordinary layer stand for tokens that are in attnd."""
    for sequence in place.sequences:
        sequence.claim(place.index)
    layer.lazy_initialization(place.like, place.like)
    del layer.keys, layer.values
    layer.__class__ = _PAGED[type(layer)]
    paged: PagedLayer = layer
    paged.place, paged.earlier = place, []
    paged.floor = real.shape[1] if place.store.may_free(real.shape[1]) else 0
    paged.hold(real)
    return paged
