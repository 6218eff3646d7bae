"""What a cluster holds and where: the truth that its shards are brought back to when a call reaches only some."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable

import numpy as np

from attnd._calls import Step
from attnd._crew import Crew
from attnd._errors import AttndError, Mismatch, ShardLost
from attnd._group import Group, Part
from attnd._lengths import Lengths
from attnd._shard import Shard
from attnd._types import Row, SequenceInfo

COPY_ID = 0xA77D_C09F_5E9B_31D7  # the sequence that a move writes to, which no caller would pick
_MOST_NAMED = 20


def some_of(sequences: list[int]) -> str:
    more = f" and {len(sequences) - _MOST_NAMED} more" if len(sequences) > _MOST_NAMED else ""
    return f"{sequences[:_MOST_NAMED]}{more}"


class Roster:
    """Its caller holds the cluster's lock, but `lengths` and `suspects` are also changed under `lock` alone."""

    def __init__(self, groups: list[Group], drop_partial: bool) -> None:
        self.groups = groups
        self.shards = [shard for group in groups for shard in group.shards]
        self.lock = threading.RLock()
        self.homes: dict[int, Group] = {}
        self.suspects = {COPY_ID}  # the sequences in which a shard may be ahead of `lengths`
        self.crew = Crew(len(self.shards))
        held = [info for group in groups for info in self._adopt(group, drop_partial)]
        self.lengths = Lengths(self.shards[0].description.cache.layers, held)
        self.mend()

    def live_shards(self) -> list[Shard]:
        return [shard for shard in self.shards if not shard.failure]

    def on_live_shards(self, call: Callable[[Shard], object], shards: Iterable[Shard] | None = None) -> None:
        """A shard that fails keeps its failure, for whoever needs it next."""
        try:
            self.crew.at_once(functools.partial(call, shard) for shard in shards or self.shards if not shard.failure)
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

        self.on_live_shards(mend_shard)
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
            return groups, groups[0].split(step, step.rows)
        owners = np.repeat([groups.index(home) for home in homes], [row.tokens for row in step.rows])
        parts = []
        for i, group in enumerate(groups):
            rows = [row for row, home in zip(step.rows, homes, strict=True) if home is group]
            parts += group.split(step, rows, np.flatnonzero(owners == i))
        return groups, parts

    def _place(self, rows: list[Row], admitting: list[Group]) -> list[Group]:
        """A step with no rows still goes to one group. Page ids are one daemon's, so tables all go to the first."""
        page_size = self.shards[0].description.cache.page_size
        free = {group: group.free_pages for group in admitting if not group.failed_shard}
        placed: dict[int, Group] = {}
        for row in rows:
            if not row.tokens or row.sequence in placed:
                continue
            if (home := self.homes.get(row.sequence)) is None:
                home = self.groups[0] if row.page_table else max(free, key=free.__getitem__, default=admitting[0])
                if home in free:
                    free[home] -= -(-row.tokens // page_size)
            placed[row.sequence] = home
        for_padding = next(iter(placed.values()), None) or next(iter(free), admitting[0])
        return [placed[row.sequence] if row.tokens else for_padding for row in rows] or [for_padding]

    def _adopt(self, group: Group, drop_partial: bool) -> list[SequenceInfo]:
        """Takes over what an earlier client left. Each shard has a prefix of one history, so the shortest is in all."""
        listed = [{info.id: info for info in shard.list_sequences() if info.id != COPY_ID} for shard in group.shards]
        whole, partial = [], []
        for sequence in sorted(set().union(*listed)):
            shares = [held[sequence] for held in listed if sequence in held]
            tables = {None if info.lengths else info.pages for info in shares}
            if len(shares) < len(listed) or len(tables) > 1:
                partial.append(sequence)
            else:
                lengths = [min(each) for each in zip(*(info.lengths for info in shares), strict=True)]
                whole.append(SequenceInfo(sequence, lengths, shares[0].pages))
        if partial and not drop_partial:
            raise Mismatch(
                f"sequences {some_of(partial)} are not whole on all of {[shard.address for shard in group.shards]}: "
                "check the addresses or, if a shard has restarted, release them with drop_partial=True"
            )
        if twice := [info.id for info in whole if info.id in self.homes]:
            raise Mismatch(
                f"sequences {some_of(twice)} are in the groups {self.homes[twice[0]].label!r} and {group.label!r}: "
                "connect to one alone, and release them there"
            )
        self.homes.update((info.id, group) for info in whole)
        self.suspects.update(*listed)
        return whole
