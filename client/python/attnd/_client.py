"""The client of a daemon. The C++ client under it keeps its calls in order, repeats them, and renews its lease."""

from __future__ import annotations

from attnd import _native
from attnd._cache import Cache
from attnd._calls import make_description, text, whole
from attnd._types import NameInfo


class Client(Cache):
    """A name's share of a daemon's cache. `connect` makes one."""

    resumed: bool
    """Whether the daemon knew the name already."""

    def __init__(self, daemon: _native.Daemon, name: str, lease: int | None) -> None:
        self._daemon = daemon
        self._session = daemon.open(name, lease)
        self.resumed = self._session.resumed
        super().__init__(self._session, make_description(daemon.description))

    def detach(self, lease: int | None = None) -> None:
        """Finishes the submitted steps and disconnects, leaving the sequences for the next client of this name.

        That client has `lease` seconds to come, or as many as `connect` was given, or else as long as it likes.
        """
        self._session.detach(None if lease is None else whole("lease", lease), False)

    def rename(self, name: str, *, tag: int = 0) -> None:
        """Gives the sequences to a name that has none, and goes on under it. `list_names` shows the tag."""
        self._session.rename(text("name", name), None, whole("tag", tag, 64))

    def list_names(self) -> list[NameInfo]:
        """Returns the daemon's open names."""
        return [NameInfo(*fields) for fields in self._daemon.names()]

    def metrics(self) -> dict[str, float]:
        """Returns the daemon's metrics, summed over their labels."""
        return self._daemon.metrics()
