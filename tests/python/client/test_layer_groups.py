"""Lost calls and moves, where layers differ and windows free their pages."""

import contextlib
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from proxy import REPLY, REQUEST, STEP, Proxy
from support import BIN, assert_close, attend, draw, lengths, level, levels

import attnd
from attnd import KeptPath, Layer, Row

WINDOW = 20
LAYERS = (
    Layer(2, 32),
    *[Layer(2, 16, window=WINDOW)] * 2,
    Layer(1, 48, v_dim=32, latent=True),
    Layer(2, 32, v_dim=16, chunk=48),
)
MIXED = {"layers": LAYERS}
WINDOWED = {"layers": (Layer(2, 64, window=WINDOW),) * 2}


def extend(cache, sequence, tokens, seed=0, **row):
    rng = np.random.default_rng([sequence, seed])
    for number, layer in enumerate(cache.describe().layers):
        k, v = (rng.normal(size=(tokens, layer.kv_heads, dim)).astype("f") for dim in (layer.head_dim, layer.v_dim))
        cache.append_attend([Row(sequence, tokens=tokens, **row)], None, k, None if layer.latent else v, layer=number)


def contents(cache, sequence, firsts):
    reads = (cache.read(sequence, layer, position=first) for layer, first in enumerate(firsts))
    return [side.tobytes() for read in reads for side in read if side is not None]


def move(source, target, *flags):
    command = [BIN / "attnctl", "move", "me", "--json", "-a", source.address, "--to", target.address, *flags]
    return json.loads(subprocess.run(command, capture_output=True, timeout=120, check=False).stdout)


def test_a_lost_step_is_answered_though_later_ones_would_free_its_window(shared_daemon):
    q, k, v = draw(0, 200)
    with (
        Proxy(shared_daemon("windowed", **WINDOWED).address) as proxy,
        attnd.connect(proxy.address, name="me") as cache,
    ):
        proxy.lose(*[(STEP, REPLY)] * 3)
        ends = range(40, 201, 40)
        pending = [cache.submit([Row(1, tokens=40)], *(x[end - 40 : end] for x in (q, k, v))) for end in ends]
        for end, step in zip(ends, pending, strict=True):
            assert_close(step.result().out, attend(q[end - 40 : end], k[:end], v[:end], window=WINDOW)[0])
        assert proxy.losses == 3


APPEND_WHILE_LISTING = """
import sys, threading, numpy, attnd
with attnd.connect(sys.argv[1], name="me") as cache:
    layer = cache.describe().layers[0]
    k = numpy.zeros((1, layer.kv_heads, layer.head_dim), "f")
    lister = threading.Thread(target=lambda: [cache.list_sequences() for _ in range(200)])
    lister.start()
    for _ in range(200):
        cache.append_attend([attnd.Row(1)], k, k, k)
    lister.join()
    print(cache.list_sequences()[0].lengths[0])
"""


def test_an_append_to_a_window_may_follow_another_threads_call_that_has_no_layer(shared_daemon):
    command = [sys.executable, "-c", APPEND_WHILE_LISTING, shared_daemon("windowed", **WINDOWED).address]
    dirty_heap = os.environ | {"MALLOC_PERTURB_": "165"}
    assert subprocess.check_output(command, env=dirty_heap, text=True, timeout=120) == "200\n"


@pytest.mark.parametrize("gives_up", [False, True])
@pytest.mark.parametrize("stage", [REQUEST, REPLY])
def test_lost_calls_on_paths_prefixes_and_the_host_tier_take_effect_once(shared_daemon, stage, gives_up):
    keys = attnd.page_keys(range(16), 16, salt=f"{stage} {gives_up}")
    with (
        Proxy(shared_daemon("host", host_cache_size="1MiB").address) as proxy,
        attnd.connect(proxy.address, name="me", reconnect_timeout=0 if gives_up else 30) as cache,
    ):

        def lossy(method, call, *arguments):
            proxy.lose((method, stage))
            with contextlib.suppress(attnd.Unreachable):
                return call(*arguments)
            return call(*arguments)

        for layer in 0, 1:
            cache.append_attend([Row(1, tokens=24)], *level(*range(24)), layer=layer)
        lossy("KeepPaths", cache.keep_paths, [KeptPath(1, 16, [1, 2, 3, 4, 5])])
        assert lossy("Publish", cache.publish, 1, keys) == 16
        assert lossy("Adopt", cache.adopt, 2, keys) == 16
        lossy("SwapOut", cache.swap_out, [1])
        assert [levels(cache, each) for each in (1, 2)] == [[*range(16), *range(17, 22)], list(range(16))]
        assert proxy.losses == 4


