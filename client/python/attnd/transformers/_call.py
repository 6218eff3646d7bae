"""Carries a call of an attention module to the attention function, which the library gives no cache.

A module first adds its keys and values to the cache, and then attends. In attnd those are one step. So the module gets
a cache that only notes what it is given, and a mask that leads to that note.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from transformers import Cache, DynamicCache, StaticCache

from attnd._errors import UnsupportedModel
from attnd.transformers._layer import PagedLayer
from attnd.transformers._mask import NotATensor
from attnd.transformers._pool import Supplies
from attnd.transformers._recurrent import spoil_states
from attnd.transformers._sinks import Sinks
from attnd.transformers._static import PooledCache
from attnd.transformers._store import Store


@dataclass
class Backend:
    """What a model's attention modules share."""

    store: Store
    layers: dict[int, int]  # from the index in the model's cache to that in attnd
    supplies: Supplies
    latent: set[torch.nn.Module]  # the attention modules that are
    reuses_layers: bool  # some layer attends to the keys and values of another
    sinks: Sinks = field(default_factory=Sinks)


def check_cache(past: Cache) -> None:
    if type(past) not in (DynamicCache, StaticCache, PooledCache):
        raise UnsupportedModel(
            f"attnd holds the keys and values, so it cannot use a {type(past).__name__}: "
            "leave cache_implementation unset, and pass an ordinary DynamicCache or none"
        )
    if past.offloading:
        raise UnsupportedModel("attnd holds the keys and values, so they cannot be offloaded: turn offloading off")


def undo_pass(past: Cache, failed: int, columns: int) -> None:
    """Takes the new columns back from the layers before the one that failed."""
    spoil_states(past.layers[: failed + 1])
    if isinstance(past, PooledCache):
        return past.take_back(columns, failed)
    for index, layer in enumerate(past.layers[: failed + 1]):
        if isinstance(layer, PagedLayer):
            layer.hold(layer.real[:, :-columns] if index < failed else layer.real)
            if layer.get_seq_length() == 0:
                layer.reset()


class DeferredCache:
    def __init__(self, past: Cache) -> None:
        check_cache(past)
        self.past = past
        self.updates: list[tuple[torch.Tensor, torch.Tensor, int]] = []

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self.updates.append((key_states, value_states, layer_idx))
        return key_states, value_states

    def __getattr__(self, name: str) -> Any:
        return getattr(self.past, name)


class Call(NotATensor):
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.mask: Any = None
        self.cache: DeferredCache | None = None

    def stand_in(self, argument: Cache | NotATensor) -> object:
        """What the module gets in place of its cache or its mask."""
        if isinstance(argument, NotATensor):
            self.mask = self.mask or argument
            return self if argument is self.mask else argument
        self.cache = self.cache or DeferredCache(argument)
        return self.cache if argument is self.cache.past else argument


def first_of(kind: type, arguments: Iterable[Any]) -> Any:
    """Arguments are known by their types: their names differ between models, and between the library's versions."""
    for argument in arguments:
        if isinstance(argument, kind):
            return argument
    return None


_REPLACED = (Cache, NotATensor)


class Hook:
    """A forward pre-hook for attention modules. In a copy of the model it has no backend, and does nothing."""

    def __init__(self, backend: Backend | None = None) -> None:
        self._backend = backend

    @staticmethod
    def is_on(module: torch.nn.Module) -> bool:
        return any(isinstance(hook, Hook) and hook._backend for hook in module._forward_pre_hooks.values())

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, ()

    def __call__(
        self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        if self._backend is None:
            return None
        stand_in = Call(self._backend).stand_in
        return (
            args and tuple(stand_in(each) if isinstance(each, _REPLACED) else each for each in args),
            {name: stand_in(each) if isinstance(each, _REPLACED) else each for name, each in kwargs.items()},
        )


def refuse_foreign_mask(mask: object) -> NoReturn:
    given = "no mask" if mask is None else "a prepared mask tensor"
    raise UnsupportedModel(
        f"attention was given {given}, but attnd needs the library to make the mask: "
        "pass a 2D attention_mask or none; a model that still makes its own mask cannot run on attnd"
    )


class HybridHook(Hook):
    """Makes the refusals that come before `attend` knows the cache, since recurrent layers have run by then."""

    def __call__(
        self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        arguments = [*args, *kwargs.values()]
        if self._backend is not None and (past := first_of(Cache, arguments)) is not None:
            try:
                check_cache(past)
                if first_of(NotATensor, arguments) is None:
                    refuse_foreign_mask(kwargs.get("attention_mask"))
            except UnsupportedModel:
                spoil_states(past.layers[: min(self._backend.layers) + 1])
                raise
        return super().__call__(module, args, kwargs)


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
