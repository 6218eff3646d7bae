"""What the attention function refuses."""

from __future__ import annotations

from typing import Any

import torch

from attnd._errors import UnsupportedModel
from attnd.transformers._call import Backend, Call, DeferredCache, refuse_foreign_mask
from attnd.transformers._mask import PACKED, Mask, UnsupportedMask

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# Tensors that models pass along, and that have no part in attention.
_BYSTANDERS = {"position_ids", "cache_position", "num_items_in_batch", "shift_labels", "labels"}
_BYSTANDERS |= {"token_type_ids", "mm_token_type_ids", "logits_to_keep"}


def checked_call(mask: object) -> Call:
    if isinstance(mask, Call):
        return mask
    if isinstance(mask, (Mask, UnsupportedMask)):
        raise UnsupportedModel(
            "this attention module has the config of a decoder that is attached to attnd, but was not in use then: "
            "attach again, or build a separate model from copy.copy(config)"
        )
    refuse_foreign_mask(mask)


def checked_mask(call: Call) -> Mask:
    mask: Mask | UnsupportedMask = call.mask
    if isinstance(mask, UnsupportedMask):
        raise UnsupportedModel(mask.reason)
    if call.cache is None and mask.cached > 0:
        raise UnsupportedModel(
            "the cache did not reach a layer, as under gradient checkpointing, so attnd lacks the earlier tokens: "
            "call model.eval()"
        )
    return mask


def check_arguments(module: Any, mask: Mask, query: torch.Tensor, dropout: float, others: dict[str, Any]) -> None:
    """Every layer of every pass comes here, and a config is slow to read, so that is left until it matters."""
    if mask.is_implicit and _is_bidirectional(module, others.get("is_causal")):
        raise UnsupportedModel(
            "the model is set to be bidirectional, by use_bidirectional_attention or is_causal, but attnd is causal"
        )
    if query.dtype not in _DTYPES:
        raise UnsupportedModel(f"the model is in {query.dtype}, but attnd needs float32, float16 or bfloat16")
    if dropout:
        raise UnsupportedModel("attnd has no attention dropout: call model.eval()")
    if others.get("output_attentions", mask.wants_weights):
        raise UnsupportedModel(
            "attnd returns no attention weights: for output_attentions, call attnd.transformers.detach(model)"
        )
    if others.get("cu_seq_lens_q") is not None or (
        query.shape[2] > 1 and _flash_would_unpack(module, mask, others.get("position_ids"))
    ):
        raise UnsupportedModel(PACKED)
    for name, argument in others.items():
        if name not in _BYSTANDERS and isinstance(argument, torch.Tensor):
            raise UnsupportedModel(
                f"attention was given the tensor {name!r}, which attnd cannot apply: if you passed it, leave it out"
            )


def check_layer(backend: Backend, index: int, key: torch.Tensor) -> None:
    shape, (_, heads, _, dim) = backend.store.shape, key.shape
    if index not in backend.layers or heads != shape.kv_heads or dim != shape.head_dim:
        raise UnsupportedModel(f"the model's layer {index} has changed since it was attached to attnd: attach again")


def _is_bidirectional(module: Any, is_causal: bool | None) -> bool:
    if getattr(module, "is_causal", True) if is_causal is None else is_causal:
        return False
    config = module.config.original
    # Eager attention never reads the flag, so a causal model that has no other may leave it off.
    return config._attn_implementation != "eager" or bool(getattr(config, "use_bidirectional_attention", False))


def _flash_would_unpack(module: Any, mask: Mask, positions: torch.Tensor | None) -> bool:
    """The others leave packed rows to the mask. FlashAttention finds them itself, even beside a cache."""
    if "flash" not in (module.config.original._attn_implementation or "") or positions is None or positions.ndim != 2:
        return False
    return len(mask.real) == 1 and bool(mask.real.all() and (positions.diff() != 1).any())


def cached_index(cache: DeferredCache, key: torch.Tensor, value: torch.Tensor) -> int:
    """The layer to which the module has just added these very tensors."""
    if not cache.updates:
        raise UnsupportedModel("a layer attends to keys and values that it has not cached, but attnd cannot share them")
    cached_key, cached_value, index = cache.updates.pop()
    if cache.updates or cached_key is not key or cached_value is not value:
        raise UnsupportedModel(
            "the model changes its keys or values after it has cached them, but attnd attends to them as cached"
        )
    return index
