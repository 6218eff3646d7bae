"""Keeps one path of each row's tree in a caller's cache, with PyTorch's own operations."""

from __future__ import annotations

import torch
from torch import Tensor

from attnd._errors import Malformed


def keep_paths(pools: list[Tensor], page_size: int, page_table: Tensor, positions: Tensor, paths: Tensor) -> None:
    """Each pool is [page, group of slots, slot, ...]."""
    for name, tensor, rank in ("page_table", page_table, 2), ("positions", positions, 1), ("paths", paths, 2):
        if not isinstance(tensor, Tensor) or tensor.dtype != torch.int32 or tensor.dim() != rank:
            raise Malformed(f"{name} must be a tensor of int32 with {rank} dimensions")
        if tensor.device != pools[0].device or len(tensor) != len(page_table):
            raise Malformed(f"{name} must be on {pools[0].device}, and have {len(page_table)} rows")
    if paths.numel() == 0 or page_table.numel() == 0:
        return

    # By end, which is the source or the target, and then by row and depth.
    depths = torch.arange(paths.shape[1], device=paths.device).expand_as(paths)
    at = positions[:, None] + torch.stack([paths.long(), depths])
    entries = (at // page_size).clamp(0, page_table.shape[1] - 1)
    pages = page_table.expand(2, -1, -1).gather(2, entries).long()
    is_real = ((paths >= 0) & (entries == at // page_size) & (pages >= 0) & (pages < len(pools[0]))).all(0).flatten()

    # The number of copies is fixed, so the others repeat a real one or, with none, leave a slot as it is.
    slots = (pages * page_size + at % page_size).flatten(1) * is_real
    sources, targets = slots.where(is_real, slots.index_select(1, is_real.int().argmax()[None]))
    for pool in pools:
        source, target = (
            (each // page_size, each % page_size // pool.shape[2], each % pool.shape[2]) for each in (sources, targets)
        )
        pool[target] = pool[source]
