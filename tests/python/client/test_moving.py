"""Moving a sequence with `Cluster.move`, and a name with `attnctl move`."""

import contextlib
import itertools
import json
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import ml_dtypes
import numpy as np
import pytest
from proxy import REPLY, REQUEST, Proxy
from support import (
    BIN,
    FREE_PAGES,
    assert_close,
    assert_equal,
    attend,
    draw,
    holdings,
    lengths,
    level,
    levels,
    names_on,
)

import attnd
from attnd import PageTable, Row

EMPTY = ({}, FREE_PAGES)
NUMPY_TYPES = {"bf16": ml_dtypes.bfloat16, "f16": np.float16, "fp8": ml_dtypes.float8_e4m3fn}


def fill(cache, sequence, tokens):
    _, k, v = draw(sequence, tokens, kv_heads=cache.describe().cache.kv_heads)
    cache.append_attend([Row(sequence, tokens=tokens)], k=k, v=v)
    cache.append_attend([Row(sequence, tokens=tokens - 1)], k=v[1:], v=k[1:], layer=1)


def contents(cache, **options):
    return {
        (sequence, layer): [side.tobytes() for side in cache.read(sequence, layer=layer, **options)]
        for sequence in lengths(cache)
        for layer in (0, 1)
    }


def attnctl(*arguments, code=0):
    finished = subprocess.run([BIN / "attnctl", *arguments], capture_output=True, text=True, timeout=120, check=False)
    assert finished.returncode == code, finished.stderr
    return finished


def on_call(proxy, method, count, action):
    """Runs `action` before that call of the method is passed on."""
    calls = iter(range(1, 10**9))

    def hook(called, stage):
        if (called, stage) == (method, REQUEST) and next(calls) == count:
            action()

    proxy.loses = hook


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


def test_attnctl_lists_names_as_text(daemons):
    daemon, name = daemons(), 'a "name"\n\x1b[31m'
    assert attnctl("names", "-a", daemon.address).stdout == ""
    with attnd.connect(daemon.address, name=name, lease=30) as cache:
        fill(cache, 1, 40)
        listed = json.loads(attnctl("names", "-a", daemon.address, "--json").stdout)
        assert listed["names"][0].pop("idle_s") >= 0
        assert listed == {"names": [{"sequences": 1, "pages": 3, "lease_s": 30, "name": name}]}
        heading, line = attnctl("names", "-a", daemon.address).stdout.splitlines()
        *counts, _, shown = line.split(maxsplit=4)
        assert (heading.split()[-1], counts, shown) == ("name", ["1", "3", "30"], json.dumps(name))
        fill(cache, 2, 2)  # it has not been fenced


def test_attnctl_moves_a_name_and_its_scheduler_follows(daemons):
    old, new = daemons(), daemons(page_size=8)
    with attnd.connect(old.address, name="me") as cache:
        fill(cache, 1, 100)
        cache.fork(1, [2])
        cache.fork(1, [3], length=0)
        before = contents(cache)
        finished = attnctl("move", "me", "-a", old.address, "--to", new.address, "--json")
        report = json.loads(finished.stdout)
        assert (report["sequences"], report["bytes"]) == (3, 2 * 199 * 512)
        assert finished.stderr.endswith("###] 100%\n")
        with pytest.raises(attnd.StaleHandle):
            cache.append_attend([1], *draw(0, 1))
    with attnd.connect(new.address, name="me") as cache:
        assert (cache.resumed, contents(cache)) == (True, before)
        assert (holdings(old), holdings(new)[0]) == (EMPTY, {"me": 3})


def test_attnctl_moves_one_shard(daemons):
    first, old, new = (daemons(kv_heads=1) for _ in range(3))
    cache = attnd.connect([first.address, old.address], name="me")
    fill(cache, 1, 32)
    before = contents(cache)
    for unfit, cause in [(first, "another shard"), (daemons(kv_heads=1, page_size=8), "but --to has pages of 8")]:
        assert cause in attnctl("move", "me#1/2", "-a", old.address, "--to", unfit.address, code=2).stderr
    attnctl("move", "me#1/2", "-a", old.address, "--to", new.address, "--chunk-mib=1")
    with pytest.raises(attnd.ShardLost) as lost:
        cache.append_attend([1], *draw(0, 1))
    assert isinstance(lost.value.__cause__, attnd.StaleHandle)
    cache.detach()
    with attnd.connect([first.address, new.address], name="me") as cache:
        assert contents(cache) == before


def test_attnctl_refuses_a_hopeless_move_before_it_fences_anyone(daemons):
    old, taken = daemons(), daemons()
    with (
        attnd.connect(old.address, name="me") as cache,
        attnd.connect(taken.address, name="me") as namesake,
        Proxy(old.address) as alias,
    ):
        fill(cache, 1, 100)
        fill(namesake, 1, 2)

        def error(to, name="me", code=2):
            return attnctl("move", name, "-a", old.address, "--to", to, code=code).stderr

        assert "no such name" in error(taken.address, name="nobody")
        assert "has the name already" in error(alias.address)
        assert "other sequences under that name" in error(taken.address)
        assert "but --to has 2 layers of 2 K/V heads of 64 in f16" in error(daemons(kv_dtype="f16").address)
        assert "needs 7 pages, but --to has 4 free" in error(daemons(pages=20).address)
        assert "has 100 tokens, but --to allows 64" in error(daemons(max_context=64).address)
        assert "needs 25 pages, but --to has 24 free" in error(daemons(page_size=4, pages=40).address)
        assert "7 table entries, but allows 6" in error(daemons(max_table_entries=6).address)
        assert f"no answer from {old.address}-not" in error(f"{old.address}-not", code=3)
        cache.append_attend([Row(2, 0, page_table=PageTable([0]))], *draw(0, 1))
        assert "scheduler's pages" in error(daemons().address)
        assert (len(lengths(cache)), holdings(old)[0], holdings(taken)[0]) == (2, {"me": 2}, {"me": 1})


