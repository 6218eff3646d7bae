"""What the attention function refuses."""

from __future__ import annotations

from typing import Any

import torch

from attnd._errors import UnsupportedModel
from attnd._types import Layer
from attnd.transformers._call import Backend, Call, DeferredCache, refuse_foreign_mask
from attnd.transformers._mask import PACKED, Mask, UnsupportedMask
from attnd.transformers._store import widths_of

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
    if others.get("return_shared_kv_states"):
        raise UnsupportedModel("attnd holds the keys and values, so it cannot return_shared_kv_states to an assistant")
    if others.get("cu_seq_lens_q") is not None or (
        query.shape[2] > 1 and _flash_would_unpack(module, mask, others.get("position_ids"))
    ):
        raise UnsupportedModel(PACKED)
    for name, argument in others.items():
        if name not in _BYSTANDERS and isinstance(argument, torch.Tensor):
            raise UnsupportedModel(
                f"attention was given the tensor {name!r}, which attnd cannot apply: if you passed it, leave it out"
            )


def _fits(shape: Layer, is_latent: bool, mask: Mask, key: torch.Tensor, value: torch.Tensor) -> bool:
    """A mask shows no window or chunks until a row has outgrown them."""
    _, heads, _, width = key.shape
    if heads != shape.kv_heads or (width, value.shape[3]) != widths_of(shape) or is_latent != shape.latent:
        return False
    if shape.chunk:
        return not mask.window and mask.chunk == (shape.chunk if shape.chunk < mask.columns else 0)
    return not mask.chunk and (not shape.window or (mask.window or mask.columns) <= shape.window)


def layer_like(backend: Backend, is_latent: bool, mask: Mask, key: torch.Tensor, value: torch.Tensor) -> int:
    """Any layer that suits a pass without a cache, or else one that `check_layer` refuses."""
    shapes = backend.store.layers
    suitable = (index for index, place in backend.layers.items() if _fits(shapes[place], is_latent, mask, key, value))
    return next(suitable, min(backend.layers))


def check_layer(
    backend: Backend, index: int, is_latent: bool, mask: Mask, key: torch.Tensor, value: torch.Tensor
) -> None:
    if index not in backend.layers or not _fits(
        backend.store.layers[backend.layers[index]], is_latent, mask, key, value
    ):
        raise UnsupportedModel(
            f"the model's layer {index} has changed since it was attached to attnd, in its shape, its window or its "
            "chunks: attach again"
        )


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


def reused_index(mask: Mask | UnsupportedMask, key: torch.Tensor, value: torch.Tensor) -> int:
    """The layer to which an earlier module of the pass added these very tensors."""
    for stored_key, stored_value, index in mask.stored if isinstance(mask, Mask) else ():
        if stored_key is key and stored_value is value:
            return index
    raise UnsupportedModel(
        "a layer attends to keys and values that no layer with its mask has cached in this pass, so attnd lacks them"
    )


def cached_index(cache: DeferredCache, key: torch.Tensor, value: torch.Tensor) -> int:
    """The layer to which the module has just added these very tensors."""
    cached_key, cached_value, index = cache.updates.pop()
    if cache.updates or cached_key is not key or cached_value is not value:
        raise UnsupportedModel(
            "the model changes its keys or values after it has cached them, but attnd attends to them as cached"
        )
    return index
