"""Several daemons as one cache. The cases that take a `cache` run on two shards too."""

import asyncio
import contextlib
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from proxy import REPLY, REQUEST, Proxy
from support import BACKEND, FREE_PAGES, SHAPE, assert_close, assert_equal, attend, draw, holdings, lengths, names_on

import attnd
from attnd import PageTable, Row


@pytest.fixture
def shards(daemons):
    return daemons(kv_heads=1), daemons(kv_heads=1)


def addresses(daemons):
    return [daemon.address for daemon in daemons]


def fill(cache, sequence, tokens, seed=0):
    q, k, v = draw(seed, tokens)
    for layer in range(SHAPE["layers"]):
        cache.append_attend([Row(sequence, tokens=tokens)], q, k, v, layer=layer)
    return k, v


def hog(daemon, leaving=0):
    """Another name, which takes all of a shard's pages but that many."""
    other = attnd.connect(daemon.address, name="hog")
    tokens = 16 * (other.describe().cache.free_pages - leaving)
    other.append_attend([Row(0, tokens=tokens)], None, *draw(0, tokens, kv_heads=1)[1:])
    return other


def random_call(rng, seed):
    """Now and then it is one that must be refused."""
    sequence, layer = rng.randrange(6), rng.randrange(2)
    kind = rng.choices(["step", "fork", "release", "read", "move"], [20, 2, 1, 2, 2])[0]
    if kind == "fork":
        target, length = rng.randrange(6), rng.choice([None, 0, 5])
        return lambda cache: cache.fork(sequence, [target], length)
    if kind == "release":
        return lambda cache: cache.release([sequence]) and None
    if kind == "read":
        return lambda cache: cache.read(sequence, layer=layer)
    if kind == "move":
        to = rng.choice(["split", "whole"])
        return lambda cache: (
            cache.move(sequence, to, chunk_bytes=8192) if hasattr(cache, "move") else cache.read(sequence) and None
        )
    rows = []
    for each in rng.sample(range(6), rng.randrange(1, 4)):
        rewinds = rng.random() < 0.15
        rows.append(Row(each, rng.randrange(12) if rewinds else None, rng.choice([1, 1, 3, 20]), rewinds))
    rows.insert(rng.randrange(len(rows)), Row(99, 0, 0))
    tensors = draw(seed, sum(row.tokens for row in rows), q_heads=6, kv_heads=3)
    return lambda cache: cache.append_attend(rows, *tensors, layer=layer, sinks=np.arange(6), return_lse=True)


def outcome(call, cache):
    try:
        return call(cache) or ()
    except attnd.Refused as refused:
        return refused.reason


@pytest.mark.parametrize("seed", range(3))
def test_random_calls_give_what_one_engine_gives(daemons, seed):
    split, whole = [daemons(kv_heads=2), daemons(kv_heads=1)], daemons(kv_heads=3)
    rng, reasons = random.Random(seed), set()
    with (
        attnd.connect(
            {"split": addresses(split), "whole": whole.address}, name="me", lane={whole.address: whole.lane}
        ) as cluster,
        attnd.Engine(backend=BACKEND, **SHAPE | {"kv_heads": 3}) as engine,
    ):
        for i in range(150):
            call = random_call(rng, i)
            got, want = outcome(call, cluster), outcome(call, engine)
            if isinstance(want, str):
                assert got == want
                reasons.add(want)
                continue
            assert len(got) == len(want)
            for index, (mine, other) in enumerate(zip(got, want, strict=True)):
                (assert_close if len(want) == 4 and index in (0, 3) else assert_equal)(mine, other)
            assert lengths(cluster) == lengths(engine)
    assert reasons
    assert [holdings(daemon) for daemon in (*split, whole)] == [({}, FREE_PAGES)] * 3


