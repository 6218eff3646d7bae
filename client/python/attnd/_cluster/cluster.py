"""What a cluster has beyond a `Cache`."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from functools import partial

from attnd._cache import Cache
from attnd._calls import whole
from attnd._cluster.coordinator import Coordinator
from attnd._cluster.group import Group
from attnd._cluster.migration import Migration
from attnd._cluster.roster import Roster
from attnd._errors import Malformed

# Of a move over the layers while steps go on. A sequence that outruns them all is paused for the rest.
_MOST_PASSES = 4


class Cluster(Cache):
    """Groups of daemons. A sequence lives in one group, whose shards divide its K/V heads. `connect` makes one."""

    resumed: bool
    """Whether every daemon knew the name already."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._coordinator = Coordinator(roster)
        self._one_move = threading.Lock()
        self.resumed = all(shard.session.resumed for shard in roster.shards)
        super().__init__(self._coordinator, roster.describe())

    def group_of(self, sequence: int) -> str:
        """Returns the label of the group that has the sequence."""
        return self._coordinator.start(partial(self._roster.home_of, whole("sequence", sequence, 64))).result().label

    def admit_to(self, groups: Iterable[str]) -> None:
        """Has each new sequence start in whichever of these groups has the most free pages. At first, that is all."""
        labels = groups if isinstance(groups, Iterable) and not isinstance(groups, str) else [groups]
        if not (admitting := [self._roster.group(label) for label in labels]):
            raise Malformed("groups is empty, but new sequences need somewhere to go")
        self._coordinator.queue(partial(setattr, self._roster, "admitting", admitting))

    def move(self, sequence: int, to: str, *, chunk_bytes: int = 4 << 20) -> None:
        """Moves a sequence to that group, while other threads go on using it. If this fails, it stays where it was."""
        sequence, target = whole("sequence", sequence, 64), self._roster.group(to)
        if not (chunk_bytes := whole("chunk_bytes", chunk_bytes, 64)):
            raise Malformed("chunk_bytes is 0, but must be positive")
        in_order = self._coordinator.start
        if self.group_of(sequence) == to:
            return
        with self._one_move:
            try:
                if migration := in_order(partial(self._begin_move, sequence, target, chunk_bytes)).result():
                    for _ in range(_MOST_PASSES):
                        if migration.catch_up(in_order(migration.look).result(), in_use=True):
                            break
                    in_order(migration.switch).result()
            finally:
                self._coordinator.queue(self._end_move).result()

    def detach(self, lease: int | None = None) -> None:
        """Finishes the submitted steps and disconnects, leaving the sequences for the next client of this name.

        That client has `lease` seconds to come, or as many as `connect` was given, or else as long as it likes.
        """
        lease = None if lease is None else whole("lease", lease)
        self._coordinator.leave(lambda shard: shard.session.detach(lease, shard.failure is not None))

    def _begin_move(self, sequence: int, target: Group, chunk_bytes: int) -> Migration | None:
        self._end_move()  # Ctrl-C may have kept an earlier one from ending
        if self._roster.home_of(sequence) is not target:
            self._coordinator.migration = Migration(self._roster, sequence, target, chunk_bytes)
        return self._coordinator.migration

    def _end_move(self) -> None:
        migration, self._coordinator.migration = self._coordinator.migration, None
        if migration:
            migration.end()
