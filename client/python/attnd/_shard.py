"""One daemon of a cluster."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from attnd import _wire
from attnd._cache import Pending
from attnd._calls import Read, Step
from attnd._client import Client
from attnd._errors import AttndError, Draining, NoSlots, StaleHandle, Unauthenticated, Unreachable
from attnd._link import Link
from attnd._types import Description, Outputs

_T = TypeVar("_T")
_FATAL = (Draining, StaleHandle, Unauthenticated, Unreachable)


class Shard(Client):
    """A client with the calls that keep it in step with others. Once it has a `failure`, it takes no more."""

    def __init__(self, link: Link, description: Description, patience: float) -> None:
        super().__init__(link, description)
        self.address = link.address
        self.description = description
        self.free_pages = description.cache.free_pages
        self.failure: AttndError | None = None
        self.called_at = time.monotonic()
        self._patience = patience
        self._may_have_reserved = self.resumed

    def start(self, step: Step, caller_waits: bool) -> Pending:
        return self._start(step, caller_waits)

    def finish(self, pending: Pending) -> Outputs:
        with self._watched():
            outputs = pending.result()
        self.free_pages = outputs.free_pages
        return outputs

    def read_bytes(self, read: Read) -> tuple[Any, Any]:
        with self._lock:
            self._begin()
            return self._read(read)

    def reserve(self, step: Step) -> None:
        with self._lock:
            self._begin()
            self._may_have_reserved = True
            self._call("Reserve", step=_wire.step_request(step))

    def run_reserved(self, step: Step) -> Outputs:
        outputs = self._insist(lambda: self.finish(self.start(step, caller_waits=True)))
        self._may_have_reserved = False
        return outputs

    def truncate(self, layer: int, lengths: dict[int, int]) -> None:
        with self._lock:
            self._begin()
            fields = {"layer": layer, "sequences": lengths.keys(), "lengths": lengths.values()}
            self.free_pages = self._insist(lambda: self._call("Truncate", None, **fields)).free_pages
            self._lengths.truncate(layer, lengths)

    def drop(self, sequences: list[int]) -> None:
        self.free_pages = self._insist(lambda: self.release(sequences))

    def conform(self, wanted: dict[int, list[int] | None]) -> None:
        """Cuts each sequence back to those lengths by layer, or releases it if they are None."""
        with self._lock:
            self._settle()
            held = {each: lengths for each in wanted if (lengths := self._lengths.by_layer(each)) is not None}
        if surplus := [sequence for sequence in held if wanted[sequence] is None]:
            self.drop(surplus)
        cuts: dict[int, dict[int, int]] = {}
        for sequence, lengths in held.items():
            for layer, length in enumerate(wanted[sequence] or ()):
                if length < lengths[layer]:
                    cuts.setdefault(layer, {})[sequence] = length
        for layer, lengths_in_layer in cuts.items():
            self.truncate(layer, lengths_in_layer)

    def end_reservation(self) -> None:
        if self._may_have_reserved:
            with self._lock:
                self._insist(lambda: self._call("Reserve"))
                self._may_have_reserved = False
            self.drop([])  # for the free pages

    def end(self, in_haste: bool) -> None:
        """One that does not answer is left to its lease."""
        with contextlib.suppress(AttndError):
            self._end(in_haste or self.failure is not None)

    def leave(self) -> None:
        with contextlib.suppress(AttndError):
            self.detach()
        self._link.close()

    def _begin(self) -> None:
        if self.failure:
            raise self.failure
        self.called_at = time.monotonic()
        super()._begin()

    def _call(self, method: str, undo: list[int] | None = None, **fields: Any) -> Any:
        with self._watched():
            return super()._call(method, undo, **fields)

    def _submit(self, step: Step, caller_waits: bool) -> Pending:
        with self._watched():
            return super()._submit(step, caller_waits)

    @contextlib.contextmanager
    def _watched(self, fatal: tuple[type[AttndError], ...] = _FATAL) -> Iterator[None]:
        try:
            yield
        except fatal as error:
            self.failure = self.failure or error
            raise

    def _insist(self, call: Callable[[], _T]) -> _T:
        """For what the other shards have done already. A daemon can refuse that only while it is too busy."""
        deadline = time.monotonic() + self._patience
        with self._watched((AttndError,)):
            while time.monotonic() < deadline:
                with contextlib.suppress(NoSlots):
                    return call()
                time.sleep(0.02)
            return call()