def test_pipelined_steps_are_joined_in_head_order(shards):
    q, k, v = draw(0, 40)

    async def decode(cache):
        pending = [cache.submit([1], q[[t]], k[[t]], v[[t]]) for t in range(40)]
        return [(await each).out for each in reversed(pending)][::-1]

    with attnd.connect(addresses(shards), name="me") as cache:
        assert_close(np.concatenate(asyncio.run(decode(cache))), attend(q, k, v)[0])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"layers": 3}, "layers is 2 at .* but 3"),
        ({"head_dim": 32}, "head_dim"),
        ({"kv_dtype": "f16"}, "dtype is bf16 at .* but f16"),
        ({"page_size": 8}, "page_size"),
        ({"batch_invariant": True}, "batch_invariant"),
        ({"scheduler_pages": 8}, "scheduler_pages"),
    ],
)
def test_shards_that_do_not_fit_are_refused_before_a_name_is_opened(shared_daemon, daemons, settings, cause):
    odd = daemons(**settings)
    with pytest.raises(attnd.Mismatch, match=cause):
        attnd.connect([shared_daemon().address, odd.address], name="me")
    assert holdings(odd)[0] == {}


def test_other_layouts_that_cannot_work(shards, daemons):
    a, b = addresses(shards)
    with Proxy(a) as alias, pytest.raises(attnd.Mismatch, match="are one daemon"):
        attnd.connect([a, alias.address], name="me")
    with pytest.raises(attnd.Mismatch, match=r"\[2, 3\] K/V heads"):
        attnd.connect({"x": [a, b], "y": daemons(kv_heads=3).address}, name="me")
    for address in ([], {}, {"x": []}, [a, 5], [[a]], {0: a}):
        with pytest.raises(attnd.Malformed, match="the address is"):
            attnd.connect(address, name="me")
    with pytest.raises(attnd.Malformed, match="lane is"):
        attnd.connect([a, b], name="me", lane=shards[0].lane)
    for name in ("", "x" * 125):
        with pytest.raises(attnd.Malformed, match="must have 1 to 124"):
            attnd.connect([a, b], name=name)


def test_heads_cannot_change_places_between_connections(shards):
    cache = attnd.connect(addresses(shards), name="me")
    k, _ = fill(cache, 1, 5)
    with pytest.raises(attnd.Mismatch, match=r"me#1/2.*would be 'me#0/2'"):
        attnd.connect(addresses(shards)[::-1], name="me")
    assert_equal(cache.read(1)[0], k)  # it has not been fenced
    cache.detach()
    with attnd.connect(addresses(shards), name="me") as cache:
        assert cache.resumed
        assert_equal(cache.read(1)[0], k)


REFUSED_STEPS = {
    "an append": [Row(1, tokens=30)],
    "a new sequence": [Row(1), Row(7, tokens=30)],
    "a rewind": [Row(1, 3, 60, rewind=True)],
    "a write to a shared page": [Row(2)],
}


@pytest.mark.parametrize("full", [0, 1])
@pytest.mark.parametrize("kind", REFUSED_STEPS)
def test_a_refusal_by_one_shard_leaves_all_as_they_were(shards, full, kind):
    rows = REFUSED_STEPS[kind]
    with attnd.connect(addresses(shards), name="me") as cache:
        k, _ = fill(cache, 1, 20)
        fill(cache, 3, 5)
        cache.fork(3, [2])
        tensors = draw(1, sum(row.tokens for row in rows))
        with hog(shards[full]):
            before = [holdings(shard) for shard in shards], cache.list_sequences()
            with pytest.raises(attnd.NoPages):
                cache.append_attend(rows, *tensors)
            assert ([holdings(shard) for shard in shards], cache.list_sequences()) == before
            assert_equal(cache.read(1)[0], k)
        assert_equal(cache.append_attend(rows, *tensors).k_rd, tensors[1])


def test_a_refused_step_does_not_write_to_the_schedulers_pages(daemons):
    shards = daemons(kv_heads=1), daemons(kv_heads=1, max_sequences=1)
    with attnd.connect(addresses(shards), name="me") as cache:
        k = cache.append_attend([Row(1, 0, page_table=PageTable([3]))], *draw(0, 1)).k_rd
        with pytest.raises(attnd.NoSlots):
            cache.append_attend([Row(2, 0, page_table=PageTable([3]))], *draw(1, 1))
        assert_equal(cache.read(1, tokens=1)[0], k)


def test_a_refused_fork_is_undone(daemons):
    shards = daemons(kv_heads=1), daemons(kv_heads=1, max_sequences=2)
    with attnd.connect(addresses(shards), name="me") as cache:
        fill(cache, 1, 5)
        with pytest.raises(attnd.NoSlots):
            cache.fork(1, [2, 3])
        assert holdings(shards[0])[0] == {"me#0/2": 1}


