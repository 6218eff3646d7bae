"""From addresses to a client or a cluster."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import Any, overload

from attnd import _native
from attnd._calls import flag, real, text, whole
from attnd._client import Client
from attnd._cluster import Cluster, open_groups
from attnd._errors import Malformed
from attnd._types import File, Tls

_YEAR = 365 * 86400


@overload
def connect(  # type: ignore[overload-overlap]  # a string is a sequence of strings
    address: str = ...,
    *,
    name: str,
    lane: File | None = ...,
    tls: Tls | None = ...,
    token_file: File | None = ...,
    lease: int | None = ...,
    timeout: float = ...,
    reconnect_timeout: float = ...,
) -> Client: ...


@overload
def connect(
    address: Sequence[str] | Mapping[str, str | Sequence[str]],
    *,
    name: str,
    lane: Mapping[str, File] | None = ...,
    tls: Tls | None = ...,
    token_file: File | None = ...,
    lease: int | None = ...,
    timeout: float = ...,
    reconnect_timeout: float = ...,
    drop_partial: bool = ...,
) -> Cluster: ...


def connect(
    address: str | Sequence[str] | Mapping[str, str | Sequence[str]] = "127.0.0.1:50051",
    *,
    name: str,
    lane: File | Mapping[str, File] | None = None,
    tls: Tls | None = None,
    token_file: File | None = None,
    lease: int | None = None,
    timeout: float = 60.0,
    reconnect_timeout: float = 30.0,
    drop_partial: bool = False,
) -> Client | Cluster:
    """Opens a name on the daemon at HOST:PORT or unix:PATH, taking over its sequences if it has any.

    A list of addresses is a group of shards, which divide the K/V heads in that order. A dict has several such groups,
    which divide the sequences. Either gives a `Cluster`. `drop_partial` releases what only some shards still have.

    With `lane`, which is the daemon's --lane, steps go through shared memory unless they are too large for it. A
    cluster takes a dict of them, by address. `tls` and `token_file` are for a daemon with --tls-cert and --token-file.
    All times are in seconds. The client renews its `lease`, by default of 300, while it lives: the daemon closes the
    name that long after it has died, or never if that is 0. A call with no answer after `timeout` is sent again, and
    `Unreachable` is raised after `reconnect_timeout` with no daemon.
    """
    name, lease = text("the name", name), None if lease is None else whole("lease", lease)
    drop_partial = flag("drop_partial", drop_partial)
    if not 0 < real("timeout", timeout) <= _YEAR:
        raise Malformed(f"timeout is {timeout}, but must be positive, and at most a year")
    if not real("reconnect_timeout", reconnect_timeout) >= 0:
        raise Malformed(f"reconnect_timeout is {reconnect_timeout}, but must not be negative")
    groups = _groups_in(address)
    lanes = _lanes_in(lane, address, [each for addresses in groups.values() for each in addresses])
    credentials = _readable("token_file", token_file), _files_in(tls)

    def dial(address: str) -> _native.Daemon:
        return _native.dial(address, float(timeout), float(reconnect_timeout), lanes.get(address), *credentials)

    if isinstance(address, str):
        return Client(dial(address), name, lease)
    daemons = {label: [dial(each) for each in addresses] for label, addresses in groups.items()}
    return Cluster(open_groups(daemons, name, lease, float(reconnect_timeout), drop_partial))


def _groups_in(address: Any) -> dict[str, list[str]]:
    given = address if isinstance(address, Mapping) else {"": address}
    groups = {label: list(each) if isinstance(each, (list, tuple)) else [each] for label, each in given.items()}
    texts = [word for label, each in groups.items() for word in (label, *each)]
    if not groups or not all(groups.values()) or not all(isinstance(word, str) for word in texts):
        raise Malformed(f"the address is {address!r}, but must be a string, a list of them, or a dict of those by name")
    for each in (each for addresses in groups.values() for each in addresses):
        host, _, port = text("the address", each).rpartition(":")
        if each == "unix:" or not (each.startswith("unix:") or (host and port.isdecimal() and int(port) <= 65535)):
            raise Malformed(f"the address is {each!r}, but must be HOST:PORT or unix:PATH")
    return groups


def _lanes_in(lane: File | Mapping[str, File] | None, address: object, addresses: list[str]) -> dict[str, str]:
    if lane is None:
        return {}
    lanes = {address: lane} if isinstance(address, str) and not isinstance(lane, Mapping) else lane
    if not isinstance(lanes, Mapping) or not set(lanes) <= set(addresses):
        raise Malformed(f"lane is {lane!r}, but must be a dict whose keys are among the addresses")
    if not all(isinstance(path, (str, PathLike)) for path in lanes.values()):
        raise Malformed(f"lane is {lane!r}, but must give paths")
    return {address: fspath(path) for address, path in lanes.items()}


def _readable(name: str, path: File | None) -> str | None:
    if path is None:
        return None
    if not isinstance(path, (str, PathLike)):
        raise Malformed(f"{name} is {path!r}, but must be a path")
    Path(path).stat()  # for Python's own OSError
    return text(name, fspath(path))


def _files_in(tls: Tls | None) -> tuple[str | None, ...] | None:
    if tls is None:
        return None
    if not isinstance(tls, Tls):
        raise Malformed(f"tls is {tls!r}, but must be an attnd.Tls")
    server_name = None if tls.server_name is None else text("tls.server_name", tls.server_name)
    return _readable("tls.ca", tls.ca), _readable("tls.cert", tls.cert), _readable("tls.key", tls.key), server_name
