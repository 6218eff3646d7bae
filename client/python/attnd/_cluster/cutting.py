"""The calls that drop tokens. They cannot be undone, so what any shard would refuse is refused here first."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from functools import partial

from attnd import _native
from attnd._cluster.group import Group
from attnd._cluster.roster import Roster
from attnd._cluster.shard import Shard, on_each, on_live
from attnd._cluster.swapping import bring_back, bringing_back
from attnd._errors import AttndError, BadPosition, Malformed, NoPages, OverLimit
from attnd._types import KeptPath, first_seen

# In the tag of a group's first shard, while its shards may have different tokens at one position.
MOVING_TOKENS = 1 << 63


def truncate(roster: Roster, layer: int, lengths: dict[int, int]) -> int:
    if layer >= len(roster.layers):
        raise Malformed(f"layer is {layer}, but must be below {len(roster.layers)}")
    own = roster.by_shard(lengths)
    with roster.needing(roster.homes_of(lengths)), bringing_back(roster, lengths):
        for each in _listed(own):
            if (held := each.lengths[layer]) < (length := lengths[each.id]):
                raise BadPosition(f"sequence {each.id} has {held} tokens in layer {layer}, not {length}")
            if length < held:
                _check_seen(roster, each, layer, length, "a step after the truncation")
        bring_back(roster, lengths)
        on_each(own, lambda shard: shard.truncate(layer, {sequence: lengths[sequence] for sequence in own[shard]}))
    for sequence, length in lengths.items():
        roster.note_cut(sequence, length)
    return roster.free_pages


def keep_paths(roster: Roster, paths: list[KeptPath]) -> int:
    by_id = _check_form(roster, paths)
    own, homes = roster.by_shard(by_id), roster.homes_of(by_id)
    with roster.needing(homes), bringing_back(roster, by_id):
        if len(own) > 1:
            for each in _listed(own):
                _check_path(roster, each, by_id[each.id])
            bring_back(roster, by_id)
            for home in homes:
                _check_room(roster, home, [by_id[each] for each in own[home.shards[0]]])

        moved = roster.homes_of(path.sequence for path in paths if _moved(path))
        marked = {home.shards[0]: home for home in moved if len(home.shards) > 1}
        try:
            on_each(marked, lambda shard: shard.set_tag(marked[shard].tag | MOVING_TOKENS))
            _keep_on_all({shard: [by_id[each] for each in sequences] for shard, sequences in own.items()})
        finally:
            whole = (shard for shard, home in marked.items() if not home.failed_shard)
            on_live(whole, lambda shard: shard.set_tag(marked[shard].tag))
    for path in paths:
        roster.note_cut(path.sequence, path.position + len(list(path.tokens)))
    return roster.free_pages


def _listed(own: dict[Shard, list[int]]) -> Iterable[_native.Sequence]:
    return itertools.chain(*on_each(own, lambda shard: shard.call(shard.session.sequences, own[shard])))


def _check_seen(roster: Roster, sequence: _native.Sequence, layer: int, position: int, what: str) -> None:
    if sequence.firsts and (needed := first_seen(roster.layers[layer], position)) < (first := sequence.firsts[layer]):
        raise BadPosition(
            f"{what} needs position {needed} of sequence {sequence.id}, but the window of layer {layer} has freed all "
            f"before {first}"
        )


def _check_form(roster: Roster, paths: list[KeptPath]) -> dict[int, KeptPath]:
    by_id: dict[int, KeptPath] = {}
    for path in paths:
        if any(one >= other for one, other in itertools.pairwise(path.tokens)):
            raise Malformed(f"the path of sequence {path.sequence} has a token that is not after the one before it")
        if by_id.setdefault(path.sequence, path) is not path:
            raise Malformed(f"paths has sequence {path.sequence} twice, but each must differ")
    tokens = sum(len(list(path.tokens)) for path in paths)
    for what, count, limit in ("paths", len(paths), "rows"), ("tokens in paths", tokens, "tokens"):
        if count > (most := min(getattr(shard.description.limits, limit) for shard in roster.shards)):
            raise OverLimit(f"the number of {what} is {count}, but limits.{limit} is {most}")
    return by_id


def _check_path(roster: Roster, sequence: _native.Sequence, path: KeptPath) -> None:
    end = path.position + max(path.tokens, default=-1) + 1
    for layer, held in enumerate(sequence.lengths):
        if end > held:
            raise BadPosition(f"a path needs {end} tokens, but sequence {sequence.id} has {held} in layer {layer}")
        _check_seen(roster, sequence, layer, path.position, "the path")


def _moved(path: KeptPath) -> list[int]:
    """The positions that get another token."""
    return [path.position + i for i, token in enumerate(path.tokens) if token != i]


def _pages_to_copy(roster: Roster, path: KeptPath) -> int:
    """At most. A page that has a token from after the shared ones is the sequence's own."""
    shared, size = roster.shared.get(path.sequence, 0), roster.page_size
    if path.position + max(path.tokens, default=0) >= shared:
        shared -= shared % size
    return len({position // size for position in _moved(path) if position < shared})


def _check_room(roster: Roster, home: Group, paths: list[KeptPath]) -> None:
    if pages := sum(_pages_to_copy(roster, path) for path in paths):
        on_each(home.shards, lambda shard: shard.release([]))
        if pages > home.free_pages:
            raise NoPages(f"the paths need {pages} more pages, but {home.free_pages} are free")


def _keep_on_all(own: dict[Shard, list[KeptPath]]) -> None:
    """Once one shard has kept the paths, any that does not is lost."""
    errors: dict[Shard, AttndError] = {}

    def keep(shard: Shard) -> None:
        try:
            shard.free_pages = shard.call(shard.until_not_busy, partial(shard.session.keep_paths, own[shard]))
        except AttndError as error:
            errors[shard] = error

    on_each(own, keep)
    for shard, error in errors.items() if len(errors) < len(own) else ():
        shard.failure = error
    if errors:
        raise next(iter(errors.values()))
