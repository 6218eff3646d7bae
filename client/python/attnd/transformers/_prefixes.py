"""Lets `generate` adopt the published pages of its prompt, and publish those that it computes."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import Cache, DynamicCache, GenerationMixin, PreTrainedModel

from attnd._keys import PageKeys, page_keys
from attnd.transformers._call import Backend, first_of
from attnd.transformers._layer import ORDINARY_LAYERS, PagedLayer, Place, settle
from attnd.transformers._prompts import prefill_once, treats_rows_alike
from attnd.transformers._salt import NotReusableError, salt_of
from attnd.transformers._sequence import Sequence

_log = logging.getLogger("attnd.transformers")


@dataclass
class _Run:
    """A cache that this call of `generate` has filled from nothing but token ids."""

    model: PreTrainedModel
    past: Cache
    salt: bytes
    prompt: torch.Tensor
    published: int  # tokens of each row
    has_beams: bool


_runs: ContextVar[list[_Run]] = ContextVar("runs")


def _is_default(name: str, value: Any, ids: torch.Tensor) -> bool:
    if name == "mm_encoder_outputs" and isinstance(value, dict):
        return all(each is None for each in value.values())
    if not isinstance(value, torch.Tensor):
        return value is None or value is False or (name in ("use_cache", "logits_to_keep") and value == 1)
    if value.ndim != 2 or value.shape[1] != ids.shape[1]:
        return False
    if name == "position_ids":
        return bool((value == torch.arange(ids.shape[1], device=value.device)).all())
    return name == "attention_mask" and bool((value == 1).all())


def _check_call(model: PreTrainedModel, ids: torch.Tensor, config: Any, inputs: dict[str, Any], past: Any) -> None:
    if type(past) is not DynamicCache or past.offloading or past.get_seq_length() > 0:
        raise NotReusableError("the cache is not an empty DynamicCache")
    if any(getattr(each, "output_hidden_states", False) for each in (config, model.config)):
        raise NotReusableError("output_hidden_states needs every position")
    for name, value in inputs.items():
        if value is not past and not _is_default(name, value, ids):
            raise NotReusableError(f"{name} is not what unpadded token ids alone would give")
    hooks = torch.nn.modules.module
    if not treats_rows_alike(model) or hooks._global_forward_hooks or hooks._global_forward_pre_hooks:
        raise NotReusableError("a module is in training mode, or has a forward hook")


def _fill_in_layers(backend: Backend, past: Any) -> None:
    while past.layer_class_to_replicate and len(past.layers) <= max(backend.layers):
        past.layers.append(past.layer_class_to_replicate())
    layers = [layer for index, layer in enumerate(past.layers) if index in backend.layers]
    if len(layers) < len(backend.layers) or any(
        type(each) not in ORDINARY_LAYERS or each.get_seq_length() for each in layers
    ):
        raise NotReusableError("the cache does not have an empty layer for each of the model's")


def _keys_of(backend: Backend, ids: torch.Tensor, salt: bytes) -> list[PageKeys]:
    return [page_keys(row, backend.store.shape.page_size, salt) for row in ids.tolist()]


def _adopt(backend: Backend, run: _Run) -> None:
    """Every row gets the same number of tokens, and at least its last one is left to compute."""
    store, layers = backend.store, run.past.layers
    keys = _keys_of(backend, run.prompt[:, :-1], run.salt)
    while True:  # under a window, a shorter prefix may be missing where a longer one is there
        sequences = tuple(Sequence(store.cache) for _ in keys)
        found = [sequence.adopt(each) for sequence, each in zip(sequences, keys, strict=True)]
        if min(found) == 0:
            return
        if min(found) == max(found):
            break
        keys = [each[: min(found) // store.shape.page_size] for each in keys]
    run.published, real = found[0], np.ones((len(found), found[0]), bool)
    like = torch.empty(0, dtype=run.model.dtype, device=run.model.device)
    for index, place in backend.layers.items():
        settle(layers[index], Place(store, place, sequences, like, 0), real)


def _publish(backend: Backend, run: _Run, ids: torch.Tensor) -> None:
    store = backend.store
    layers: list[Any] = [run.past.layers[index] for index in backend.layers]
    if ids.shape[1] < run.published + store.shape.page_size:
        return
    first = layers[0]
    # A layer that has been outside attnd may have been edited.
    if not all(isinstance(layer, PagedLayer) and layer.place.is_computed for layer in layers):
        return
    if any(layer.place.ids != first.place.ids or layer.real.shape != ids.shape for layer in layers):
        return
    try:
        if salt_of(run.model, store.scales) != run.salt:
            raise NotReusableError("the model changed during the call")
    except NotReusableError as cause:
        return _log.info("nothing is published, as %s", cause)
    rows = zip(first.place.ids, _keys_of(backend, ids, run.salt), strict=True)
    run.published = min(store.cache.publish(sequence, keys) for sequence, keys in rows)


def _prefill_rest(
    prefill: Callable[..., Any], run: _Run, config: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any
) -> Any:
    """The library skips cached tokens only if it has a mask, and 5.17 never does in a chunked prompt."""
    ids, whole = run.prompt, copy.copy(config)
    whole.prefill_chunk_size, size = None, config.prefill_chunk_size or ids.shape[1]
    for start in range(run.published, ids.shape[1], size):
        part = {name: each[:, : start + size] for name, each in inputs.items() if isinstance(each, torch.Tensor)}
        part["attention_mask"] = torch.ones_like(ids[:, : start + size])
        outputs = prefill(ids[:, : start + size], whole, inputs | part, *args, **kwargs)
    return outputs


def _prefill_new_tokens(
    backend: Backend,
    model: PreTrainedModel,
    prefill: Callable[..., Any],
    input_ids: torch.Tensor,
    config: Any,
    inputs: dict[str, Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    past = first_of(Cache, inputs.values())
    try:
        _check_call(model, input_ids, config, inputs, past)
        _fill_in_layers(backend, past)
        run = _Run(model, past, salt_of(model, backend.store.scales), input_ids, 0, (config.num_beams or 1) > 1)
    except NotReusableError as cause:
        _log.info("no prefix is reused, as %s", cause)
        return prefill(input_ids, config, inputs, *args, **kwargs)
    _adopt(backend, run)
    _log.info("adopted %d of the prompt's %d tokens", run.published, input_ids.shape[1])
    if run.published == 0:
        outputs = prefill(input_ids, config, inputs, *args, **kwargs)
    else:
        try:
            outputs = _prefill_rest(prefill, run, config, inputs, *args, **kwargs)
        except BaseException:
            past.reset()
            raise
    _publish(backend, run, input_ids)  # now, before a window frees its pages
    _runs.get([]).append(run)
    return outputs


def prefill_and_reuse(
    backend: Backend, model: PreTrainedModel, prefill: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Overrides `_prefill`."""
    return prefill_once(model, partial(_prefill_new_tokens, backend, model, prefill), *args, **kwargs)


def generate_and_publish(
    backend: Backend, model: PreTrainedModel, generate: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Overrides `generate`. After the library's own sampling, the cache has each sequence but for its last token."""
    runs: list[_Run] = []
    outer = _runs.set(runs)
    try:
        result = generate(*args, **kwargs)
    finally:
        _runs.reset(outer)
    ids = getattr(result, "sequences", result)
    is_own = getattr(generate, "__func__", None) is GenerationMixin.generate
    if (
        is_own
        and len(runs) == 1
        and runs[0].model is model
        and not (runs[0].has_beams or kwargs.get("custom_generate"))
    ):
        prompt = runs[0].prompt
        if torch.equal(ids[:, : prompt.shape[1]].unique_consecutive(dim=0), prompt.unique_consecutive(dim=0)):
            _publish(backend, runs[0], ids[:, :-1])
    return result