def test_attnctl_keeps_a_sequence_that_got_scheduler_pages_just_before_the_fence(daemons):
    old, new = daemons(), daemons()
    with Proxy(old.address) as proxy, attnd.connect(old.address, name="me") as cache:
        on_call(proxy, "Open", 1, lambda: cache.append_attend([Row(2, 0, page_table=PageTable([0]))], *draw(0, 1)))
        assert "scheduler's pages" in attnctl("move", "me", "-a", proxy.address, "--to", new.address, code=2).stderr
        assert (holdings(old)[0], holdings(new)) == ({"me": 1}, EMPTY)


@pytest.mark.parametrize("event", ["old dies", "new dies", "the scheduler returns", "Ctrl-C", "attnctl dies"])
def test_attnctl_leaves_the_name_whole_in_one_place(daemons, event):
    old, new = daemons(), daemons(max_tokens=10)
    cache = attnd.connect(old.address, name="me")
    fill(cache, 1, 200)
    before = contents(cache)
    cache.detach()
    action, code, text = {
        "old dies": (old.kill, 3, "Nothing was moved"),
        "new dies": (new.kill, 3, f"no answer from {new.address}"),
        "the scheduler returns": (lambda: attnd.connect(old.address, name="me").detach(), 4, "stale-handle"),
        "Ctrl-C": (lambda: process.send_signal(signal.SIGINT), 130, "interrupted"),
        "attnctl dies": (lambda: process.kill(), -signal.SIGKILL, ""),
    }[event]
    with Proxy(old.address) as proxy:
        on_call(proxy, "ReadCache", 15, action)
        command = [BIN / "attnctl", "move", "me", "-a", proxy.address, "--to", new.address]
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        assert text in process.communicate(timeout=120)[1]
        assert process.returncode == code
    if event == "attnctl dies":
        (left,) = names_on(new).values()
        assert (left["name"][:11], left["lease_s"]) == ("attnd-move-", 60)
    elif event != "new dies":
        assert holdings(new) == EMPTY
    if event != "old dies":
        with attnd.connect(old.address, name="me") as cache:
            assert contents(cache) == before


@contextlib.contextmanager
def cut_off_at(point, *daemons):
    """Proxies that lose everything from one request or reply on. To the daemons, that is their client's death."""
    events = itertools.count()
    with contextlib.ExitStack() as stack:
        proxies = [stack.enter_context(Proxy(daemon.address)) for daemon in daemons]

        def arm(on_loss=lambda: None):
            for proxy in proxies:
                proxy.loses = lambda *_: next(events) >= point and not on_loss()

        yield proxies, arm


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


def kill_attnctl_at(point, old, new):
    """Returns whether the move had that many requests and replies."""
    with cut_off_at(point, old, new) as (proxies, arm):
        started = threading.Event()
        arm(lambda: started.wait() and process.kill())
        command = [BIN / "attnctl", "move", "me", "-a", proxies[0].address, "--to", proxies[1].address]
        process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        started.set()
        return process.wait(60) != 0


def leave_on(daemon, *values):
    cache = attnd.connect(daemon.address, name="me")
    cache.append_attend([Row(1, tokens=len(values))], *level(*values))
    cache.detach()


def test_attnctl_can_die_at_any_point_and_the_same_command_finishes(daemons):
    old, new = daemons(), daemons()
    for point in itertools.count(12):  # before that, it only looks
        leave_on(old, 3, 4)
        was_killed = kill_attnctl_at(point, old, new)
        attnctl("move", "me", "-a", old.address, "--to", new.address)
        with attnd.connect(new.address, name="me") as cache:
            cache.append_attend([1], *level(5))
            assert (levels(cache, 1), holdings(old), holdings(new)[0]) == ([3, 4, 5], EMPTY, {"me": 1})
        if not was_killed:
            break
    assert point > 30


@pytest.mark.parametrize("went_on", [["old"], ["new"], ["old", "new"]], ids=" and ".join)
def test_attnctl_keeps_what_a_scheduler_did_while_the_name_was_on_both(daemons, went_on):
    ends = {"old": daemons(), "new": daemons()}
    leave_on(ends["old"], 3)
    with Proxy(ends["old"].address) as proxy:
        proxy.is_full = lambda method: method == "Close"
        assert (
            "on both daemons" in attnctl("move", "me", "-a", proxy.address, "--to", ends["new"].address, code=4).stderr
        )
    for end in went_on:
        leave_on(ends[end], 4)
    attnctl("move", "me", "-a", ends["old"].address, "--to", ends["new"].address, code=2 if len(went_on) == 2 else 0)
    assert holdings(ends["old"])[0] == ({"me": 1} if len(went_on) == 2 else {})
    with attnd.connect(ends["new"].address, name="me") as cache:
        assert levels(cache, 1) == [3, 4]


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


def test_a_lease_waits_out_a_killed_move_and_reaches_the_target(daemons):
    old, new = daemons(), daemons()
    cache = attnd.connect(old.address, name="me")
    cache.append_attend([1], *level(3))
    assert kill_attnctl_at(30, old, new)
    with pytest.raises(attnd.StaleHandle):
        cache.list_sequences()
    attnctl("move", "me", "-a", old.address, "--to", new.address)
    assert names_on(new)["me"]["lease_s"] == 300
