"""A row of a batch, as a sequence in attnd."""

from __future__ import annotations

import secrets
import weakref

from attnd._cache import Cache
from attnd._keys import PageKeys


class Sequence:
    """Released when it is dropped.

    The library keeps an object for each layer, and copies or reorders them one by one. A page spans all layers, so
    those objects share a sequence, in which each claims its own layer.
    """

    def __init__(self, cache: Cache) -> None:
        self.id = secrets.randbits(64)  # clashes with no other user of the cache, however they seed their generators
        self.cache = cache
        self.claimed: set[int] = set()
        self.used: set[int] = set()  # the layers that were ever claimed, in it or in its source
        self._exists = False  # a row that is all padding has nothing in attnd
        self._forks: list[weakref.ref[Sequence]] = []  # since the last write
        self._inherited: set[int] = set()  # of a fork: the layers that nothing has claimed yet
        weakref.finalize(self, cache.discard, [self.id])

    def claim(self, layer: int) -> None:
        self.claimed.add(layer)
        self.used.add(layer)
        self._inherited.discard(layer)

    def adopt(self, keys: PageKeys) -> int:
        tokens = self.cache.adopt(self.id, keys) if keys else 0
        self._exists = tokens > 0
        return tokens

    def mark_written(self) -> None:
        self._exists = True
        self._forks.clear()

    def copies(self, layer: int, count: int) -> list[Sequence]:
        """Forks with that layer claimed. Those that were made for another layer serve this one too."""
        made = [fork for reference in self._forks if (fork := reference())]
        spare = [fork for fork in made if layer in fork._inherited][:count]
        new = [Sequence(self.cache) for _ in range(count - len(spare))]
        if new and self._exists:
            self.cache.fork(self.id, [fork.id for fork in new])
        for fork in new:
            fork._exists, fork._inherited, fork.used = self._exists, set(self.claimed), set(self.used)
        self._forks = list(map(weakref.ref, made + new))
        for fork in spare + new:
            fork.claim(layer)
        return spare + new
