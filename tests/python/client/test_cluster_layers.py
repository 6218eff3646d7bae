"""Layers that differ, windows and trees, where a cluster must keep its shards in step."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from proxy import REPLY, REQUEST, STEP, Proxy
from support import BACKEND, assert_equal, draw, lengths, level, levels

import attnd
from attnd import KeptPath, Layer, Row, page_keys

LAYERS = (Layer(3, 32), Layer(4, 32), Layer(2, 48, v_dim=16, window=20), Layer(1, 40, v_dim=32, latent=True))
SHARES = (1, 2, 1, 1), (2, 2, 1, 1)  # the second shard's layers 0 and 1 are alike, and the first's are not
WINDOWED = (Layer(1, 64, window=20), Layer(1, 64))


def addresses(daemons):
    return [daemon.address for daemon in daemons]


def fill(cache, sequence, values, kv_heads=2):
    for layer in 0, 1:
        cache.append_attend([Row(sequence, tokens=len(values))], *level(*values, kv_heads=kv_heads), layer=layer)


def hog(daemon):
    """Another name, which takes all of a shard's pages."""
    other = attnd.connect(daemon.address, name="hog")
    tokens = 16 * other.describe().cache.free_pages
    other.append_attend([Row(0, tokens=tokens)], *level(0, count=tokens, kv_heads=1))
    return other


def tag_on(daemon):
    with attnd.connect(daemon.address, name="other") as other:
        return next(each.tag for each in other.list_names() if each.name.startswith("me#"))


def random_call(rng, seed, held):
    """Returns tensors or numbers. Now and then it is one that must be refused."""
    sequence, other, layer = rng.randrange(4), rng.randrange(4), rng.randrange(len(LAYERS))
    back = max(min(held.get(sequence, [0])) - rng.choice([0, 3, 5, 40]), 0)
    rows = [Row(each, tokens=rng.choice([1, 19])) for each in rng.sample(range(4), rng.randrange(1, 4))]
    rows[0] = rng.choice([rows[0], rows[0]._replace(tokens=5, parents=[-1, 0, 0, 2, -1])])
    to = rng.choice(["split", "whole"])

    def step(cache):
        results = []
        for number, shape in enumerate(LAYERS):
            heads = 3 * shape.kv_heads
            q, k, v = draw(seed, sum(row.tokens for row in rows), heads, shape.kv_heads, shape.head_dim)
            v = None if shape.latent else v[..., : shape.v_dim]
            results += cache.append_attend(rows, q, k, v, layer=number, sinks=np.arange(heads) / 4, return_lse=True)
        return results

    def nothing(_):
        return []

    calls = {
        step: 8,
        lambda cache: cache.read(sequence, layer, position=back): 2,
        lambda cache: nothing(cache.fork(sequence, [other], back)): 1,
        lambda cache: nothing(cache.release([sequence])): 1,
        lambda cache: nothing(cache.swap_out([sequence, other])): 2,
        lambda cache: nothing(
            cache.keep_paths([KeptPath(sequence, back, [0, 2]), KeptPath(other, 0, [])][: 1 + seed % 2])
        ): 2,
        lambda cache: nothing(cache.truncate({sequence: back}, layer=2)): 1,
        lambda cache: nothing(
            cache.move(sequence, to, chunk_bytes=4096) if hasattr(cache, "move") else cache.reserve(None)
        ): 2 * (sequence in held),
    }
    return rng.choices(list(calls), list(calls.values()))[0]


def outcome(call, cache):
    try:
        return call(cache)
    except attnd.Refused as refused:
        return refused.reason


@pytest.mark.parametrize("seed", range(2))
def test_random_calls_give_what_one_engine_gives(daemons, seed):
    settings = {"layers": LAYERS, "host_cache_size": 8 << 20, "batch_invariant": True}
    shares = (tuple(each._replace(kv_heads=n) for each, n in zip(LAYERS, heads, strict=True)) for heads in SHARES)
    split, whole = [daemons(**settings | {"layers": share}) for share in shares], daemons(**settings)
    rng, reasons = random.Random(seed), set()
    with (
        attnd.connect({"split": addresses(split), "whole": whole.address}, name="me") as cluster,
        attnd.Engine(backend=BACKEND, pages=256, **settings) as engine,
    ):
        kinds = [[(each.shape, each.layers) for each in cache.describe().groups] for cache in (cluster, engine)]
        assert kinds[0] == kinds[1]
        for i in range(150):
            call = random_call(rng, i, lengths(engine))
            got, want = outcome(call, cluster), outcome(call, engine)
            if isinstance(want, str):
                assert got == want
                reasons.add(want)
            else:
                assert not isinstance(got, str), got
                for mine, other in zip(got, want, strict=True):
                    np.testing.assert_allclose(
                        *(0 if each is None else each for each in (mine, other)), atol=1e-5, strict=True
                    )
            listed = [
                [(each.id, each.lengths, each.swapped) for each in cache.list_sequences()]
                for cache in (cluster, engine)
            ]
            assert listed[0] == listed[1]
    assert reasons >= {"bad-position", "no-sequence"}


def test_shards_whose_layers_do_not_fit_are_refused(daemons):
    one, other = daemons(layers=WINDOWED), daemons(layers=(Layer(1, 64, window=21), Layer(1, 64)))
    with pytest.raises(attnd.Mismatch, match=r"layer 0's window is 20 at .* but 21"):
        attnd.connect(addresses([one, other]), name="me")
    wider = daemons(layers=(WINDOWED[0], Layer(2, 64)))
    with pytest.raises(attnd.Mismatch, match=r"\[1, 2\] K/V heads in all in layer 1"):
        attnd.connect({"x": one.address, "y": wider.address}, name="me")


