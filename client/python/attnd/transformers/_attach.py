"""Finds out whether attnd can serve a model, and switches the model over."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from attnd._cache import Cache
from attnd._engine import Engine
from attnd._errors import AttndError, Malformed, UnsupportedModel
from attnd.transformers._attention import Attachment, attachments, attend
from attnd.transformers._mask import make_mask
from attnd.transformers._past import Batch, Layer

_NAME = "attnd"
_LAYER_TYPES = {"full_attention", "sliding_attention"}
_LARGEST_HEAD = 256

AttentionInterface.register(_NAME, attend)
AttentionMaskInterface.register(_NAME, make_mask)


class _Hook:
    """Before each forward pass, turns its empty cache into one of attnd's, in place: callers keep theirs."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.former_attention = model.config._attn_implementation
        self.handle = model.register_forward_pre_hook(self, with_kwargs=True)
        self._parameters = list(inspect.signature(model.forward).parameters)

    def __call__(
        self, model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        if (attachment := attachments.get(model)) is None:
            return None
        kwargs = dict(zip(self._parameters, args, strict=False)) | kwargs
        past, use_cache = kwargs.get("past_key_values"), kwargs.get("use_cache")
        if past is None:
            if not (getattr(model.config.get_text_config(), "use_cache", False) if use_cache is None else use_cache):
                return None
            past = kwargs["past_key_values"] = DynamicCache()
        if type(past) is not DynamicCache or past.offloading:
            raise UnsupportedModel(f"attnd holds the keys and values, so it cannot use a {type(past).__name__} as set")
        if past.layers and isinstance(first := past.layers[0], Layer):
            batch = first.batch
            if batch.cache is not attachment.cache:
                raise UnsupportedModel("past_key_values was filled while the model was on another cache")
        elif past.get_seq_length() > 0:
            raise UnsupportedModel("past_key_values was filled without attnd: start with an empty one")
        else:
            batch = Batch(attachment.cache)
            past.layers = [Layer(batch, index) for index in range(attachment.layers)]
        batch.next_layer = 0
        return (), kwargs


def _run(model: PreTrainedModel, tokens: int, past: Any = None) -> Any:
    """Returns the cache after a forward pass."""
    ids = torch.ones(1, tokens, dtype=torch.long, device=model.device)
    with torch.no_grad():
        return getattr(model(input_ids=ids, past_key_values=past, use_cache=True), "past_key_values", None)


def _shape_of(model: PreTrainedModel) -> dict[str, int]:
    """Reads the shape from what the model really caches. Configs name it in too many ways."""
    config = model.config.get_text_config(decoder=True)
    if model.config.is_encoder_decoder or getattr(config, "add_cross_attention", False):
        raise UnsupportedModel("it has cross-attention")
    if not model.can_generate():
        raise UnsupportedModel("it is not a causal language model")
    if others := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
        raise UnsupportedModel(f"it has layers of type {', '.join(sorted(others))}")
    past = _run(model, 2)
    if type(past) is not DynamicCache:
        raise UnsupportedModel("it does not keep its state in an ordinary cache of keys and values")
    shapes = set()
    layer: Any
    for layer in past.layers:
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) or layer.keys is None or layer.values is None:
            raise UnsupportedModel("some of its layers cache something other than keys and values, or nothing")
        shapes |= {(tensor.shape[1], tensor.shape[3]) for tensor in (layer.keys, layer.values)}
    if len(shapes) != 1:
        raise UnsupportedModel(f"its keys and values differ in their heads or head dims: {sorted(shapes)}")
    [(kv_heads, head_dim)] = shapes
    if head_dim % 4 or head_dim > _LARGEST_HEAD:
        raise UnsupportedModel(f"its head dim is {head_dim}, which is not a multiple of 4 up to {_LARGEST_HEAD}")
    return {"layers": len(past.layers), "kv_heads": kv_heads, "head_dim": head_dim}


def _start_engine(model: PreTrainedModel, settings: dict[str, Any]) -> Engine:
    on_gpu = model.device.type == "cuda"
    defaults: dict[str, Any] = {
        "backend": "cuda" if on_gpu else "cpu",
        "kv_dtype": "bf16" if model.dtype == torch.bfloat16 else "f16",
    }
    if on_gpu and "pages" not in settings:
        defaults["cache_size"] = torch.cuda.mem_get_info(model.device)[0] // 2
    return Engine(**defaults | settings)


def _switch(model: PreTrainedModel, cache: Cache, shape: dict[str, int], scales: tuple[float, float] | None) -> None:
    description = cache.describe()
    held = description.cache
    if held.layers < shape["layers"] or (held.kv_heads, held.head_dim) != (shape["kv_heads"], shape["head_dim"]):
        raise UnsupportedModel(
            "it needs a cache of {layers} layers and {kv_heads} K/V heads of {head_dim}, ".format(**shape)
            + f"but this one has {held.layers} and {held.kv_heads} of {held.head_dim}"
        )
    attachment = Attachment(cache, shape["layers"], description, scales)
    attachments.update(dict.fromkeys(model.modules(), attachment))
    vars(model)["attnd_hook"] = _Hook(model)
    model.set_attn_implementation(_NAME)
    if model.config._attn_implementation != _NAME:
        raise UnsupportedModel("it has attention code of its own, and does not use the library's attention interface")

    # A prompt and one more token meet every check that `generate` would.
    try:
        past = _run(model, 1, _run(model, 2))
    except AttndError:
        raise
    except Exception as error:
        raise UnsupportedModel(f"it computes with its mask or its cache outside attention ({error})") from error
    if past.get_seq_length() != 3:
        raise UnsupportedModel("some of its layers do not attend to the keys and values that they cache")


def attach(
    model: PreTrainedModel,
    cache: Cache | None = None,
    *,
    cache_scales: tuple[float, float] | None = None,
    **settings: Any,
) -> Cache:
    """Runs the model's attention on `cache`, and keeps its keys and values there. Returns the cache.

    Without one, it starts an `Engine` on the model's device, with `settings` over its own choices. An FP8 cache needs
    `cache_scales`. A model that attnd cannot serve raises `UnsupportedModel`, and keeps its own attention.
    """
    if not isinstance(model, PreTrainedModel):
        raise UnsupportedModel(f"the model is a {type(model).__name__}, but must be a transformers.PreTrainedModel")
    if cache is not None and settings:
        raise Malformed(f"{', '.join(settings)} would set up a new engine, but a cache was given")
    detach(model)
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        shape = _shape_of(model)
        cache = cache or _start_engine(model, shape | settings)
        _switch(model, cache, shape, cache_scales)
    except BaseException as error:
        detach(model)
        if isinstance(error, UnsupportedModel):
            error.args = (f"attnd cannot serve {type(model).__name__}: {error}",)
        raise
    finally:
        for module, training in modes.items():
            module.training = training
    return cache


def detach(model: PreTrainedModel) -> None:
    """Gives the model its own attention back. The cache stays open."""
    for module in model.modules():
        attachments.pop(module, None)
    if hook := vars(model).pop("attnd_hook", None):
        hook.handle.remove()
        model.set_attn_implementation(hook.former_attention)
