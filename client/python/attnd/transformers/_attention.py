"""The attention interface: one layer of a forward pass, as steps."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from transformers import Cache, DynamicCache

from attnd._errors import UnsupportedModel
from attnd._types import Row, StepOptions
from attnd.transformers._call import Backend
from attnd.transformers._checks import cached_index, check_arguments, checked_call, checked_mask
from attnd.transformers._layer import PagedLayer, Place, move_in, undo_pass
from attnd.transformers._mask import Mask


class _NoGradient(torch.autograd.Function):
    """Makes `backward` fail, where it would otherwise pass attention by."""

    @staticmethod
    def forward(ctx: Any, out: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        return out.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise UnsupportedModel("attnd computes no gradients: call attnd.transformers.detach(model) before training")


def _tensors_held(past: Cache, index: int) -> list[torch.Tensor | None]:
    """Those that are about to move into attnd. Prefix tuning trains them."""
    layers: list[Any] = past.layers[index : index + 1]
    return [each for layer in layers if not isinstance(layer, PagedLayer) for each in (layer.keys, layer.values)]


def _paged_layer(backend: Backend, past: Cache, index: int, mask: Mask, key: torch.Tensor) -> PagedLayer:
    """The cache's layer, in attnd, holding just what the mask takes to be cached."""
    store, shape = backend.store, backend.store.shape
    if index not in backend.layers or (key.shape[1], key.shape[3]) != (shape.kv_heads, shape.head_dim):
        raise UnsupportedModel(f"the model's layer {index} has changed since it was attached to attnd: attach again")
    while len(past.layers) <= index:
        past.layers.append(past.layer_class_to_replicate())  # type: ignore[misc]
    layer: Any = past.layers[index]
    if (length := layer.get_seq_length()) != mask.cached:
        raise UnsupportedModel(
            f"the cache's layer {index} has {length} tokens, but attnd needs {mask.cached} as in the others: "
            "crop them all alike, or start with an empty cache"
        )
    real = mask.real[:, : mask.cached]
    if isinstance(layer, PagedLayer):
        if not np.array_equal(layer.real, real):
            raise UnsupportedModel(
                "attention_mask or the batch's size is not what it was when attnd cached the tokens: "
                "add columns to that mask, or start with an empty cache"
            )
        if layer.place.store is not store or layer.place.index != backend.layers[index]:
            layer.move_out()
    paged = (
        layer if isinstance(layer, PagedLayer) else move_in(layer, past.layers, store, backend.layers[index], real, key)
    )
    if max(paged.place.first_kept, paged.get_mask_sizes(key.shape[2])[1]) > mask.first_seen:
        raise UnsupportedModel(
            f"the cache's layer {index} keeps a shorter window than its mask has, which attnd cannot copy: "
            "start from DynamicCache(), which keeps every token"
        )
    return paged


def _run_steps(
    place: Place, mask: Mask, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: StepOptions
) -> torch.Tensor:
    """Padding is left out, and its output is 0."""
    size, heads, columns, dim = query.shape
    if not query.dtype == key.dtype == value.dtype:  # as under autocast
        key, value = key.to(query), value.to(query)
    q, k, v = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value))
    if mask.picked is not None:
        q, k, v = q[mask.picked], k[mask.picked], v[mask.picked]
    out: torch.Tensor = place.store.step(mask.rows(place.ids), q, k, v, **options)
    place.mark_written(mask.tokens)
    if mask.picked is not None:
        out = out.new_zeros(size * columns, heads, dim).index_copy_(0, mask.picked, out)
    out = out.view(size, columns, heads, dim)
    # `generate` reads a row's last column even if that is padding.
    for window, padded in mask.trailing.items():
        rows = [Row(place.ids[row], mask.positions[row] + mask.tokens[row] - 1) for row in padded]
        out[padded, -1] = place.store.step(rows, query[padded, :, -1], **options | {"window": window})
    return out


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [batch, heads, columns, head_dim], and returns [batch, columns, heads, head_dim]."""
    call = checked_call(attention_mask)
    past: Cache
    if call.cache is None:  # the pass gets sequences that last for this call
        past, index = DynamicCache(), min(call.backend.layers)
    else:
        past, index = call.cache.past, cached_index(call.cache, key, value)
    inputs = query, key, value, s_aux, *_tensors_held(past, index)
    trained = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
    try:
        mask = checked_mask(call)
        check_arguments(module, mask, query, dropout, others)
        layer = _paged_layer(call.backend, past, index, mask, key)
        options: StepOptions = {
            "layer": layer.place.index,
            "scale": scaling,
            "window": mask.window,
            "softcap": softcap,
            "sinks": None if s_aux is None else call.backend.sinks.of(index, s_aux, mask),
        }
        out = _run_steps(layer.place, mask, query, key, value, options)
    except BaseException:
        undo_pass(past, index, query.shape[2])
        raise
    layer.hold(mask.real)
    if trained and torch.is_grad_enabled():
        out = _NoGradient.apply(out, *trained)  # type: ignore[no-untyped-call]
    return out, None
