"""The mask interface. attnd takes no mask, so a model's is reduced to its padding, window and chunks, or refused."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from transformers import PreTrainedConfig
from transformers.masking_utils import causal_mask_function, sdpa_mask

from attnd._decode import DecodeStep
from attnd._errors import UnsupportedModel
from attnd._types import Row

Real: TypeAlias = npt.NDArray[np.bool_]  # [batch, columns]; False for padding

PACKED = (
    "the mask is packed, or has some other pattern, but attnd gives a row one sequence: "
    "put each part of packed position_ids in a row of its own"
)
_MOST_CELLS = 1 << 26  # of a mask that are compared at once


def rows_of(ids: tuple[int, ...], positions: list[int], tokens: list[int]) -> list[Row]:
    return [Row(*row, rewind=True) for row in zip(ids, positions, tokens, strict=True) if row[2] > 0]


def _picked(new: Real, device: torch.device | str) -> torch.Tensor | None:
    return None if new.all() else torch.from_numpy(np.flatnonzero(new)).to(device)


class NotATensor:
    """Stands where a model expects a mask tensor."""

    # All that the library reads of a finished mask, which a multimodal model may hand to its decoder to make again.
    ndim = 4
    shape = (0, 0, 0, 0)

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        raise UnsupportedModel(
            "the model computes with its mask outside attnd's attention, but attnd makes no mask tensor: "
            "if its layers have changed since attach, attach again"
        )


@dataclass(eq=False)
class Mask(NotATensor):
    """A causal mask, of one forward pass."""

    real: Real  # of the cached columns, and then the new ones
    cached: int
    window: int  # 0 for none
    chunk: int  # likewise
    is_implicit: bool  # the library may leave such a mask out, and go by the attention module's `is_causal`
    config: Any
    wants_weights: bool  # the config's `output_attentions`, which is slow to read
    device: torch.device | str
    picked: torch.Tensor | None  # the real ones of the batch's new tokens, by flat index; None if all are
    # What the pass's first layer works out, the others find here.
    steps: dict[tuple[int, ...], tuple[list[Row], DecodeStep | None]] = field(default_factory=dict)  # by sequences
    # For the layers that reuse another's: the keys, the values and the index of each layer that has cached some.
    stored: list[tuple[torch.Tensor, torch.Tensor, int]] = field(default_factory=list)
    planned_for: object = None  # a static cache
    whole: Mask | None = None  # if this is only its last queries
    _continued: Real | None = None

    def __getitem__(self, index: Any) -> Mask:
        """Gemma 4 runs the layers that cache nothing on only the columns whose logits are wanted."""
        match index:
            case (batch, heads, slice(stop=None, step=None) as queries, keys) if batch == heads == keys == slice(None):
                first = range(self.cached, self.columns)[queries].start
            case _:
                return self.__torch_function__()  # type: ignore[no-any-return]
        if first == self.cached:
            return self
        return replace(self, cached=first, picked=_picked(self.real[:, first:], self.device), steps={}, whole=self)

    def continues(self, real: Real) -> bool:
        """Whether those are its cached columns. A cache's layers usually hold the same array."""
        if real is not self._continued and np.array_equal(real, self.real[:, : self.cached]):
            self._continued = real
        return real is self._continued

    def pack(self, tensor: torch.Tensor) -> torch.Tensor:
        """From [batch, heads, columns, head_dim] to [tokens, heads, head_dim], with the padding left out."""
        flat = tensor.transpose(1, 2).flatten(0, 1)
        return flat if self.picked is None else flat[self.picked]

    def unpack(self, out: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
        """To [batch, columns, heads, head_dim], with zeros for the padding."""
        (size, heads, columns, _), dim = query.shape, out.shape[2]
        if self.picked is not None:
            out = out.new_zeros(size * columns, heads, dim).index_copy_(0, self.picked, out)
        return out.view(size, columns, heads, dim)

    @property
    def columns(self) -> int:
        return int(self.real.shape[1])

    @cached_property
    def first_seen(self) -> int:
        """The oldest column that a new token may attend to."""
        reach = self.window or self.chunk
        return max(self.cached - reach + 1, 0) if reach else 0

    @cached_property
    def positions(self) -> list[int]:
        """Each row's real tokens among the cached columns."""
        return [int(np.count_nonzero(row)) for row in self.real[:, : self.cached]]

    @cached_property
    def tokens(self) -> list[int]:
        """Each row's real tokens among the new columns."""
        return list(map(int, self.real[:, self.cached :].sum(axis=1)))

    @cached_property
    def trailing(self) -> dict[int, list[int]]:
        """The rows that end in padding, by how far back their last column sees; 0 for all the way."""
        trailing: dict[int, list[int]] = {}
        for row in np.flatnonzero(~self.real[:, -1]).tolist():
            if seen := int(self.real[row, -self.window :].sum()):
                trailing.setdefault(seen if self.window else 0, []).append(row)
        return trailing


@dataclass
class UnsupportedMask(NotATensor):
    """An error only if a layer uses it: some models make masks that none does."""

    reason: str


@dataclass
class _Cells:
    """The library's mask, without its padding."""

    queries: range
    keys: range
    batch_size: int
    device: torch.device | str
    function: dict[str, Any]

    def of(self, some: range) -> torch.Tensor:
        sizes = self.batch_size, len(some), len(self.keys), some.start, self.keys.start
        return torch.as_tensor(sdpa_mask(*sizes, allow_is_causal_skip=False, device=self.device, **self.function))

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        """Yields some queries' columns, the keys' columns, and which of those each query sees."""
        at_once = max(_MOST_CELLS // (self.batch_size * len(self.keys)), 1)
        key = torch.arange(self.keys.start, self.keys.stop, device=self.device)
        for first in range(0, len(self.queries), at_once):
            some = self.queries[first : first + at_once]
            yield torch.arange(some.start, some.stop, device=self.device)[:, None], key, self.of(some)


def _has_chunks(cells: _Cells, chunk: int, attention_mask: torch.Tensor | None) -> bool:
    """A row's chunks start at its first real token."""
    padding = 0 if attention_mask is None else (attention_mask.cumsum(1) == 0).sum(1).view(-1, 1, 1, 1)
    return all(
        (sees == ((key <= query) & ((key - padding) // chunk == (query - padding) // chunk))).all()
        for query, key, sees in cells
    )


def _window_of(cells: _Cells) -> int:
    """Finds the window that the last query has, and checks every cell of the mask against it."""
    window = int(cells.of(cells.queries[-1:])[0].sum())
    for query, key, sees in cells:
        if (sees == ((key <= query) & (key > query - window))).all():
            continue
        if (sees & (key > query)).any():
            raise UnsupportedModel(
                "the mask is bidirectional, by is_causal or use_bidirectional_attention, or for an image or a prefix, "
                "but attnd's is causal: call attnd.transformers.detach(model) for such a call"
            )
        raise UnsupportedModel(PACKED)
    return window if window < cells.queries.stop else 0


def _real_columns(attention_mask: torch.Tensor | None, shape: tuple[int, int], window: int) -> Real:
    real = np.ones(shape, bool) if attention_mask is None else attention_mask.cpu().numpy().copy()
    if real.shape != shape:
        raise UnsupportedModel(
            f"attention_mask is {list(real.shape)}, but attnd needs {list(shape)}: a column for each token so far"
        )
    # Padding takes no slot here, but the model's own window would count it.
    if window and (np.diff(real, axis=1, prepend=False, append=False).sum(axis=1) > 2).any():
        raise UnsupportedModel(
            "a row has padding between its tokens, which attnd's windows and chunks cannot span: pad on the left"
        )
    return real


def make_mask(attention_mask: torch.Tensor | NotATensor | None = None, **arguments: Any) -> NotATensor:
    """A mask that `generate` made beforehand passes through, and so does not break a compiled graph."""
    if isinstance(attention_mask, NotATensor):
        return attention_mask
    made: NotATensor = _reduce_mask(attention_mask, **arguments)
    return made


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _reduce_mask(
    attention_mask: torch.Tensor | None,
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = causal_mask_function,
    allow_is_causal_skip: bool = True,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    config: PreTrainedConfig | None = None,
    local_size: int | None = None,
    **_: Any,
) -> Mask | UnsupportedMask:
    cached, window, chunk = int(q_offset), 0, 0
    columns = cached + q_length
    if attention_mask is not None and kv_offset + kv_length > columns:  # a static cache's mask may cover all its room
        attention_mask = attention_mask[:, :columns]
    if isinstance(q_offset, torch.Tensor):  # only a static cache counts in tensors, and attnd's is no ring
        kv_offset, kv_length = 0, columns
    try:
        if mask_function is not causal_mask_function or kv_offset > 0:
            queries, keys = range(cached, columns), range(kv_offset, min(kv_offset + kv_length, columns))
            cells = _Cells(queries, keys, batch_size, device, {"mask_function": mask_function, "use_vmap": use_vmap})
            is_chunked = local_size == getattr(config, "attention_chunk_size", None)
            if local_size and is_chunked and _has_chunks(cells, local_size, attention_mask):
                chunk = local_size if local_size < columns else 0
            else:
                window = _window_of(cells)
        real = _real_columns(attention_mask, (batch_size, columns), window or chunk)
    except UnsupportedModel as error:
        return UnsupportedMask(str(error))
    picked = _picked(real[:, cached:], device)
    wants_weights = getattr(config, "output_attentions", False)
    return Mask(real, cached, window, chunk, allow_is_causal_skip, config, wants_weights, device, picked)
