"""What a cluster holds and where: the truth that its shards are brought back to when a call reaches only some."""

from __future__ import annotations

import functools
import secrets
import threading
from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np

from attnd._adoption import adopt
from attnd._calls import Step
from attnd._crew import Crew
from attnd._errors import AttndError, ShardLost, some_of
from attnd._group import Group, Part
from attnd._lengths import Lengths
from attnd._shard import Shard
from attnd._types import Row

COPY_ID = 0xA77D_C09F_5E9B_31D7  # the sequence that a move writes to, which no caller would pick


class Roster:
    """Its caller holds the cluster's lock, but `lengths` and `suspects` are also changed under `lock` alone."""

    def __init__(self, groups: list[Group], drop_partial: bool) -> None:
        self.groups = groups
        self.shards = [shard for group in groups for shard in group.shards]
        self.lock = threading.RLock()
        self.crew = Crew(len(self.shards))
        listed = [
            [{info.id: info for info in shard.list_sequences() if info.id != COPY_ID} for shard in group.shards]
            for group in groups
        ]
        kept = adopt(groups, listed, drop_partial)
        self.homes = {sequence: home for sequence, (home, _) in kept.items()}
        self.lengths = Lengths(self.shards[0].description.cache.layers, (info for _, info in kept.values()))
        # The sequences in which a shard may be ahead of `lengths`.
        self.suspects = {COPY_ID}.union(*(held for group in listed for held in group))
        self._starting: dict[int, int] = {}  # the pages that new sequences are about to take
        self.mend()
        for group in groups:  # only now, or a stale sequence could come to have the new tag
            if not group.tag and len(group.shards) > 1:
                group.tag = secrets.randbits(63) + 1
                self.on_live_shards(functools.partial(Shard.retag, tag=group.tag), group.shards)

    @property
    def free_pages(self) -> int:
        return sum(group.free_pages for group in self.groups)

    def on_live_shards(self, call: Callable[[Shard], object], shards: Iterable[Shard]) -> None:
        """A shard that fails keeps its failure, for whoever needs it next."""
        try:
            self.crew.at_once(functools.partial(call, shard) for shard in shards if not shard.failure)
        except AttndError:
            if not any(shard.failure for shard in self.shards):
                raise

    def mend(self) -> None:
        """No step may be in flight."""
        if not self.suspects:
            return
        suspects = set(self.suspects)
        group_of = {shard: group for group in self.groups for shard in group.shards}

        def mend_shard(shard: Shard) -> None:
            shard.end_reservation()
            home = group_of[shard]
            shard.conform({s: self.lengths.by_layer(s) if self.homes.get(s) is home else None for s in suspects})
            shard.probe()

        self.on_live_shards(mend_shard, self.shards)
        for sequence in suspects:
            if sequence not in self.lengths:
                self.homes.pop(sequence, None)
        self.suspects -= suspects

    def loss(self, groups: Iterable[Group]) -> ShardLost | None:
        """The error of the first of the groups that has lost a shard."""
        for group in groups:
            if shard := group.failed_shard:
                sequences = sorted(
                    each for each, home in list(self.homes.items()) if home is group and each in self.lengths
                )
                error = ShardLost(
                    f"{shard.address!r} is lost ({shard.failure}), and sequences {some_of(sequences)} with it"
                )
                error.address, error.sequences, error.__cause__ = shard.address, sequences, shard.failure
                return error
        return None

    def route(self, step: Step, admitting: list[Group]) -> tuple[list[Group], list[Part]]:
        """Gives a home to each new sequence, and divides the step."""
        homes = self._place(step.rows, admitting)
        groups = list(dict.fromkeys(homes))
        if error := self.loss(groups):
            raise error
        self.homes.update((row.sequence, home) for row, home in zip(step.rows, homes, strict=False) if row.tokens)
        if len(groups) == 1:
            return groups, groups[0].split(step)
        owners = np.repeat([groups.index(home) for home in homes], [row.tokens for row in step.rows])
        parts = []
        for i, group in enumerate(groups):
            rows = [index for index, home in enumerate(homes) if home is group]
            parts += group.split(step, rows, np.flatnonzero(owners == i))
        return groups, parts

    def _place(self, rows: list[Row], admitting: list[Group]) -> list[Group]:
        """A step with no rows still goes to one group. Page ids are one daemon's, so tables all go to the first."""
        page_size = self.shards[0].description.cache.page_size
        placed = {row.sequence: self.homes[row.sequence] for row in rows if row.tokens and row.sequence in self.homes}
        live = [group for group in admitting if not group.failed_shard] or admitting[:1]
        if new := [row for row in rows if row.tokens and row.sequence not in placed]:
            pages, slots = self._room_in(live)
            for row in new:
                home = self.groups[0] if row.page_table else max(live, key=lambda each: (slots[each] > 0, pages[each]))
                if placed.setdefault(row.sequence, home) is home:
                    self._starting[row.sequence] = -(-row.tokens // page_size)
                    pages[home] -= self._starting[row.sequence]
                    slots[home] -= 1
        for_padding = next(iter(placed.values()), live[0])
        return [placed[row.sequence] if row.tokens else for_padding for row in rows] or [for_padding]

    def _room_in(self, groups: list[Group]) -> tuple[Counter[Group], Counter[Group]]:
        """Free pages and slots, less those of the new sequences that are in flight."""
        self._starting = {s: taken for s, taken in self._starting.items() if s in self.homes and s not in self.lengths}
        pages: Counter[Group] = Counter()
        slots: Counter[Group] = Counter()
        for group in groups:
            starting = [sequence for sequence in self._starting if self.homes[sequence] is group]
            pages[group] = group.free_pages - sum(self._starting[sequence] for sequence in starting)
            slots[group] = min(shard.free_slots(starting) for shard in group.shards)
        return pages, slots
