"""Published prefixes, and the host tier."""

import hashlib

import numpy as np
import pytest
from support import BACKEND, assert_equal, draw, lengths, level, levels

import attnd
from attnd import Layer, Row, page_keys

SMALL = {"pages": 12, "scheduler_pages": 0}
WITH_HOST = SMALL | {"host_cache_size": 1 << 20}


@pytest.fixture
def fresh(make_cache):
    """A daemon outlives a case, and so would its prefixes."""

    def make(**settings):
        cache = make_cache(**settings)
        cache.drop_prefixes()
        return cache

    return make


def keys(ids, salt="weights"):
    return page_keys(ids, 16, salt)


def fill(cache, sequence, ids, **options):
    """Each token's value is its id."""
    for layer in 0, 1:
        cache.append_attend([Row(sequence, tokens=len(ids))], *level(*ids), layer=layer, **options)


def offer(cache, ids):
    fill(cache, 99, ids)
    assert cache.publish(99, keys(ids)) == len(ids) // 16 * 16
    return cache.release([99])


def found(cache, ids):
    tokens = cache.adopt(98, keys(ids))
    assert tokens == 0 or levels(cache, 98, layer=1) == [*ids[:tokens]]
    cache.release([98])
    return tokens


def test_keys_are_a_chain_of_sha256():
    first = hashlib.sha256(b"\1" + hashlib.sha256(b"\0salt").digest() + bytes([7] + [0] * 7)).digest()
    second = hashlib.sha256(b"\1" + first + bytes([9] + [0] * 7)).digest()
    assert page_keys(np.array([7, 9]), 1, "salt") == [first, second]
    assert page_keys([7, 9, 3], 1, b"salt")[:2] == [first, second]
    for arguments in ([1], 16, ""), ([1], 16, None), ([-1], 16, "salt"), ([1], 0, "salt"):
        with pytest.raises(attnd.Malformed):
            page_keys(*arguments)


def test_only_what_is_published_is_found_and_only_from_its_start(fresh):
    cache, ids = fresh(**SMALL), [*range(70)]
    fill(cache, 1, ids)
    assert found(cache, ids) == 0
    assert cache.publish(1, list(keys(ids))[:3]) == 48
    assert cache.release([1]) == 12
    assert (found(cache, ids), found(cache, ids[:40] + [0] * 30)) == (48, 32)
    assert cache.adopt(2, keys(ids, "other weights")) == cache.adopt(2, keys(ids)[1:]) == cache.adopt(2, []) == 0
    assert lengths(cache) == {}
    assert cache.drop_prefixes() > 0
    assert found(cache, ids) == 0


def test_a_published_page_outlasts_a_rewind_and_a_second_publisher(fresh):
    cache, ids = fresh(**SMALL), [*range(48)]
    fill(cache, 1, ids)
    cache.publish(1, keys(ids))
    for layer in 0, 1:
        cache.append_attend([Row(1, 5, 43, rewind=True)], *level(200, count=43), layer=layer)
    assert cache.publish(1, keys(ids)) == 48
    assert found(cache, ids) == 48


def test_leaves_go_first_even_below_anothers_pages(fresh):
    cache, ids = fresh(**SMALL), [*range(96)]
    offer(cache, ids[:48])
    offer(cache, ids)  # with its own copy of the first three pages
    fill(cache, 1, [0] * 16 * 8)
    assert found(cache, ids) == 64


def test_a_second_publisher_makes_the_first_ones_pages_recent(fresh):
    cache, ids, others = fresh(**SMALL), [*range(64)], [*range(100, 132)]
    offer(cache, ids[:32])
    offer(cache, others)
    fill(cache, 1, ids)
    cache.publish(1, keys(ids))
    fill(cache, 2, [0] * 16 * 6)
    assert (found(cache, ids), found(cache, others)) == (64, 0)


@pytest.mark.parametrize("first_lives", [False, True], ids=["idle", "released later"])
def test_what_a_living_sequence_has_published_outlasts_an_earlier_publishers_pages(fresh, first_lives):
    cache, ids = fresh(**SMALL), [*range(48)]
    fill(cache, 1, ids[:32])
    cache.publish(1, keys(ids))
    cache.release([] if first_lives else [1])
    for sequence in 2, 3, 4:
        fill(cache, sequence, ids)
        assert cache.publish(sequence, keys(ids)) == 48
    for gone, left in ([1, 3], 6), ([2], 9):
        assert cache.release(gone) == left
        fill(cache, 5, [0] * 16 * left)
        assert found(cache, ids) == 48
        cache.release([5])
    cache.release([4])
    fill(cache, 5, [0] * 16 * 10)
    assert found(cache, ids) == 32