def test_steps_behind_a_refused_one_fail_on_every_group(daemons):
    roomy, full = daemons(kv_heads=1), daemons(kv_heads=1)
    with attnd.connect({"roomy": roomy.address, "full": full.address}, name="me") as cache:
        for sequence, group in [(1, "roomy"), (2, "full"), (3, "roomy")]:
            cache.admit_to([group])
            cache.append_attend([Row(sequence, tokens=16)], *draw(0, 16, kv_heads=1))
        with hog(full):
            steps = [cache.submit(rows, *draw(1, len(rows), kv_heads=1)) for rows in ([1, 2], [1], [3])]
            with pytest.raises(attnd.BadPosition):
                steps[1].result()
            with pytest.raises(attnd.NoPages):
                steps[0].result()
            steps[2].result()
            assert lengths(cache) == {1: [16, 0], 2: [16, 0], 3: [17, 0]}


def test_no_other_name_can_take_the_pages_of_a_rewind(shards):
    with Proxy(shards[1].address) as proxy, attnd.connect([shards[0].address, proxy.address], name="me") as cache:
        cache.append_attend([Row(1, tokens=40)], *draw(0, 40))
        with contextlib.ExitStack() as hogs:

            def take_the_rest(method, stage):
                if method.endswith("AppendAttend") and stage == REQUEST:
                    hogs.enter_context(hog(shards[1]))

            proxy.loses = take_the_rest
            q, k, v = draw(1, 100)
            assert_close(cache.append_attend([Row(1, 0, 100, rewind=True)], q, k, v).out, attend(q, k, v)[0])
            assert holdings(shards[1]) == ({"hog": 1, "me#1/2": 1}, 0)


@pytest.mark.parametrize("stage", [REQUEST, REPLY])
@pytest.mark.parametrize("method", ["Reserve", "Truncate", "StreamAppendAttend"])
def test_a_lost_call_to_one_shard_is_repeated(shards, method, stage):
    q, k, v = draw(0, 12)
    with Proxy(shards[0].address) as proxy, attnd.connect([proxy.address, shards[1].address], name="me") as cache:
        proxy.lose((method, stage))
        cache.append_attend([Row(1, tokens=12)], q, k, v[::-1])
        assert_close(cache.append_attend([Row(1, 0, 12, rewind=True)], q, k, v).out, attend(q, k, v)[0])
        assert proxy.losses == 1


@pytest.mark.parametrize("rewinds", [False, True])
def test_a_shard_that_dies_in_mid_step_is_named_with_its_sequences(shards, daemons, rewinds):
    other = daemons()
    with Proxy(shards[1].address) as proxy:
        groups = {"split": [shards[0].address, proxy.address], "whole": other.address}
        with attnd.connect(groups, name="me", reconnect_timeout=0.2) as cache:
            for sequence, group in [(1, "split"), (2, "split"), (3, "whole")]:
                cache.admit_to([group])
                k, _ = fill(cache, sequence, 16)
            cache.admit_to(groups)
            proxy.loses = lambda method, stage: (
                method.endswith("AppendAttend") and stage == REPLY and not shards[1].kill()
            )
            with pytest.raises(attnd.ShardLost, match=r"sequences \[1, 2\]") as lost:
                cache.append_attend([Row(1, 16 - rewinds, rewind=rewinds), 3], *draw(1, 2))
            assert (lost.value.address, lost.value.sequences) == (proxy.address, [1, 2])

            for call in (cache.list_sequences, lambda: cache.read(2), lambda: cache.append_attend([2], *draw(1, 1))):
                with pytest.raises(attnd.ShardLost):
                    call()
            assert_equal(cache.read(3)[0], k)
            cache.release(lost.value.sequences)
            assert holdings(shards[0])[1] == FREE_PAGES
            fill(cache, 1, 3)
            assert lengths(cache) == {1: [3, 3], 3: [16, 16]}


def test_a_restarted_shard_loses_nothing_until_that_is_asked_for(shards):
    cache = attnd.connect(addresses(shards), name="me")
    fill(cache, 4, 20)
    cache.detach()
    shards[1].kill()
    shards[1].start()
    with pytest.raises(attnd.Mismatch, match=r"sequences \[4\] are not whole"):
        attnd.connect(addresses(shards), name="me")
    assert [holdings(shard)[0] for shard in shards] == [{"me#0/2": 1}, {}]
    with attnd.connect(addresses(shards), name="me", drop_partial=True) as cache:
        assert (cache.resumed, lengths(cache), cache.describe().cache.free_pages) == (False, {}, FREE_PAGES)


