"""The mask interface. attnd takes no mask, so a model's is reduced to its padding and its window, or refused."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from transformers.masking_utils import causal_mask_function


@dataclass
class Mask:
    """What the layers get in place of a tensor, so that a model that would compute with it fails."""

    real: npt.NDArray[np.bool_]  # [batch, cached and new columns]; False for padding
    cached: int
    window: int  # 0 for none
    positions: list[int]  # each row's real tokens among the cached columns
    tokens: list[int]  # and among the new ones
    picked: torch.Tensor | None  # the real ones of the batch's new tokens, by flat index; None if all are
    trailing: dict[int, list[int]]  # the rows that end in padding, by how far back their last column sees; 0 for all


@dataclass
class UnsupportedMask:
    """An error only if a layer uses it: some models make masks that none does."""

    reason: str


def _follows(mask_function: Callable[..., Any], batch: int, queries: range, window: int) -> bool:
    """Whether each query's view starts and ends where it would under a causal mask with that window."""
    query = torch.arange(queries.start, queries.stop)[:, None]
    first = query - window + 1 if window else torch.zeros_like(query)
    keys = torch.cat([first - 1, first, query, query + 1], dim=1).clamp(0, queries.stop - 1)
    sees = mask_function(torch.arange(batch)[:, None, None], torch.tensor(0), query, keys)
    return bool((sees.cpu() == ((first <= keys) & (keys <= query))).all())


def _trailing(real: npt.NDArray[np.bool_], window: int) -> dict[int, list[int]]:
    trailing: dict[int, list[int]] = {}
    for row in np.flatnonzero(~real[:, -1]).tolist():
        if seen := int(real[row, -window:].sum()):
            trailing.setdefault(seen if 0 < window < real.shape[1] else 0, []).append(row)
    return trailing


def make_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int = 0,
    mask_function: Callable[..., Any] = causal_mask_function,
    attention_mask: torch.Tensor | None = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **_: Any,
) -> Mask | UnsupportedMask:
    cached, window = int(q_offset), local_size or 0
    columns = cached + q_length
    if use_vmap:  # which the library sets for a mask that a model has added to
        return UnsupportedMask("the model has a mask of its own, but attnd's is causal, with a window at most")
    if mask_function is not causal_mask_function and not _follows(
        mask_function, batch_size, range(cached, columns), window
    ):
        return UnsupportedMask(
            "the mask is bidirectional, chunked or packed, but attnd's is causal, with a window at most"
        )

    real = np.ones((batch_size, columns), bool) if attention_mask is None else attention_mask.cpu().numpy().copy()
    if real.shape != (batch_size, columns):
        return UnsupportedMask(f"attention_mask is {list(real.shape)}, but there are [{batch_size}, {columns}] tokens")
    # Padding takes no slot here, but the model's own window would count it.
    if 0 < window < columns and (np.diff(real, axis=1, prepend=False, append=False).sum(axis=1) > 2).any():
        return UnsupportedMask(
            "a row has padding between its tokens, which a sliding window cannot span: pad on the left"
        )
    new = real[:, cached:]
    picked = None if new.all() else torch.from_numpy(np.flatnonzero(new)).to(device)
    positions, tokens = real[:, :cached].sum(axis=1).tolist(), new.sum(axis=1).tolist()
    return Mask(real, cached, window, positions, tokens, picked, _trailing(real, window))