def test_a_swapped_sequence_keeps_what_it_has_published_until_all_prefixes_are_dropped(fresh):
    cache, ids = fresh(**WITH_HOST), [*range(48)]
    offer(cache, ids[:32])
    fill(cache, 1, ids)
    cache.publish(1, keys(ids))
    cache.swap_out([1])
    for first in range(1, 14):  # more than both tiers hold
        offer(cache, [*range(first, first + 192)])
    assert found(cache, ids) == 48
    fill(cache, 2, ids)
    cache.publish(2, keys(ids))
    cache.drop_prefixes()
    assert (found(cache, ids), levels(cache, 1), levels(cache, 2)) == (0, ids, ids)


def test_no_prefix_is_evicted_from_a_slab_that_stays_with_its_group():
    layers = [Layer(1, 64), Layer(8, 128, window=16)]

    def append(sequence, tokens):
        for number, layer in enumerate(layers):
            k = np.ones((tokens, layer.kv_heads, layer.head_dim), np.float32)
            cache.append_attend([Row(sequence, tokens=tokens)], None, k, k, layer=number)

    with attnd.Engine(layers=layers, pages=64, backend=BACKEND) as cache:
        for _ in range(100):
            for sequence in range(8):  # in turn, so that sequence 0 has a page in every slab
                append(sequence, 16)
        for sequence in range(1, 8):
            cache.publish(sequence, keys(range(1600), str(sequence)))
        cache.release(range(1, 8))
        append(8, 16 * cache.describe().groups[1].free_pages)
        assert cache.drop_prefixes() > 650  # of 714


def test_a_swapped_window_comes_back_to_a_pool_that_has_just_its_pages():
    k = np.ones((16, 1, 64), np.float32)
    with attnd.Engine(layers=[Layer(1, 64, window=16)], pages=2, host_cache_size=1 << 20, backend=BACKEND) as cache:
        for _ in range(4):
            assert cache.append_attend([Row(1, tokens=16)], k, k, k).out == pytest.approx(k)
            assert cache.swap_out([1]) == 2


def test_an_adopted_prefix_gives_the_bits_of_a_computed_one(fresh):
    cache = fresh(batch_invariant=True)
    q, k, v = draw(0, 1100)
    for layer in 0, 1:
        want = cache.append_attend([Row(1, tokens=1100)], q, k, v, layer=layer).out[1088:]
    cache.publish(1, keys(range(1100)))
    cache.release([1])
    assert cache.adopt(2, keys(range(1100))) == cache.adopt(3, keys(range(1100))) == 1088
    picks = [*range(1088, 1100), 1088]
    out = cache.append_attend([Row(2, tokens=12), 3], q[picks], k[picks], v[picks]).out
    assert_equal(out, np.concatenate([want, want[:1]]))


def test_scales_and_the_rotary_setting_go_with_the_pages(fresh):
    cache, ids = fresh(kv_dtype="fp8"), [1] * 32
    options = {"cache_scales": (0.5, 0.25), "rope": attnd.Rope([0.5])}
    fill(cache, 1, ids[:16], **options)
    fill(cache, 1, ids[16:], **options | {"rope": attnd.Rope([0.4])})
    assert cache.publish(1, keys(ids)) == cache.adopt(2, keys(ids)) == 16
    for name, other in ("cache_scales", (1, 1)), ("rope", attnd.Rope([0.4])), ("rope", None):
        with pytest.raises(attnd.Malformed, match=name):
            fill(cache, 2, [1], **options | {name: other})
    with pytest.raises(attnd.Malformed, match="rope"):
        cache.append_attend([Row(2, 0)], level(1)[0], **options | {"rope": attnd.Rope([0.4])})
    assert cache.append_attend([2], *level(18), **options).out[0, 0, 0] == pytest.approx(2, 0.01)


