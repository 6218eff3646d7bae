"""Several daemons as one cache."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from attnd._cache import Cache, Pending
from attnd._calls import Read, Step, whole
from attnd._errors import AttndError, Malformed, NoSequence, SequenceExists
from attnd._fan_out import Answered, FanOut
from attnd._group import Group, Part, check_divisible, describe, join
from attnd._leases import keep_leases
from attnd._lengths import place_rows
from attnd._migration import Migration
from attnd._roster import COPY_ID, Roster
from attnd._shard import Shard
from attnd._types import Description, Outputs, SequenceInfo

# Of a move over the layers while steps go on. A sequence that outruns them all is paused for the rest.
_MOST_PASSES = 4


def _check_not_reserved(sequences: Iterable[int]) -> None:
    if COPY_ID in sequences:
        raise Malformed(f"a sequence is {COPY_ID}, but a cluster keeps that id for its moves")


class Cluster(Cache):
    """Groups of daemons. A sequence lives in one group, whose shards divide its K/V heads. `connect` makes one."""

    resumed: bool
    """Whether every daemon knew the name already."""

    def __init__(self, groups: list[Group], lease: int, drop_partial: bool) -> None:
        self._roster = Roster(groups, drop_partial)
        super().__init__(describe(groups).cache, self._roster.lengths, takes_cuda=False)
        self.resumed = all(shard.resumed for shard in self._roster.shards)
        self._crew = self._roster.crew
        self._groups = {group.label: group for group in groups}
        self._admitting = groups
        self._fans = FanOut(self._roster, self._mend_if_idle)
        self._forked = set(self._lengths)  # the sequences whose next append may copy a shared page
        self._one_move = threading.Lock()
        self._migration: Migration | None = None
        self._called_at = time.monotonic()
        keep_leases(self._roster.shards, lease, self._last_active)

    def group_of(self, sequence: int) -> str:
        """Returns the label of the group that has the sequence."""
        with self._settled():
            return self._home_of(whole("sequence", sequence, 64)).label

    def admit_to(self, groups: Iterable[str]) -> None:
        """Has each new sequence start in whichever of these groups has the most free pages. At first, that is all."""
        admitting = [
            self._group(label)
            for label in (groups if isinstance(groups, Iterable) and not isinstance(groups, str) else [groups])
        ]
        if not admitting:
            raise Malformed("groups is empty, but new sequences need somewhere to go")
        self._admitting = admitting

    def move(self, sequence: int, to: str, *, chunk_bytes: int = 4 << 20) -> None:
        """Moves a sequence to that group, while other threads go on using it. If this fails, it stays where it was."""
        sequence, target = whole("sequence", sequence, 64), self._group(to)
        if not (chunk_bytes := whole("chunk_bytes", chunk_bytes, 64)):
            raise Malformed("chunk_bytes is 0, but must be positive")
        with self._one_move:
            try:
                if migration := self._start_move(sequence, target, chunk_bytes):
                    with self._losing([migration.source, target]):
                        for _ in range(_MOST_PASSES):
                            migration.catch_up()
                            self._fans.collect()
                            if migration.tokens_behind() <= migration.chunk_tokens:
                                break
                        self._switch(migration)
            finally:
                with self._lock:
                    self._migration = None
                    self._roster.suspects.add(COPY_ID)
                    if not self._closed:
                        self._settle()

    def detach(self, lease: int | None = None) -> None:
        """Finishes the submitted steps and disconnects, leaving the sequences for the next client of this name.

        That client has `lease` seconds to come, or by default as many as `connect` was given.
        """
        lease = None if lease is None else whole("lease", lease)
        with self._lock:
            if not self._closed:
                self._begin()
                self._settle()
                for group in self._roster.groups if lease is not None else ():
                    self._roster.on_live_shards(partial(Shard.retag, tag=group.tag, lease=lease), group.shards)
                self._closed = True
                for shard in self._roster.shards:
                    shard.leave()
                self._crew.close()

    def _begin(self) -> None:
        self._called_at = time.monotonic()
        super()._begin()

    def _last_active(self) -> float | None:
        if self._lock.locked() or self._one_move.locked() or self._fans.is_waiting():
            self._called_at = time.monotonic()
        return None if self._closed else self._called_at

    @contextlib.contextmanager
    def _settled(self) -> Iterator[None]:
        with self._lock:
            self._begin()
            self._settle()
            yield

    def _settle(self) -> None:
        self._fans.drain()
        self._roster.mend()

    def _mend_if_idle(self) -> None:
        """Otherwise the next call does it, so that a refusal does not wait for other steps."""
        if not self._lock.locked():
            with self._lock:
                if not self._closed and self._fans.is_idle():
                    self._roster.mend()

    @contextlib.contextmanager
    def _losing(self, groups: list[Group]) -> Iterator[None]:
        """Raises `ShardLost` for a group that has lost a shard before the block, or loses one in it."""
        if loss := self._roster.loss(groups):
            raise loss
        try:
            yield
        except AttndError:
            if loss := self._roster.loss(groups):
                raise loss from loss.__cause__
            raise

    @contextlib.contextmanager
    def _changing(self, sequences: Iterable[int]) -> Iterator[None]:
        """Unless the block ends well, the shards are brought back to the roster in these sequences."""
        self._settle()
        self._roster.suspects.update(sequences)
        try:
            yield
        except AttndError:
            self._roster.mend()
            raise
        self._roster.suspects.clear()

    def _group(self, label: str) -> Group:
        if not isinstance(label, str) or label not in self._groups:
            raise Malformed(f"there is no group {label!r}, only {list(self._groups)}")
        return self._groups[label]

    def _home_of(self, sequence: int) -> Group:
        if sequence not in self._lengths:
            raise NoSequence(f"sequence is {sequence}, but this name has no such sequence")
        return self._roster.homes[sequence]

    # Steps

    def _submit(self, step: Step, may_block: bool) -> Pending:
        _check_not_reserved(row.sequence for row in step.rows)
        self._fans.collect()
        if self._roster.suspects:
            self._settle()
        with self._roster.lock:
            place_rows(step, self._fans.ledger.length)
            can_undo = self._can_undo(step)
        check_divisible(step, self._shape.kv_heads)
        if not can_undo:
            return Answered(self._run_reserved(step))
        if step.k:  # at a sequence's end a rewind drops nothing, unless a step before it fails on some shards
            step.rows[:] = [row._replace(rewind=False) if row.rewind and row.tokens else row for row in step.rows]
        return self._fans.add(step, *self._roster.route(step, self._admitting), may_block)

    def _can_undo(self, step: Step) -> bool:
        """Whether a truncation would leave the shards just as they were."""
        for sequence, position, tokens, _, table, _ in step.rows:
            length = self._fans.ledger.length(sequence, step.layer)
            if tokens and (table or length is None or (step.k and (position != length or sequence in self._forked))):
                return False
        return True

    def _run_reserved(self, step: Step) -> Outputs:
        sequences = [row.sequence for row in step.rows if row.tokens]
        try:
            with self._changing(sequences):
                groups, parts = self._roster.route(step, self._admitting)
                with self._losing(groups):
                    self._crew.at_once(part.reserve for part in parts)
                    self._rewind(step, parts)
                    replies = self._crew.at_once(partial(part.shard.run_reserved, part.step) for part in parts)
                with self._roster.lock:
                    self._lengths.record(step)
        finally:
            with self._roster.lock:
                self._fans.ledger.retract(step, ())
        self._forked.difference_update(sequences if step.k else ())
        return join(step, parts, replies, self._roster.free_pages)

    def _rewind(self, step: Step, parts: list[Part]) -> None:
        """All shards drop the old tokens before any takes a new one, so no two ever differ at one position."""
        with self._roster.lock:
            rewinds = {row.sequence: row.position or 0 for row in step.rows if row.rewind}
            cuts = {each: at for each, at in rewinds.items() if at < (self._lengths.of(each, step.layer) or 0)}
            if self._migration and self._migration.sequence in cuts:
                self._migration.rewind(step.layer, cuts[self._migration.sequence])
            self._lengths.truncate(step.layer, cuts)
        own = {
            part.shard: {
                row.sequence: cuts[row.sequence] for row in part.step.rows if row.rewind and row.sequence in cuts
            }
            for part in parts
        }
        self._crew.at_once(partial(shard.truncate, step.layer, lengths) for shard, lengths in own.items() if lengths)

    # Moves

    def _start_move(self, sequence: int, target: Group, chunk_bytes: int) -> Migration | None:
        with self._settled():
            if self._home_of(sequence) is target:
                return None
            if self._lengths.of(sequence, 0) is None:
                raise Malformed(f"sequence {sequence} is in the scheduler's pages, which cannot be moved")
            self._migration = Migration(self._roster, sequence, target, chunk_bytes, self._settled)
            return self._migration

    def _switch(self, migration: Migration) -> None:
        with self._settled():
            self._roster.suspects.add(migration.sequence)  # mending releases it wherever is not its home
            migration.publish()
            self._roster.homes[migration.sequence] = migration.target
            self._roster.suspects.add(COPY_ID)
            self._roster.mend()

    # The other calls

    def _fork(self, source: int, targets: list[int], length: int | None, unused: list[int]) -> None:
        home = self._home_of(source)
        _check_not_reserved(targets)
        if taken := set(targets) - set(unused):
            raise SequenceExists(f"target {min(taken)} is already a sequence")
        with self._changing(targets), self._losing([home]):
            self._crew.at_once(partial(shard.fork, source, targets, length) for shard in home.shards)
            self._roster.homes.update(dict.fromkeys(targets, home))
            self._forked.update(targets, [source])
            with self._roster.lock:
                self._fans.ledger.fork(source, targets)

    def _release(self, sequences: list[int]) -> int:
        self._settle()
        sequences = [each for each in sequences if each != COPY_ID]
        if self._migration and self._migration.sequence in sequences:
            self._migration.is_released = True
        homes = {self._roster.homes[each] for each in sequences if each in self._roster.homes}
        self._roster.on_live_shards(lambda shard: shard.drop(sequences), [s for home in homes for s in home.shards])
        with self._roster.lock:
            self._fans.ledger.release(sequences)
            self._lengths.release(sequences)
        for sequence in sequences:
            self._roster.homes.pop(sequence, None)
        self._forked.difference_update(sequences)
        return self._roster.free_pages

    def _read(self, read: Read) -> tuple[Any, Any]:
        self._settle()
        home = self._home_of(read.sequence)
        with self._losing([home]):
            return home.join_read(read, self._crew.at_once(partial(shard.read_bytes, read) for shard in home.shards))

    def _list_sequences(self) -> list[SequenceInfo]:
        self._settle()
        homes = list(dict.fromkeys(self._roster.homes.values()))
        with self._losing(homes):
            listed = self._crew.at_once(shard.list_sequences for group in homes for shard in group.shards)
        infos = {info.id: info for each in listed for info in each if info.id in self._lengths}
        return [infos[sequence] for sequence in sorted(infos)]

    def _describe(self) -> Description:
        self._settle()
        self._roster.on_live_shards(Shard.refresh, self._roster.shards)
        if all(group.failed_shard for group in self._roster.groups) and (
            loss := self._roster.loss(self._roster.groups)
        ):
            raise loss
        return describe(self._roster.groups)

    def _close(self, in_haste: bool) -> None:
        try:
            if not in_haste:
                self._fans.drain()
            self._crew.at_once(partial(shard.end, in_haste) for shard in self._roster.shards)
        finally:
            self._crew.close()
