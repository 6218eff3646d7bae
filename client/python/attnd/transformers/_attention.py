"""The attention interface: one layer of a forward pass, as steps."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from attnd._cache import Cache
from attnd._errors import UnsupportedModel
from attnd._types import Description, Row, StepOptions
from attnd.transformers._mask import Mask, UnsupportedMask
from attnd.transformers._past import NOT_AS_CACHED, Batch, layer_of

# Tensors that models pass along, and that have no part in attention.
_BYSTANDERS = {"position_ids", "cache_position", "token_type_ids", "num_items_in_batch", "shift_labels"}
_ROW_BYTES = 64  # more than a row takes in a message


@dataclass
class Attachment:
    cache: Cache
    layers: int
    description: Description
    cache_scales: tuple[float, float] | None


# For every module of an attached model, since the attention function is given only the module that calls it.
attachments: weakref.WeakKeyDictionary[torch.nn.Module, Attachment] = weakref.WeakKeyDictionary()


class _NoGradient(torch.autograd.Function):
    """Makes `backward` fail, where it would otherwise pass attention by."""

    @staticmethod
    def forward(ctx: Any, out: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        return out.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise UnsupportedModel("attnd computes no gradients: call attnd.transformers.detach(model) before training")


def _split(rows: list[Row], most_rows: int, most_tokens: int) -> Iterator[tuple[list[Row], int]]:
    """Yields steps within the limits, each with its number of tokens."""
    step: list[Row] = []
    total = 0
    for sequence, position, left, *_ in rows:
        while left > 0:
            tokens = min(left, most_tokens - total)
            step.append(Row(sequence, position, tokens, rewind=True))
            position, left, total = (position or 0) + tokens, left - tokens, total + tokens
            if total == most_tokens or len(step) == most_rows:
                yield step, total
                step, total = [], 0
    if step:
        yield step, total


def _check_arguments(mask: object, dropout: float, others: dict[str, Any]) -> Mask:
    if isinstance(mask, UnsupportedMask):
        raise UnsupportedModel(mask.reason)
    if not isinstance(mask, Mask):
        raise UnsupportedModel(
            "attention was given a prepared mask or none, but attnd needs one from the mask interface"
        )
    if dropout:
        raise UnsupportedModel("attnd has no attention dropout: call model.eval()")
    if others.get("output_attentions"):
        raise UnsupportedModel("attnd does not return attention weights, so output_attentions cannot be set")
    for name, argument in others.items():
        if isinstance(argument, torch.Tensor) and name not in _BYSTANDERS:
            raise UnsupportedModel(f"attention was given {name!r}, which attnd cannot apply")
    return mask


def _run_steps(
    batch: Batch, mask: Mask, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: StepOptions
) -> torch.Tensor:
    """Padding is left out, and its output is 0."""
    size, heads, columns, dim = query.shape
    q, k, v = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value))
    if mask.picked is not None:
        q, k, v = q[mask.picked], k[mask.picked], v[mask.picked]
    parts: list[torch.Tensor] = []
    end = 0
    for rows, tokens in batch.steps:
        start, end = end, end + tokens
        step = (q, k, v) if len(batch.steps) == 1 else (q[start:end], k[start:end], v[start:end])
        parts.append(batch.cache.append_attend(rows, *step, **options).out)
    out = parts[0] if len(parts) == 1 else torch.cat([q.detach()[:0], *parts])
    if mask.picked is not None:
        out = out.new_zeros(size * columns, heads, dim).index_copy_(0, mask.picked, out)
    return out.view(size, columns, heads, dim)


def _attend_from_padding(
    batch: Batch, mask: Mask, query: torch.Tensor, out: torch.Tensor, most_rows: int, options: StepOptions
) -> None:
    """`generate` reads a row's last column even if that is padding."""
    for window, padded in mask.trailing.items():
        for first in range(0, len(padded), most_rows):
            some = padded[first : first + most_rows]
            rows = [Row(batch.ids[row], mask.positions[row] + mask.tokens[row] - 1) for row in some]
            out[some, -1] = batch.cache.append_attend(rows, query[some, :, -1], **options | {"window": window}).out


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
    mask = _check_arguments(attention_mask, dropout, others)
    if (attachment := attachments.get(module)) is None:
        raise UnsupportedModel("this model is a copy of an attached one: call attnd.transformers.attach on it")
    layer = layer_of(key, value)
    _, heads, columns, dim = query.shape
    held, limits = attachment.description.cache, attachment.description.limits
    if key.shape[1:] != (held.kv_heads, columns, held.head_dim) or (layer is None and mask.cached > 0):
        raise UnsupportedModel(NOT_AS_CACHED)
    # A pass that keeps no cache gets sequences that last for this call.
    batch, index = (layer.batch, layer.index) if layer else (Batch(attachment.cache), 0)
    token_bytes = (heads + 2 * held.kv_heads) * dim * query.element_size() + _ROW_BYTES
    most_tokens = min(limits.tokens, max((limits.message_bytes - 1024 - 4 * heads) // token_bytes, 1))
    if index == 0:
        batch.admit(mask)
        batch.steps = list(_split(list(map(Row, batch.ids, mask.positions, mask.tokens)), limits.rows, most_tokens))
    if s_aux is not None and index not in batch.sinks:
        batch.sinks[index] = s_aux.flatten().tolist()
    if not query.dtype == key.dtype == value.dtype:  # as under autocast
        key, value = key.to(query), value.to(query)

    options: StepOptions = {
        "layer": index,
        "scale": scaling,
        "window": mask.window,
        "softcap": softcap,
        "sinks": batch.sinks.get(index),
        "cache_scales": attachment.cache_scales,
        "skip_read_back": True,
    }
    out = _run_steps(batch, mask, query, key, value, options)
    _attend_from_padding(batch, mask, query, out, min(limits.rows, most_tokens), options)

    batch.next_layer = index + 1
    if batch.next_layer == attachment.layers:
        batch.real, batch.next_layer = mask.real, None
    if query.requires_grad or key.requires_grad or value.requires_grad:
        out = _NoGradient.apply(out, query, key, value)  # type: ignore[no-untyped-call]
    return out, None
