"""The caller's side's copy of its sequences' lengths, which is what lets a row leave its position out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from attnd._calls import Step
from attnd._errors import Malformed
from attnd._types import Row, SequenceInfo


class Lengths:
    """Follows the calls that have succeeded."""

    def __init__(self, layers: int, sequences: Iterable[SequenceInfo] = ()) -> None:
        self._layers = layers
        self._held = {info.id: list(info.lengths) for info in sequences}  # empty in the scheduler's pages

    def __contains__(self, sequence: int) -> bool:
        return sequence in self._held

    def of(self, sequence: int, layer: int) -> int | None:
        """None in the scheduler's pages. What the engine will refuse anyway has length 0."""
        lengths = self._held.get(sequence)
        if lengths is None or layer >= self._layers:
            return 0
        return lengths[layer] if lengths else None

    def __iter__(self) -> Iterator[int]:
        return iter(self._held)

    def __len__(self) -> int:
        return len(self._held)

    def by_layer(self, sequence: int) -> list[int] | None:
        """None if there is no such sequence."""
        return self._held.get(sequence)

    def truncate(self, layer: int, lengths: dict[int, int]) -> None:
        for sequence, length in lengths.items():
            self._held[sequence][layer] = length

    def record(self, step: Step) -> None:
        for sequence, position, tokens, _, table, _ in step.rows:
            if tokens == 0:
                continue
            if sequence not in self._held:
                self._held[sequence] = [] if table else [0] * self._layers
            if step.k and (lengths := self._held[sequence]):
                lengths[step.layer] = (position or 0) + tokens

    def fork(self, source: int, targets: list[int], length: int | None) -> None:
        lengths = self._held[source] if length is None else [length] * self._layers
        self._held.update((target, list(lengths)) for target in targets)

    def release(self, sequences: list[int]) -> None:
        for sequence in sequences:
            self._held.pop(sequence, None)


def place_rows(step: Step, length_of: Callable[[int, int], int | None]) -> None:
    """Gives a position to each row that has none."""
    for i, row in enumerate(step.rows):
        if row.position is not None:
            continue
        length = 0 if row.tokens == 0 else None if row.page_table else length_of(row.sequence, step.layer)
        if length is None:
            raise Malformed(f"rows[{i}] has no position, but a sequence in the scheduler's pages has no length")
        step.rows[i] = Row(row.sequence, length if step.k else max(length - row.tokens, 0), *row[2:])
