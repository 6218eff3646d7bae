"""The keys and values of a static cache: pages in PyTorch's own memory, on which `attnd.ops` runs."""

from __future__ import annotations

import copy
import gc
import weakref
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch

from attnd._attention import Attention, limit_for
from attnd._errors import UnsupportedModel
from attnd._types import Layer
from attnd.transformers._mask import Mask, Real
from attnd.transformers._page_table import PAGE, Ints, PageTable
from attnd.transformers._store import Store, widths_of

_DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}


class Kind(NamedTuple):
    """Layers of one kind share their tables and their plan."""

    q_heads: int
    window: int  # 0 for none
    shape: Layer  # with no window of its own


class _Size(NamedTuple):
    kind: Kind
    device: torch.device
    rows: int
    tokens: int


class Supplies:
    """What one static cache of a model leaves to the next, so that a compiled step fits that one too."""

    def __init__(self, store: Store, layers: dict[int, int], reuses_layers: bool) -> None:
        self.store = store
        self.shapes = {index: store.layers[place]._replace(window=0) for index, place in layers.items()}
        self.reuses_layers = reuses_layers
        self.q_heads: dict[int, int] = {}  # by the index in the model's cache
        self.most_pages: defaultdict[Kind, int] = defaultdict(int)
        self._spare: defaultdict[_Size, list[Attention]] = defaultdict(list)
        self._made: Counter[_Size] = Counter()

    def lend(self, size: _Size) -> Attention:
        """An object has one plan, so each living cache needs its own. A CUDA graph has that plan's address in it."""
        if self._made[size] == 1 and not self._spare[size]:
            gc.collect()  # tracing leaves a cache in a cycle, and a second object would mean a second compilation
        try:
            return self._spare[size].pop()
        except IndexError:
            self._made[size] += 1
            return Attention(
                q_heads=size.kind.q_heads,
                kv_heads=size.kind.shape.kv_heads,
                head_dim=size.kind.shape.head_dim,
                v_dim=size.kind.shape.v_dim,
                latent=size.kind.shape.latent,
                page_size=PAGE,
                device=size.device,
                max_rows=size.rows,
                max_tokens=size.tokens,
                window=size.kind.window,
                batch_invariant=self.store.batch_invariant,
            )

    def open_account(self, borrower: object) -> dict[_Size, Attention]:
        """Whatever the borrower puts there comes back when it is dropped."""
        lent: dict[_Size, Attention] = {}
        weakref.finalize(borrower, self._take_back, lent)
        return lent

    def _take_back(self, lent: dict[_Size, Attention]) -> None:
        for size, attention in lent.items():
            self._spare[size].append(attention)


