"""Switches the attention of some modules, and leaves their config object alone: other models may share it."""

from __future__ import annotations

import copy
import operator
from collections.abc import Iterable
from typing import Any, ClassVar

from transformers import PreTrainedConfig

IMPLEMENTATION = "attnd"


class ConfigView:
    """A config that names attnd as its attention. Every other attribute is the original's, to read and to write."""

    original: ClassVar[PreTrainedConfig]
    is_attached: ClassVar[bool] = True  # a layer or a model that was built from the view keeps it after `detach`

    @property
    def _attn_implementation(self) -> str:
        return IMPLEMENTATION if type(self).is_attached else self.original._attn_implementation

    @_attn_implementation.setter
    def _attn_implementation(self, value: str) -> None:
        if value != IMPLEMENTATION:
            self.original._attn_implementation = value

    # A model's constructor writes back the name that it read, which must not reach the original.

    @property
    def _attn_implementation_internal(self) -> Any:
        return self.original._attn_implementation

    @_attn_implementation_internal.setter
    def _attn_implementation_internal(self, value: str) -> None:
        if value != IMPLEMENTATION:
            self.original._attn_implementation_internal = value

    # A copy of the model is not attached, so it gets a copy of the original.

    def __copy__(self) -> PreTrainedConfig:
        return copy.copy(self.original)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return operator.getitem, ([self.original], 0)


def views_of(configs: Iterable[PreTrainedConfig]) -> dict[int, Any]:
    """By the id of the original. Where one of the configs is part of another, so is its view."""
    originals = {id(config): config for config in configs}
    views: dict[int, Any] = {}

    def part(name: str) -> property:
        return property(
            lambda view: views.get(id(vars(view)[name]), vars(view)[name]),
            lambda view, value: setattr(view.original, name, value),
        )

    for key, config in originals.items():
        parts = {name: part(name) for name, value in vars(config).items() if id(value) in originals}
        kind = type(type(config).__name__, (ConfigView, type(config)), {"original": config} | parts)
        views[key] = object.__new__(kind)
        object.__setattr__(views[key], "__dict__", vars(config))
    return views
