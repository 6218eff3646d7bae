"""Makes a cluster's leases act as one: a call keeps them all, whichever shards it uses and however long it takes."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable

from attnd._shard import Shard

_LastActive = Callable[[], float | None]


def keep_leases(shards: list[Shard], lease: int, last_active: _LastActive) -> None:
    """`last_active` is a cluster's method, and gives None once that is closed. The threads keep neither alive."""
    for shard in shards if lease else ():  # a thread each, as one that is dead keeps its thread waiting
        arguments = weakref.ref(shard), lease, weakref.WeakMethod(last_active)
        threading.Thread(target=_keep, args=arguments, name="attnd-lease", daemon=True).start()


def _keep(shard_ref: weakref.ref[Shard], lease: int, last_active_ref: weakref.WeakMethod[_LastActive]) -> None:
    interval = min(lease / 4, 1)
    while (shard := shard_ref()) and (last_active := last_active_ref()) and (active_at := last_active()) is not None:
        if shard.called_at < min(active_at + interval, time.monotonic() - lease / 4):
            shard.probe()
        del shard, last_active
        time.sleep(interval)
