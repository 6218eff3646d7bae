"""Computes a prompt once, however many samples or beams go on from it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from transformers import Cache, PreTrainedModel

from attnd.transformers._call import first_of
from attnd.transformers._recurrent import takes_any_rows

# The inputs that have one row for each sequence, with their numbers of dimensions.
_BY_ROW = {"attention_mask": 2, "position_ids": 2, "token_type_ids": 2, "inputs_embeds": 3}


def _has_foreign_hooks(module: torch.nn.Module) -> bool:
    hooks = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
    return not all(getattr(hook, "__module__", "").startswith(("attnd.", "transformers.")) for hook in hooks)


def treats_rows_alike(model: PreTrainedModel) -> bool:
    """Dropout does not. Nor need a hook, such as those that give each row an adapter or a steering vector."""
    return not any(module.training or _has_foreign_hooks(module) for module in model.modules())


def _inputs_by_row(inputs: dict[str, Any], rows: int) -> dict[str, torch.Tensor] | None:
    """None if some input, such as an image, cannot be told to belong to one row."""
    by_row = {name: each for name, each in inputs.items() if not isinstance(each, Cache | int | float | str | None)}
    for name, each in by_row.items():
        if not isinstance(each, torch.Tensor) or each.ndim != _BY_ROW.get(name) or len(each) != rows:
            return None
    return by_row


def _spread(field: Any, owners: torch.Tensor) -> Any:
    if isinstance(field, tuple):
        return tuple(_spread(each, owners) for each in field)
    return field[owners.to(field.device)] if isinstance(field, torch.Tensor) else field


def prefill_once(
    model: PreTrainedModel,
    prefill: Callable[..., Any],
    input_ids: torch.Tensor,
    generation_config: Any,
    model_kwargs: dict[str, Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Runs only the first of each run of equal rows, and then forks it."""
    rows, past = len(input_ids), first_of(Cache, model_kwargs.values())
    starts_afresh = rows > 1 and past is not None and past.get_seq_length() == 0 and takes_any_rows(past)
    by_row = _inputs_by_row(model_kwargs, rows) if starts_afresh else None
    is_first = torch.ones(rows, dtype=torch.bool)
    if by_row is not None and treats_rows_alike(model):
        differences = [(each[1:] != each[:-1]).flatten(1).any(1).cpu() for each in (input_ids, *by_row.values())]
        is_first[1:] = torch.stack(differences).any(0)
    if by_row is None or is_first.all():
        return prefill(input_ids, generation_config, model_kwargs, *args, **kwargs)

    fewer = model_kwargs | {name: each[is_first] for name, each in by_row.items()}
    outputs = prefill(input_ids[is_first], generation_config, fewer, *args, **kwargs)
    owners = is_first.cumsum(0) - 1
    past.reorder_cache(owners)  # the one way to choose rows that a recurrent layer has too
    for name in outputs.keys() & {"logits", "hidden_states"}:  # all that `generate` reads
        outputs[name] = _spread(outputs[name], owners)
    return outputs