class Pool:
    """Holds the layers of one kind. `plan` does all the host's work for a pass, so that `run` can be in a graph."""

    def __init__(self, supplies: Supplies, kind: Kind, layers: list[int], room: int, device: torch.device) -> None:
        self.supplies = supplies
        self.kind = kind
        self.real: Real = np.zeros((0, 0), bool)  # as last planned; the layers may hold fewer columns
        self.planned_masks: weakref.WeakSet[Mask] = weakref.WeakSet()  # those that count on the last plan
        self._room = room  # in columns; under a window there is no limit
        self._device = device
        self._table = PageTable(kind.window)
        self._pages = 0
        self._sides = {index: self._allocate(0) for index in layers}
        self._attention: Attention  # that of the last plan
        self._sent: tuple[torch.Tensor, ...]  # its table, lengths and starts
        self._sent_table: Ints | None = None
        self._planned: weakref.ref[Mask] | None = None
        self._borrowed = supplies.open_account(self)

    def fits(self, mask: Mask) -> bool:
        """A mask shows no window until a row has outgrown it."""
        return mask.window == (self.kind.window if self.kind.window < mask.columns else 0)

    def plan(self, mask: Mask) -> None:
        if self._planned is not None and self._planned() is mask:
            return
        self._check(mask)
        self._forget_plan()
        copies = self._table.prepare(mask.positions, mask.tokens, later=self._room - mask.columns)
        most_pages = self.supplies.most_pages
        lasting = most_pages[self.kind] = max(most_pages[self.kind], self._table.lasting_pages)
        if (pages := max(lasting, self._table.pages)) > self._pages:
            self._move(pages, np.arange(self._pages))
        if copies.size:
            sources, targets = torch.from_numpy(copies).to(self._device)
            for side in (side.view(torch.uint8) for sides in self._sides.values() for side in sides):
                side[targets] = side[sources]
        if self._pages > lasting and (kept := self._table.compact(lasting)) is not None:
            self._move(lasting, kept)

        rows = len(mask.tokens)
        self._attention = self._borrow(rows, rows * (mask.columns - mask.cached))
        self._attention.plan(*self._tables_on_device(mask))
        self.real, self._planned = mask.real, weakref.ref(mask)

    def run(
        self,
        index: int,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor | None,
        scale: float | None,
        softcap: float | None,
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        """Takes and returns [tokens, heads, head_dim]."""
        store, sides = self.supplies.store, self._sides[index]
        dtype = torch.float16 if store.shape.dtype == "f16" else torch.bfloat16
        out = self._attention.run(
            q.detach().to(dtype).contiguous(),
            k.detach().to(dtype).contiguous(),
            None if v is None else v.detach().to(dtype).contiguous(),
            (sides[0], None if v is None else sides[1]),
            scale=scale,
            softcap=softcap,
            sinks=None if sinks is None else sinks.detach().float().flatten(),
            cache_scales=store.scales,
        )
        return out.to(q.dtype)

    def select(self, rows: list[int]) -> None:
        """A row that is chosen more than once shares its pages."""
        self._table.select(rows)
        self.real = self.real[rows]
        self._forget_plan()

    def __deepcopy__(self, memo: dict[int, Any]) -> Pool:
        twin = object.__new__(Pool)
        vars(twin).update(vars(self), _table=copy.deepcopy(self._table), _sides=dict(self._sides))
        twin._move(self._pages, np.arange(self._pages))
        twin._planned, twin.planned_masks, twin._borrowed = None, weakref.WeakSet(), self.supplies.open_account(twin)
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise UnsupportedModel("a static cache on attnd cannot be saved: use a DynamicCache, which can")

    def _tables_on_device(self, mask: Mask) -> tuple[torch.Tensor, ...]:
        """While rows decode within their pages, the table is the same array, and only the lengths change."""
        table, rows = self._table.entries, len(mask.tokens)
        if table is self._sent_table and set(mask.tokens) == {1}:
            self._sent[1].add_(1)
            return self._sent
        tokens = np.array(mask.tokens)
        packed = np.concatenate([table.ravel(), tokens + mask.positions, [0], tokens.cumsum()], dtype=np.int32)
        with torch.inference_mode(False):  # or it could not be changed outside that mode
            sent = torch.from_numpy(packed).to(self._device, non_blocking=True)
            entries, lengths, starts = sent.split([table.size, rows, rows + 1])
        self._sent = entries.view(table.shape), lengths, starts
        self._sent_table = table if set(mask.tokens) == {1} else None
        return self._sent

    def _check(self, mask: Mask) -> None:
        if not self.fits(mask):
            raise UnsupportedModel("the static cache's window is not the mask's: use a DynamicCache")
        if mask.cached and not mask.continues(self.real[:, : mask.cached]):
            raise UnsupportedModel(
                "attention_mask or the batch's size is not what it was when attnd cached the tokens: "
                "add columns to that mask, or reset the cache"
            )
        if not self.kind.window and mask.columns > self._room:
            raise UnsupportedModel(
                f"the static cache has room for {self._room} tokens, but needs {mask.columns}: raise max_cache_len"
            )
        if mask.trailing:
            raise UnsupportedModel("a row ends in padding, which a static cache on attnd cannot take: pad on the left")

    def _allocate(self, pages: int) -> list[torch.Tensor]:
        """One layer's keys and, unless it is latent, its values."""
        shape, dtype = self.kind.shape, _DTYPES[self.supplies.store.shape.dtype]
        widths = [shape.head_dim] if shape.latent else widths_of(shape)
        sides = [torch.empty(pages, PAGE, shape.kv_heads, width, dtype=dtype, device=self._device) for width in widths]
        for side in sides:
            torch._dynamo.mark_static_address(side)  # or a CUDA graph would work on a copy
            torch._dynamo.maybe_mark_dynamic(side, 0)  # or a pool of another size would need another compilation
        return sides

    def _move(self, pages: int, kept: Ints) -> None:
        """To a pool of that many pages, which starts with the `kept` ones."""
        sources = torch.from_numpy(kept).to(self._device)
        for index, old in self._sides.items():
            self._sides[index] = new = self._allocate(pages)
            for source, target in zip(old, new, strict=True):
                target.view(torch.uint8)[: len(kept)] = source.view(torch.uint8)[sources]
        self._pages = pages

    def _forget_plan(self) -> None:
        for mask in self.planned_masks:
            mask.planned_for = None
        self._planned, self.planned_masks = None, weakref.WeakSet()

    def _borrow(self, rows: int, tokens: int) -> Attention:
        size = _Size(self.kind, self._device, limit_for(rows, 64), limit_for(tokens, 8192))
        if size not in self._borrowed:
            self._borrowed[size] = self.supplies.lend(size)
        return self._borrowed[size]
