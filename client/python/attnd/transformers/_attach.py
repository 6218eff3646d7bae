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
from attnd._calls import flag
from attnd._engine import Engine
from attnd._errors import Malformed, UnsupportedModel
from attnd._types import Layer
from attnd.transformers._attention import attend
from attnd.transformers._call import Backend, Hook, HybridHook, check_attended
from attnd.transformers._config import IMPLEMENTATION, ConfigView, views_of
from attnd.transformers._generate import override_generate
from attnd.transformers._latent import KeepLatent
from attnd.transformers._mask import make_mask
from attnd.transformers._override import Override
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

    def __init__(self, model: PreTrainedModel, decoder: Decoder, store: Store, reuse_prefixes: bool) -> None:
        self._model = weakref.ref(model)
        layers = {index: layer for layer, index in enumerate(decoder.layers)}
        supplies = Supplies(store, layers, decoder.reuses_layers)
        self._backend = Backend(store, layers, supplies, decoder.latent, decoder.reuses_layers)
        self._reuse_prefixes = reuse_prefixes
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
        self._handles += map(KeepLatent, self._backend.latent)
        if model := self._model():
            self._handles += override_generate(model, self._backend, views, self._reuse_prefixes)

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


def _start_engine(model: PreTrainedModel, decoder: Decoder, free_windows: bool, settings: dict[str, Any]) -> Engine:
    on_gpu = model.device.type == "cuda"
    layers = [shape if free_windows else shape._replace(window=0) for shape in decoder.layers.values()]
    kv_heads, head_dim, *_ = layers[0]
    defaults: dict[str, Any] = {"layers": layers}
    if set(layers) == {Layer(kv_heads, head_dim, head_dim)} and not isinstance(settings.get("layers"), list | tuple):
        defaults = {"layers": len(layers), "kv_heads": kv_heads, "head_dim": head_dim}
    defaults |= {
        "backend": "cuda" if on_gpu else "cpu",
        "kv_dtype": "bf16" if model.dtype == torch.bfloat16 else "f16",
    }
    if on_gpu and settings.get("backend") != "cpu":
        defaults["gpu"] = model.device.index
    if on_gpu and "pages" not in settings:
        defaults["cache_size"] = torch.cuda.mem_get_info(model.device)[0] // 2
    return Engine(**defaults | settings)


def _in_words(shape: Layer) -> str:
    words = f"{shape.kv_heads} K/V heads of {shape.head_dim}"
    if shape.latent or shape.v_dim != shape.head_dim:
        words += f" with {'latent ' * shape.latent}values of {shape.v_dim}"
    return (
        words
        + f" and a window of {shape.window}" * bool(shape.window)
        + f" in chunks of {shape.chunk}" * bool(shape.chunk)
    )


def _check_fits(decoder: Decoder, store: Store) -> None:
    """A layer that keeps more than the model's window does no harm."""
    advice = "start the daemon with --model, or give attach no cache"
    if len(store.layers) < len(decoder.layers):
        raise UnsupportedModel(
            f"it needs a cache of {len(decoder.layers)} layers, but this one has {len(store.layers)}: {advice}"
        )
    for place, (needed, held) in enumerate(zip(decoder.layers.values(), store.layers, strict=False)):
        if held._replace(window=needed.window) != needed or (held.window and not 0 < needed.window <= held.window):
            raise UnsupportedModel(
                f"it needs {_in_words(needed)} in the cache's layer {place}, which has {_in_words(held)}: {advice}"
            )


def _check_reusable(decoder: Decoder, store: Store) -> None:
    if decoder.has_other_state:
        raise UnsupportedModel("it has recurrent state, which a published prefix would lack: leave reuse_prefixes off")
    if len(store.layers) != len(decoder.layers):
        raise UnsupportedModel(
            f"it fills {len(decoder.layers)} of the cache's {len(store.layers)} layers, but a page is published only "
            "when it is full in all: give it a cache of its own, or leave reuse_prefixes off"
        )


def attach(
    model: torch.nn.Module,
    cache: Cache | None = None,
    *,
    cache_scales: tuple[float, float] | None = None,
    free_windows: bool = False,
    reuse_prefixes: bool = False,
    **settings: Any,
) -> Cache:
    """Runs the model's attention on `cache`, and keeps its keys and values there. Returns the cache.

    Without one, it starts an `Engine` on the model's device, with `settings` over its own choices. An FP8 cache needs
    `cache_scales`. A model that attnd cannot serve raises `UnsupportedModel`, and stays as it was.

    With `free_windows`, that engine's sliding layers give back the pages behind their windows. With `reuse_prefixes`,
    `generate` publishes its pages to every user of the cache, and adopts those that the same model has published.
    """
    model = _unwrapped(model)
    free_windows, reuse_prefixes = flag("free_windows", free_windows), flag("reuse_prefixes", reuse_prefixes)
    if cache is not None and (names := [*settings, *["free_windows"] * free_windows]):
        raise Malformed(f"{', '.join(names)} would set up a new engine, but a cache was given")
    with contextlib.ExitStack() as on_failure:
        try:
            _give_own_attention(model, on_failure)
            decoder = find_decoder(model)
            cache = cache or on_failure.enter_context(_start_engine(model, decoder, free_windows, settings))
            store = Store(cache, cache_scales)
            _check_fits(decoder, store)
            if reuse_prefixes:
                _check_reusable(decoder, store)
            attachment = _Attachment(model, decoder, store, reuse_prefixes)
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