def test_a_step_that_a_dead_client_left_on_one_shard_is_undone(shards):
    cache = attnd.connect(addresses(shards), name="me")
    fill(cache, 1, 16)
    half = attnd.connect(shards[0].address, name="me#0/2")
    half.append_attend([Row(1, 16), 2], *draw(1, 2, kv_heads=1), layer=1)
    half.detach()
    with attnd.connect(addresses(shards), name="me") as resumed:
        assert lengths(resumed) == {1: [16, 16]}
        assert holdings(shards[0])[1] == FREE_PAGES - 1
    cache.close()


def test_a_shard_that_was_replaced_cannot_come_back(shards, daemons):
    (a, old), new = addresses(shards), daemons(kv_heads=1).address
    for second, tokens in [(old, 5), (new, 100)]:
        cache = attnd.connect([a, second], name="me", drop_partial=True)
        fill(cache, 1, tokens)
        cache.detach()
    with pytest.raises(attnd.Mismatch, match="from different groups"):
        attnd.connect([a, old], name="me", drop_partial=True)
    with attnd.connect([a, new], name="me") as cache:
        assert lengths(cache) == {1: [100, 100]}


@pytest.mark.parametrize("sequence", [1, 2])
def test_a_lost_step_is_not_refused_by_a_shard_that_is_too_busy_for_its_repeat(shards, sequence):
    with Proxy(shards[0].address) as proxy, attnd.connect([proxy.address, shards[1].address], name="me") as cache:
        fill(cache, 1, 16)
        proxy.lose(("StreamAppendAttend", REPLY))
        refusals = [True] * 2
        proxy.is_full = lambda method: (
            method == "StreamAppendAttend" and proxy.losses > 0 and refusals and refusals.pop()
        )
        assert_equal(cache.append_attend([sequence], *draw(1, 1)).k_rd, draw(1, 1)[1])
        assert (refusals, holdings(shards[0])[1]) == ([], FREE_PAGES - 2)


def test_closing_waits_for_a_busy_shard_and_then_says_so(shards):
    with Proxy(shards[0].address) as proxy:
        group, refusals = [proxy.address, shards[1].address], [True] * 3
        proxy.is_full = lambda method: method == "Close" and bool(refusals) and refusals.pop()
        attnd.connect(group, name="me").close()
        assert holdings(shards[0])[0] == {}
        proxy.is_full = lambda method: method == "Close"
        with pytest.raises(attnd.NoSlots):
            attnd.connect(group, name="me", reconnect_timeout=0.1).close()
        assert holdings(shards[1])[0] == {}


@pytest.mark.parametrize("rewinds", [False, True])
def test_a_refusal_names_the_group_and_the_callers_row(daemons, rewinds):
    groups = {"a": daemons().address, "b": daemons().address}
    with attnd.connect(groups, name="me") as cache:
        cache.append_attend([1, 2], *draw(0, 2))
        with pytest.raises(attnd.BadPosition, match=r"rows\[1\].*" + groups["b"]) as refused:
            cache.append_attend([Row(1, 0, rewind=True) if rewinds else 1, Row(2, 9)], *draw(0, 2))
        assert refused.value.group == "b"


def test_a_refusal_waits_for_no_later_step(daemons):
    with (
        Proxy(daemons().address) as proxy,
        attnd.connect({"slow": proxy.address, "quick": daemons().address}, name="me") as cache,
        ThreadPoolExecutor() as threads,
    ):
        cache.append_attend([1, 2], *draw(0, 2))
        refused = cache.submit([2], *draw(0, 1), softcap=-1)
        held, go_on = threading.Event(), threading.Event()
        proxy.loses = lambda *event: event == ("StreamAppendAttend", REPLY) and (held.set() or not go_on.wait(30))
        slow = threads.submit(cache.append_attend, [1], *draw(0, 1))
        assert held.wait(30)
        with pytest.raises(attnd.Malformed):
            refused.result(timeout=20)
        assert not slow.done()
        go_on.set()
        slow.result()
        assert proxy.losses == 0


