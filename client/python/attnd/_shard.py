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
from attnd._errors import AttndError, Draining, Lost, NoSlots, StaleHandle, Unauthenticated, Unreachable
from attnd._link import Link
from attnd._types import Description, Outputs
from attnd._wire import REQUESTS

_T = TypeVar("_T")
_PROBE_SECONDS = 1.0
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

    def free_slots(self, starting: list[int]) -> int:
        """Once it has those sequences too, and if no other name has any."""
        unanswered = sum(sequence not in self._lengths for sequence in starting)
        return self.description.limits.sequences - len(self._lengths) - unanswered

    def start(self, step: Step, may_block: bool = False) -> Pending:
        with self._lock:
            self._begin()
            return self._submit(step, may_block)

    def start_unless_reserved(self, step: Step) -> Pending | None:
        """For a step from another thread, which would end the reservation."""
        with self._lock:
            self._begin()
            return None if self._may_have_reserved else self._submit(step, may_block=False)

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
        outputs = self._insist(lambda: self.finish(self.start(step, may_block=True)))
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

    def probe(self) -> None:
        """Renews the lease and learns the free pages, unless a call is under way. It tries once, and never fails."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            if not self._closed and not self.failure and self._pipeline.is_idle():
                sent_at = time.monotonic()
                self.free_pages = self._link.attempt("Release", REQUESTS["Release"](), _PROBE_SECONDS).free_pages
                self.called_at = sent_at
        except (AttndError, Lost):
            pass
        finally:
            self._lock.release()

    def refresh(self) -> None:
        self.free_pages = self.release([])

    def retag(self, tag: int, lease: int | None = None) -> None:
        opened = self._link.open_request
        lease = opened.lease_seconds if lease is None else lease
        with self._lock:
            self._begin()
            self._insist(lambda: self._call("Rename", name=opened.name, lease_seconds=lease, tag=tag))

    def conform(self, wanted: dict[int, list[int] | None]) -> None:
        """Cuts each sequence back to those lengths by layer, or releases it if they are None."""
        with self._lock:
            self._settle()
            held = {each: lengths for each in wanted if (lengths := self._lengths.by_layer(each)) is not None}
            unsure = self._pipeline.unsure()
        present = held.keys() | {sequence for sequence, _ in unsure if sequence in wanted}
        if surplus := [sequence for sequence in present if wanted[sequence] is None]:
            self.drop(surplus)
        cuts: dict[int, dict[int, int]] = {}
        for sequence, lengths in held.items():
            for layer, length in enumerate(wanted[sequence] or ()):
                if length < lengths[layer] or (sequence, layer) in unsure:
                    cuts.setdefault(layer, {})[sequence] = length
        for layer, lengths_in_layer in cuts.items():
            self.truncate(layer, lengths_in_layer)

    def end_reservation(self) -> None:
        if self._may_have_reserved:
            with self._lock:
                self._insist(lambda: self._call("Reserve"))
                self._may_have_reserved = False

    def end(self, in_haste: bool) -> None:
        """One that was lost already is left to its lease."""
        if in_haste or self.failure:
            with contextlib.suppress(AttndError):
                self._end(in_haste=True)
        else:
            self.close()

    def leave(self) -> None:
        with contextlib.suppress(AttndError):
            self.detach()
        with self._lock:
            self._closed = True
            self._link.close()

    def _close_name(self) -> None:
        self._insist(super()._close_name)

    def _begin(self) -> None:
        if self.failure:
            raise self.failure
        self.called_at = time.monotonic()
        super()._begin()

    def _call(self, method: str, undo: list[int] | None = None, **fields: Any) -> Any:
        with self._watched():
            return super()._call(method, undo, **fields)

    def _submit(self, step: Step, may_block: bool) -> Pending:
        with self._watched():
            return super()._submit(step, may_block)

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
