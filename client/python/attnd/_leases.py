"""Makes a cluster's leases act as one: a call keeps them all, whichever shards it uses and however long it takes."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable

from attnd._shard import Shard


def keep_leases(shards: list[Shard], lease: int, last_active: Callable[[], float | None]) -> None:
    """`last_active` is a method, which gives None once its cluster is closed."""
    if lease:
        for shard in shards:  # a thread each, as one that is dead keeps its thread waiting
            arguments = weakref.ref(shard), lease, weakref.WeakMethod(last_active)
            threading.Thread(target=_keep, args=arguments, name="attnd-lease", daemon=True).start()


def _keep(
    shard: Callable[[], Shard | None], lease: int, last_active: weakref.WeakMethod[Callable[[], float | None]]
) -> None:
    interval = min(lease / 4, 1)
    while _renew_if_due(shard(), lease, last_active(), interval):
        time.sleep(interval)


def _renew_if_due(
    shard: Shard | None, lease: int, last_active: Callable[[], float | None] | None, slack: float
) -> bool:
    if shard is None or last_active is None or (active_at := last_active()) is None:
        return False
    if shard.called_at < min(active_at + slack, time.monotonic() - lease / 4):
        shard.probe()
    return True
