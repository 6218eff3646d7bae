"""A sequence's move to another group. The C++ client makes the copy."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from attnd import _native
from attnd._calls import Step
from attnd._cluster.group import Group
from attnd._cluster.roster import Roster
from attnd._cluster.shard import FATAL, on_each, on_live
from attnd._cluster.swapping import put_back
from attnd._errors import AttndError, Malformed, NoSequence


class Migration:
    """The mover's thread calls `catch_up`, while steps go on. The rest is for the cluster's thread."""

    def __init__(self, roster: Roster, sequence: int, target: Group, chunk_bytes: int) -> None:
        self.sequence, self.source, self.target = sequence, roster.home_of(sequence), target
        self.is_released = False
        self._roster = roster
        self._chunk_bytes = chunk_bytes
        self._sources = [shard.session for shard in self.source.shards]
        self._copy: _native.Copy | None = None
        self._rewinds: dict[int, int] = {}  # by layer: the lowest position since the last `look`
        if sequence in roster.in_scheduler_pages:
            raise Malformed(f"sequence {sequence} is in the scheduler's pages, which cannot be moved")

    def note_step(self, step: Step) -> None:
        for row in step.rows:
            if row.sequence == self.sequence and row.rewind and row.position is not None:
                self.note_cut(step.layer, row.position)

    def note_cut(self, layer: int, position: int) -> None:
        self._rewinds[layer] = min(self._rewinds.get(layer, position), position)

    def look(self) -> _native.Sequence:
        """Returns the sequence as it is, with no step in flight, and has the copy drop what it has lost."""
        if self.is_released:
            raise NoSequence(f"sequence {self.sequence} was released while it was being moved")
        first = self.source.shards[0]
        with self._roster.needing([self.source, self.target]):
            (listed,) = first.call(first.session.sequences, [self.sequence])
        for layer, position in self._rewinds.items():
            if self._copy and layer < len(listed.lengths):
                self._copy.rewind(self.sequence, layer, position)
        self._rewinds.clear()
        return listed

    def catch_up(self, listed: _native.Sequence, in_use: bool) -> bool:
        """Returns whether the copy was only a chunk behind."""
        with self._blaming():
            if self._copy is None:
                targets = [shard.session for shard in self.target.shards]
                self._copy = _native.start_copy(targets, self.target.shards[0].name, self._chunk_bytes)
            return self._copy.catch_up(self._sources, listed, in_use) <= self._copy.chunk_tokens(self._sources[0])

    def switch(self) -> None:
        """If the client dies in here, the sequence is whole in one group or both, and `connect` keeps one."""
        listed, sequences = self.look(), [self.sequence]
        self.catch_up(listed, in_use=False)
        copy, targets = self._copy, self.target.shards
        assert copy
        try:
            with self._roster.needing([self.target]):
                on_each(targets, lambda shard: shard.call(copy.publish, targets.index(shard), shard.session, listed))
        except AttndError:
            on_live(targets, lambda shard: shard.release(sequences))
            raise
        self.source.sequences.remove(self.sequence)
        self._roster.note_unshared(self.sequence)
        self.target.sequences.add(self.sequence)
        on_live(self.source.shards, lambda shard: shard.release(sequences))

    def end(self) -> None:
        if self._copy:
            self._copy.close()
            on_live(self.target.shards, lambda shard: shard.release([]))
        put_back(self._roster, [self.sequence])  # reading it has brought it back

    @contextlib.contextmanager
    def _blaming(self) -> Iterator[None]:
        """The copy has connections of its own, but a daemon that is lost to it is lost to the cluster."""
        with self._roster.needing([self.source, self.target]):
            try:
                yield
            except FATAL as error:
                for shard in self.source.shards + self.target.shards:
                    if shard.address == error.address:
                        shard.failure = shard.failure or error
                raise
