"""Prefixes, the host tier and saved files, where a cluster's shards may differ in what they have or can take."""

import numpy as np
import pytest
from support import assert_equal, draw, holdings, lengths, level, levels

import attnd
from attnd import Row, page_keys

SMALL = {"kv_heads": 1, "pages": 8, "scheduler_pages": 0}
KEYS = page_keys(range(128), 16, "weights")


def addresses(daemons):
    return [daemon.address for daemon in daemons]


def fill(cache, sequence, tokens):
    for layer in 0, 1:
        tensors = draw(layer, 128, kv_heads=cache.describe().cache.kv_heads)
        cache.append_attend([Row(sequence, tokens=tokens)], *(each[:tokens] for each in tensors), layer=layer)


def assert_filled(cache, sequence, tokens):
    for layer in 0, 1:
        assert_equal(np.stack(cache.read(sequence, layer)), np.stack(draw(layer, 128)[1:])[:, :tokens])


def offer(cache, tokens):
    fill(cache, 99, tokens)
    assert cache.publish(99, KEYS) == tokens
    cache.release([99])


def hog(daemon, pages):
    other = attnd.connect(daemon.address, name="hog")
    fill(other, 0, 16 * pages)
    return other


def swapped_on(daemon):
    return [each.swapped for each in daemon_sequences(daemon)]


def daemon_sequences(daemon):
    """Without fencing the cluster."""
    dialed = attnd._native.dial(daemon.address, 10.0, 10.0, None, None, None)
    return [each for name, *_ in dialed.names() if name.startswith("me") for each in dialed.sequences_of(name)]


def test_a_prefix_is_as_long_as_the_shard_that_has_least(daemons):
    shards = [daemons(**SMALL) for _ in range(2)]
    with attnd.connect(addresses(shards), name="me") as cache:
        offer(cache, 96)
        hog(shards[1], 5).close()
        assert cache.adopt(1, KEYS) == 48
        assert_filled(cache, 1, 48)
        assert [holdings(shard)[1] for shard in shards] == [5, 5]
        cache.release([1])
        hog(shards[1], 8).close()
        assert cache.adopt(1, KEYS) == 0
        assert [holdings(shard) for shard in shards] == [({"me#0/2": 0}, 8), ({"me#1/2": 0}, 8)]


def test_no_shard_adopts_the_pages_of_other_heads(daemons):
    a, b, c = (daemons(**SMALL) for _ in range(3))
    with attnd.connect(addresses([a, b]), name="me") as cache:
        offer(cache, 32)
    for address in addresses([b, a]), addresses([a]), a.address, addresses([a, b, c]):
        with attnd.connect(address, name="me") as cache:
            assert cache.adopt(1, KEYS) == 0
    for daemon in a, b:
        with attnd.connect(daemon.address, name="me") as plain:
            offer(plain, 64)
    with attnd.connect(addresses([a, b]), name="me") as cache:
        assert cache.adopt(1, KEYS) == 32
        assert_filled(cache, 1, 32)
    with attnd.connect(addresses([a]), name="me") as cache:
        assert cache.adopt(1, KEYS) == 64


@pytest.mark.parametrize("longer", ["x", "y"])
def test_an_adopted_sequence_starts_in_the_group_with_the_longest_prefix(daemons, longer):
    groups = {"x": addresses([daemons(**SMALL) for _ in range(2)]), "y": daemons(**SMALL | {"kv_heads": 2}).address}
    with attnd.connect(groups, name="me") as cache:
        for label in groups:
            cache.admit_to([label])
            offer(cache, 64 if label == longer else 32)
        cache.admit_to(groups)
        assert (cache.adopt(1, KEYS), cache.group_of(1), cache.describe().cache.free_pages) == (64, longer, 12)
        cache.admit_to(groups.keys() - {longer})
        assert cache.adopt(2, KEYS) == 32
        assert_filled(cache, 1, 64)
        assert_filled(cache, 2, 32)
        assert cache.drop_prefixes() == 6


