"""The client of a daemon."""

from __future__ import annotations

import contextlib
from typing import Any

from attnd import _wire
from attnd._cache import Cache, Pending
from attnd._calls import Read, Step
from attnd._errors import Draining, Lost, StaleHandle
from attnd._lengths import Lengths
from attnd._link import Link
from attnd._pipeline import Pipeline
from attnd._types import Description, SequenceInfo
from attnd._wire import REQUESTS

_HASTY_SECONDS = 2.0
_MOST_IDS = 1 << 20  # in a request, on any daemon


class Client(Cache):
    """A name's share of a daemon's cache. `connect` makes one."""

    resumed: bool
    """Whether the daemon knew the name already."""

    def __init__(self, link: Link, description: Description) -> None:
        with link.first_contact():
            lane_bytes = link.lane().space_bytes if link.has_lane else 0
            self.resumed = link.open()
        held = _wire.sequences(link.call("ListSequences", REQUESTS["ListSequences"]())) if self.resumed else []
        super().__init__(description.cache, Lengths(description.cache.layers, held), takes_cuda=False)
        self._link = link
        self._pipeline = Pipeline(link, self._lengths, description.limits.message_bytes, lane_bytes)
        self._most_ids = min(max(description.limits.message_bytes // 10 - 2, 1), _MOST_IDS)  # each has up to 10 bytes

    def detach(self) -> None:
        """Finishes the submitted steps and disconnects, leaving the sequences for the next client of this name."""
        with self._lock:
            if not self._closed:
                self._begin()
                self._settle()
                self._closed = True
                self._link.close()

    def _submit(self, step: Step, may_block: bool) -> Pending:
        return self._pipeline.add(step, may_block)

    def _settle(self) -> None:
        self._pipeline.drain()

    def _call(self, method: str, undo: list[int] | None = None, **fields: Any) -> Any:
        self._settle()
        return self._link.call(method, REQUESTS[method](**fields), undo)

    def _fork(self, source: int, targets: list[int], length: int | None, unused: list[int]) -> None:
        self._call("Fork", unused, source=source, targets=targets, length=length)
        self._pipeline.fork(source, targets)

    def _release(self, sequences: list[int]) -> int:
        for first in range(0, len(sequences) or 1, self._most_ids):
            free_pages: int = self._call("Release", sequences=sequences[first : first + self._most_ids]).free_pages
        self._pipeline.release(sequences)
        return free_pages

    def _read(self, read: Read) -> tuple[Any, Any]:
        reply = self._call("ReadCache", **_wire.read_fields(read))
        return bytearray(reply.k.data), bytearray(reply.v.data)

    def _list_sequences(self) -> list[SequenceInfo]:
        return _wire.sequences(self._call("ListSequences"))

    def _describe(self) -> Description:
        return _wire.description(self._call("Describe"))

    def _close(self, in_haste: bool) -> None:
        try:
            with contextlib.suppress(StaleHandle, Draining, Lost):  # the sequences are gone, or are not ours
                if in_haste or (self._link.is_gone and self._pipeline.is_idle()):
                    self._pipeline.abandon(StaleHandle("the cache was closed before the step was answered"))
                    self._link.attempt("Close", REQUESTS["Close"](), _HASTY_SECONDS)
                else:
                    self._close_name()
        finally:
            self._link.close()

    def _close_name(self) -> None:
        self._call("Close")
