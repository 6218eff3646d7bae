"""Switches a model's text decoder to attnd, and back."""

from __future__ import annotations

import contextlib
import inspect
import weakref
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel

from attnd._cache import Cache
from attnd._engine import Engine
from attnd._errors import Malformed, UnsupportedModel
from attnd.transformers._attention import attend
from attnd.transformers._call import Backend, Hook, HybridHook, check_attended
from attnd.transformers._config import IMPLEMENTATION, ConfigView, views_of
from attnd.transformers._generate import Override, override_generate
from attnd.transformers._mask import make_mask
from attnd.transformers._pool import Supplies
from attnd.transformers._probe import Decoder, check_attached, find_decoder
from attnd.transformers._store import Store

AttentionInterface.register(IMPLEMENTATION, attend)
AttentionMaskInterface.register(IMPLEMENTATION, make_mask)


def _own_config(module: torch.nn.Module) -> Any:
    """A wrapper, such as that of `torch.compile`, only passes on the config of what it wraps."""
    return vars(module).get("config")


class _Attachment:
    """All that `attach` changes. The model itself keeps its config, and only the decoder's modules get views of it."""

    def __init__(self, model: PreTrainedModel, decoder: Decoder, store: Store) -> None:
        self._model = weakref.ref(model)
        self._backend = Backend(store, {index: layer for layer, index in enumerate(decoder.layers)}, Supplies(store))
        self._attention = decoder.attention
        self._hook = (HybridHook if decoder.is_hybrid else Hook)(self._backend)
        self._configured: list[Any] = [
            module
            for module in decoder.modules
            if module is not model and isinstance(_own_config(module), PreTrainedConfig)
        ]
        self._handles: list[RemovableHandle | Override] = []

    def apply(self) -> None:
        views = views_of(module.config for module in self._configured)
        for module in self._configured:
            module.config = views[id(module.config)]
        self._handles = [module.register_forward_pre_hook(self._hook, with_kwargs=True) for module in self._attention]
        self._handles += [module.register_forward_hook(check_attended, with_kwargs=True) for module in self._attention]
        if model := self._model():
            self._handles += override_generate(model, self._backend, views)

    def undo(self) -> None:
        for handle in self._handles:
            handle.remove()
        for module in self._configured:
            if isinstance(module.config, ConfigView):
                type(module.config).is_attached = False
                module.config = module.config.original


_attachments: weakref.WeakKeyDictionary[PreTrainedModel, _Attachment] = weakref.WeakKeyDictionary()


def _generates_from_text(model: PreTrainedModel) -> bool:
    try:
        inspect.signature(type(model).forward).bind(model, input_ids=None)
    except TypeError:
        return False
    return bool(model.can_generate())


def _unwrapped(model: object) -> PreTrainedModel:
    """Looks inside a wrapper: that of `torch.compile` or of PEFT, or a model such as BLIP-2 that needs an image."""
    if isinstance(model, torch.nn.Module):
        inside = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
        if inside and set(inside) <= set(inside[0].modules()):
            return next(filter(_generates_from_text, inside), inside[0])
    raise UnsupportedModel(
        f"the model is a {type(model).__name__}, but attnd needs a transformers.PreTrainedModel, or a module around one"
    )


def _give_own_attention(model: PreTrainedModel, on_failure: contextlib.ExitStack) -> None:
    if former := _attachments.get(model):
        former.undo()
        on_failure.callback(former.apply)
    if any(map(Hook.is_on, model.modules())):
        raise UnsupportedModel("it shares layers with another model that is attached: detach that one first")
    for module in model.modules():
        if isinstance(view := _own_config(module), ConfigView):  # it was built from an attached decoder's config
            on_failure.callback(setattr, module, "config", view)
            vars(module)["config"] = view.original


def _start_engine(model: PreTrainedModel, decoder: Decoder, settings: dict[str, Any]) -> Engine:
    on_gpu = model.device.type == "cuda"
    defaults: dict[str, Any] = {
        "layers": len(decoder.layers),
        "kv_heads": decoder.kv_heads,
        "head_dim": decoder.head_dim,
        "backend": "cuda" if on_gpu else "cpu",
        "kv_dtype": "bf16" if model.dtype == torch.bfloat16 else "f16",
    }
    if on_gpu and settings.get("backend") != "cpu":
        defaults["gpu"] = model.device.index
    if on_gpu and "pages" not in settings:
        defaults["cache_size"] = torch.cuda.mem_get_info(model.device)[0] // 2
    return Engine(**defaults | settings)


def _check_fits(decoder: Decoder, store: Store) -> None:
    held = store.shape
    if held.layers < len(decoder.layers) or (held.kv_heads, held.head_dim) != (decoder.kv_heads, decoder.head_dim):
        raise UnsupportedModel(
            f"it needs a cache of {len(decoder.layers)} layers and {decoder.kv_heads} K/V heads of {decoder.head_dim}, "
            f"but this one has {held.layers} and {held.kv_heads} of {held.head_dim}: "
            "start the daemon with --model, or give attach no cache"
        )


def attach(
    model: torch.nn.Module,
    cache: Cache | None = None,
    *,
    cache_scales: tuple[float, float] | None = None,
    **settings: Any,
) -> Cache:
    """Runs the model's attention on `cache`, and keeps its keys and values there. Returns the cache.

    Without one, it starts an `Engine` on the model's device, with `settings` over its own choices. An FP8 cache needs
    `cache_scales`. A model that attnd cannot serve raises `UnsupportedModel`, and stays as it was.
    """
    model = _unwrapped(model)
    if cache is not None and settings:
        raise Malformed(f"{', '.join(settings)} would set up a new engine, but a cache was given")
    with contextlib.ExitStack() as on_failure:
        try:
            _give_own_attention(model, on_failure)
            decoder = find_decoder(model)
            store = Store(cache or on_failure.enter_context(_start_engine(model, decoder, settings)), cache_scales)
            _check_fits(decoder, store)
            attachment = _Attachment(model, decoder, store)
            on_failure.callback(attachment.undo)
            attachment.apply()
            check_attached(model, decoder)
        except UnsupportedModel as error:
            error.args = (f"attnd cannot serve {type(model).__name__}: {error}",)
            raise
        _attachments[model] = attachment
        on_failure.pop_all()
    return store.cache


def detach(model: torch.nn.Module) -> None:
    """Gives the model its own attention back. The cache stays open."""
    if attachment := _attachments.pop(_unwrapped(model), None):
        attachment.undo()
