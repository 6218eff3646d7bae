"""Which pages of a static cache each row has. A page is free when no row names it, so there is no list of them."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from attnd._errors import UnsupportedModel

Ints: TypeAlias = npt.NDArray[np.int64]

PAGE = 32
_NONE = -1
_NO_COPIES: Ints = np.empty((2, 0), np.int64)


def _pages_for(tokens: Ints) -> Ints:
    return (tokens + PAGE - 1) // PAGE


class PageTable:
    def __init__(self, window: int) -> None:
        self.entries: Ints = np.empty((0, 0), np.int64)  # [rows, width]
        self.pages = 0  # what the pool needs now, which under a window may be for one long pass
        self.lasting_pages = 0  # and from then on, until the rows are full
        self._window = window
        # The rows' lengths, while they decode and have their last pages to themselves.
        self._ends: list[int] | None = None

    def select(self, rows: list[int]) -> None:
        self.entries, self._ends = self.entries[rows], None

    def prepare(self, positions: list[int], tokens: list[int], later: int) -> Ints:
        """Gives each row pages of its own for its new tokens, after which `later` more may come.

        Returns the pages that must be copied first, as a row of sources and a row of targets.
        """
        rows = list(zip(positions, tokens, strict=True))
        has_room = positions == self._ends and all(count <= -position % PAGE for position, count in rows)
        copies = _NO_COPIES if has_room else self._renew(np.array(positions), np.array(tokens), later)
        self._ends = list(map(sum, rows)) if set(tokens) == {1} else None
        return copies

    def compact(self, most: int) -> Ints | None:
        """Numbers the pages in use from 0, if there are at most that many, and returns their old numbers."""
        kept = np.unique(self.entries[self.entries != _NONE])
        if len(kept) > most:
            return None
        self.entries = np.where(self.entries == _NONE, _NONE, kept.searchsorted(self.entries))
        self.pages = len(kept)
        return kept

    def _renew(self, positions: Ints, tokens: Ints, later: int) -> Ints:
        ends = _pages_for(positions + tokens)
        column = np.arange(max(ends.max(), 1))
        entries = self._still_needed(positions, column)
        written = (column >= (positions // PAGE)[:, None]) & (column < ends[:, None]) & (tokens > 0)[:, None]

        before, users = entries[written], np.bincount(entries[entries != _NONE], minlength=1)
        is_shared = (before != _NONE) & (users[before] > 1)
        is_new = is_shared | (before == _NONE)
        after = before.copy()
        after[is_new] = np.flatnonzero(np.append(users, np.zeros(is_new.sum())) == 0)[: is_new.sum()]
        entries[written] = after

        # Each row has a spare page, since a shared one stays in use while it is copied.
        if self._window:
            most = len(tokens) * (self._window // PAGE + 3)
        else:
            full = np.count_nonzero(np.bincount(entries[(entries != _NONE) & ~written]))
            most = full + (_pages_for(positions + tokens + later) - positions // PAGE + 1).sum()
        self.entries, self.pages, self.lasting_pages = entries, int(entries.max()) + 1, int(most)
        return np.stack([before[is_shared], after[is_shared]])

    def _still_needed(self, positions: Ints, column: Ints) -> Ints:
        """The table, without the pages that have been cropped or have left the window."""
        is_needed = column < _pages_for(positions)[:, None]
        if self._window:
            is_needed &= column >= ((positions - self._window + 1) // PAGE)[:, None]
        entries = np.full(is_needed.shape, _NONE)
        if positions.any():
            width = min(len(column), self.entries.shape[1])
            entries[:, :width] = np.where(is_needed[:, :width], self.entries[:, :width], _NONE)
        if (entries[is_needed] == _NONE).any():
            raise UnsupportedModel("the static cache was cropped back to tokens that have left its window: reset it")
        return entries