@pytest.mark.parametrize("page_size", [16, 8])
def test_a_move_needs_little_more_room_than_the_source_used(daemons, page_size):
    source = daemons(**MIXED, pages=256)
    with contextlib.closing(attnd.connect(source.address, name="me")) as cache:
        for i in range(40):
            extend(cache, 1, 50, i)
        extend(cache, 1, 5)
        extend(cache, 2, 1)
        for layer in range(5):
            cache.truncate({2: 0}, layer=layer)
        extend(cache, 3, 96)
        cache.publish(3, keys := attnd.page_keys(range(96), 16, salt="one"))
        assert cache.adopt(4, keys) == 96  # its chunked layer holds no token
        extend(cache, 3, 1)
        before = cache.list_sequences()
        held = [contents(cache, each.id, each.firsts) for each in before]
        groups = cache.describe().groups
        used = sum(group.page_bytes * group.used_pages for group in groups)
        cache.detach()
    assert min(before[0].firsts[1], before[0].firsts[4]) > 1900

    pages = int(1.4 * used * 16 / page_size / sum(group.page_bytes for group in groups))
    target = daemons(**MIXED, pages=pages, page_size=page_size, max_tokens=32)
    assert move(source, target).get("sequences") == 4
    with attnd.connect(target.address, name="me") as cache:
        assert lengths(cache) == {each.id: each.lengths for each in before}
        assert [contents(cache, each.id, each.firsts) for each in before] == held
        extend(cache, 1, 1, position=2000, rewind=True)
        extend(cache, 4, 1)


def test_swapped_sequences_move_between_pools_that_cannot_hold_them_all(daemons):
    source, target = (daemons(**MIXED, pages=12, host_cache_size="4MiB") for _ in range(2))
    held = {}
    with contextlib.closing(attnd.connect(source.address, name="me")) as cache:
        for sequence in range(4):
            extend(cache, sequence, 150)
            held[sequence] = contents(cache, sequence, [0] * 5)
            cache.swap_out([sequence])
        cache.detach()
    assert move(source, target).get("sequences") == 4
    with attnd.connect(target.address, name="me") as cache:
        assert [each.swapped for each in cache.list_sequences()] == [True] * 4
        for sequence in range(4):
            assert contents(cache, sequence, [0] * 5) == held[sequence]
            cache.release([sequence])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"layers": (Layer(2, 64, window=21),) * 2}, "window=20, but"), ({"page_size": 32}, "at most 16 tokens")],
)
def test_a_move_to_other_windows_or_larger_pages_is_refused(daemons, settings, cause):
    source = daemons(**WINDOWED)
    with attnd.connect(source.address, name="me") as cache:
        extend(cache, 1, 5)
        assert cause in move(source, daemons(**WINDOWED | settings))["error"]
        assert lengths(cache) == {1: [5, 5]}


@pytest.mark.parametrize("seed", range(3))
def test_a_copy_follows_a_source_whose_windows_move_between_its_passes(shared_daemon, seed):
    """The source is whole, and the target has two shards, which both keep the latent layer."""
    half = tuple(layer._replace(kv_heads=1) for layer in LAYERS)
    whole, *halves = (shared_daemon(("copy", i), layers=layers) for i, layers in enumerate([LAYERS, half, half]))
    rng = np.random.default_rng(seed)
    with contextlib.ExitStack() as stack:
        source, *targets = (stack.enter_context(attnd.connect(each.address, name="me")) for each in (whole, *halves))
        sessions = [each._session for each in targets]
        copy = attnd._native.start_copy(sessions, "me", int(rng.choice([2048, 1 << 20])))
        stack.callback(copy.close)

        def work(turn):
            for i in range(rng.integers(3)):
                extend(source, 1, tokens := int(rng.choice([1, 7, 60])), 10 * turn + i)
                if (cut := int(rng.integers(tokens))) and rng.random() < 0.5:
                    end = lengths(source)[1][0] - cut
                    for layer in range(5):
                        source.truncate({1: end}, layer=layer)
                        cuts.append((layer, end))

        extend(source, 1, 100)
        cuts = []
        for turn in range(12):
            (listed,) = source._session.sequences([1])
            while cuts:
                copy.rewind(1, *cuts.pop())
            if turn < 11 and rng.random() < 0.5:
                work(turn)  # so the list is out of date
            copy.catch_up([source._session], listed, turn < 11)
            if turn < 11:
                work(100 + turn)
        for i, session in enumerate(sessions):
            copy.publish(i, session, listed)
        for layer, first in enumerate(listed.firsts):
            want, *got = (each.read(1, layer, position=first)[0] for each in (source, *targets))
            assert np.array_equal(np.concatenate(got, 1), np.concatenate([want, want], 1) if layer == 3 else want)
