"""Saves all shards into one file, and restores them from it."""

from __future__ import annotations

import os
import threading
from pathlib import Path
from typing import BinaryIO

from attnd._calls import RawContents
from attnd._cluster import saved_file
from attnd._cluster.group import Group
from attnd._cluster.roster import Roster
from attnd._cluster.saved_file import Manifest, Part, SavedGroup
from attnd._cluster.shard import Shard, on_each, on_live, results_of
from attnd._errors import AttndError, Malformed, SequenceExists


def save(roster: Roster, name: bytes) -> RawContents:
    path = Path(os.path.realpath(os.fsdecode(name)))
    with roster.needing(roster.groups), saved_file.workspace(path) as folder:
        paths = {shard: folder / str(i) for i, shard in enumerate(roster.shards)}
        places = {shard: place for each in roster.groups for shard, place in zip(each.shards, each.places, strict=True)}
        saved = results_of(paths, lambda shard: shard.call(shard.session.save, os.fsencode(paths[shard])))
        parts = results_of(paths, lambda shard: saved_file.measure(places[shard], paths[shard]))
        groups = [
            SavedGroup(group.label, sorted(group.sequences), [parts[shard] for shard in group.shards])
            for group in roster.groups
        ]
        size = saved_file.write(path, Manifest(_shape_of(roster), groups), list(paths.values()))
    return _contents(roster.groups, saved, size)


def restore(roster: Roster, name: bytes) -> RawContents:
    with Path(os.fsdecode(name)).open("rb") as file:
        manifest, end = saved_file.read(file)
        homes = _match(roster, manifest)
        parts: dict[Shard, tuple[int, Part]] = {}
        for home, saved in homes.items():
            for shard, part in zip(home.shards, saved.parts, strict=True):
                parts[shard], end = (end, part), end + part.size
        sequences = [sequence for saved in homes.values() for sequence in saved.sequences]
        with roster.needing(list(homes)):
            on_each(parts, lambda shard: saved_file.check(file, *parts[shard]))
            if taken := [sequence for sequence in sequences if roster.find(sequence)]:
                raise SequenceExists(f"the file has sequence {taken[0]}, but this name has one already")
            try:
                restored = _restore_on_all(file, parts)
                listed = results_of(parts, lambda shard: shard.insist(shard.session.sequences, []))
            except (AttndError, OSError):
                on_live(parts, lambda shard: shard.release(sequences))
                raise
    for home, saved in homes.items():
        wanted = set(saved.sequences)
        roster.take_over(home, [each for shard in home.shards for each in listed[shard] if each.id in wanted])
    on_live(parts, lambda shard: shard.release([]))
    return _contents(list(homes), restored, end)


def _shape_of(roster: Roster) -> str:
    cache = roster.shards[0].description.cache
    layers = [tuple(map(int, (*layer[:2], layer.v_dim or 0, *layer[3:]))) for layer in roster.layers]
    return f"{cache.dtype} in pages of {cache.page_size}, and layers {layers}"


def _match(roster: Roster, manifest: Manifest) -> dict[Group, SavedGroup]:
    if manifest.shape != (own := _shape_of(roster)):
        raise Malformed(f"the file is of another shape: it has {manifest.shape}, but this cache has {own}")
    by_label = {group.label: group for group in roster.groups}
    for saved in manifest.groups:
        if saved.label not in by_label:
            raise Malformed(f"the file has the group {saved.label!r}, but this cluster has only {list(by_label)}")
        if [part.place for part in saved.parts] != by_label[saved.label].places:
            raise Malformed(
                f"the file is of another shape: its {len(saved.parts)} shards divide the heads of the group "
                f"{saved.label!r} in another way than this cluster's {len(by_label[saved.label].shards)}"
            )
    return {by_label[saved.label]: saved for saved in manifest.groups}


def _restore_on_all(file: BinaryIO, parts: dict[Shard, tuple[int, Part]]) -> dict[Shard, RawContents]:
    """A shard's prefixes cannot be taken back, so none keeps its part until all have read theirs and kept the room."""
    prepared = threading.Barrier(len(parts))
    errors: list[Exception] = []

    def confirm() -> bool:
        try:
            prepared.wait()
        except threading.BrokenBarrierError:
            return False
        return True

    def send(shard: Shard) -> RawContents:
        offset, part = parts[shard]
        try:
            with saved_file.as_own_file(file, offset, part.size, lambda: not errors) as path:
                return shard.call(shard.session.restore, path, confirm)
        except Exception as error:
            errors.append(error)
            prepared.abort()
            raise errors[0] from None  # the others are only cut short by it

    return results_of(parts, send)


def _contents(groups: list[Group], of_shards: dict[Shard, RawContents], size: int) -> RawContents:
    sequences, pages = (sum(min(of_shards[shard][i] for shard in each.shards) for each in groups) for i in (1, 2))
    return 1, sequences, pages, size
