"""Moving a sequence with `Cluster.move`, and what `attnctl move` has in common with that."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import ml_dtypes
import numpy as np
import pytest
from move_support import attnctl, contents, cut_off_at, fill, on_call
from proxy import REPLY, REQUEST, Proxy
from support import (
    FREE_PAGES,
    assert_close,
    assert_equal,
    attend,
    draw,
    holdings,
    level,
    levels,
)

import attnd
from attnd import PageTable, Row

NUMPY_TYPES = {"bf16": ml_dtypes.bfloat16, "f16": np.float16, "fp8": ml_dtypes.float8_e4m3fn}


def move_and_detach(how, cache, old, target):
    """Moves sequence 1, by the cluster while it is open, or by attnctl once it has detached."""
    if how == "cluster":
        cache.move(1, "new")
    cache.detach()
    if how == "attnctl":
        attnctl("move", "me", "-a", old.address, "--to", target.address)


@pytest.mark.parametrize("how", ["cluster", "attnctl"])
@pytest.mark.parametrize("dtype", NUMPY_TYPES)
def test_every_value_keeps_its_bits(daemons, dtype, how):
    kind = np.dtype(NUMPY_TYPES[dtype])
    values = np.arange(2**16).astype(f"u{kind.itemsize}").view(kind).astype(np.float32).reshape(-1, 2, 64)
    options = {"cache_scales": (0.25, 4.0)} if dtype == "fp8" else {}
    k_scale, v_scale = options.get("cache_scales", (1, 1))
    old, new = daemons(kv_dtype=dtype, max_message_bytes=600_000), daemons(kv_dtype=dtype, max_tokens=100)
    groups = {"old": old.address, "new": new.address}
    cache = attnd.connect(groups, name="me")
    with np.errstate(invalid="ignore"):
        cache.append_attend([Row(1, tokens=512)], k=values * k_scale, v=values[::-1] * v_scale, **options)
    before = contents(cache, **options)
    with np.errstate(invalid="ignore"):
        assert_equal(cache.read(1, **options)[0], values * k_scale)
    move_and_detach(how, cache, old, new)
    with attnd.connect(new.address, name="me") as moved:
        assert contents(moved, **options) == before
    assert holdings(old)[1] == FREE_PAGES


def test_a_move_between_groups_of_unlike_shards(daemons):
    whole, split = daemons(), [daemons(kv_heads=1), daemons(kv_heads=1)]
    with attnd.connect({"whole": whole.address, "split": [each.address for each in split]}, name="me") as cache:
        fill(cache, 1, 100)
        cache.fork(1, [2])
        cache.fork(1, [3], length=0)
        before = contents(cache)
        for to in ("split", "split", "whole"):
            for sequence in (1, 2, 3):
                cache.move(sequence, to, chunk_bytes=5000)
                assert (cache.group_of(sequence), contents(cache)) == (to, before)
        assert [holdings(each) for each in split] == [({f"me#{i}/2": 0}, FREE_PAGES) for i in (0, 1)]


@pytest.mark.parametrize("at_read", [1, 4, 9])
@pytest.mark.parametrize("rewound_to", [0, 30, 95, 100])
def test_what_is_appended_or_rewound_meanwhile_is_carried_over(shared_daemon, at_read, rewound_to):
    """The step runs while the move waits to write a chunk that it has read."""
    q, k, v = draw(0, 110)
    stale = draw(1, 100)[1]
    with (
        Proxy(shared_daemon("new").address) as proxy,
        ThreadPoolExecutor(1) as thread,
        attnd.connect({"old": shared_daemon("old").address, "new": proxy.address}, name="carried") as cache,
    ):
        cache.admit_to(["old"])
        first = [np.concatenate([side[:rewound_to], stale[rewound_to:]]) for side in (k, v)]
        cache.append_attend([Row(1, tokens=100)], None, *first)
        rows, new = [Row(1, rewound_to, 9, rewind=True)], slice(rewound_to, rewound_to + 9)
        replies = iter(range(1, 10**9))
        steps = []

        def hook(method, stage):
            if (method, stage) == ("StreamAppendAttend", "reply") and next(replies) == at_read:
                steps.append(thread.submit(cache.append_attend, rows, None, k[new], v[new]))
                wait(steps, timeout=1)

        proxy.loses = hook
        cache.move(1, "new", chunk_bytes=10 * 512)
        steps[0].result()
        end = new.stop + 1
        out = cache.append_attend([1], q[end - 1 : end], k[end - 1 : end], v[end - 1 : end]).out
        assert_equal(cache.read(1)[0], k[:end])
        assert_close(out, attend(q[end - 1 : end], k[:end], v[:end])[0])


def test_a_sequence_keeps_decoding_while_it_moves_back_and_forth(daemons):
    q, k, v = draw(0, 400)
    groups = {"whole": daemons().address, "split": [daemons(kv_heads=1).address, daemons(kv_heads=1).address]}
    moves, is_over = [], threading.Event()

    def keep_moving():
        while not is_over.is_set() or len(moves) < 2:
            cache.move(1, ["split", "whole"][len(moves) % 2], chunk_bytes=16 * 512)
            moves.append(cache.group_of(1))

    with attnd.connect(groups, name="me") as cache, ThreadPoolExecutor(1) as thread:
        cache.append_attend([Row(1, tokens=300)], k=k[:300], v=v[:300])
        mover, out = thread.submit(keep_moving), []
        try:
            for t in range(300, 400):  # each step drafts a wrong token, which the next one drops
                draft = [np.stack([side[t], side[0]]) for side in (q, k, v)]
                out.append(cache.append_attend([Row(1, t, 2, rewind=True)], *draft).out[0])
        finally:
            is_over.set()
        mover.result()
        assert_close(np.stack(out), attend(q[300:], k, v)[0])
        assert_equal(cache.read(1, tokens=400)[1], v)


@pytest.mark.parametrize("victim", ["old", "new"])
def test_either_end_may_die_in_mid_move(daemons, victim):
    ends = {"old": daemons(), "new": daemons()}
    with (
        Proxy(ends["old"].address) as proxy,
        attnd.connect({"old": proxy.address, "new": ends["new"].address}, name="me", reconnect_timeout=0.2) as cache,
    ):
        fill(cache, 1, 100)
        before = contents(cache)
        on_call(proxy, "ReadCache", 5, ends[victim].kill)
        with pytest.raises(attnd.ShardLost) as lost:
            cache.move(1, "new", chunk_bytes=5000)
        if victim == "old":
            assert (lost.value.sequences, holdings(ends["new"])) == ([1], ({"me": 0}, FREE_PAGES))
        else:
            assert (lost.value.sequences, cache.group_of(1), contents(cache)) == ([], "old", before)


def test_a_move_that_is_refused_leaves_nothing_behind(daemons):
    old, new = daemons(), daemons(pages=20)
    with Proxy(old.address) as proxy, attnd.connect({"old": proxy.address, "new": new.address}, name="me") as cache:
        fill(cache, 1, 100)
        before = contents(cache)
        with pytest.raises(attnd.NoPages):
            cache.move(1, "new", chunk_bytes=5000)
        assert (contents(cache), holdings(new)) == (before, ({"me": 0}, 4))

        cache.append_attend([Row(2, 0, page_table=PageTable([0]))], *draw(0, 1))
        for sequence, to, kind in [
            (2, "new", attnd.Malformed),
            (3, "new", attnd.NoSequence),
            (1, "x", attnd.Malformed),
        ]:
            with pytest.raises(kind):
                cache.move(sequence, to)

        on_call(proxy, "ReadCache", 2, lambda: cache.discard([1]))
        cache.append_attend([Row(1, 0, 30, rewind=True)], *draw(0, 30))
        cache.append_attend([Row(1, 0, 30, rewind=True)], *draw(0, 30), layer=1)
        with pytest.raises(attnd.NoSequence, match="released while"):
            cache.move(1, "new", chunk_bytes=5000)
        assert holdings(new) == ({"me": 0}, 4)


def test_a_move_does_not_use_up_another_steps_reservation(daemons):
    old, first, tight = daemons(), daemons(kv_heads=1), daemons(kv_heads=1, pages=16 + 7)
    with Proxy(old.address) as source, Proxy(first.address) as slow, ThreadPoolExecutor() as threads:
        cache = attnd.connect({"old": source.address, "new": [tight.address, slow.address]}, name="me")
        for sequence, group in [(1, "old"), (2, "new")]:
            cache.admit_to([group])
            cache.append_attend([Row(sequence, tokens=32)], *draw(0, 32))
        reading, reserved = threading.Event(), threading.Event()
        source.loses = lambda *event: event == ("ReadCache", REQUEST) and (reading.set() or not reserved.wait(30))
        on_call(slow, "Truncate", 1, lambda: (reserved.set(), wait([move], timeout=1)))
        move = threads.submit(cache.move, 1, "new", chunk_bytes=16 * 512)
        assert reading.wait(30)
        q, k, v = draw(1, 110)
        assert_close(cache.append_attend([Row(2, 0, 110, rewind=True)], q, k, v).out, attend(q, k, v)[0])
        assert isinstance(move.exception(), attnd.NoPages)
        assert [cache.group_of(1), cache.group_of(2)] == ["old", "new"]
        cache.close()


def test_a_cluster_can_die_at_any_point_of_a_move(daemons):
    old, *new = daemons(), daemons(kv_heads=1), daemons(kv_heads=1)
    for point in itertools.count():
        with cut_off_at(point, old, *new) as (proxies, arm):
            groups = {"old": proxies[0].address, "new": [each.address for each in proxies[1:]]}
            mover = attnd.connect(groups, name="me", reconnect_timeout=0)
            mover.admit_to(["old"])
            mover.append_attend([Row(1, tokens=2)], *level(3, 4))
            arm()
            with contextlib.suppress(attnd.ShardLost):
                mover.move(1, "new")
        with attnd.connect({"old": old.address, "new": [each.address for each in new]}, name="me") as cache:
            assert levels(cache, 1) == [3, 4]
            cache.move(1, "new")
            cache.append_attend([Row(1, 2)], *level(5))
            assert (cache.group_of(1), levels(cache, 1), holdings(old)[1]) == ("new", [3, 4, 5], FREE_PAGES)
        if not any(proxy.losses for proxy in proxies):
            break
    assert point > 15


@pytest.mark.parametrize(("lost", "method", "home"), [("old", "Release", "new"), ("new", "Import", "old")])
def test_a_group_that_was_cut_off_in_mid_switch_comes_back_with_its_stale_copy(daemons, lost, method, home):
    groups = {"old": daemons().address, "new": daemons().address}
    with Proxy(groups[lost]) as proxy:
        cache = attnd.connect(groups | {lost: proxy.address}, name="me", reconnect_timeout=0)
        cache.admit_to(["old"])
        cache.append_attend([1], *level(3))
        proxy.loses = lambda *event: proxy.losses or event == (method, REQUEST if lost == "old" else REPLY)
        with contextlib.suppress(attnd.ShardLost):
            cache.move(1, "new")
        cache.append_attend([Row(1, 0, rewind=True)], *level(4))
        cache.detach()
    with attnd.connect(groups, name="me") as cache:
        assert (cache.group_of(1), levels(cache, 1), cache.describe().cache.free_pages) == (
            home,
            [4],
            2 * FREE_PAGES - 1,
        )


@pytest.mark.parametrize("end", ["old", "new"])
def test_a_move_outlasts_a_short_outage(daemons, end):
    groups = {"old": daemons().address, "new": daemons().address}
    with Proxy(groups[end]) as proxy, attnd.connect(groups | {end: proxy.address}, name="me") as cache:
        fill(cache, 1, 100)
        before, events = contents(cache), itertools.count()
        proxy.loses = lambda *_: 12 <= next(events) < 16
        cache.move(1, "new", chunk_bytes=5000)
        assert (proxy.losses, cache.group_of(1), contents(cache)) == (4, "new", before)


@pytest.mark.parametrize("how", ["cluster", "attnctl"])
def test_a_move_needs_no_spare_slot_and_outlasts_a_busy_daemon(daemons, how):
    old, new = daemons(max_calls=2), daemons(max_sequences=1, max_tokens=10)
    with Proxy(new.address) as proxy:
        cache = attnd.connect({"old": old.address, "new": proxy.address}, name="me")
        fill(cache, 1, 100)
        before, refusals = contents(cache), [True] * 3
        proxy.is_full = lambda method: method == "StreamAppendAttend" and refusals and refusals.pop()
        move_and_detach(how, cache, old, proxy)
    with attnd.connect(new.address, name="me") as moved:
        assert (refusals, contents(moved)) == ([], before)
