"""Decodes on a copy of a paged pool that the caller has in PyTorch tensors.

handle = build_attn(weights, kv_cache, cfg, max_seq_len)
out, k_rd, v_rd = append_attend(handle, q, k_new, v_new, pos)
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch

from attnd import _native
from attnd._calls import make_step, whole
from attnd._engine import Engine
from attnd._errors import BadPosition, Malformed
from attnd._types import PageTable, Row

__all__ = ["Handle", "append_attend", "build_attn"]

_LARGEST_PAGE = 256
_COPY_TOKENS = 4096  # a step, while the pool is copied


class Handle:
    """A copy of the caller's pool, and a sequence for each row of its table."""

    def __init__(self, engine: Engine, covered: list[int], q_heads: int, device: torch.device) -> None:
        self._engine = engine
        self._covered = covered
        self._rows = [Row(row, slots - 1) for row, slots in enumerate(covered)]  # the host plans for the highest `pos`
        self._q_heads = q_heads
        self._device = device
        self._unchecked: deque[_native.Work] = deque()

    def check(self) -> None:
        """Waits for the calls so far. Raises `BadPosition` if one had a `pos` outside the table."""
        self._check(waits=True)

    def close(self) -> None:
        """Frees the pool now, as dropping the handle would, after a last `check`."""
        with self._engine:
            self.check()

    def _check(self, waits: bool) -> None:
        while self._unchecked and self._unchecked[0].wait(None if waits else 0):
            if (row := self._unchecked.popleft().stray_row) is not None:
                raise BadPosition(
                    f"a call's pos[{row}] was outside its table, which covers 0 to {self._covered[row] - 1}"
                )

    def _append_attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, pos: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        rows = len(self._rows)
        for name, tensor in ("q", q), ("k_new", k), ("v_new", v), ("pos", pos):
            if not isinstance(tensor, torch.Tensor) or tensor.device != self._device:
                raise Malformed(f"{name} must be a tensor on the pool's device, {self._device}")
        if pos.dtype != torch.int32 or pos.shape != (rows,):
            raise Malformed(f"pos is {pos.dtype} {list(pos.shape)}, but must be torch.int32 [{rows}]")
        if q.shape[:2] != (rows, self._q_heads):
            raise Malformed(f"q.shape is {list(q.shape)}, but must be [{rows}, {self._q_heads}, hd]")
        step = make_step((), q, k, v, True, output_dtype="f32")._replace(rows=self._rows)
        self._check(waits=False)
        work, outputs = self._engine._launch(step, pos.contiguous())
        self._unchecked.append(work)
        if outputs is None:
            self.check()
        out, k_rd, v_rd = outputs or step.outputs(work.result())
        return out.view(rows, -1), k_rd.view(rows, -1), v_rd.view(rows, -1)


def _field(holder: Any, holder_name: str, name: str) -> Any:
    try:
        return holder[name] if isinstance(holder, Mapping) else getattr(holder, name)
    except (KeyError, AttributeError):
        raise Malformed(f"{holder_name} has no {name!r}") from None


def _tables(table: torch.Tensor, pages: int, parts: int) -> list[list[int]]:
    """In our pages, `parts` of which make one of the caller's. Negative entries at a row's end are padding."""
    if table.ndim != 2 or table.numel() == 0 or table.dtype not in (torch.int32, torch.int64):
        raise Malformed(f"kv_cache.table is {table.dtype} {list(table.shape)}, but must be int32 [B, pages a row]")
    tables = []
    for row, entries in enumerate(table.tolist()):
        while len(entries) > 1 and entries[-1] < 0:
            entries.pop()
        if outside := [page for page in entries if not 0 <= page < pages]:
            raise Malformed(f"kv_cache.table[{row}] has page {outside[0]}, but the pool has {pages} pages")
        tables.append([page * parts + part for page in entries for part in range(parts)])
    return tables


def build_attn(weights: object, kv_cache: Any, cfg: Any, max_seq_len: int) -> Handle:
    """Copies the pool into an engine on its device. Calls then append to the copy, and leave `kv_cache` as it is.

    `cfg` has `page`, `n_q`, `n_kv` and `hd`. `kv_cache` has `k` and `v`, bf16 [pages, n_kv, page, hd], and `table`,
    int32 [B, pages a row]. Each may be a mapping or have attributes. `weights` is unused, and so is `max_seq_len`,
    since the table bounds the positions.
    """
    page, n_q, n_kv, hd = (whole(f"cfg.{name}", _field(cfg, "cfg", name)) for name in ("page", "n_q", "n_kv", "hd"))
    k, v, table = (torch.as_tensor(_field(kv_cache, "kv_cache", name)) for name in ("k", "v", "table"))
    if 0 in (page, n_q, n_kv) or n_q % n_kv:
        raise Malformed(f"cfg has page {page}, n_q {n_q} and n_kv {n_kv}, but needs positive ones, n_kv dividing n_q")
    for name, pool in ("k", k), ("v", v):
        if pool.shape != (*k.shape[:1], n_kv, page, hd) or pool.dtype != torch.bfloat16:
            raise Malformed(
                f"kv_cache.{name} is {pool.dtype} {list(pool.shape)}, but must be bf16 [pages, {n_kv}, {page}, {hd}]"
            )
    page_size = math.gcd(page, _LARGEST_PAGE)
    parts = page // page_size
    tables = _tables(table, len(k), parts)
    engine = Engine(
        kv_heads=n_kv,
        head_dim=hd,
        page_size=page_size,
        pages=len(k) * parts,
        scheduler_pages=len(k) * parts,
        backend="cuda" if k.is_cuda else "cpu",
        gpu=k.device.index if k.is_cuda else None,
        max_rows=len(tables),
        max_tokens=max(len(tables), _COPY_TOKENS, page),
        max_q_heads=n_q,
        max_sequences=len(tables),
        max_message_bytes=1 << 40,
    )

    pages_a_step = max(_COPY_TOKENS // page, 1)
    for first in range(0, len(k), pages_a_step):
        keys, values = (pool[first : first + pages_a_step].transpose(1, 2).reshape(-1, n_kv, hd) for pool in (k, v))
        pages = PageTable(range(first * parts, first * parts + len(keys) // page_size))
        engine.append_attend([Row(0, 0, len(keys), page_table=pages)], k=keys, v=values, skip_read_back=True)

    # Only a row can bring a table, so each attends to its first slot.
    rows = [Row(row, 0, page_table=PageTable(pages)) for row, pages in enumerate(tables)]
    engine.append_attend(rows, k.new_zeros(len(rows), n_q, hd))
    if k.is_cuda:
        torch.cuda.current_stream(k.device).synchronize()
    return Handle(engine, [len(pages) * page_size for pages in tables], n_q, k.device)


def append_attend(
    handle: Handle, q: torch.Tensor, k_new: torch.Tensor, v_new: torch.Tensor, pos: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Writes each row's slot `pos`, and attends over 0 to `pos`. On a GPU it waits for nothing.

    q is [B, n_q, hd], k_new and v_new are [B, n_kv, hd], and pos is int32 [B]. Returns float32 out [B, n_q * hd], and
    k_rd and v_rd [B, n_kv * hd], read back from the cache.

    A row whose `pos` is outside its table writes nothing, and raises `BadPosition`: at once on the CPU; on a GPU, from
    `handle.check()` or from the first call that finds it over, which then does nothing else.
    """
    return handle._append_attend(q, k_new, v_new, pos)
