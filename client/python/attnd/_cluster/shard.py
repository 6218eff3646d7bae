"""One daemon of a cluster."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import TypeVar

from attnd import _native
from attnd._calls import make_description
from attnd._cluster.worker import Worker
from attnd._errors import AttndError, Draining, NoSlots, StaleHandle, Unauthenticated, Unreachable

_T = TypeVar("_T")
FATAL = (Draining, StaleHandle, Unauthenticated, Unreachable)


class Shard:
    """Once it has a `failure`, it takes no more calls."""

    def __init__(self, daemon: _native.Daemon, name: str, lease: int | None, patience: float) -> None:
        self.address, self.name = daemon.address, name
        self.description = make_description(daemon.description)
        self.free_pages = self.description.cache.free_pages
        self.failure: AttndError | None = None
        self.worker = Worker()
        self._patience = patience
        self.session = daemon.open(name, lease)

    def call(self, call: Callable[..., _T], *arguments: object) -> _T:
        if self.failure:
            raise self.failure
        try:
            return call(*arguments)
        except FATAL as error:
            self.failure = error
            raise

    def insist(self, call: Callable[..., _T], *arguments: object) -> _T:
        """For what the other shards have done already. If this one does not do it too, it is lost."""
        try:
            return self.call(lambda: self.until_not_busy(partial(call, *arguments)))
        except AttndError as error:
            self.failure = error
            raise

    def until_not_busy(self, call: Callable[[], _T]) -> _T:
        deadline = time.monotonic() + self._patience
        while time.monotonic() < deadline:
            with contextlib.suppress(NoSlots):
                return call()
            time.sleep(0.02)
        return call()

    def release(self, sequences: list[int]) -> None:
        """With none, it only learns the free pages."""
        self.free_pages = self.insist(self.session.release, sequences)

    def truncate(self, layer: int, lengths: dict[int, int]) -> None:
        if lengths:
            self.free_pages = self.insist(self.session.truncate, layer, list(lengths), list(lengths.values()))

    def swap_out(self, sequences: list[int]) -> None:
        self.free_pages = self.call(self.session.swap_out, sequences)

    def bring_back(self, sequences: list[int]) -> None:
        """From the host tier, by a truncation that drops nothing."""
        listed = self.call(self.session.sequences, sequences)
        if lengths := {each.id: each.lengths[0] for each in listed if each.swapped}:
            self.free_pages = self.call(self.session.truncate, 0, list(lengths), list(lengths.values()))

    def set_tag(self, tag: int) -> None:
        self.insist(self.session.rename, self.name, None, tag)

    def end_reservation(self) -> None:
        self.insist(self.session.reserve, None)


def at_once(calls: Iterable[tuple[Shard, Callable[[], _T]]]) -> list[_T]:
    """Waits for all of the calls, and raises the first failure."""
    outcomes = [shard.worker.start(call) for shard, call in calls]
    for outcome in outcomes:
        outcome.wait(None)
    return [outcome.result() for outcome in outcomes]


def on_each(shards: Iterable[Shard], call: Callable[[Shard], _T]) -> list[_T]:
    return at_once((shard, partial(call, shard)) for shard in shards)


def results_of(shards: Collection[Shard], call: Callable[[Shard], _T]) -> dict[Shard, _T]:
    return dict(zip(shards, on_each(shards, call), strict=True))


def on_live(shards: Iterable[Shard], call: Callable[[Shard], object]) -> None:
    """For calls that insist. A shard that fails keeps its failure, for whoever needs it next."""
    with contextlib.suppress(AttndError):
        on_each((shard for shard in shards if not shard.failure), call)
