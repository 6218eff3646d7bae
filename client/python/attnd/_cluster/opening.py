"""Opens a name on a cluster's daemons, and takes over what an earlier client left there."""

from __future__ import annotations

import contextlib
import re
import secrets
from functools import partial
from typing import NamedTuple

from attnd import _native
from attnd._calls import make_description
from attnd._cluster.cutting import MOVING_TOKENS
from attnd._cluster.group import Group
from attnd._cluster.layout import divide
from attnd._cluster.roster import Roster
from attnd._cluster.shard import Shard, on_each
from attnd._errors import AttndError, Malformed, Mismatch, some_of
from attnd._types import Layer, NameInfo, first_seen

_MOST_NAME_BYTES = 128


class _Place(NamedTuple):
    """A daemon, the name that it is to open, and that name as it was found there."""

    daemon: _native.Daemon
    name: str
    found: NameInfo | None


class _Whole(NamedTuple):
    """A sequence that all of a group's shards have."""

    label: str
    first: _native.Sequence  # the first shard's share
    lengths: list[int]


def open_groups(
    daemons: dict[str, list[_native.Daemon]], name: str, lease: int | None, patience: float, drop_partial: bool
) -> Roster:
    """What can be refused is refused before any name is opened, so that nobody is fenced in vain."""
    _check_fit(list(daemons.values()))
    places = {label: _find_places(group, name) for label, group in daemons.items()}
    _choose(
        places,
        {label: [each.daemon.sequences_of(each.name) for each in group] for label, group in places.items()},
        drop_partial,
    )

    with contextlib.ExitStack() as on_failure:

        def open_shard(place: _Place) -> Shard:
            shard = Shard(place.daemon, place.name, lease, patience)
            on_failure.callback(_put_back, shard, place.found)
            return shard

        roster = Roster([Group(label, [open_shard(each) for each in group]) for label, group in places.items()])
        listed = {group.label: [shard.session.sequences([]) for shard in group.shards] for group in roster.groups}
        kept = _choose(places, listed, drop_partial)
        for group in roster.groups:
            own = {sequence: whole.lengths for sequence, whole in kept.items() if whole.label == group.label}
            held = dict(zip(group.shards, listed[group.label], strict=True))
            on_each(group.shards, partial(_conform, held, own))
            _drop_unfinished_copy(places[group.label])
            roster.take_over(group, (each for shares in held.values() for each in shares if each.id in own))
            _give_tag(group, places[group.label])  # only now, or a stale sequence could get it
        on_failure.pop_all()
    return roster


def _give_tag(group: Group, places: list[_Place]) -> None:
    group.tag = _tag_of(places) or secrets.randbelow(MOVING_TOKENS - 1) + 1
    for shard, place in zip(group.shards, places, strict=True):
        if len(places) > 1 and not (place.found and place.found.tag == group.tag):
            shard.session.rename(shard.name, None, group.tag)


def _put_back(shard: Shard, found: NameInfo | None) -> None:
    with contextlib.suppress(AttndError):
        if not found or not shard.session.resumed:
            shard.session.close(True)
        elif found.detached:
            shard.session.detach(found.lease, True)
        else:
            shard.session.hurry()
            shard.session.rename(shard.name, found.lease, found.tag)
    shard.session.disconnect()


def _drop_unfinished_copy(group: list[_Place]) -> None:
    staging = _native.staging_name(group[0].name)
    for place in group:
        if place.daemon.sequences_of(staging):
            place.daemon.open(staging, None).close(False)


def _conform(held: dict[Shard, list[_native.Sequence]], wanted: dict[int, list[int]], shard: Shard) -> None:
    """Undoes what reached only some shards."""
    if not shard.session.resumed:
        return
    shard.end_reservation()
    cuts: dict[int, dict[int, int]] = {}
    for each in held[shard]:
        for layer, (length, had) in enumerate(zip(wanted.get(each.id, ()), each.lengths, strict=False)):
            if length < had:
                cuts.setdefault(layer, {})[each.id] = length
    shard.release([each.id for each in held[shard] if each.id not in wanted])
    for layer, lengths in cuts.items():
        shard.truncate(layer, lengths)


def _choose(
    places: dict[str, list[_Place]], listed: dict[str, list[list[_native.Sequence]]], drop_partial: bool
) -> dict[int, _Whole]:
    """The sequences to keep. Of one that a move has left in two groups, that is the later, or else the copy."""
    kept: dict[int, _Whole] = {}
    for label, group in places.items():
        clashes = []
        for whole in _whole_in(label, group, listed[label], drop_partial):
            other = kept.setdefault(whole.first.id, whole)
            if other is whole:
                continue
            original, copy = sorted((other, whole), key=lambda each: each.first.copied_at)
            if original.first.is_superseded_by(copy.first):
                kept[whole.first.id] = copy
            elif copy.first.is_superseded_by(original.first):
                kept[whole.first.id] = original
            else:
                clashes.append(whole.first.id)
        if clashes:
            raise Mismatch(
                f"sequences {some_of(clashes)} are in the groups {kept[clashes[0]].label!r} and {label!r}, and differ: "
                "connect to the stale one alone, and release them there"
            )
    return kept


