"""Learns a model by running it on a few tokens of text. Configs name the same things in too many ways."""

from __future__ import annotations

import contextlib
import inspect
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from transformers import Cache, DynamicCache, PreTrainedModel

from attnd._errors import AttndError, UnsupportedModel
from attnd._types import Layer
from attnd.transformers._call import first_of
from attnd.transformers._latent import check_expansion
from attnd.transformers._layer import ORDINARY_LAYERS, PagedLayer
from attnd.transformers._recurrent import WITHOUT_KEYS, has_state

_LARGEST_HEAD = 512
_LARGEST_LATENT = 576
_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention", "hybrid", "hybrid_sliding"}
_LAYER_TYPES |= {"linear_attention", "conv", "mlp", "moe"}


@dataclass
class Decoder:
    """The text decoder is what gets the cache. A vision or audio tower never does."""

    modules: list[torch.nn.Module]
    attention: list[torch.nn.Module]  # the innermost of those, but for a hybrid model's recurrent ones
    latent: set[torch.nn.Module]  # those of them that cache a latent
    layers: dict[int, Layer]  # by the indices in the model's cache that hold keys and values
    is_hybrid: bool
    reuses_layers: bool  # some attention module caches nothing
    has_other_state: bool  # in its cache, beside keys and values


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
    others = set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES
    if others:
        raise UnsupportedModel(
            f"it has {', '.join(sorted(others))} layers, but attnd serves only full, sliding and chunked attention"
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


def _uses_interface(module: torch.nn.Module) -> bool:
    return "ALL_ATTENTION_FUNCTIONS" in inspect.unwrap(type(module).forward).__code__.co_names


def _caches_latent(module: Any, layer: Any) -> bool:
    """Some versions of some models cache the keys and values that they expand it to."""
    if not hasattr(module, "expand_kv") or not hasattr(module, "kv_b_proj"):
        return False
    if [side.shape[1::2] for side in (layer.keys, layer.values)] != [
        (1, module.kv_lora_rank),
        (1, module.qk_rope_head_dim),
    ]:
        return False
    check_expansion(module, layer.keys, layer.values)
    return True


def _shape_of(layer: Any, is_latent: bool, is_chunked: bool) -> Layer:
    (kv_heads, head_dim), (v_heads, v_dim) = (side.shape[1::2] for side in (layer.keys, layer.values))
    if is_latent:
        head_dim, v_dim = head_dim + v_dim, head_dim
    largest = _LARGEST_LATENT if is_latent else _LARGEST_HEAD
    if head_dim % 4 or head_dim > largest:
        raise UnsupportedModel(f"its head dim is {head_dim}, but attnd needs a multiple of 4 up to {largest}")
    if v_heads != kv_heads or v_dim % 4 or v_dim > min(head_dim, _LARGEST_HEAD):
        raise UnsupportedModel(
            f"its keys have {kv_heads} heads of {head_dim} and its values {v_heads} of {v_dim}, but attnd needs "
            f"as many values, no wider than the keys or than {_LARGEST_HEAD}, and a multiple of 4 wide"
        )
    reach = layer.sliding_window if layer.is_sliding else 0
    return Layer(kv_heads, head_dim, v_dim, 0 if is_chunked else reach, reach if is_chunked else 0, is_latent)


def find_decoder(model: PreTrainedModel) -> Decoder:
    """Runs the model with its own attention."""
    _check_config(model)
    given_cache: dict[torch.nn.Module, set[int]] = {}  # with the layers that had keys by then
    added_keys: defaultdict[torch.nn.Module, set[int]] = defaultdict(set)

    def note(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if (past := first_of(Cache, [*args, *kwargs.values()])) is not None:
            given_cache[module] = set(_layers_with_keys(past))

    def note_keys(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if (past := first_of(Cache, [*args, *kwargs.values()])) is not None:
            added_keys[module] |= _layers_with_keys(past).keys() - given_cache[module]

    with _leaving_no_trace(model), contextlib.ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(note_keys, with_kwargs=True))
        try:
            _, past = _run(model, 2)
        except Exception as error:
            raise UnsupportedModel(f"it fails on input_ids alone, even with its own attention ({error!r})") from error
    layers = _cached_layers(past)

    # The outer modules make the cache themselves, so they are known by what they contain.
    modules = [module for module in model.modules() if not given_cache.keys().isdisjoint(module.modules())]
    attending = set(given_cache)
    if is_hybrid := any(isinstance(layer, WITHOUT_KEYS) or has_state(layer) for layer in past.layers):
        attending = {module for module in given_cache if added_keys[module] or _uses_interface(module)}
    attention = [module for module in given_cache if attending.intersection(module.modules()) == {module}]
    with _leaving_no_trace(model):
        latent = {
            each for each in attention if added_keys[each] and _caches_latent(each, layers[min(added_keys[each])])
        }
    kinds = getattr(model.config.get_text_config(decoder=True), "layer_types", None) or ()
    chunked = {index for index, kind in enumerate(kinds) if kind == "chunked_attention"}
    in_latent = {index for module in latent for index in added_keys[module]}
    shapes = {index: _shape_of(layer, index in in_latent, index in chunked) for index, layer in layers.items()}
    reuses_layers = any(_uses_interface(module) and not added_keys[module] for module in attention)
    has_other_state = any(map(has_state, past.layers)) or not vars(past).keys() <= vars(DynamicCache()).keys()
    return Decoder(modules, attention, latent, shapes, is_hybrid, reuses_layers, has_other_state)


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
        if not any(map(_uses_interface, decoder.attention)):
            raise UnsupportedModel(
                "it has attention code of its own, and does not use the library's attention interface"
            ) from error
        if isinstance(error, UnsupportedModel):
            raise
        raise UnsupportedModel("it computes with its mask or its cache outside the attention interface") from error
