"""Taking over what an earlier client left on a cluster's daemons."""

from __future__ import annotations

from attnd._errors import Mismatch, some_of
from attnd._group import Group
from attnd._types import SequenceInfo


def adopt(
    groups: list[Group], listed: list[list[dict[int, SequenceInfo]]], drop_partial: bool
) -> dict[int, tuple[Group, SequenceInfo]]:
    """Picks the sequences to keep from those that each group's shards have, and gives their homes and lengths."""
    kept: dict[int, tuple[Group, SequenceInfo]] = {}
    for group, held in zip(groups, listed, strict=True):
        whole = _whole_in(group, held, drop_partial)
        if twice := [info.id for info in whole if info.id in kept]:
            raise Mismatch(
                f"sequences {some_of(twice)} are in the groups {kept[twice[0]][0].label!r} and {group.label!r}: "
                "connect to the one that was lost or moved from, alone, and release them there"
            )
        kept.update((info.id, (group, info)) for info in whole)
    return kept


def _whole_in(group: Group, listed: list[dict[int, SequenceInfo]], drop_partial: bool) -> list[SequenceInfo]:
    """Each shard has a prefix of one history, so the shortest is in all.

    In a group that has kept its shards, a sequence that some of them lack was only being started or released.
    """
    whole, partial = [], []
    for sequence in sorted(set().union(*listed)):
        shares = [held[sequence] for held in listed if sequence in held]
        if len(shares) < len(listed):
            partial += [] if group.tag else [sequence]
        elif len({None if info.lengths else info.pages for info in shares}) > 1:
            partial.append(sequence)
        else:
            lengths = [min(each) for each in zip(*(info.lengths for info in shares), strict=True)]
            whole.append(SequenceInfo(sequence, lengths, shares[0].pages))
    if partial and not drop_partial:
        raise Mismatch(
            f"sequences {some_of(partial)} are not whole on all of {[shard.address for shard in group.shards]}: "
            "check the addresses or, if a shard has restarted, release them with drop_partial=True"
        )
    return whole
