"""The attention interface: checks one layer of a forward pass, and runs it as its cache requires."""

from __future__ import annotations

from typing import Any

import torch
from transformers import Cache, DynamicCache, StaticCache

from attnd._errors import UnsupportedModel
from attnd.transformers._call import undo_pass
from attnd.transformers._checks import (
    cached_index,
    check_arguments,
    check_layer,
    checked_call,
    checked_mask,
    layer_like,
    reused_index,
)
from attnd.transformers._dynamic import attend_again, attend_dynamic
from attnd.transformers._latent import absorb, expand_output
from attnd.transformers._layer import ORDINARY_LAYERS, PagedLayer
from attnd.transformers._mask import Mask
from attnd.transformers._static import attend_planned, plan_and_attend


class _NoGradient(torch.autograd.Function):
    """Makes `backward` fail, where it would otherwise pass attention by."""

    @staticmethod
    def forward(ctx: Any, out: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        return out.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise UnsupportedModel("attnd computes no gradients: call attnd.transformers.detach(model) before training")


def _trained(past: Cache, index: int, *inputs: torch.Tensor | None) -> list[torch.Tensor]:
    """With the cached tensors that are about to move into attnd, which prefix tuning trains."""
    layers: list[Any] = past.layers[index : index + 1]
    held = [each for layer in layers if type(layer) in ORDINARY_LAYERS for each in (layer.keys, layer.values)]
    return [tensor for tensor in (*inputs, *held) if tensor is not None and tensor.requires_grad]


def _next_layer(past: Cache, mask: Mask) -> int:
    """The one after the last that has this pass's tokens."""
    done = (
        i
        for i, layer in enumerate(past.layers)
        if isinstance(layer, PagedLayer) and layer.get_seq_length() == mask.columns
    )
    return max(done, default=-1) + 1


def attend(
    module: Any,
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
    backend = call.backend
    if call.cache is None and isinstance(call.mask, Mask) and call.mask.whole is not None:
        columns, call.mask = query.shape[2], call.mask.whole  # nothing holds the earlier keys, so all must be appended
        query = torch.nn.functional.pad(query, (0, 0, key.shape[2] - columns, 0))
        return attend(module, query, key, value, call, dropout, scaling, softcap, s_aux, **others)[0][
            :, -columns:
        ], None
    is_latent, is_reusing = module in backend.latent, call.cache is not None and not call.cache.updates
    past: Cache
    out: torch.Tensor
    if call.cache is None:  # the pass gets sequences that last for this call
        past, index = DynamicCache(), layer_like(backend, is_latent, checked_mask(call), key, value)
    elif is_reusing:
        past, index = call.cache.past, reused_index(call.mask, key, value)
    else:
        past, index = call.cache.past, cached_index(call.cache, key, value)
    trained = torch.is_grad_enabled() and _trained(past, index, query, key, value, s_aux)
    try:
        mask = checked_mask(call)
        check_arguments(module, mask, query, dropout, others)
        check_layer(backend, index, is_latent, mask, key, value)
        tensors: tuple[torch.Tensor, torch.Tensor, torch.Tensor | None] = query, key, value
        if is_latent:
            if torch.is_grad_enabled():
                trained = [*(trained or ()), *(each for each in module.kv_b_proj.parameters() if each.requires_grad)]
            absorbed, projection = absorb(module, query, key)
            tensors = absorbed, torch.cat([key, value], dim=3), None
            scaling = query.shape[3] ** -0.5 if scaling is None else scaling
        if is_reusing:
            out = attend_again(past, index, mask, tensors[0], scaling, softcap, s_aux)
        elif isinstance(past, StaticCache):
            attend_static = attend_planned if mask.planned_for is past else plan_and_attend
            out = attend_static(backend.supplies, past, index, mask, *tensors, scaling, softcap, s_aux)
        else:
            out = attend_dynamic(backend, past, index, mask, *tensors, scaling, softcap, s_aux)
            if backend.reuses_layers and call.cache is not None:
                mask.stored.append((key, value, index))
    except BaseException:
        undo_pass(past, _next_layer(past, call.mask) if is_reusing else index, key.shape[2])
        raise
    if is_latent:
        out = expand_output(out, projection)
    if trained:
        out = _NoGradient.apply(out, *trained)  # type: ignore[no-untyped-call]
    return out, None
