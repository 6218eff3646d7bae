"""Which group has each of a cluster's sequences, and where a new one starts. The daemons know the rest."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator

import numpy as np

from attnd import _native
from attnd._calls import Step
from attnd._cluster.group import Group, Part
from attnd._cluster.layout import describe
from attnd._cluster.shard import Shard
from attnd._errors import AttndError, Malformed, NoSequence, ShardLost, some_of
from attnd._types import Description, Row


class Roster:
    def __init__(self, groups: list[Group]) -> None:
        self.groups = groups
        self.shards = [shard for group in groups for shard in group.shards]
        self.layers = [layer.shape for layer in groups[0].layers]
        self.page_size = self.shards[0].description.cache.page_size
        self.admitting = groups
        self.in_scheduler_pages: set[int] = set()
        self.forked: set[int] = set()  # those whose next append may copy a shared page
        self.shared: dict[int, int] = {}  # how many of their first tokens are in pages that others may hold
        self.swapped: set[int] = set()  # on any of their shards
        self.reserved_in: dict[int, Group] = {}  # new sequences that have a reservation

    @property
    def free_pages(self) -> int:
        return sum(group.free_pages for group in self.groups)

    def describe(self) -> Description:
        return describe([group.describe() for group in self.groups])

    def live_admitting(self) -> list[Group]:
        """If all are lost, one of them, whose loss the call then raises."""
        return [group for group in self.admitting if not group.failed_shard] or self.admitting[:1]

    def group(self, label: str) -> Group:
        for group in self.groups:
            if group.label == label:
                return group
        raise Malformed(f"there is no group {label!r}, only {[group.label for group in self.groups]}")

    def find(self, sequence: int) -> Group | None:
        return next((group for group in self.groups if sequence in group.sequences), None)

    def home_of(self, sequence: int) -> Group:
        if home := self.find(sequence):
            return home
        raise NoSequence(f"sequence is {sequence}, but this name has no such sequence")

    def homes_of(self, sequences: Iterable[int]) -> list[Group]:
        """For the calls that have no meaning in the scheduler's pages."""
        wanted = list(sequences)
        if tabled := self.in_scheduler_pages.intersection(wanted):
            raise Malformed(f"sequence {min(tabled)} is in the scheduler's pages, where it has no length")
        return list(dict.fromkeys(map(self.home_of, wanted)))

    def by_shard(self, sequences: Collection[int]) -> dict[Shard, list[int]]:
        """Those of them that each shard has, if it has any."""
        own = {home: [each for each in sequences if each in home.sequences] for home in self.homes_of(sequences)}
        return {shard: own[home] for home in own for shard in home.shards}

    def take_over(self, home: Group, shares: Iterable[_native.Sequence]) -> None:
        """Of sequences that this client did not start."""
        for share in shares:
            home.sequences.add(share.id)
            self.note_shared([share.id], min(share.lengths, default=0))
            if not share.lengths:
                self.in_scheduler_pages.add(share.id)
            if share.swapped:
                self.swapped.add(share.id)

    def note_shared(self, sequences: Iterable[int], tokens: int) -> None:
        for sequence in sequences:
            self.forked.add(sequence)
            self.shared[sequence] = max(self.shared.get(sequence, 0), tokens)

    def note_cut(self, sequence: int, length: int) -> None:
        """In any layer, since appending the lost tokens again copies their pages in all."""
        if length < self.shared.get(sequence, 0):
            self.forked.add(sequence)
            self.shared[sequence] = length

    def note_unshared(self, sequence: int) -> None:
        self.forked.discard(sequence)
        self.shared.pop(sequence, None)

    def forget(self, sequences: Collection[int]) -> None:
        for sequence in sequences:
            self.note_unshared(sequence)
        for known in (self.in_scheduler_pages, self.swapped, *(group.sequences for group in self.groups)):
            known.difference_update(sequences)

    def loss(self, groups: Iterable[Group]) -> ShardLost | None:
        """The error of the first of the groups that has lost a shard."""
        for group in groups:
            if shard := group.failed_shard:
                sequences = sorted(group.sequences)
                error = ShardLost(
                    f"{shard.address!r} is lost ({shard.failure}), and sequences {some_of(sequences)} with it"
                )
                error.address, error.sequences, error.__cause__ = shard.address, sequences, shard.failure
                return error
        return None

    @contextlib.contextmanager
    def needing(self, groups: list[Group]) -> Iterator[None]:
        """Raises `ShardLost` for a group that has lost a shard before the block, or loses one in it."""
        if loss := self.loss(groups):
            raise loss
        try:
            yield
        except AttndError:
            if loss := self.loss(groups):
                raise loss from loss.__cause__
            raise

    def route(self, step: Step, promised: Counter[Group]) -> tuple[list[Group], list[Part], dict[int, Group]]:
        """The step's groups and parts, and a home for each new sequence. Steps in flight take the `promised` pages."""
        known = {row.sequence: home for row in step.rows if row.tokens and (home := self.find(row.sequence))}
        live = self.live_admitting()
        new = self._place([row for row in step.rows if row.tokens and row.sequence not in known], live, promised)
        placed = known | new
        for_padding = next(iter(placed.values()), live[0])  # a step with no rows still goes to one group
        homes = [placed[row.sequence] if row.tokens else for_padding for row in step.rows]
        groups = list(dict.fromkeys(homes)) or [for_padding]
        if len(groups) == 1:
            return groups, groups[0].split(step), new
        owners = np.repeat([groups.index(home) for home in homes], [row.tokens for row in step.rows])
        parts = []
        for i, group in enumerate(groups):
            rows = [index for index, home in enumerate(homes) if home is group]
            parts += group.split(step, rows, np.flatnonzero(owners == i))
        return groups, parts, new

    def pages_for(self, row: Row) -> int:
        return -(-row.tokens // self.page_size)

    def _place(self, rows: list[Row], live: list[Group], promised: Counter[Group]) -> dict[int, Group]:
        """Page ids are one daemon's, so tables all go to the first group."""
        pages: Counter[Group] = Counter()
        slots: Counter[Group] = Counter()
        for group in live if rows else ():
            pages[group] = group.free_pages - promised[group]
            slots[group] = min(shard.description.limits.sequences for shard in group.shards) - len(group.sequences)
        placed = {}
        for row in rows:
            roomiest = self.groups[0] if row.page_table else max(live, key=lambda each: (slots[each] > 0, pages[each]))
            home = placed[row.sequence] = self.reserved_in.get(row.sequence, roomiest)
            pages[home] -= self.pages_for(row)
            slots[home] -= 1
        return placed
