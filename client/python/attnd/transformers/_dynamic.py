"""One layer of a forward pass with a DynamicCache, as steps in attnd's cache."""

from __future__ import annotations

from typing import Any

import torch
from transformers import Cache

from attnd._errors import BadPosition, UnsupportedModel
from attnd._types import Row, StepOptions
from attnd.transformers._call import Backend
from attnd.transformers._layer import PagedLayer, Place, move_in, prepare_to_free
from attnd.transformers._mask import Mask, rows_of


def _paged_layer(backend: Backend, past: Cache, index: int, mask: Mask, key: torch.Tensor) -> PagedLayer:
    """The cache's layer, in attnd, holding just what the mask takes to be cached."""
    store, place = backend.store, backend.layers[index]
    while len(past.layers) <= index:
        past.layers.append(past.layer_class_to_replicate())  # type: ignore[misc]
    layer: Any = past.layers[index]
    if (length := layer.get_seq_length()) != mask.cached:
        raise UnsupportedModel(
            f"the cache's layer {index} has {length} tokens, but attnd needs {mask.cached} as in the others: "
            "crop them all alike, or start with an empty cache"
        )
    is_paged = isinstance(layer, PagedLayer)
    if is_paged and not mask.continues(layer.real):
        raise UnsupportedModel(
            "attention_mask or the batch's size is not what it was when attnd cached the tokens: "
            "add columns to that mask, or start with an empty cache"
        )
    if not is_paged or layer.place.store is not store or layer.place.index != place:
        move_in(layer.move_out() if is_paged else layer, past.layers, store, place, mask.real[:, : mask.cached], key)
    paged: PagedLayer = layer
    if paged.place.first_kept > mask.first_seen or (paged.is_sliding and paged.get_mask_sizes(1)[1] > mask.first_seen):
        raise UnsupportedModel(
            f"the cache's layer {index} keeps a shorter window than its mask has, which attnd cannot copy: "
            "start from DynamicCache(), which keeps every token"
        )
    return paged


def _run_steps(
    place: Place,
    mask: Mask,
    rows: list[Row],
    query: torch.Tensor,
    key: torch.Tensor | None,
    value: torch.Tensor | None,
    options: StepOptions,
) -> torch.Tensor:
    k, v = (None if each is None else mask.pack(each.to(query)) for each in (key, value))  # autocast mixes dtypes
    out = mask.unpack(place.store.step(rows, mask.pack(query), k, v, **options), query)
    # `generate` reads a row's last column even if that is padding.
    for window, padded in mask.trailing.items():
        last = [Row(place.ids[row], mask.positions[row] + mask.tokens[row] - 1) for row in padded]
        out[padded, -1] = place.store.step(last, query[padded, :, -1], **options | {"window": window})
    return out


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attend_dynamic(
    backend: Backend,
    past: Cache,
    index: int,
    mask: Mask,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor | None,
    scale: float | None,
    softcap: float | None,
    s_aux: torch.Tensor | None,
) -> torch.Tensor:
    layer = _paged_layer(backend, past, index, mask, key)
    place, sinks = layer.place, None if s_aux is None else backend.sinks.of(index, s_aux, mask)
    if not mask.cached:  # so `attach` learns it, from its own pass
        backend.supplies.q_heads.setdefault(index, query.shape[1])
    if backend.store.freeing and place.index == 0 and backend.store.may_free(mask.cached):
        prepare_to_free(past.layers, backend.store)
    if is_first := (known := mask.steps.get(place.ids)) is None:
        rows = rows_of(place.ids, mask.positions, mask.tokens)
        decodes = query.shape[2] == 1 and len(rows) == len(place.ids)
        known = mask.steps[place.ids] = rows, place.store.decode_step(rows, place.index, query) if decodes else None
    rows, decode = known
    out = None if decode is None else decode.run(query, key, value, place.index, scale, mask.window, softcap, sinks)
    if out is None:
        options = StepOptions(layer=place.index, scale=scale, window=mask.window, softcap=softcap, sinks=sinks)
        out = _run_steps(place, mask, rows, query, key, value, options)
    if is_first:
        place.mark_written(mask.tokens)
    layer.hold(mask.real)
    return out


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attend_again(
    past: Cache,
    index: int,
    mask: Mask,
    query: torch.Tensor,
    scale: float | None,
    softcap: float | None,
    s_aux: torch.Tensor | None,
) -> torch.Tensor:
    """For a layer that has no keys and values of its own, and uses those that layer `index` has just cached."""
    layer = past.layers[index]
    if not isinstance(layer, PagedLayer):
        raise UnsupportedModel(f"the cache's layer {index} was read during the pass, so attnd cannot reuse it")
    place, sinks = layer.place, None if s_aux is None else s_aux.flatten().tolist()
    rows = [row._replace(rewind=False) for row in rows_of(place.ids, mask.positions, mask.tokens)]
    options = StepOptions(layer=place.index, scale=scale, window=mask.window, softcap=softcap, sinks=sinks)
    try:
        return _run_steps(place, mask, rows, query, None, None, options)
    except BadPosition as error:
        raise UnsupportedModel(
            "the pass took several steps, so a window freed keys that a later layer reuses: set prefill_chunk_size"
        ) from error