@pytest.mark.parametrize("appended", [0, 4])
@pytest.mark.parametrize("how", ["adopt", "publish", "fork"])
def test_a_path_through_shared_pages_is_refused_if_one_shard_cannot_copy_them(daemons, how, appended):
    shards = [daemons(**SMALL) for _ in range(2)]
    with attnd.connect(addresses(shards), name="me") as cache:
        if how == "adopt":
            offer(cache, 32)
            cache.adopt(1, KEYS)
        else:
            fill(cache, 1, 32)
            cache.fork(1, [2]) if how == "fork" else cache.publish(1, KEYS)
        for layer in (0, 1) if appended else ():
            cache.append_attend([Row(1, tokens=appended)], *level(5, 6, 7, 8), layer=layer)
        with hog(shards[1], holdings(shards[1])[1]):
            with pytest.raises(attnd.NoPages):
                cache.keep_paths([attnd.KeptPath(1, 20, [3])])
            if appended:
                cache.keep_paths([attnd.KeptPath(1, 32, [1, 3])])
        assert levels(cache, 1, position=32) == ([6, 8] if appended else [])


def test_pages_count_as_shared_after_a_publication_that_only_one_shard_refused(daemons):
    shards = [daemons(**SMALL), daemons(**SMALL, max_context=64)]
    with attnd.connect(addresses(shards), name="me") as cache:
        fill(cache, 1, 32)
        with pytest.raises(attnd.OverLimit):
            cache.publish(1, KEYS)
        with hog(shards[0], 6), pytest.raises(attnd.NoPages):
            cache.keep_paths([attnd.KeptPath(1, 20, [0, 5])])
        assert_filled(cache, 1, 32)


def test_a_full_host_tier_on_one_shard_leaves_all_in_the_pool(daemons):
    shards = [daemons(**SMALL, host_cache_size=pages << 13) for pages in (8, 3)]
    with attnd.connect(addresses(shards), name="me") as cache:
        fill(cache, 1, 32)
        fill(cache, 2, 32)
        cache.swap_out([1])
        with pytest.raises(attnd.NoPages, match="host tier"):
            cache.swap_out([1, 2])
        assert [swapped_on(shard) for shard in shards] == [[True, False]] * 2
        assert_filled(cache, 1, 32)


def test_a_sequence_that_one_shard_cannot_bring_back_stays_swapped_on_all(daemons):
    shards = [daemons(**SMALL, host_cache_size=1 << 20) for _ in range(2)]
    first = attnd.connect(addresses(shards), name="me")
    fill(first, 1, 40)
    first.swap_out([1])
    first.detach()
    with attnd.connect(addresses(shards), name="me") as cache:
        with hog(shards[1], 7):
            for call in (
                lambda: cache.append_attend([1], *level(0)),
                lambda: cache.append_attend([1], level(0)[0]),
                lambda: cache.reserve([1]),
                lambda: cache.read(1),
                lambda: cache.fork(1, [2]),
                lambda: cache.truncate({1: 3}),
                lambda: cache.keep_paths([attnd.KeptPath(1, 0, [2])]),
                lambda: cache.publish(1, KEYS),
            ):
                with pytest.raises(attnd.NoPages):
                    call()
                assert [swapped_on(shard) for shard in shards] == [[True]] * 2
        assert_filled(cache, 1, 40)


@pytest.fixture
def groups(daemons):
    return {
        "x": [daemons(**SMALL, host_cache_size=1 << 20) for _ in range(2)],
        "y": [daemons(**SMALL | {"kv_heads": 2})],
    }


def connect(groups):
    return attnd.connect({label: addresses(each) for label, each in groups.items()}, name="me")


@pytest.fixture
def saved(groups, tmp_path):
    """The daemons are empty again afterwards."""
    with connect(groups) as cache:
        for sequence, label in enumerate(groups):
            cache.admit_to([label])
            fill(cache, sequence, 40 + sequence)
            cache.publish(sequence, KEYS)
        cache.swap_out([0])
        assert cache.save(tmp_path / "cache") == attnd.Contents(1, 2, 4, (tmp_path / "cache").stat().st_size)
        cache.drop_prefixes()
    return tmp_path / "cache"