def test_a_latent_layer_needs_a_query_head_for_each_shard(daemons):
    with attnd.connect(addresses([daemons(layers=LAYERS[3:]) for _ in range(2)]), name="me") as cache:
        q, k, _ = draw(0, 1, 1, 1, 40)
        with pytest.raises(attnd.Malformed, match="must be at least 2"):
            cache.append_attend([1], q, k)
        assert_equal(cache.append_attend([1], q.repeat(2, 1), k).out, k.repeat(2, 1)[..., :32])


def test_a_refused_step_moves_no_shards_window(daemons):
    shards = [daemons(layers=WINDOWED, pages=16) for _ in range(2)]
    with attnd.connect(addresses(shards), name="me") as cache:
        fill(cache, 1, range(96))
        with hog(shards[1]), pytest.raises(attnd.NoPages):
            cache.append_attend([Row(1, tokens=100)], *level(0, count=100))
        assert levels(cache, 1) == [*range(96)]
        assert cache.append_attend([Row(1, 1, rewind=True)], *level(8)).out[0, 0, 0] == 4


def test_a_path_that_one_shard_has_no_page_for_is_kept_on_none(daemons):
    shards = [daemons(kv_heads=1, pages=4, scheduler_pages=0) for _ in range(2)]
    with attnd.connect(addresses(shards), name="me") as cache:
        fill(cache, 1, range(5))
        cache.fork(1, [2])
        with hog(shards[1]), pytest.raises(attnd.NoPages):
            cache.keep_paths([KeptPath(1, 1, [1, 3])])
        assert levels(cache, 1) == [*range(5)]
        cache.keep_paths([KeptPath(1, 1, [1, 3])])
        assert (levels(cache, 1), levels(cache, 2)) == ([0, 2, 4], [*range(5)])
        assert tag_on(shards[0]) == tag_on(shards[1])


def test_a_path_that_reached_only_one_shard_is_not_taken_for_a_step(daemons):
    shards = [daemons(kv_heads=1) for _ in range(2)]
    with Proxy(shards[1].address) as proxy:
        cache = attnd.connect([shards[0].address, proxy.address], name="me", reconnect_timeout=0.2)
        fill(cache, 1, range(5))
        fill(cache, 2, range(5))
        proxy.loses = lambda method, stage: proxy.losses > 0 or (method, stage) == ("KeepPaths", REQUEST)
        with pytest.raises(attnd.ShardLost):
            cache.keep_paths([KeptPath(1, 1, [1, 3])])
        cache.detach()
    with pytest.raises(attnd.Mismatch, match=r"sequences \[1\] are not whole"):
        attnd.connect(addresses(shards), name="me")
    with attnd.connect(addresses(shards), name="me", drop_partial=True) as cache:
        assert lengths(cache) == {2: [5, 5]}
        assert tag_on(shards[0]) == tag_on(shards[1])


@pytest.mark.parametrize("at_write", [1, 4, 9])
def test_a_move_carries_over_a_window_that_moves_on_and_a_path_that_is_kept(shared_daemon, at_write):
    """Both happen while the move waits for one of its writes."""
    old, new = (
        [shared_daemon(i, layers=WINDOWED) for i in (0, 1)],
        shared_daemon(layers=(Layer(2, 64, window=20), Layer(2, 64))),
    )
    with (
        Proxy(new.address) as proxy,
        ThreadPoolExecutor(1) as thread,
        attnd.connect({"old": addresses(old), "new": proxy.address}, name="carried") as cache,
    ):
        cache.admit_to(["old"])
        fill(cache, 1, range(60))
        fill(cache, 1, range(60, 70))
        replies, calls = itertools.count(1), []

        def meanwhile():
            cache.keep_paths([KeptPath(1, 60, [1, 5])])
            fill(cache, 1, range(100, 150))
            fill(cache, 1, [7])

        def hook(*event):
            if event == (STEP, REPLY) and next(replies) == at_write:
                calls.append(thread.submit(meanwhile))
                wait(calls, timeout=1)

        proxy.loses = hook
        cache.move(1, "new", chunk_bytes=10 * 512)
        calls[0].result()
        want = [*range(60), 61, 65, *range(100, 150), 7]
        assert (cache.group_of(1), levels(cache, 1, layer=1), levels(cache, 1, position=80)) == ("new", want, want[80:])


def test_shards_agree_on_a_prefix_that_every_window_can_use(daemons):
    """One shard can start at 32 or 160, and the other at 32 or 96."""
    shards, ids = [daemons(layers=WINDOWED) for _ in range(2)], range(160)
    keys, spare = page_keys(ids, 16, "weights"), [daemons(layers=WINDOWED) for _ in range(2)]
    for pair, end in ([shards[0], spare[1]], 160), ([spare[0], shards[1]], 96):
        with attnd.connect(addresses(pair), name="me") as cache:
            fill(cache, 1, ids[:32])
            cache.publish(1, keys)
            fill(cache, 1, ids[32 : end - 1])
            fill(cache, 1, ids[end - 1 : end])
            assert cache.publish(1, keys) == cache.adopt(2, keys) == end
    with attnd.connect(addresses(shards), name="me") as cache:
        assert cache.adopt(1, keys) == 32
        assert levels(cache, 1, layer=1) == [*ids[:32]]
        assert cache.append_attend([1], *level(32)).out[0, 0, 0] == pytest.approx(22.5, 0.01)
