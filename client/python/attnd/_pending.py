"""A submitted step, and how asyncio waits for one."""

from __future__ import annotations

import asyncio
import contextlib
import heapq
import itertools
import threading
from collections.abc import Callable, Generator
from typing import Any, Protocol

from attnd._calls import RawOutputs, Step
from attnd._errors import AttndError
from attnd._types import Outputs

_SLICE = 0.005  # seconds for which an earlier step may go unnoticed, if it is awaited after a later one
_order = itertools.count()


class Work(Protocol):
    def wait(self, seconds: float | None, /) -> bool: ...
    def result(self) -> RawOutputs: ...


class Waker:
    """One thread, for as long as it is needed, waits for all of a cache's awaited steps. They end in order."""

    def __init__(self) -> None:
        self._awaited: list[tuple[int, int, Work, Callable[[], object]]] = []  # a heap
        self._has_thread = threading.Lock()

    def add(self, place: int, work: Work, wake: Callable[[], object]) -> None:
        heapq.heappush(self._awaited, (place, next(_order), work, wake))
        if self._has_thread.acquire(blocking=False):
            threading.Thread(target=self._run, name="attnd-waker", daemon=True).start()

    def _run(self) -> None:
        while True:
            while self._awaited:
                self._wake_first()
            self._has_thread.release()
            if not self._awaited or not self._has_thread.acquire(blocking=False):
                return

    def _wake_first(self) -> None:
        entry = _, _, work, wake = heapq.heappop(self._awaited)
        with contextlib.suppress(AttndError):  # the task raises it
            if not work.wait(_SLICE):
                return heapq.heappush(self._awaited, entry)
        with contextlib.suppress(RuntimeError):  # its event loop has closed
            wake()


class Pending:
    """A step that has its place in the order. Await it, or call `result`. It runs whether or not anyone does."""

    def __init__(self, work: Work, step: Step, waker: Waker, outputs: Outputs | None = None) -> None:
        self._work = work
        self._step = step.outline()
        self._waker = waker
        self._place = next(_order)
        self._outputs = outputs  # CUDA tensors exist from the start: their stream makes whatever uses them wait

    def done(self) -> bool:
        """Whether the step is over."""
        return self._work.wait(0)

    def result(self, timeout: float | None = None) -> Outputs:
        """Returns the step's results or raises its refusal. Raises TimeoutError if `timeout` seconds pass first."""
        if self._outputs is None:
            if timeout is not None and not self._work.wait(timeout):
                raise TimeoutError(f"the step is not over after {timeout} s")
            self._outputs = self._step.outputs(self._work.result())
        return self._outputs

    def __await__(self) -> Generator[Any, None, Outputs]:
        if self._outputs is None and not self.done():
            loop, over = asyncio.get_running_loop(), asyncio.Event()
            self._waker.add(self._place, self._work, lambda: loop.call_soon_threadsafe(over.set))
            yield from over.wait().__await__()
        return self.result()
