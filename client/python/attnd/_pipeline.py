"""Carries steps to the daemon in order, and repeats those whose replies are lost."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any

from attnd import _wire
from attnd._cache import Pending
from attnd._calls import Step
from attnd._errors import BadPosition, Lost, OverLimit, Refused
from attnd._lane import Parcel, pack
from attnd._ledger import Ledger, spoils
from attnd._lengths import Lengths, place_rows
from attnd._link import ATTEMPTS, Link
from attnd._types import Outputs

_MOST_SENT = 32
# gRPC has a deadline for a stream and none for a message. So a stream takes steps for this long, and then ends.
_STREAM_SECONDS = 1.0


class _Flight(Pending):
    """Not a Future: Ctrl-C can leave that locked, as it can whatever takes a lock in Python code."""

    def __init__(self, pipeline: Pipeline, step: Step, request: Any, parcel: Parcel | None, uses_tables: bool) -> None:
        self.step = step
        self.request = request
        self.parcel = parcel  # if it goes by lane
        self.uses_tables = uses_tables
        self.losses = 0
        self._outcome: Any = None  # a reply with its results in a lane, or an exception
        self._wakers: list[Callable[[], object]] = []
        self._pipeline = pipeline
        self._outputs: Outputs | None = None

    def done(self) -> bool:
        return self._outcome is not None

    def result(self, timeout: float | None = None) -> Outputs:
        self.wait(timeout)
        if isinstance(self._outcome, BaseException):
            self._pipeline.retract(self.step)
            raise self._outcome
        if self._outputs is None:
            self._outputs = _wire.outputs(self.step, *self._outcome)
        return self._outputs

    def __await__(self) -> Generator[Any, None, Outputs]:
        loop, over = asyncio.get_running_loop(), asyncio.Event()
        with self._waking(lambda: loop.call_soon_threadsafe(over.set)):
            if not self.done():
                yield from over.wait().__await__()
        return self.result()

    def wait(self, timeout: float | None = None) -> None:
        if self.done():
            return
        over: queue.SimpleQueue[None] = queue.SimpleQueue()
        with self._waking(lambda: over.put(None)), contextlib.suppress(queue.Empty):
            if not self.done():
                over.get(timeout=None if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX))
        if not self.done():
            raise TimeoutError(f"the step is not over after {timeout} s")

    def end(self, outcome: Any) -> None:
        self._outcome, self.request, self.parcel = outcome, None, None
        for wake in self._wakers.copy():
            with contextlib.suppress(RuntimeError):  # an event loop has closed
                wake()

    @contextlib.contextmanager
    def _waking(self, wake: Callable[[], object]) -> Iterator[None]:
        self._wakers.append(wake)
        try:
            yield
        finally:
            self._wakers.remove(wake)


@dataclass
class _Stream:
    ends_at: float
    is_over: bool = False


class Pipeline:
    """While steps are queued, the link belongs to a thread that lives only that long."""

    def __init__(self, link: Link, lengths: Lengths, message_bytes: int, lane_bytes: int) -> None:
        self._lane_bytes = lane_bytes
        self._link = link
        self._message_bytes = message_bytes
        self._lock = threading.RLock()  # guards the rest
        self._changed = threading.Condition(self._lock)  # only other threads wait, which Ctrl-C does not reach
        self._ledger = Ledger(lengths)
        self._queue: deque[_Flight] = deque()  # unanswered
        self._sent = 0  # of those, how many are in the stream
        self._carrier: threading.Thread | None = None

    def add(self, step: Step, may_block: bool) -> Pending:
        """A step with nothing before it, whose caller `may_block`, is a plain call that meets no other thread."""
        with self._lock:
            place_rows(step, self._ledger.length)
            if self._ledger.follows_given_up(step):
                self.retract(step)
                raise BadPosition("the step follows one that the daemon never answered: repeat that one first")
            uses_tables = self._ledger.uses_tables(step) or (bool(self._queue) and self._queue[-1].uses_tables)
            is_alone = may_block and not self._queue
        # Far over its limit, the daemon drops a request with no refusal, and that would be repeated in vain.
        if (size := sum(dense.data.nbytes for dense in (step.q, step.k, step.v) if dense)) > self._message_bytes:
            raise OverLimit(f"the tensors have {size} bytes, but limits.message_bytes allows {self._message_bytes}")
        request = _wire.step_request(step)
        if not (parcel := pack(step, request, self._lane_bytes) if self._lane_bytes else None):
            _wire.add_data(step, request)
        flight = _Flight(self, step, request, parcel, uses_tables)
        if is_alone:
            self._call(flight)
        else:
            self._enqueue(flight)
        return flight

    def is_idle(self) -> bool:
        return not self._queue

    def unsure(self) -> set[tuple[int, int]]:
        """The sequences and layers in which a lost step may have left tokens."""
        with self._lock:
            return self._ledger.unsure()

    def drain(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    return
                last = self._queue[-1]
            last.wait()

    def abandon(self, error: BaseException) -> None:
        with self._lock:
            self._lose_sent()
            self._ledger.give_up()
            while self._queue:
                self._queue.popleft().end(error)

    def retract(self, step: Step) -> None:
        with self._lock:
            self._ledger.retract(step, (flight.step for flight in self._queue))

    def fork(self, source: int, targets: list[int]) -> None:
        with self._lock:
            self._ledger.fork(source, targets)

    def release(self, sequences: list[int]) -> None:
        with self._lock:
            self._ledger.release(sequences)

    def _call(self, flight: _Flight) -> None:
        self._link.mend()
        reply: tuple[Any, bytearray | None] | None = None
        try:
            self._ledger.set_rewinds(flight.step, flight.request)
            if flight.parcel:
                reply = self._link.attempt_in_lane(flight.request, flight.parcel)
            else:
                reply = self._link.attempt("AppendAttend", flight.request), None
            with self._lock:
                self._answer(flight, reply)
        except Refused:
            self.retract(flight.step)  # it may have built on a refused step that nobody will ask about
            raise
        except BaseException as error:  # after Ctrl-C too, the step takes place
            if reply is not None:
                with self._lock:
                    self._answer(flight, reply)
            else:
                self._ledger.lose(flight.step)
                self._enqueue(flight)
            if not isinstance(error, Lost):
                raise

    def _answer(self, flight: _Flight, reply: Any) -> None:
        self._ledger.confirm(flight.step)
        flight.end(reply)

    def _enqueue(self, flight: _Flight) -> None:
        with self._lock:
            if self._carrier is None:
                carrier = threading.Thread(target=self._carry, name="attnd-pipeline", daemon=True)
                carrier.start()
                self._carrier = carrier
            try:
                self._queue.append(flight)
                self._ledger.expect(flight.step)
                self._changed.notify_all()
            except BaseException:  # Ctrl-C
                self._ledger.expect(flight.step)
                self._changed.notify_all()
                raise

    def _carry(self) -> None:
        while True:
            with self._lock:
                if self._carrier is not threading.current_thread():  # Ctrl-C came while it was being started
                    return
                # A stream lingers by itself. Without one, this saves the next step a new thread.
                if not self._changed.wait_for(lambda: self._queue, _STREAM_SECONDS if self._lane_bytes else 0):
                    self._carrier = None
                    return
                run = self._run_lane if self._queue[0].parcel else self._run_stream
            try:
                self._link.mend()
                run()
            except Exception as error:
                self.abandon(error)

    def _run_lane(self) -> None:
        try:
            lane = self._link.lane()
            while True:
                with self._lock:
                    while self._can_send() and (parcel := self._queue[self._sent].parcel):
                        if not lane.send(self._next_request(), parcel):
                            break
                        self._sent += 1
                    if self._sent == 0:
                        return
                self._answer_oldest(lane.receive())
        except (Refused, Lost) as failure:
            self._fail_oldest(failure)

    def _run_stream(self) -> None:
        stream = _Stream(time.monotonic() + _STREAM_SECONDS)
        failure: Refused | Lost = Lost("the stream ended early")
        try:
            for reply in self._link.stream(self._feed(stream), _STREAM_SECONDS):
                self._answer_oldest((reply, None))
        except (Refused, Lost) as error:
            failure = error
        finally:
            with self._lock:
                stream.is_over = True
                self._changed.notify_all()
        with self._lock:
            if self._sent > 0 or (self._queue and time.monotonic() < stream.ends_at):
                self._fail_oldest(failure)

    def _answer_oldest(self, reply: Any) -> None:
        with self._lock:
            self._answer(self._queue[0], reply)
            self._queue.popleft()
            self._sent -= 1
            self._changed.notify_all()

    def _fail_oldest(self, failure: Refused | Lost) -> None:
        with self._lock:
            if isinstance(failure, Refused):  # the steps behind it did not run, and go again
                self._sent = 0
                self._queue.popleft().end(failure)
                return
            self._link.is_broken = True
            self._lose_sent()
            self._queue[0].losses += 1
            if self._queue[0].losses >= ATTEMPTS:
                raise self._link.unreachable(failure)

    def _lose_sent(self) -> None:
        for flight in itertools.islice(self._queue, self._sent):
            self._ledger.lose(flight.step)
            self._link.is_broken = True
        self._sent = 0

    def _feed(self, stream: _Stream) -> Iterator[Any]:
        """Runs on gRPC's thread."""
        while True:
            with self._lock:
                left = stream.ends_at - time.monotonic()
                if left <= 0 or not self._changed.wait_for(lambda: stream.is_over or self._can_send(), left):
                    return
                if stream.is_over or self._link.is_broken:  # a plain call was lost, and is not fenced yet
                    return
                if self._queue[self._sent].parcel:  # the lane takes over once the stream has been answered
                    stream.ends_at = 0
                    return
                request = self._next_request()
                self._sent += 1
            yield request

    def _next_request(self) -> Any:
        flight = self._queue[self._sent]
        flight.request.handle = self._link.handle
        self._ledger.set_rewinds(flight.step, flight.request)
        return flight.request

    def _can_send(self) -> bool:
        if self._sent >= min(len(self._queue), _MOST_SENT):
            return False
        flight = self._queue[self._sent]
        if self._sent == 0:
            return True
        if self._ledger.is_unsure(flight.step):  # its rewinds depend on how the steps before it end
            return False
        if not flight.uses_tables and not any(row.rewind for row in flight.step.rows):
            return True
        earlier = itertools.islice(self._queue, self._sent)
        return not any(spoils(flight.step, other.step, flight.uses_tables) for other in earlier)