def assert_empty(cache, groups):
    assert (lengths(cache), cache.adopt(9, KEYS)) == ({}, 0)
    assert not any(daemon_sequences(daemon) for each in groups.values() for daemon in each)


def test_a_restore_puts_each_sequence_back_in_its_group(groups, saved):
    assert ([*saved.parent.iterdir()], saved.stat().st_mode & 0o777) == ([saved], 0o600)
    with connect(groups) as cache:
        assert cache.restore(saved) == attnd.Contents(1, 2, 4, saved.stat().st_size)
        assert [(cache.group_of(each.id), each.swapped) for each in cache.list_sequences()] == [
            ("x", True),
            ("y", False),
        ]
        assert cache.adopt(2, KEYS) == 32
        for sequence, tokens in enumerate([40, 41, 32]):
            assert_filled(cache, sequence, tokens)
        cache.append_attend([0, 1], *level(5, 6))
        assert levels(cache, 0, position=40) + levels(cache, 1, position=41) == [5, 6]


def test_a_restore_that_one_daemon_has_no_room_for_changes_none(groups, saved):
    with connect(groups) as cache:
        with hog(groups["y"][0], 7), pytest.raises(attnd.NoPages, match="too large"):
            cache.restore(saved)
        assert_empty(cache, groups)


def test_a_restore_that_one_daemon_refuses_at_its_end_changes_none(groups, saved, daemons):
    groups["y"] = [daemons(**SMALL | {"kv_heads": 2, "max_sequences": 1})]
    with connect(groups) as cache:
        with hog(groups["y"][0], 1):
            with pytest.raises(attnd.NoSlots):
                cache.restore(saved)
            assert cache.drop_prefixes() == 0
        assert_empty(cache, groups)
        assert cache.restore(saved) == attnd.Contents(1, 2, 4, saved.stat().st_size)


def test_a_damaged_file_changes_no_shard(groups, saved):
    whole = saved.read_bytes()
    with connect(groups) as cache:

        def refuse(data, cause):
            saved.write_bytes(data)
            with pytest.raises(attnd.Malformed, match=cause):
                cache.restore(saved)

        for place in [*range(0, 300, 3), *range(300, len(whole), 9973), len(whole) - 1]:
            refuse(whole[:place], "cut short")
            refuse(
                whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :], "damaged|not a saved|version|cut short"
            )
        refuse(whole + b"\n", "more after its end")
        assert_empty(cache, groups)


def test_a_file_fits_only_shards_that_divide_the_heads_as_it_does(groups, saved, daemons):
    other_dtype = {label: [daemons(**SMALL | {"kv_heads": 2, "kv_dtype": "f16"})] for label in groups}
    for others, cause in [
        ({"x": groups["y"], "y": groups["x"]}, "divide the heads of the group 'x' in another way"),
        ({"x": groups["x"]}, "has the group 'y'"),
        (other_dtype, "another shape: it has bf16"),
    ]:
        with connect(others) as cache, pytest.raises(attnd.Malformed, match=cause):
            cache.restore(saved)


def test_one_daemon_says_that_a_file_is_a_clusters(groups, saved):
    cache = attnd.connect(groups["x"][0].address, name="one")
    with cache, pytest.raises(attnd.Malformed, match="saved by a cluster"):
        cache.restore(saved)


def test_a_save_that_fails_leaves_the_older_file_and_clears_what_a_killed_one_left(groups, saved):
    older, left = saved.read_bytes(), saved.with_name("cache.attnd-partial-killed")
    left.mkdir()
    (left / "0").write_bytes(older)
    with connect(groups) as cache:
        with pytest.raises(OSError, match="not a regular file"):
            cache.save(saved.parent)
        groups["y"][0].kill()
        groups["y"][0].start()
        with pytest.raises(attnd.ShardLost):
            cache.save(saved)
    assert ([*saved.parent.iterdir()], saved.read_bytes()) == ([saved], older)