def test_a_sequence_in_two_groups_is_refused(daemons):
    groups = {"a": daemons().address, "b": daemons().address}
    for address in groups.values():
        cache = attnd.connect(address, name="me")
        fill(cache, 5, 1)
        cache.detach()
    with pytest.raises(attnd.Mismatch, match=r"\[5\] are in the groups 'a' and 'b'"):
        attnd.connect(groups, name="me", drop_partial=True)


def test_new_sequences_go_where_there_is_most_room(daemons):
    with attnd.connect({"a": daemons().address, "b": daemons().address}, name="me") as cache:
        assert cache.describe().cache.free_pages == 2 * FREE_PAGES
        rows = [Row(1, tokens=100), Row(2, tokens=20), Row(3, tokens=20)]
        assert cache.append_attend(rows, *draw(0, 140)).free_pages == 2 * FREE_PAGES - 11
        cache.fork(1, [4])
        assert [cache.group_of(sequence) for sequence in (1, 2, 3, 4)] == ["a", "b", "b", "a"]
        with pytest.raises(attnd.Malformed, match="no group 'c'"):
            cache.admit_to(["c"])


def test_placing_counts_steps_in_flight_and_slots_and_other_names(daemons):
    a, b = daemons(kv_heads=1, max_sequences=5), daemons(kv_heads=1)
    with attnd.connect({"a": a.address, "b": b.address}, name="me") as cache:
        for step in [cache.submit([Row(i, tokens=800)], *draw(0, 800, kv_heads=1)) for i in range(8)]:
            step.result()
        for sequence in range(8, 14):
            cache.append_attend([sequence], *draw(0, 1, kv_heads=1))
        assert holdings(a)[0] == {"me": 5}
        cache.release(range(14))
        with hog(a):
            with pytest.raises(attnd.NoPages):
                cache.append_attend([1], *draw(0, 1, kv_heads=1))
            cache.append_attend([1], *draw(0, 1, kv_heads=1))


def test_waiting_for_a_dead_shard_keeps_the_others_leases(daemons):
    dying, healthy = daemons(), daemons()
    with attnd.connect({"a": dying.address, "b": healthy.address}, name="me", lease=2, reconnect_timeout=4) as cache:
        k = cache.append_attend([1, 2], *draw(0, 2)).k_rd
        dying.kill()
        with pytest.raises(attnd.ShardLost):
            cache.submit([1], *draw(0, 1)).result()
        assert_equal(cache.read(2)[0], k[1:])


def test_a_connection_that_fails_leaves_the_names_as_they_were(shards):
    cache = attnd.connect(addresses(shards), name="me")
    fill(cache, 1, 5)
    cache.detach()
    with Proxy(shards[1].address) as proxy, pytest.raises(attnd.NoSlots):
        proxy.is_full = lambda method: method == "Open"
        attnd.connect([shards[0].address, proxy.address], name="me")
    assert names_on(shards[0])["me#0/2"]["lease_s"] == 0
    with attnd.connect(addresses(shards), name="me") as cache:
        cache.append_attend([1], *draw(0, 1))


def test_all_shards_get_the_token_and_one_that_stops_is_lost(daemons, tmp_path):
    (token := tmp_path / "token").write_text("open-sesame")
    shards = daemons(kv_heads=1, token_file=token), daemons(kv_heads=1, token_file=token)
    with pytest.raises(attnd.Unauthenticated):
        attnd.connect(addresses(shards), name="me")
    with attnd.connect(addresses(shards), name="me", token_file=token, reconnect_timeout=0.2) as cache:
        fill(cache, 1, 5)
        shards[1].process.terminate()
        shards[1].process.communicate(timeout=30)
        with pytest.raises(attnd.ShardLost, match=r"\[1\]"):
            cache.append_attend([1], *draw(0, 1))


def test_threads_share_a_cluster(shards):
    def decode(cache, sequence):
        q, k, v = draw(sequence, 20)
        out = [cache.append_attend([Row(sequence, t, 1, rewind=True)], q[[t]], k[[t]], v[[t]]).out for t in range(20)]
        assert_close(np.concatenate(out), attend(q, k, v)[0])

    with attnd.connect(addresses(shards), name="me") as cache, ThreadPoolExecutor() as threads:
        list(threads.map(lambda sequence: decode(cache, sequence), range(4)))
