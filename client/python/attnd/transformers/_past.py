"""The cache interface: layers that hold no tensors, over sequences in attnd."""

from __future__ import annotations

import secrets
import weakref
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from transformers.cache_utils import CacheLayerMixin

from attnd._cache import Cache
from attnd._errors import UnsupportedModel
from attnd._types import Row
from attnd.transformers._mask import Mask

NOT_AS_CACHED = "the model changes, shares or adds to its keys and values after it has cached them"


def _new_id() -> int:
    """Clashes with no other user of the cache, however they seed their generators."""
    return secrets.randbits(64)


class Batch:
    """A sequence for each row of a batch. They are released when this is dropped."""

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self.ids: list[int] = []  # changed in place, for the finalizer
        # The mask of the last whole forward pass. Steps rewind to it, so a pass that failed leaves no trace.
        self.real: npt.NDArray[np.bool_] = np.zeros((0, 0), bool)
        self.steps: list[tuple[list[Row], int]] = []  # of the pass under way, each with its number of tokens
        self.sinks: dict[int, list[float]] = {}  # by layer: reading them from a GPU at every step would stall it
        self.next_layer: int | None = None  # to attend, during a forward pass of an attached model
        weakref.finalize(self, cache.discard, self.ids)

    @property
    def columns(self) -> int:
        return int(self.real.shape[1])

    def admit(self, mask: Mask) -> None:
        if self.columns == mask.cached == 0:
            self.cache.discard(self.ids)
            self.ids[:] = [_new_id() for _ in mask.tokens]
        elif not np.array_equal(mask.real[:, : mask.cached], self.real):
            raise UnsupportedModel("attention_mask or the batch's size is not what it was when the tokens were cached")

    def select(self, rows: list[int]) -> None:
        """Row i becomes what rows[i] was. A row that is chosen more than once is forked."""
        heirs: dict[int, list[int]] = {}
        ids = []
        for row in rows:
            family = heirs.setdefault(row, [])
            family.append(_new_id() if family else self.ids[row])
            ids.append(family[-1])
        dropped = set(self.ids) - set(ids)
        before = self.real
        self.ids[:], self.real = ids, before[rows]
        if dropped:
            self.cache.release(dropped)
        for row, (source, *targets) in heirs.items():
            if targets and before[row].any():
                self.cache.fork(source, targets)

    def __deepcopy__(self, memo: dict[int, Any]) -> Batch:
        twin = Batch(self.cache)
        twin.ids[:], twin.real = [_new_id() for _ in self.ids], self.real
        for source, target, real in zip(self.ids, twin.ids, self.real, strict=False):
            if real.any():
                self.cache.fork(source, [target])
        return twin


class Layer(CacheLayerMixin):
    """The library tells each layer of a change to the batch. A sequence spans the layers, so the first acts for all."""

    is_sliding = False
    is_croppable = True
    supports_early_init = False

    def __init__(self, batch: Batch, index: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.batch = batch
        self.index = index

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        pass

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Appending and attending are one step, so this only marks the tensors for the attention function."""
        if self.batch.next_layer is None:  # another attention would see the new tokens alone
            raise UnsupportedModel(
                "past_key_values is in attnd, so only the model that was given to attach can take it"
            )
        if self.batch.next_layer != self.index:
            raise UnsupportedModel(NOT_AS_CACHED)
        vars(key_states)["attnd_layer"] = vars(value_states)["attnd_layer"] = self
        return key_states, value_states

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.batch.columns + query_length, 0

    def get_seq_length(self) -> int:
        return self.batch.columns

    def get_max_length(self) -> int:
        return -1

    def reset(self) -> None:
        if self.index == 0:
            self.batch.select([])
            self.batch.real = np.zeros((0, 0), bool)

    def crop(self, tokens_to_remove: int) -> None:
        """A negative number is how many columns go, and a positive one how many stay."""
        if self.index == 0 and tokens_to_remove != 0:
            self.batch.real = self.batch.real[:, : int(tokens_to_remove)]

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self.index == 0 and self.batch.columns > 0:
            self.batch.select(torch.arange(len(self.batch.ids))[torch.as_tensor(indices).cpu()].tolist())

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.batch.ids)).repeat_interleave(repeats))


def layer_of(key: torch.Tensor, value: torch.Tensor) -> Layer | None:
    """The layer whose `update` returned these very tensors. It answers once."""
    layer: Layer | None = vars(key).pop("attnd_layer", None)
    return layer if value is key or vars(value).pop("attnd_layer", None) is layer else None