@pytest.mark.parametrize("how", ["rewind", "truncate", "fork", "keep_paths"])
def test_a_change_of_rotary_setting_is_forgotten_with_its_tokens(fresh, how):
    cache, ids, rope = fresh(), [1] * 48, attnd.Rope([0.5])
    fill(cache, 0, ids[:20], rope=rope)
    fill(cache, 0, ids[20:], rope=attnd.Rope([0.4]))
    sequence = int(how == "fork")
    if how == "fork":
        cache.fork(0, [1], length=20)
    if how == "keep_paths":
        cache.keep_paths([attnd.KeptPath(0, 20, [])])
    for layer, publishable in (0, 16), (1, 48):
        if how == "truncate":
            cache.truncate({0: 20}, layer=layer)
        cache.append_attend([Row(sequence, 20, 28, rewind=how == "rewind")], *level(*ids[20:]), layer=layer, rope=rope)
        assert cache.publish(sequence, keys(ids)) == publishable


def test_a_kept_path_takes_a_change_of_rotary_setting_along(fresh):
    cache, ids = fresh(), [1] * 40
    fill(cache, 1, ids[:34], rope=attnd.Rope([0.5]))
    fill(cache, 1, ids[34:], rope=attnd.Rope([0.4]))
    cache.keep_paths([attnd.KeptPath(1, 30, [0, 5])])
    assert cache.publish(1, keys(ids)) == 16


def test_a_window_needs_only_the_pages_that_the_next_token_sees(fresh):
    cache, ids = fresh(layers=(Layer(2, 64, window=20), Layer(2, 64))), [*range(160)]
    for first, end in (0, 40), (40, 140), (140, 160):
        fill(cache, 1, ids[first:end])
        if end != 140:
            cache.publish(1, keys(ids))
    assert [found(cache, ids[:tokens]) for tokens in (160, 144, 128, 20)] == [160, 144, 32, 16]
    cache.adopt(2, keys(ids))
    assert cache.append_attend([2], *level(160)).out[0, 0, 0] == pytest.approx(150.5, 0.01)


def test_evicted_prefixes_fall_to_the_host_and_come_back(fresh):
    cache = fresh(**WITH_HOST)
    prompts = [[*range(first, first + 150)] for first in range(3)]
    for ids in prompts:
        assert offer(cache, ids) == 12
    assert [found(cache, ids) for ids in prompts] == [144] * 3


def test_swapped_sequences_keep_their_sharing_and_survive_refusals(fresh):
    cache, ids = fresh(**WITH_HOST), [*range(150)]
    fill(cache, 1, ids)
    cache.fork(1, [2, 3])
    assert (cache.swap_out([1]), cache.swap_out([2, 3]), cache.swap_out([1])) == (2, 12, 12)
    fill(cache, 4, [7] * 100)
    with pytest.raises(attnd.NoPages):
        cache.append_attend([1], *level(0))
    assert [info.swapped for info in cache.list_sequences()] == [True, True, True, False]
    cache.release([4])
    assert cache.append_attend([1, 2], *level(150, 151)).free_pages == 1
    cache.release([1])
    assert (levels(cache, 2), levels(cache, 3)) == ([*ids, 151], ids)


@pytest.mark.parametrize("host_pages", [0, 3])
def test_a_host_tier_that_is_full_refuses_and_loses_nothing(host_pages):
    shape = {"layers": 2, "kv_heads": 2, "head_dim": 64, "backend": BACKEND}
    with attnd.Engine(**shape, **SMALL, host_cache_size=host_pages << 14) as cache:
        fill(cache, 1, [1] * 20)
        fill(cache, 2, [2] * 20)
        with pytest.raises(attnd.NoPages, match="host tier"):
            cache.swap_out([1, 2])
        assert not any(info.swapped for info in cache.list_sequences())
        assert levels(cache, 2) == [2] * 20


def test_calls_on_the_wrong_sequences_are_refused(cache):
    fill(cache, 1, [1])
    cache.append_attend([Row(2, 0, page_table=[0])], *level(1))
    for kind, call in [
        (attnd.NoSequence, lambda: cache.publish(3, [])),
        (attnd.NoSequence, lambda: cache.swap_out([1, 3])),
        (attnd.SequenceExists, lambda: cache.adopt(1, [])),
        (attnd.Malformed, lambda: cache.publish(2, [])),
        (attnd.Malformed, lambda: cache.swap_out([2])),
        (attnd.Malformed, lambda: cache.adopt(3, [b"short"])),
    ]:
        with pytest.raises(kind):
            call()
