"""A thread that makes calls in order. Not an executor: Ctrl-C can leave a Future locked."""

from __future__ import annotations

import math
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

from attnd._errors import StaleHandle

_T = TypeVar("_T")
_SLICE = 0.02  # seconds


def _check_not_inherited(pid: int) -> None:
    if os.getpid() != pid:
        raise StaleHandle("the client belongs to the process that forked this one: connect anew")


class Outcome(Generic[_T]):
    """What a call will return or raise."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self.is_done = False
        self.error: Exception | None = None
        self._value: _T
        self._doorbell: queue.SimpleQueue[None] = queue.SimpleQueue()

    def settle(self, call: Callable[[], _T]) -> None:
        try:
            self._value = call()
        except Exception as error:
            self.error = error
        self.is_done = True
        self._doorbell.put(None)

    def wait(self, seconds: float | None, /) -> bool:
        _check_not_inherited(self._pid)
        deadline = math.inf if seconds is None else time.monotonic() + seconds
        while not self.is_done and (left := deadline - time.monotonic()) > 0:
            try:
                self._doorbell.put(self._doorbell.get(timeout=min(left, _SLICE)))  # again, for another that waits
            except queue.Empty:
                continue
        return self.is_done

    def result(self) -> _T:
        self.wait(None)
        if self.error:
            raise self.error
        return self._value


def _work(calls: queue.SimpleQueue[Callable[[], object] | None]) -> None:
    for call in iter(calls.get, None):
        call()
        del call


class Worker:
    """Its thread ends when it is dropped. A signal handler or a finalizer may give it calls."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        weakref.finalize(self, self._calls.put, None).atexit = False
        threading.Thread(target=_work, args=(self._calls,), name="attnd-cluster", daemon=True).start()

    def start(self, call: Callable[[], _T], outcome: Outcome[_T] | None = None) -> Outcome[_T]:
        _check_not_inherited(self._pid)
        settled: Outcome[_T] = outcome or Outcome()
        self._calls.put(lambda: settled.settle(call))
        return settled
