"""Threads that make blocking calls at once. Not an executor: Ctrl-C can leave a Future locked."""

from __future__ import annotations

import queue
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

_T = TypeVar("_T")


class _Job:
    def __init__(self, call: Callable[[], Any]) -> None:
        self._call: Callable[[], Any] | None = call
        self._running = threading.Lock()
        self.outcome: queue.SimpleQueue[tuple[Any, Exception | None]] = queue.SimpleQueue()

    def run(self) -> None:
        with self._running:
            call, self._call = self._call, None
            try:
                self.outcome.put((call and call(), None))
            except Exception as error:
                self.outcome.put((None, error))

    def cancel_or_wait(self) -> None:
        with self._running:
            self._call = None


def _work(jobs: queue.SimpleQueue[_Job | None]) -> None:
    for job in iter(jobs.get, None):
        job.run()
        del job
    jobs.put(None)  # for the next thread


class Crew:
    """One thread at a time uses it."""

    def __init__(self, size: int) -> None:
        self._queue: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._jobs: list[_Job] = []
        self.close = weakref.finalize(self, self._queue.put, None)
        self.close.atexit = False
        for _ in range(size):
            threading.Thread(target=_work, args=(self._queue,), name="attnd-shard", daemon=True).start()

    def at_once(self, calls: Iterable[Callable[[], _T]]) -> list[_T]:
        """Waits for all of the calls, and raises the first failure. After Ctrl-C, the next ones wait for these."""
        for job in self._jobs:
            job.cancel_or_wait()
        self._jobs = [_Job(call) for call in calls]
        for job in self._jobs:
            self._queue.put(job)
        outcomes = [job.outcome.get() for job in self._jobs]
        if error := next((error for _, error in outcomes if error), None):
            raise error
        return [result for result, _ in outcomes]
