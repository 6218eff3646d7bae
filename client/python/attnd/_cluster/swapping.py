"""A sequence is swapped out on all of its shards or on none, as far as their room allows."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator

from attnd._cluster.roster import Roster
from attnd._cluster.shard import on_each, on_live
from attnd._errors import AttndError, Malformed


def swap_out(roster: Roster, sequences: list[int]) -> int:
    if repeated := [sequence for sequence, count in Counter(sequences).items() if count > 1]:
        raise Malformed(f"sequences has {repeated[0]} twice, but each must differ")
    own = roster.by_shard(sequences)
    running = set(sequences) - roster.swapped
    with roster.needing(roster.homes_of(sequences)):
        try:
            on_each(own, lambda shard: shard.swap_out(own[shard]))
        except AttndError:
            back = roster.by_shard(running)
            try:
                on_each((shard for shard in back if not shard.failure), lambda shard: shard.bring_back(back[shard]))
            except AttndError:  # another name has taken the room
                roster.swapped |= running
            raise
    roster.swapped |= running
    return roster.free_pages


@contextlib.contextmanager
def bringing_back(roster: Roster, sequences: Iterable[int]) -> Iterator[None]:
    """For a call that needs their pages. If one shard refuses it, the others may have brought theirs back already."""
    swapped = roster.swapped.intersection(sequences)
    try:
        yield
    except AttndError:
        put_back(roster, swapped)
        raise
    roster.swapped -= swapped


def bring_back(roster: Roster, sequences: Iterable[int]) -> None:
    """Within `bringing_back`, ahead of a call that no shard may refuse for lack of room."""
    own = roster.by_shard(roster.swapped.intersection(sequences))
    on_each(own, lambda shard: shard.bring_back(own[shard]))


def put_back(roster: Roster, sequences: Iterable[int]) -> None:
    """Sends those that should be in the host tier there again, where it has room."""
    own = roster.by_shard(roster.swapped.intersection(sequences))
    on_live(own, lambda shard: shard.swap_out(own[shard]))
