"""What the client knows of its sequences while steps are unanswered, and what it takes to repeat those safely."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeAlias

from attnd._calls import Step
from attnd._lengths import Lengths

_Key: TypeAlias = tuple[int, int]  # a sequence and a layer


def _appends(step: Step) -> list[tuple[int, _Key]]:
    """The rows that append, by index."""
    return [(i, (row.sequence, step.layer)) for i, row in enumerate(step.rows) if row.tokens] if step.k else []


class Ledger:
    """A step counts from when it is submitted until the caller has seen it fail.

    So the steps behind a refused one are refused too, and never land a token early.
    """

    def __init__(self, lengths: Lengths) -> None:
        self._lengths = lengths
        self._ahead: dict[_Key, tuple[int, Step]] = {}  # the length after the last step that counts
        self._unsure: set[_Key] = set()  # a lost step may have made the daemon's length greater than ours
        self._given_up: dict[_Key, tuple[int, Step]] = {}  # `_ahead`, when its steps were abandoned

    def length(self, sequence: int, layer: int) -> int | None:
        confirmed = self._lengths.of(sequence, layer)
        ahead = self._ahead.get((sequence, layer))
        return confirmed if ahead is None or confirmed is None else ahead[0]

    def expect(self, step: Step, only: set[_Key] | None = None) -> None:
        for i, key in _appends(step):
            _, position, tokens, rewind, table, _ = step.rows[i]
            length = self.length(*key)
            if table or length is None or position is None or (only is not None and key not in only):
                continue
            if position == length or (rewind and position < length):
                self._ahead[key] = position + tokens, step

    def confirm(self, step: Step) -> None:
        self._lengths.record(step)
        for _, key in _appends(step):
            self._unsure.discard(key)
            if key in self._ahead and self._ahead[key][1] is step:
                del self._ahead[key]

    def retract(self, step: Step, unanswered: Iterable[Step]) -> None:
        keys = {key for _, key in _appends(step) if self._ahead.pop(key, None)}
        for later in unanswered if keys else ():
            self.expect(later, keys)

    def release(self, sequences: list[int]) -> None:
        gone = set(sequences)
        self._ahead = {key: ahead for key, ahead in self._ahead.items() if key[0] not in gone}
        self._unsure = {key for key in self._unsure if key[0] not in gone}

    def fork(self, source: int, targets: list[int]) -> None:
        self.release(targets)
        layers = [layer for sequence, layer in self._unsure if sequence == source]
        self._unsure.update((target, layer) for target in targets for layer in layers)

    def lose(self, step: Step) -> None:
        self._unsure.update(key for _, key in _appends(step))

    def give_up(self) -> None:
        self._given_up = {key: ahead for key, ahead in self._ahead.items() if key in self._unsure}

    def follows_given_up(self, step: Step) -> bool:
        """The daemon might take such a step, and then a repeat of the one before would land behind it."""
        return bool(self._given_up) and any(
            key in self._given_up
            and self._ahead.get(key) is self._given_up[key]
            and step.rows[i].position == self._ahead[key][0]
            for i, key in _appends(step)
        )

    def unsure(self) -> set[_Key]:
        return set(self._unsure)

    def is_unsure(self, step: Step) -> bool:
        return bool(self._unsure) and any(key in self._unsure for _, key in _appends(step))

    def set_rewinds(self, step: Step, request: Any) -> None:
        """Has the step overwrite what a lost one may have left. A position that was wrong anyway stays refused."""
        for i, key in _appends(step) if self._unsure else ():
            row = step.rows[i]
            overwrites = key in self._unsure and not row.page_table and row.position == self._lengths.of(*key)
            request.rows[i].rewind = row.rewind or overwrites

    def uses_tables(self, step: Step) -> bool:
        return any(row.page_table or self._lengths.of(row.sequence, 0) is None for row in step.rows)


def spoils(later: Step, earlier: Step, uses_tables: bool) -> bool:
    """Whether `later` may change what `earlier` reads, so that `earlier` could not be repeated once it had run."""
    if later.k and later.layer == earlier.layer:
        rewound = {row.sequence for row in later.rows if row.rewind}
        if uses_tables or (rewound and any(row.sequence in rewound for row in earlier.rows)):
            return True
    tables = {row.sequence: row.page_table for row in later.rows if row.page_table} if uses_tables else {}
    return bool(tables) and any(tables.get(row.sequence, row.page_table) != row.page_table for row in earlier.rows)
