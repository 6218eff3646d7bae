"""A cluster's calls. They all run on one thread of its own, which Ctrl-C does not reach, so none stops halfway."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from attnd._calls import RawContents, RawDescription, RawOutputs, RawSequence, Read, Step, make_description
from attnd._cluster import cutting, prefixes, saving, swapping
from attnd._cluster.migration import Migration
from attnd._cluster.roster import Roster
from attnd._cluster.shard import Shard, on_each, on_live
from attnd._cluster.steps import Flight, Steps
from attnd._cluster.worker import Outcome, Worker
from attnd._errors import AttndError, SequenceExists, StaleHandle
from attnd._tensors import copy_as_array
from attnd._types import KeptPath, Outputs

_T = TypeVar("_T")


class _Work:
    """A step, as its caller waits for it."""

    def __init__(self, flight: Flight, report: Callable[[], object]) -> None:
        self._outcome = flight.outcome
        self._report: Callable[[], object] | None = report

    def wait(self, seconds: float | None, /) -> bool:
        try:
            return self._outcome.wait(seconds)
        except BaseException:
            self.disown()
            raise

    def result(self) -> RawOutputs:
        try:
            return self._outcome.result()
        except BaseException:
            self.disown()
            raise

    def disown(self) -> None:
        """Later steps do not count on this one."""
        report, self._report = self._report, None
        if report:
            report()


class Coordinator:
    """The backend of a `Cluster`."""

    def __init__(self, roster: Roster) -> None:
        self.roster = roster
        self.migration: Migration | None = None
        self._steps = Steps(roster)
        self._worker = Worker()
        self._is_closed = False

    def start(self, call: Callable[[], _T], outcome: Outcome[_T] | None = None) -> Outcome[_T]:
        """Has the call made once all earlier ones are over, steps included."""

        def in_order() -> _T:
            self._check_open()
            self._steps.finish()
            return call()

        return self.queue(in_order, outcome)

    def queue(self, call: Callable[[], _T], outcome: Outcome[_T] | None = None) -> Outcome[_T]:
        return self._worker.start(call, outcome)

    def step(self, step: Step) -> Outputs:
        flight, work = self._prepare(step)
        try:
            self.queue(partial(self._start_step, flight))
            return step.outputs(flight.outcome.result())
        except BaseException:
            work.disown()
            raise

    def submit(self, step: Step) -> _Work:
        flight, work = self._prepare(step)
        self.queue(partial(self._start_step, flight))
        return work

    def read(self, read: Read) -> tuple[Any, Any]:
        return self.start(partial(self._read, read)).result()

    def reserve(self, step: Step | None) -> None:
        self.start(partial(self._steps.reserve, step)).result()

    def fork(self, source: int, targets: list[int], length: int | None) -> None:
        self._start_sequences(partial(self._fork, source, targets, length), targets)

    def adopt(self, sequence: int, keys: bytes) -> int:
        return self._start_sequences(partial(prefixes.adopt, self.roster, sequence, keys), [sequence])

    def publish(self, sequence: int, keys: bytes) -> int:
        return self.start(partial(prefixes.publish, self.roster, sequence, keys)).result()

    def drop_prefixes(self) -> int:
        return self.start(partial(prefixes.drop_prefixes, self.roster)).result()

    def swap_out(self, sequences: list[int]) -> int:
        return self.start(partial(swapping.swap_out, self.roster, sequences)).result()

    def save(self, path: bytes) -> RawContents:
        return self.start(partial(saving.save, self.roster, path)).result()

    def restore(self, path: bytes) -> RawContents:
        return self.start(partial(saving.restore, self.roster, path)).result()

    def keep_paths(self, paths: list[KeptPath]) -> int:
        return self.start(partial(self._keep_paths, paths)).result()

    def truncate(self, layer: int, sequences: list[int], lengths: list[int]) -> int:
        return self.start(partial(self._truncate, layer, dict(zip(sequences, lengths, strict=True)))).result()

    def release(self, sequences: list[int]) -> int:
        return self.start(partial(self._release, sequences)).result()

    def discard(self, sequences: list[int]) -> None:
        with contextlib.suppress(StaleHandle):
            self.start(partial(self._release, sequences))

    def list_sequences(self) -> list[RawSequence]:
        return self.start(self._list_sequences).result()

    def describe(self) -> RawDescription:
        return self.start(self._describe).result()

    def close(self, in_haste: bool) -> None:
        for shard in self.roster.shards if in_haste else ():
            shard.session.hurry()
        self.leave(lambda shard: shard.session.close(in_haste or shard.failure is not None))

    def leave(self, end: Callable[[Shard], None]) -> None:
        """It can be repeated, for the shards that failed. One that was lost before gets only one short attempt."""

        def end_all() -> None:
            self._steps.finish()
            self._is_closed = True
            on_each(self.roster.shards, lambda shard: shard.until_not_busy(partial(end, shard)))

        self.queue(end_all).result()

    def _start_sequences(self, call: Callable[[], _T], sequences: list[int]) -> _T:
        started: Outcome[_T] = Outcome()
        try:
            return self.start(call, started).result()
        except AttndError:
            raise
        except BaseException:  # Ctrl-C
            self.start(lambda: started.is_done and not started.error and self._release(sequences))
            raise

    def _prepare(self, step: Step) -> tuple[Flight, _Work]:
        self._check_open()
        q, k, v = (dense and copy_as_array(dense) for dense in (step.q, step.k, step.v))
        flight = Flight(step._replace(q=q, k=k, v=v), Outcome(), {row.sequence for row in step.rows if row.tokens})
        return flight, _Work(flight, partial(self.queue, partial(self._steps.report, flight)))

    def _check_open(self) -> None:
        if self._is_closed:
            raise StaleHandle("the cache is closed")

    # The rest runs on the cluster's thread.

    def _start_step(self, flight: Flight) -> None:
        if self.migration:
            self.migration.note_step(flight.step)
        self._steps.start(flight, self._check_open)
        self._worker.start(partial(self._steps.finish, flight))  # once the steps that are queued already have started

    def _read(self, read: Read) -> tuple[Any, Any]:
        home = self.roster.home_of(read.sequence)
        with self.roster.needing([home]), swapping.bringing_back(self.roster, [read.sequence]):
            readers = home.shards if read.sequence in self.roster.swapped else home.readers_of(read.layer)
            replies = on_each(readers, lambda shard: shard.call(shard.session.read, read))
        return home.join_read(read, replies[: len(home.readers_of(read.layer))])

    def _fork(self, source: int, targets: list[int], length: int | None) -> None:
        home = self.roster.home_of(source)
        if taken := [target for target in targets if self.roster.find(target)]:
            raise SequenceExists(f"target {taken[0]} is already a sequence")
        with self.roster.needing([home]), swapping.bringing_back(self.roster, [source]):
            listed = home.shards[0].call(home.shards[0].session.sequences, [source])
            try:
                on_each(home.shards, lambda shard: shard.call(shard.session.fork, source, targets, length))
            except AttndError:
                on_live(home.shards, lambda shard: shard.release(targets))
                raise
        home.sequences.update(targets)
        held = min((tokens for each in listed for tokens in each.lengths), default=0)
        self.roster.note_shared([source], held)
        self.roster.note_shared(targets, held if length is None else length)

    def _truncate(self, layer: int, lengths: dict[int, int]) -> int:
        if self.migration and self.migration.sequence in lengths:
            self.migration.note_cut(layer, lengths[self.migration.sequence])
        return cutting.truncate(self.roster, layer, lengths)

    def _keep_paths(self, paths: list[KeptPath]) -> int:
        for path in paths:
            if self.migration and self.migration.sequence == path.sequence:
                for layer in range(len(self.roster.layers)):
                    self.migration.note_cut(layer, path.position)
        return cutting.keep_paths(self.roster, paths)

    def _release(self, sequences: list[int]) -> int:
        if self.migration and self.migration.sequence in sequences:
            self.migration.is_released = True
        homes = [group for group in self.roster.groups if not group.sequences.isdisjoint(sequences)]
        on_live((shard for home in homes for shard in home.shards), lambda shard: shard.release(sequences))
        self.roster.forget(sequences)
        self._steps.forget(set(sequences))
        return self.roster.free_pages

    def _list_sequences(self) -> list[RawSequence]:
        homes = [group for group in self.roster.groups if group.sequences]
        with self.roster.needing(homes):
            shards = (shard for home in homes for shard in home.shards)
            listed = on_each(shards, lambda shard: shard.call(shard.session.list_sequences))
        joined: dict[int, RawSequence] = {}
        for sequence, lengths, pages, firsts, swapped in itertools.chain(*listed):
            if other := joined.get(sequence):
                pages, firsts, swapped = max(pages, other[2]), list(map(max, firsts, other[3])), swapped or other[4]
            joined[sequence] = sequence, lengths, pages, firsts, swapped
        return sorted(joined.values())

    def _describe(self) -> RawDescription:
        def refresh(shard: Shard) -> None:
            shard.release([])  # which a shard that has given the name to another refuses
            shard.description = make_description(shard.call(shard.session.describe))

        groups = self.roster.groups
        on_live(self.roster.shards, refresh)
        if all(group.failed_shard for group in groups) and (loss := self.roster.loss(groups)):
            raise loss
        return dataclasses.astuple(self.roster.describe())
