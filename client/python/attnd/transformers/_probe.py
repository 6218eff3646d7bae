"""Learns a model by running it on a few tokens of text. Configs name the same things in too many ways."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from transformers import Cache, DynamicCache, PreTrainedModel

from attnd._errors import AttndError, UnsupportedModel
from attnd.transformers._call import first_of
from attnd.transformers._layer import ORDINARY_LAYERS, PagedLayer
from attnd.transformers._recurrent import WITHOUT_KEYS

_LARGEST_HEAD = 256
_LAYER_TYPES = {"full_attention", "sliding_attention", "linear_attention", "conv", "mlp", "moe"}


@dataclass
class Decoder:
    """The text decoder is what gets the cache. A vision or audio tower never does."""

    modules: list[torch.nn.Module]
    attention: list[torch.nn.Module]  # the innermost of those, but for a hybrid model's recurrent ones
    layers: list[int]  # the indices in the model's cache that hold keys and values
    kv_heads: int
    head_dim: int
    is_hybrid: bool


@contextlib.contextmanager
def _leaving_no_trace(model: PreTrainedModel) -> Iterator[None]:
    """Models keep things from one pass for the next, such as rotary frequencies and position offsets."""
    modes = {module: module.training for module in model.modules()}
    # Another library's module may have set itself up for good, as a quantized one does.
    own = [
        module
        for module in modes
        if isinstance(module, PreTrainedModel) or type(module).__module__.startswith("transformers.models.")
    ]
    tables: list[Any] = [table for module in own for table in (vars(module), module._buffers, module._modules)]
    # A model hooks its modules when it first records their outputs, and notes that it has. Both go, or it would again.
    tables += [table for module in modes for table in (module._forward_hooks, module._forward_hooks_with_kwargs)]
    saved = [table.copy() for table in tables]
    try:
        model.eval()
        for module in own:
            if "rope_deltas" in vars(module):  # Qwen-VL's offsets for each row of its last batch
                vars(module)["rope_deltas"] = None
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for table, contents in zip(tables, saved, strict=True):
            table.clear()
            table.update(contents)
        for module, training in modes.items():
            module.training = training


def _run(model: PreTrainedModel, tokens: int, **inputs: Any) -> tuple[str, Any]:
    """Returns the name by which this model takes and returns its cache, and the cache."""
    ids = torch.ones(1, tokens, dtype=torch.long, device=model.device)
    output = model(input_ids=ids, use_cache=True, return_dict=True, **inputs)
    return next(((name, field) for name, field in output.items() if isinstance(field, Cache)), ("", None))


def _check_config(model: PreTrainedModel) -> None:
    config = model.config.get_text_config(decoder=True)
    if model.config.is_encoder_decoder or getattr(config, "add_cross_attention", False):
        raise UnsupportedModel("it has cross-attention, but attnd serves decoder-only models")
    if not model.can_generate():
        raise UnsupportedModel("it is not a causal language model: load it with AutoModelForCausalLM")
    if getattr(config, "num_kv_shared_layers", 0) or "reuse" in (getattr(config, "kv_sharing_modes", None) or ()):
        raise UnsupportedModel("its later layers share the keys and values of earlier ones, which attnd's cannot")
    others = set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES
    if others & {"hybrid", "hybrid_sliding"}:
        raise UnsupportedModel("it keeps recurrent state and keys in one cache layer, but attnd needs them apart")
    if others:
        raise UnsupportedModel(
            f"it has {', '.join(sorted(others))} layers, but attnd serves only full and sliding attention"
        )


def _layers_with_keys(past: Cache) -> dict[int, Any]:
    layers: list[Any] = getattr(past, "layers", [])  # a model's own kind of cache may have none
    return {
        index: layer
        for index, layer in enumerate(layers)
        if type(layer) in ORDINARY_LAYERS and layer.get_seq_length() > 0
    }


def _cached_layers(past: Cache | None) -> dict[int, Any]:
    if past is None:
        raise UnsupportedModel("it returns no cache of keys and values: it is recurrent, or is not set up as a decoder")
    if type(past) is not DynamicCache:
        raise UnsupportedModel(f"it keeps its state in a {type(past).__name__}, but attnd needs a DynamicCache")
    if others := {type(layer) for layer in past.layers}.difference(ORDINARY_LAYERS, WITHOUT_KEYS):
        raise UnsupportedModel(f"it caches more than keys and values, in a {others.pop().__name__}")
    if not (layers := _layers_with_keys(past)):
        raise UnsupportedModel("it puts no keys and values in its cache: it is recurrent, with no attention to serve")
    return layers


def _shape_of(model: PreTrainedModel, layers: list[Any]) -> tuple[int, int]:
    keys, values = ({tuple(getattr(layer, name).shape[1::2]) for layer in layers} for name in ("keys", "values"))
    if len(keys) > 1:
        raise UnsupportedModel(
            f"its layers differ in their K/V heads or head dims, {sorted(keys)}, but attnd's are alike"
        )
    if keys != values and getattr(model.config.get_text_config(decoder=True), "kv_lora_rank", None):
        raise UnsupportedModel("it has latent attention (MLA), which attnd does not compute")
    [(kv_heads, head_dim)] = keys
    if keys != values:
        raise UnsupportedModel(
            f"its keys' head dim is {head_dim} and its values' is {max(values)[1]}, but attnd needs one"
        )
    if head_dim % 4 or head_dim > _LARGEST_HEAD:
        raise UnsupportedModel(f"its head dim is {head_dim}, but attnd needs a multiple of 4 up to {_LARGEST_HEAD}")
    return kv_heads, head_dim


def find_decoder(model: PreTrainedModel) -> Decoder:
    """Runs the model with its own attention."""
    _check_config(model)
    given_cache: dict[torch.nn.Module, int] = {}  # with the number of layers that had keys by then
    added_keys: set[torch.nn.Module] = set()

    def note(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if (past := first_of(Cache, [*args, *kwargs.values()])) is not None:
            given_cache[module] = len(_layers_with_keys(past))

    def note_keys(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        past = first_of(Cache, [*args, *kwargs.values()])
        if past is not None and len(_layers_with_keys(past)) > given_cache[module]:
            added_keys.add(module)

    with _leaving_no_trace(model), contextlib.ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(note_keys, with_kwargs=True))
        try:
            _, past = _run(model, 2)
        except Exception as error:
            raise UnsupportedModel(f"it fails on input_ids alone, even with its own attention ({error!r})") from error
    layers = _cached_layers(past)
    shape = _shape_of(model, list(layers.values()))

    # The outer modules make the cache themselves, so they are known by what they contain.
    modules = [module for module in model.modules() if not given_cache.keys().isdisjoint(module.modules())]
    attention = [module for module in given_cache if sum(part in given_cache for part in module.modules()) == 1]
    if is_hybrid := any(isinstance(layer, WITHOUT_KEYS) for layer in past.layers):
        attention = [module for module in attention if module in added_keys]
    return Decoder(modules, attention, list(layers), *shape, is_hybrid)


def _run_attached(model: PreTrainedModel, decoder: Decoder) -> None:
    """A prompt and one more token meet every check that `generate` would."""
    name, past = _run(model, 2)
    _run(model, 1, **{name: past})
    for index in decoder.layers:
        if not isinstance(past.layers[index], PagedLayer):
            raise UnsupportedModel(f"its layer {index} uses its cached keys and values outside the attention interface")


def check_attached(model: PreTrainedModel, decoder: Decoder) -> None:
    try:
        with _leaving_no_trace(model):
            _run_attached(model, decoder)
    except Exception as error:
        if isinstance(error, AttndError) and not isinstance(error, UnsupportedModel):
            raise
        forwards = (inspect.unwrap(type(module).forward) for module in decoder.attention)
        if not any("ALL_ATTENTION_FUNCTIONS" in forward.__code__.co_names for forward in forwards):
            raise UnsupportedModel(
                "it has attention code of its own, and does not use the library's attention interface"
            ) from error
        if isinstance(error, UnsupportedModel):
            raise
        raise UnsupportedModel("it computes with its mask or its cache outside the attention interface") from error
