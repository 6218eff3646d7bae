"""The attention interface: checks one layer of a forward pass, and runs it as its cache requires."""

from __future__ import annotations

from typing import Any

import torch
from transformers import Cache, DynamicCache, StaticCache

from attnd._errors import UnsupportedModel
from attnd.transformers._call import undo_pass
from attnd.transformers._checks import cached_index, check_arguments, check_layer, checked_call, checked_mask
from attnd.transformers._dynamic import attend_dynamic
from attnd.transformers._layer import ORDINARY_LAYERS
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
    backend = call.backend
    past: Cache
    out: torch.Tensor
    if call.cache is None:  # the pass gets sequences that last for this call
        past, index = DynamicCache(), min(backend.layers)
    else:
        past, index = call.cache.past, cached_index(call.cache, key, value)
    trained = torch.is_grad_enabled() and _trained(past, index, query, key, value, s_aux)
    try:
        mask = checked_mask(call)
        check_arguments(module, mask, query, dropout, others)
        check_layer(backend, index, key)
        if isinstance(past, StaticCache):
            attend_static = attend_planned if mask.planned_for is past else plan_and_attend
            out = attend_static(backend.supplies, past, index, mask, query, key, value, scaling, softcap, s_aux)
        else:
            out = attend_dynamic(backend, past, index, mask, query, key, value, scaling, softcap, s_aux)
    except BaseException:
        undo_pass(past, index, query.shape[2])
        raise
    if trained:
        out = _NoGradient.apply(out, *trained)  # type: ignore[no-untyped-call]
    return out, None
