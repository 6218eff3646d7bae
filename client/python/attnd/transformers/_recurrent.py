"""The recurrent and convolutional layers of a hybrid model, whose state stays in the library's cache."""

from __future__ import annotations

from typing import Any, NoReturn

from transformers import Cache, cache_utils
from transformers.cache_utils import (
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionAndSlidingWindowAttentionLayer,
    LinearAttentionCacheLayerMixin,
    LinearAttentionLayer,
)

from attnd._errors import UnsupportedModel
from attnd.transformers._layer import PagedHybridLayer

# A layer that is only an MLP has a recurrent layer's place in the cache, or in later versions a dummy's.
WITHOUT_KEYS = (LinearAttentionLayer, getattr(cache_utils, "DummyLayer", LinearAttentionLayer))


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise UnsupportedModel(
        "the cache's recurrent layers took in a pass that attnd then refused, and they cannot give it back: "
        "reset the cache, or start with an empty one"
    )


def _spoiled(kind: Any) -> type:
    """Its state is a pass ahead of the keys and values, so no model may go on from it."""

    class Spoiled(kind):  # type: ignore[misc]
        conv_states = recurrent_states = has_previous_state = property(_refuse, _refuse)
        __reduce_ex__ = get_seq_length = _refuse

        def reset(self) -> None:
            self.__class__ = kind
            self.reset()

    return Spoiled


_SPOILED = {
    kind: _spoiled(kind)
    for kind in (
        LinearAttentionLayer,
        LinearAttentionAndFullAttentionLayer,
        LinearAttentionAndSlidingWindowAttentionLayer,
    )
}


def spoil_states(layers: list[Any]) -> None:
    """A state is overwritten in place. To restore it would take a copy of every state at every step."""
    for layer in layers:
        if isinstance(layer, PagedHybridLayer):
            layer.reset()
        layer.__class__ = _SPOILED.get(type(layer), type(layer))


def has_state(layer: object) -> bool:
    return isinstance(layer, LinearAttentionCacheLayerMixin)


def takes_any_rows(past: Cache) -> bool:
    """A state keeps its number of rows through a reset, and its recorded past does not follow a fork."""
    return not any(
        layer.record_past or any(layer.is_conv_states_initialized.values())
        for layer in past.layers
        if isinstance(layer, LinearAttentionLayer)
    )
