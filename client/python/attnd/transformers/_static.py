"""The cache interface for a StaticCache, which is how a user asks the library to compile the decode step."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from transformers.cache_utils import Cache, StaticCache, StaticLayer, StaticSlidingWindowLayer

from attnd._engine import Engine
from attnd._errors import UnsupportedModel
from attnd.transformers._mask import Mask
from attnd.transformers._pool import Kind, Pool, Supplies
from attnd.transformers._recurrent import WITHOUT_KEYS, has_state
from attnd.transformers._store import check_f16_holds, widths_of


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise UnsupportedModel(
        "a static cache's layers are pages that only attnd's attention can use, and only all together: "
        "use a DynamicCache to read or edit them, or a new cache for a model that is not attached"
    )


class PooledLayer(StaticLayer):
    cumulative_length: Any  # a tensor, since an int would make each step a new graph
    keys = values = property(_refuse, _refuse)
    update = reorder_cache = crop = _refuse

    def __init__(self, pool: Pool, room: int, device: torch.device) -> None:
        self.pool = pool
        self.is_sliding = pool.kind.window > 0
        self.is_initialized = True
        self.max_cache_len = room
        self.cumulative_length = torch.tensor(0, device=device)
        torch._dynamo.mark_static_address(self.cumulative_length)

    def reset(self) -> None:
        self.cumulative_length.zero_()


class PooledCache(StaticCache):
    """What a StaticCache becomes when an attached model first uses it."""

    pools: list[Pool]

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        chosen = indices.cpu() if torch.is_tensor(indices) else indices
        for pool in self.pools:
            pool.select(torch.arange(len(pool.real))[chosen].tolist())

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.pools[0].real)).repeat_interleave(repeats))

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise UnsupportedModel(f"attnd crops a static cache by a negative count, but was given {tokens_to_remove}")
        self.take_back(-tokens_to_remove, len(self.layers))

    def take_back(self, columns: int, layers: int) -> None:
        """From that many of the first layers."""
        for layer in self.layers[:layers]:
            if isinstance(layer, PooledLayer):
                layer.cumulative_length.sub_(columns).clamp_(min=0)


def _check(past: Cache, supplies: Supplies) -> None:
    store = supplies.store
    if supplies.reuses_layers or any(shape.chunk for shape in supplies.shapes.values()):
        raise UnsupportedModel(
            "the model has chunked layers, or layers that reuse another's keys and values, which a StaticCache on "
            "attnd cannot hold: leave cache_implementation unset, or pass a DynamicCache"
        )
    if any(isinstance(layer, WITHOUT_KEYS) or has_state(layer) for layer in past.layers):
        raise UnsupportedModel(
            "the model has recurrent or convolutional layers, which a StaticCache on attnd cannot hold: "
            "leave cache_implementation unset, or pass a DynamicCache"
        )
    if not isinstance(store.cache, Engine):
        raise UnsupportedModel(
            "a StaticCache keeps its keys and values in this process, but the model is attached to a daemon: "
            "leave cache_implementation unset, or give attach no cache"
        )
    multiple = 16 if store.shape.dtype == "fp8" else 8
    for width in (width for shape in supplies.shapes.values() for width in widths_of(shape) if width % multiple):
        raise UnsupportedModel(f"the head dim is {width}, but a StaticCache on attnd needs a multiple of {multiple}")
    layers: list[Any] = past.layers
    if len(layers) <= max(supplies.q_heads) or any(
        type(layers[index]) not in (StaticLayer, StaticSlidingWindowLayer) for index in supplies.q_heads
    ):
        raise UnsupportedModel("the StaticCache's layers are not those that attnd found in the model: attach again")
    if any(layers[index].get_seq_length() > 0 for index in supplies.q_heads):
        raise UnsupportedModel("the StaticCache was filled without attnd: reset it, or use a DynamicCache")


def _window_of(layer: StaticLayer, config: Any) -> int:
    """A sliding layer that is shorter than its window is a full one, which lets its rows keep a prompt once."""
    slides = layer.is_sliding and layer.max_cache_len >= (getattr(config, "sliding_window", None) or 0)
    return layer.max_cache_len if slides else 0


def _move_in(past: Any, supplies: Supplies, mask: Mask) -> None:
    _check(past, supplies)
    device = torch.device(mask.device)
    by_kind: dict[Kind, list[int]] = {}
    for index, heads in supplies.q_heads.items():
        kind = Kind(heads, _window_of(past.layers[index], mask.config), supplies.shapes[index])
        by_kind.setdefault(kind, []).append(index)
    room = max(past.layers[index].max_cache_len for index in supplies.q_heads)
    past.__class__, past.pools = PooledCache, []
    for kind, indices in by_kind.items():
        past.pools.append(pool := Pool(supplies, kind, indices, room, device))
        for index in indices:
            past.layers[index] = PooledLayer(pool, room, device)


def _pools_of(past: Any, supplies: Supplies, mask: Mask) -> list[Pool]:
    if not isinstance(past, PooledCache):
        _move_in(past, supplies, mask)
    pools: list[Pool] = past.pools
    if pools[0].supplies is not supplies:
        raise UnsupportedModel("the static cache belongs to another model, or to an earlier attach: make a new one")
    return pools


def plan_pass(past: Cache, supplies: Supplies, masks: list[Mask]) -> None:
    """Before the model is called. Its layers then need nothing from the host."""
    for pool in _pools_of(past, supplies, masks[0]):
        pool.plan(next(filter(pool.fits, masks), masks[0]))
        pool.planned_masks.update(masks)
    for mask in masks:
        mask.planned_for = past


def attend_planned(
    supplies: Supplies,
    past: Any,
    index: int,
    mask: Mask,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor | None,
    scale: float | None,
    softcap: float | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """After `plan_pass`. All of it can be compiled, but for the check of f16's range, which would wait for the GPU."""
    layer: PooledLayer = past.layers[index]
    q, k, v = mask.pack(query), mask.pack(key), None if value is None else mask.pack(value)
    if not torch.compiler.is_compiling() and supplies.store.may_not_hold(q) and len(q) > 0:
        check_f16_holds(index, queries=q, keys=k, values=v)
    out = layer.pool.run(index, q, k, v, scale, softcap, sinks)
    layer.cumulative_length.add_(query.shape[2])
    return mask.unpack(out, query)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def plan_and_attend(supplies: Supplies, past: Any, index: int, mask: Mask, *arguments: Any) -> torch.Tensor:
    """For a pass whose inputs did not come from `generate`."""
    _pools_of(past, supplies, mask)
    past.layers[index].pool.plan(mask)
    return attend_planned(supplies, past, index, mask, *arguments)
