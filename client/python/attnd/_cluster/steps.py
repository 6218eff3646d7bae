"""A step runs on all of its shards or on none.

An append at the sequences' ends goes to all at once, and is cut off again where it was accepted if any refuses it. A
step that cannot be undone so is reserved on all first: one that may copy a page, free one, or bring one back.
"""

from __future__ import annotations

import contextlib
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from attnd import _native
from attnd._calls import RawOutputs, Step
from attnd._cluster.group import Group, Part, check_divisible, join
from attnd._cluster.roster import Roster
from attnd._cluster.shard import Shard, at_once, on_live
from attnd._cluster.swapping import bringing_back
from attnd._cluster.worker import Outcome
from attnd._errors import AttndError, BadPosition, NoPages, NoSlots

_MOST_IN_FLIGHT = 32


def _raise(error: Exception) -> RawOutputs:
    raise error


@dataclass
class Flight:
    step: Step
    outcome: Outcome[RawOutputs]
    sequences: set[int]
    groups: list[Group] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)
    new: dict[int, Group] = field(default_factory=dict)
    is_reserved: bool = False
    answers: list[_native.Pending | AttndError] = field(default_factory=list)


class Steps:
    """Steps are in flight together only if neither builds on the other, so each can be undone by itself."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._flights: deque[Flight] = deque()
        self._failed: set[tuple[int, int]] = set()  # sequences and layers whose failed append the caller counts on
        self._reserved: list[Shard] = []

    def start(self, flight: Flight, check_open: Callable[[], None]) -> None:
        try:
            check_open()
            self._send(flight)
        except Exception as error:
            self._end(flight, partial(_raise, error))

    def finish(self, last: Flight | None = None) -> None:
        """Waits for the steps up to that one, or for all."""
        while self._flights and not (last and last.outcome.is_done):
            flight = self._flights.popleft()
            self._end(flight, partial(self._judge, flight))

    def report(self, flight: Flight) -> None:
        """The caller no longer counts on the step."""
        self.finish(flight)
        if flight.outcome.error:
            self._failed.difference_update((sequence, flight.step.layer) for sequence in flight.sequences)

    def forget(self, sequences: set[int]) -> None:
        self._failed = {each for each in self._failed if each[0] not in sequences}

    def reserve(self, step: Step | None) -> None:
        if step is None:
            return self._end_reservation()
        check_divisible(step, self._roster.groups[0].layers)
        groups, parts, new = self._roster.route(step, Counter())
        with bringing_back(self._roster, (row.sequence for row in step.rows if row.tokens)):
            self._reserve(groups, parts)
        self._roster.reserved_in = new

    def _end(self, flight: Flight, judge: Callable[[], RawOutputs]) -> None:
        flight.outcome.settle(judge)
        flight.step, flight.parts, flight.answers = flight.step.outline(), [], []  # its caller may keep it for long
        if flight.outcome.error and flight.step.k:
            self._failed.update((sequence, flight.step.layer) for sequence in flight.sequences)

    def _send(self, flight: Flight) -> None:
        step, roster = flight.step, self._roster
        check_divisible(step, roster.groups[0].layers)
        while len(self._flights) >= _MOST_IN_FLIGHT or any(self._builds_on(flight, each) for each in self._flights):
            self.finish(self._flights[0])
        for i, row in enumerate(step.rows if self._failed else ()):
            if row.position is None and row.tokens and (row.sequence, step.layer) in self._failed:
                raise BadPosition(
                    f"rows[{i}] has no position, but an earlier step on sequence {row.sequence} has failed"
                )

        flight.groups, flight.parts, new = roster.route(step, self._promised_pages())
        if loss := roster.loss(flight.groups):
            raise loss
        if len(flight.parts) > 1 and not self._can_undo(step, new):
            self.finish()
            with bringing_back(roster, flight.sequences):
                self._reserve(flight.groups, flight.parts)
            flight.is_reserved = True
            self._rewind(flight, new)
        for part in flight.parts:
            try:
                flight.answers.append(part.shard.call(part.shard.session.submit, part.step))
            except AttndError as error:
                flight.answers.append(error)
        flight.new = new
        for sequence, home in new.items():
            home.sequences.add(sequence)
        roster.in_scheduler_pages.update(row.sequence for row in step.rows if row.page_table and row.sequence in new)
        self._flights.append(flight)

    @staticmethod
    def _builds_on(flight: Flight, earlier: Flight) -> bool:
        return not flight.sequences.isdisjoint(
            earlier.sequences if flight.step.layer == earlier.step.layer else earlier.new
        )

    def _promised_pages(self) -> Counter[Group]:
        promised: Counter[Group] = Counter()
        for flight in self._flights:
            for row in flight.step.rows if flight.new else ():
                if home := flight.new.get(row.sequence):
                    promised[home] += self._roster.pages_for(row)
        return promised

    def _can_undo(self, step: Step, new: dict[int, Group]) -> bool:
        """Whether a truncation would leave the shards just as they were."""
        roster, layer = self._roster, self._roster.layers[step.layer]
        frees_pages = layer.window or layer.chunk
        return not any(
            row.page_table
            or row.rewind
            or row.sequence in roster.swapped
            or (step.k and (row.sequence in roster.forked or row.sequence in roster.in_scheduler_pages))
            or (step.k and frees_pages and row.sequence not in new)
            for row in step.rows
        )

    def _reserve(self, groups: list[Group], parts: list[Part]) -> None:
        self._end_reservation(keep=[part.shard for part in parts])
        self._reserved = [part.shard for part in parts]
        try:
            with self._roster.needing(groups):
                at_once((part.shard, part.reserve) for part in parts)
        except AttndError as error:
            self._end_reservation()
            self._recount(parts, error)
            raise

    def _end_reservation(self, keep: list[Shard] | None = None) -> None:
        """The shards to `keep` have ended theirs, or are about to."""
        if self._reserved:
            on_live(set(self._reserved).difference(keep or ()), Shard.end_reservation)
        self._reserved, self._roster.reserved_in = [], {}

    def _rewind(self, flight: Flight, new: dict[int, Group]) -> None:
        """All shards drop the old tokens before any takes a new one, so no two ever differ at one position."""

        def cuts(part: Part) -> dict[int, int]:
            rows = (row for row in part.step.rows if row.rewind and row.sequence not in new)
            return {row.sequence: row.position for row in rows if row.position is not None}

        try:
            with self._roster.needing(flight.groups):
                layer = flight.step.layer
                at_once(
                    (part.shard, partial(part.shard.truncate, layer, own))
                    for part in flight.parts
                    if (own := cuts(part))
                )
        except AttndError:
            self._end_reservation()
            raise

    def _judge(self, flight: Flight) -> RawOutputs:
        replies, accepted, errors = [], [], []
        for part, answer in zip(flight.parts, flight.answers, strict=True):
            try:
                replies.append(self._reply(flight, part, answer))
                accepted.append(part)
            except AttndError as error:
                errors.append(part.explain(error))
        if errors:
            self._undo(flight, accepted, errors[0])
            raise self._roster.loss(flight.groups) or errors[0]
        self._end_reservation(keep=[part.shard for part in accepted])
        self._roster.swapped -= flight.sequences
        if flight.step.k:
            for row in flight.step.rows:
                if row.rewind and row.tokens and row.position is not None:
                    self._roster.note_cut(row.sequence, row.position)
            self._roster.forked -= flight.sequences
        return join(flight.step, flight.parts, replies, self._roster.free_pages)

    @staticmethod
    def _reply(flight: Flight, part: Part, answer: _native.Pending | AttndError) -> RawOutputs:
        if isinstance(answer, AttndError):
            raise answer
        reply = None
        with contextlib.suppress(*[NoSlots] if flight.is_reserved else []):  # the daemon is only too busy
            reply = part.shard.call(answer.result)
        reply = reply or part.shard.insist(part.shard.session.step, part.step)
        part.shard.free_pages = reply[-1]
        return reply

    def _undo(self, flight: Flight, accepted: list[Part], error: AttndError) -> None:
        layer, parts = flight.step.layer, {part.shard: part for part in accepted}

        def undo(shard: Shard) -> None:
            added = {row.sequence: row.tokens for row in parts[shard].step.rows if row.tokens}
            if old := [sequence for sequence in added if sequence not in flight.new and flight.step.k]:
                listed = shard.insist(shard.session.sequences, old)
                shard.truncate(
                    layer, {each.id: each.lengths[layer] - added[each.id] for each in listed if each.lengths}
                )
            if new := [sequence for sequence in added if sequence in flight.new]:
                shard.release(new)

        on_live(parts, undo)
        self._roster.forget(flight.new)
        if flight.is_reserved:
            self._end_reservation()
        self._recount(flight.parts, error)

    @staticmethod
    def _recount(parts: list[Part], error: AttndError) -> None:
        if isinstance(error, NoPages):  # so that a new sequence goes elsewhere the next time
            on_live((part.shard for part in parts), lambda shard: shard.release([]))
