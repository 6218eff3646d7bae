"""Carries a call of an attention module to the attention function, which the library gives no cache.

A module first adds its keys and values to the cache, and then attends. In attnd those are one step. So the module gets
a cache that only notes what it is given, and a mask that leads to that note.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import Cache, DynamicCache

from attnd._errors import UnsupportedModel
from attnd.transformers._layer import ORDINARY_LAYERS, PagedLayer, undo_pass
from attnd.transformers._mask import Mask, NotATensor, UnsupportedMask
from attnd.transformers._sinks import Sinks
from attnd.transformers._store import Store


@dataclass
class Backend:
    """What a model's attention modules share."""

    store: Store
    layers: dict[int, int]  # from the index in the model's cache to that in attnd
    sinks: Sinks = field(default_factory=Sinks)


def _check_cache(past: Cache) -> None:
    if type(past) is DynamicCache:
        others = [
            layer for layer in past.layers if not isinstance(layer, PagedLayer) and type(layer) not in ORDINARY_LAYERS
        ]
    else:
        others = [past]  # type: ignore[list-item]
    if others:
        raise UnsupportedModel(
            f"attnd holds the keys and values, so it cannot use a {type(others[0]).__name__}: "
            "leave cache_implementation unset, and pass an ordinary DynamicCache or none"
        )
    if past.offloading:
        raise UnsupportedModel("attnd holds the keys and values, so they cannot be offloaded: turn offloading off")


class DeferredCache:
    def __init__(self, past: Cache) -> None:
        _check_cache(past)
        self.past = past
        self.updates: list[tuple[torch.Tensor, torch.Tensor, int]] = []

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self.updates.append((key_states, value_states, layer_idx))
        return key_states, value_states

    def __getattr__(self, name: str) -> Any:
        return getattr(self.past, name)


@dataclass
class Call(NotATensor):
    backend: Backend
    mask: Mask | UnsupportedMask
    cache: DeferredCache | None


def first_of(kind: type, arguments: Iterable[Any]) -> Any:
    """Arguments are known by their types: their names differ between models, and between the library's versions."""
    return next((argument for argument in arguments if isinstance(argument, kind)), None)


class Hook:
    """A forward pre-hook for attention modules. In a copy of the model it has no backend, and does nothing."""

    def __init__(self, backend: Backend | None = None) -> None:
        self._backend = backend

    @staticmethod
    def is_on(module: torch.nn.Module) -> bool:
        return any(isinstance(hook, Hook) and hook._backend for hook in module._forward_pre_hooks.values())

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(
        self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        if self._backend is None:
            return None
        past, mask = (first_of(kind, [*args, *kwargs.values()]) for kind in (Cache, NotATensor))
        deferred = None if past is None else DeferredCache(past)
        call = None if mask is None else Call(self._backend, mask, deferred)

        def swap(argument: Any) -> Any:
            return deferred if argument is past else call if argument is mask else argument

        return (
            tuple(None if argument is None else swap(argument) for argument in args),
            {name: None if argument is None else swap(argument) for name, argument in kwargs.items()},
        )


@torch.compiler.disable  # type: ignore[untyped-decorator]
def check_attended(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    """A forward hook. Any attention but attnd's has seen only the new tokens, and has left them uncached."""
    deferred = first_of(DeferredCache, [*args, *kwargs.values()])
    if deferred is not None and deferred.updates:
        key, _, index = deferred.updates[0]
        undo_pass(deferred.past, index, key.shape[2])
        raise UnsupportedModel(
            "a layer uses its cached keys and values outside attnd's attention: "
            "if its config or its code has been replaced since attach, attach again"
        )
