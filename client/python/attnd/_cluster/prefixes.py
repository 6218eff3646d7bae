"""The prefix cache. Each shard has an index of its own, and evicts by itself."""

from __future__ import annotations

import hashlib

import numpy as np

from attnd._cluster.group import Group
from attnd._cluster.roster import Roster
from attnd._cluster.shard import Shard, on_each, on_live, results_of
from attnd._cluster.swapping import bring_back, bringing_back
from attnd._errors import AttndError, NoPages, NoSlots, SequenceExists
from attnd._keys import KEY_BYTES


def publish(roster: Roster, sequence: int, keys: bytes) -> int:
    [home] = roster.homes_of([sequence])
    with roster.needing([home]), bringing_back(roster, [sequence]):
        bring_back(roster, [sequence])
        own = _keys_by_shard(home, keys)
        published = [0]

        def offer(shard: Shard) -> int:
            tokens = shard.call(shard.session.publish, sequence, own[shard])
            published.append(tokens)
            return tokens

        try:
            return min(on_each(own, offer))
        finally:  # a shard may have published what another refused
            roster.note_shared([sequence], max(published))


def adopt(roster: Roster, sequence: int, keys: bytes) -> int:
    """Groups are tried in turn, so that a client that dies in here leaves the sequence in one at most."""
    if roster.find(sequence):
        raise SequenceExists(f"sequence {sequence} is already one of this name's")
    live = sorted(roster.live_admitting(), key=lambda group: -group.free_pages)
    found: dict[Group, int] = {}
    refusals: list[AttndError] = []
    for group in live:
        try:
            found[group] = tokens = _adopt_in(roster, group, sequence, keys)
        except (NoPages, NoSlots) as refusal:
            refusals.append(refusal)
            continue
        is_last = group is live[-1] or tokens == len(keys) // KEY_BYTES * roster.page_size
        if tokens and is_last and max(found, key=found.__getitem__) is group:
            return _settle(roster, group, sequence, tokens)
        on_live(group.shards if tokens else (), lambda shard: shard.release([sequence]))

    if any(found.values()):
        best = max(found, key=found.__getitem__)
        return _settle(roster, best, sequence, _adopt_in(roster, best, sequence, keys))
    if refusals:
        raise refusals[0]
    return 0


def drop_prefixes(roster: Roster) -> int:
    """A lost shard may keep its prefixes, so that is raised, but only once the others have dropped theirs."""
    try:
        dropped = results_of(roster.shards, lambda shard: shard.call(shard.until_not_busy, shard.session.drop_prefixes))
    except AttndError:
        with roster.needing(roster.groups):
            raise
    return sum(max(dropped[shard] for shard in group.shards) for group in roster.groups)


def _keys_by_shard(group: Group, keys: bytes) -> dict[Shard, bytes]:
    """A shard's keys are masked with a hash of the heads that it has, since its daemon may serve others elsewhere."""
    if len(group.shards) == 1:
        return {group.shards[0]: keys}
    each = np.frombuffer(keys, np.uint8).reshape(-1, KEY_BYTES)
    masks = (hashlib.sha256(place.encode()).digest() for place in group.places)
    return {
        shard: (each ^ np.frombuffer(mask, np.uint8)).tobytes() for shard, mask in zip(group.shards, masks, strict=True)
    }


def _adopt_in(roster: Roster, group: Group, sequence: int, keys: bytes) -> int:
    """A shard that finds more than another asks again for less, as a window may lack the pages for a cut.

    It may then find less still, so this repeats until they agree.
    """
    own, asking = _keys_by_shard(group, keys), group.shards
    held: dict[Shard, int] = {}

    def ask(shard: Shard) -> None:
        if held.pop(shard, 0):
            shard.release([sequence])
        held[shard] = shard.call(shard.session.adopt, sequence, own[shard])

    with roster.needing([group]):
        try:
            while asking:
                on_each(asking, ask)
                least = min(held.values())
                asking = [shard for shard in group.shards if held[shard] > least]
                own = {shard: own[shard][: least // roster.page_size * KEY_BYTES] for shard in group.shards}
        except AttndError:
            on_live(group.shards, lambda shard: shard.release([sequence]))
            raise
    return least


def _settle(roster: Roster, group: Group, sequence: int, tokens: int) -> int:
    if tokens:
        group.sequences.add(sequence)
        roster.note_shared([sequence], tokens)
        on_live(group.shards, lambda shard: shard.release([]))
    return tokens