def _whole_in(
    label: str, group: list[_Place], listed: list[list[_native.Sequence]], drop_partial: bool
) -> list[_Whole]:
    """Each shard has a prefix of one history, so the shortest is in all, unless only some have kept a tree's path.

    In a group that has kept its shards, a sequence that some of them lack was only being started or released.
    """
    layers = make_description(group[0].daemon.description).layers
    was_moving_tokens = len(group) > 1 and group[0].found and group[0].found.tag & MOVING_TOKENS
    by_id = [{each.id: each for each in held} for held in listed]
    whole, broken = [], []
    for sequence in sorted(set().union(*by_id)):
        shares = [held[sequence] for held in by_id if sequence in held]
        lengths = [min(each) for each in zip(*(share.lengths for share in shares), strict=False)]
        if len(shares) < len(group):
            broken += [] if _tag_of(group) else [sequence]
        elif len({None if each.lengths else each.pages for each in shares}) > 1 or any(
            share.lengths != lengths and (was_moving_tokens or not _can_cut(share, lengths, layers)) for share in shares
        ):
            broken.append(sequence)
        else:
            whole.append(_Whole(label, shares[0], lengths))
    if broken and not drop_partial:
        raise Mismatch(
            f"sequences {some_of(broken)} are not whole on all of {[each.daemon.address for each in group]}: "
            "check the addresses or, if a shard has restarted or a call was cut off, release them with "
            "drop_partial=True"
        )
    return whole


def _can_cut(share: _native.Sequence, lengths: list[int], layers: list[Layer]) -> bool:
    return all(
        length == held or first_seen(layer, length) >= first
        for layer, length, held, first in zip(layers, lengths, share.lengths, share.firsts, strict=False)
    )


def _tag_of(group: list[_Place]) -> int:
    """The tag that all of the shards' names carry, or 0 if they have not been together."""
    tags = {each.found.tag & ~MOVING_TOKENS if each.found else 0 for each in group}
    return tags.pop() if len(tags) == 1 else 0


def _find_places(daemons: list[_native.Daemon], name: str) -> list[_Place]:
    """A shard's name has its place in the group, so that heads cannot change places between two connections."""
    count = len(daemons)
    most = _MOST_NAME_BYTES - (len(f"#{count - 1}/{count}") if count > 1 else 0)
    if not 0 < len(name.encode()) <= most:
        raise Malformed(f"name has {len(name.encode())} bytes, but over {count} shards must have 1 to {most}")
    places = []
    for i, daemon in enumerate(daemons):
        own = f"{name}#{i}/{count}" if count > 1 else name
        names = {fields[0]: NameInfo(*fields) for fields in daemon.names()}
        places.append(_Place(daemon, own, names.pop(own, None)))
        for other in names.values():
            if other.sequences and re.fullmatch(re.escape(name) + r"(#\d+/\d+)?", other.name):
                raise Mismatch(
                    f"{daemon.address!r} has sequences as {other.name!r}, but would be {own!r}: give the addresses "
                    "in the order, and the number, that they had"
                )
    holders = {
        found.tag & ~MOVING_TOKENS: f"{own!r} at {daemon.address!r}"
        for daemon, own, found in places
        if found and found.sequences
    }
    if len(holders) > 1:
        raise Mismatch(
            f"{' and '.join(holders.values())} have sequences from different groups: check the addresses, or connect "
            "to the stale one alone, by that name, and close it"
        )
    return places


def _check_fit(groups: list[list[_native.Daemon]]) -> None:
    seen: dict[int, _native.Daemon] = {}
    for group in groups:
        for daemon in group:
            if (twin := seen.setdefault(daemon.instance, daemon)) is not daemon:
                raise Mismatch(f"{twin.address!r} and {daemon.address!r} are one daemon")
            for field in ("layers", "head_dim", "dtype", "page_size", "batch_invariant"):
                _require_same(field, groups[0][0], daemon)
            _require_same("scheduler_pages", group[0], daemon)
            _require_same_layers(groups[0][0], daemon)
    divisions = [divide([make_description(daemon.description) for daemon in group]) for group in groups]
    for layer, of_groups in enumerate(zip(*divisions, strict=True)):
        if len(set(heads := [each.shape.kv_heads for each in of_groups])) > 1:
            raise Mismatch(f"the groups have {heads} K/V heads in all in layer {layer}, but each must have as many")


def _require_same_layers(first: _native.Daemon, other: _native.Daemon) -> None:
    shapes = (make_description(each.description).layers for each in (first, other))
    for layer, pair in enumerate(zip(*shapes, strict=True)):
        for field, one, another in zip(Layer._fields, *pair, strict=True):
            if field != "kv_heads" and one != another:
                raise Mismatch(
                    f"layer {layer}'s {field} is {one} at {first.address!r}, but {another} at {other.address!r}"
                )


def _require_same(field: str, first: _native.Daemon, other: _native.Daemon) -> None:
    descriptions = (make_description(each.description) for each in (first, other))
    one, another = ((vars(each) | vars(each.cache))[field] for each in descriptions)
    if one != another:
        raise Mismatch(f"{field} is {one} at {first.address!r}, but {another} at {other.address!r}")
