"""The methods of `generate` that an attached model overrides."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from transformers import Cache, PreTrainedModel, StaticCache
from transformers.masking_utils import create_masks_for_generate

from attnd._errors import UnsupportedModel
from attnd.transformers._call import Backend, check_cache, first_of
from attnd.transformers._mask import Mask
from attnd.transformers._prompts import prefill_once
from attnd.transformers._static import plan_pass

_DEFAULTS = {"create_masks_for_generate": create_masks_for_generate}  # for a class that has none of its own


class Override:
    """An attribute of one model that hides a method. `function` takes the model, that method, and the arguments."""

    def __init__(self, model: PreTrainedModel, name: str, function: Callable[..., Any]) -> None:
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


def _plan_with_masks(
    backend: Backend,
    views: dict[int, Any],
    model: PreTrainedModel,
    make: Callable[..., Any],
    config: Any,
    **inputs: Any,
) -> Any:
    """`generate` makes a static cache's masks before each pass, outside the compiled code. So that is when to plan."""
    made = make(config=views.get(id(config), config), **inputs)
    past = first_of(Cache, inputs.values())
    masks = [mask for mask in (made.values() if isinstance(made, dict) else [made]) if isinstance(mask, Mask)]
    if isinstance(past, StaticCache) and masks:
        check_cache(past)
        plan_pass(past, backend.supplies, masks)
    return made


def _refuse_continuous_batching(*_: Any, **__: Any) -> NoReturn:
    raise UnsupportedModel(
        "transformers' continuous batching gives its page tables only to FlashAttention, so attnd cannot run it: "
        "use generate(), or call attnd.transformers.detach(model)"
    )


def override_generate(model: PreTrainedModel, backend: Backend, views: dict[int, Any]) -> list[Override]:
    """`views` are the decoder's configs, by the ids of their originals."""
    return [
        Override(model, "_prefill", prefill_once),
        Override(model, "create_masks_for_generate", partial(_plan_with_masks, backend, views)),
        Override(model, "init_continuous_batching", _refuse_continuous_batching),
    ]
