"""From addresses to a client or a cluster."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from os import PathLike, fspath
from typing import Any, NamedTuple, overload

from attnd import _wire
from attnd._calls import real, whole
from attnd._client import Client
from attnd._cluster import Cluster
from attnd._credentials import Credentials, File, Tls
from attnd._errors import Malformed, Mismatch
from attnd._group import Group
from attnd._link import Link
from attnd._shard import Shard
from attnd._types import Description
from attnd._wire import REQUESTS

_YEAR = 365 * 86400
_MOST_NAME_BYTES = 128


@overload
def connect(  # type: ignore[overload-overlap]  # a string is a sequence of strings
    address: str = ...,
    *,
    name: str,
    lane: File | None = ...,
    tls: Tls | None = ...,
    token_file: File | None = ...,
    lease: int = ...,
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
    lease: int = ...,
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
    lease: int = 0,
    timeout: float = 60.0,
    reconnect_timeout: float = 30.0,
    drop_partial: bool = False,
) -> Client | Cluster:
    """Opens a name on the daemon at HOST:PORT or unix:PATH, taking over its sequences if it has any.

    A list of addresses is a group of shards, which divide the K/V heads in that order. A dict has several such groups,
    which divide the sequences. Either gives a `Cluster`. `drop_partial` releases what only some shards still have.

    With `lane`, which is the daemon's --lane, steps go through shared memory unless they are too large for it. A
    cluster takes a dict of them, by address. `tls` and `token_file` are for a daemon with --tls-cert and --token-file.
    All times are in seconds. The daemon closes the name after a `lease` without a call, unless that is 0. A call with
    no answer after `timeout` is sent again, and `Unreachable` is raised after `reconnect_timeout` with no daemon.
    """
    if not isinstance(name, str):
        raise Malformed(f"the name is {name!r}, but must be a string")
    if not 0 < real("timeout", timeout) <= _YEAR:
        raise Malformed(f"timeout is {timeout}, but must be positive, and at most a year")
    if not real("reconnect_timeout", reconnect_timeout) >= 0:
        raise Malformed(f"reconnect_timeout is {reconnect_timeout}, but must not be negative")
    groups = _groups_in(address)
    lanes = _lanes_in(lane, address, [each for addresses in groups.values() for each in addresses])
    credentials, lease = Credentials(tls, token_file), whole("lease", lease)

    with contextlib.ExitStack() as on_failure:

        def dial(address: str, name: str) -> _Contact:
            link = Link(address, credentials, lanes.get(address), name, lease, float(timeout), float(reconnect_timeout))
            on_failure.callback(link.close)
            with link.first_contact():
                reply = link.attempt("Describe", REQUESTS["Describe"]())
            return _Contact(link, name, _wire.description(reply), reply.instance)

        def open_shard(contact: _Contact) -> Shard:
            shard = Shard(contact.link, contact.description, float(reconnect_timeout))
            if not shard.resumed:
                on_failure.callback(shard.end, in_haste=True)
            return shard

        cache: Client | Cluster
        if isinstance(address, str):
            contact = dial(address, name)
            cache = Client(contact.link, contact.description)
        else:
            contacts = {label: _dial_group(dial, addresses, name) for label, addresses in groups.items()}
            _check_fit(list(contacts.values()))
            tags = {label: _common_tag(group, name) for label, group in contacts.items()}
            opened = []
            for label, group in contacts.items():
                shards = [open_shard(each) for each in group]
                opened.append(Group(label, shards, tags[label] if all(shard.resumed for shard in shards) else 0))
            cache = Cluster(opened, lease, bool(drop_partial))
        on_failure.pop_all()
    return cache


class _Contact(NamedTuple):
    """A daemon that has answered. The name is not open yet, so nobody has been fenced."""

    link: Link
    name: str
    description: Description
    instance: int


def _groups_in(address: Any) -> dict[str, list[str]]:
    given = address if isinstance(address, Mapping) else {"": address}
    groups = {label: list(each) if isinstance(each, (list, tuple)) else [each] for label, each in given.items()}
    texts = [text for label, each in groups.items() for text in (label, *each)]
    if not groups or not all(groups.values()) or not all(isinstance(text, str) for text in texts):
        raise Malformed(f"the address is {address!r}, but must be a string, a list of them, or a dict of those by name")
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


def _dial_group(dial: Callable[[str, str], _Contact], addresses: list[str], name: str) -> list[_Contact]:
    """A shard's name has its place in the group, so that heads cannot change places between two connections."""
    count = len(addresses)
    most = _MOST_NAME_BYTES - len(f"#{count - 1}/{count}")
    if count > 1 and not 0 < len(name.encode()) <= most:
        raise Malformed(f"name has {len(name.encode())} bytes, but over {count} shards must have 1 to {most}")
    return [dial(each, f"{name}#{i}/{count}" if count > 1 else name) for i, each in enumerate(addresses)]


def _common_tag(group: list[_Contact], name: str) -> int:
    """The tag that all of the shards' names carry, or else 0. Those that have sequences must agree."""
    tags, holders = set(), {}
    for link, own_name, _, _ in group:
        with link.first_contact():
            names = {each.name: each for each in link.attempt("ListNames", REQUESTS["ListNames"]()).names}
        own = names.pop(own_name, None)
        for other in names.values():
            if other.sequences and re.fullmatch(re.escape(name) + r"(#\d+/\d+)?", other.name):
                raise Mismatch(
                    f"{link.address!r} has sequences as {other.name!r}, but would be {own_name!r}: give the addresses "
                    "in the order, and the number, that they had"
                )
        tags.add(own.tag if own else 0)
        if own and own.sequences:
            holders[own.tag] = f"{own_name!r} at {link.address!r}"
    if len(holders) > 1:
        raise Mismatch(
            f"{' and '.join(holders.values())} have sequences from different groups: check the addresses, or connect "
            "to the stale one alone, by that name, and close it"
        )
    return tags.pop() if len(tags) == 1 else 0


def _check_fit(groups: list[list[_Contact]]) -> None:
    seen: dict[int, _Contact] = {}
    for group in groups:
        for contact in group:
            if (twin := seen.setdefault(contact.instance, contact)) is not contact:
                raise Mismatch(f"{twin.link.address!r} and {contact.link.address!r} are one daemon")
            for field in ("layers", "head_dim", "dtype", "page_size", "batch_invariant"):
                _require_same(field, groups[0][0], contact)
            _require_same("scheduler_pages", group[0], contact)
    heads = [sum(contact.description.cache.kv_heads for contact in group) for group in groups]
    if len(set(heads)) > 1:
        raise Mismatch(f"the groups have {heads} K/V heads in all, but each must have the same number")


def _require_same(field: str, first: _Contact, other: _Contact) -> None:
    one, another = ((vars(each.description) | vars(each.description.cache))[field] for each in (first, other))
    if one != another:
        raise Mismatch(f"{field} is {one} at {first.link.address!r}, but {another} at {other.link.address!r}")
