"""Appends that go to all shards at once, with no question asked first. One that some refuse is undone on the rest."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Callable, Generator
from typing import Any

from attnd._cache import Pending
from attnd._calls import Step
from attnd._errors import AttndError, BadPosition
from attnd._group import Group, Part, join
from attnd._ledger import Ledger
from attnd._roster import Roster
from attnd._types import Outputs


class Answered(Pending):
    """A step that was over before `submit` returned."""

    def __init__(self, outcome: Outputs | AttndError) -> None:
        self._outcome = outcome

    def done(self) -> bool:
        return True

    def result(self, timeout: float | None = None) -> Outputs:
        if isinstance(self._outcome, AttndError):
            raise self._outcome
        return self._outcome

    def __await__(self) -> Generator[Any, None, Outputs]:
        yield from ()
        return self.result()


class _Fan(Pending):
    """It is over once it is judged, and that is done in order: a step can fail with one before it on other shards."""

    def __init__(self, fans: FanOut, step: Step, groups: list[Group], parts: list[Part]) -> None:
        self.step = step
        self.groups = groups
        self.parts = parts
        self.pending: list[Pending] = []  # of the parts; fewer after Ctrl-C
        self.verdict: list[Outputs] | AttndError | None = None
        self.free_pages = 0
        self._fans = fans
        self._outputs: Outputs | None = None

    def done(self) -> bool:
        self._fans.collect()
        return self.verdict is not None

    def result(self, timeout: float | None = None) -> Outputs:
        deadline = None if timeout is None else time.monotonic() + timeout
        while (pending := self._fans.awaited_by(self)) is not None:
            with contextlib.suppress(AttndError):
                pending.result(None if deadline is None else deadline - time.monotonic())
        assert self.verdict is not None
        if isinstance(self.verdict, AttndError):
            self._fans.retract(self.step)
            raise self.verdict
        if self._outputs is None:
            self._outputs = join(self.step, self.parts, self.verdict, self.free_pages)
        return self._outputs

    def __await__(self) -> Generator[Any, None, Outputs]:
        while (pending := self._fans.awaited_by(self)) is not None:
            with contextlib.suppress(AttndError):
                yield from pending.__await__()
        return self.result()


class FanOut:
    def __init__(self, roster: Roster, mend_if_idle: Callable[[], None]) -> None:
        self.ledger = Ledger(roster.lengths)
        self._roster = roster
        self._mend_if_idle = mend_if_idle
        self._fans: deque[_Fan] = deque()  # not judged yet

    def add(self, step: Step, groups: list[Group], parts: list[Part], may_block: bool) -> Pending:
        fan = _Fan(self, step, groups, parts)
        try:
            for part in parts:
                try:
                    fan.pending.append(part.shard.start(part.step, may_block and part is parts[-1]))
                except AttndError as error:
                    fan.pending.append(Answered(error))
            with self._roster.lock:
                self._fans.append(fan)
                self.ledger.expect(step)
        except BaseException:  # Ctrl-C
            self._suspect(step)
            raise
        return fan

    def collect(self) -> None:
        """Judges the steps that are answered."""
        with self._roster.lock:
            while self._fans and all(pending.done() for pending in self._fans[0].pending):
                fan = self._fans[0]
                fan.verdict = fan.verdict or self._judge(fan)
                fan.free_pages = self._roster.free_pages
                if isinstance(fan.verdict, AttndError):
                    self._suspect(fan.step)
                else:
                    self.ledger.confirm(fan.step)
                self._fans.popleft()

    def awaited_by(self, fan: _Fan | None) -> Pending | None:
        """The next part that must be answered before that step, or else every step, can be judged."""
        with self._roster.lock:
            self.collect()
            if not self._fans or (fan is not None and fan.verdict is not None):
                return None
            return next((each for each in self._fans[0].pending if not each.done()), self._fans[0].pending[0])

    def is_idle(self) -> bool:
        return not self._fans

    def is_waiting(self) -> bool:
        with self._roster.lock:
            return any(not pending.done() for fan in self._fans for pending in fan.pending)

    def drain(self) -> None:
        while (pending := self.awaited_by(None)) is not None:
            with contextlib.suppress(AttndError):
                pending.result()

    def retract(self, step: Step) -> None:
        self._mend_if_idle()
        with self._roster.lock:
            self.ledger.retract(step, (fan.step for fan in self._fans))

    def _suspect(self, step: Step) -> None:
        with self._roster.lock:
            self._roster.suspects.update(row.sequence for row in step.rows if row.tokens)

    def _judge(self, fan: _Fan) -> list[Outputs] | AttndError:
        replies, errors = [], []
        for part, pending in zip(fan.parts, fan.pending, strict=True):
            try:
                replies.append(part.shard.finish(pending))
            except AttndError as error:
                errors.append(part.explain(error))
        if errors:
            return self._roster.loss(fan.groups) or errors[0]
        for sequence, position, tokens, *_ in fan.step.rows:
            held = self._roster.lengths.of(sequence, fan.step.layer) or 0
            if tokens and (position or 0) + (0 if fan.step.k else tokens) > held:
                return BadPosition(f"sequence {sequence} has {held} tokens: the step follows one that has failed")
        return replies
