"""Hides a method of one module, and not of its class or its copies."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
from transformers.masking_utils import create_masks_for_generate

_DEFAULTS = {"create_masks_for_generate": create_masks_for_generate}  # for a class that has none of its own


class Override:
    """An attribute of one module that hides a method. `function` takes the module, that method, and the arguments."""

    def __init__(self, model: torch.nn.Module, name: str, function: Callable[..., Any]) -> None:
        self._model = weakref.ref(model)  # a cycle would keep a dropped model, and its engine, in memory
        self._name = name
        self._function = function
        self._hidden = vars(model).get(name)
        self._inherited = inspect.getattr_static(type(model), name, None)
        vars(model)[name] = self

    def remove(self) -> None:
        attributes = vars(self._model())
        if attributes.get(self._name) is self:
            del attributes[self._name]
            if self._hidden is not None:
                attributes[self._name] = self._hidden

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self._model()
        if self._hidden is not None:
            method = self._hidden
        else:
            method = _DEFAULTS[self._name] if self._inherited is None else self._inherited.__get__(model)
        return self._function(model, method, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model is not attached, so it gets its own method."""
        return getattr, (self._model(), self._name, _DEFAULTS.get(self._name))
