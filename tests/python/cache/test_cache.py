"""Each call, over the client and the embedded engine."""

import pickle

import numpy as np
import pytest
from support import BACKEND, FREE_PAGES, assert_close, assert_equal, attend, draw, lengths, level, levels

import attnd
from attnd import PageTable, Row


def test_a_bare_id_is_one_token_at_the_sequences_length(cache):
    q, k, v = draw(0, 40)
    cache.append_attend([Row(7, tokens=18)], k=k[:18], v=v[:18])
    for i in range(18, 38):
        picks = [i, i - 18]
        out, k_rd, v_rd = cache.append_attend([7, 9], q[picks], k[picks], v[picks], layer=0)
        for row, pick in enumerate(picks):
            assert_close(out[[row]], attend(q[[pick]], k[: pick + 1], v[: pick + 1])[0])
        assert_equal(k_rd, k[picks])
        assert_equal(v_rd, v[picks])
    cache.append_attend(np.array([9]), *draw(1, 1), layer=1)
    assert lengths(cache) == {7: [38, 0], 9: [20, 1]}


def test_what_a_step_does_not_have_is_none(cache):
    q, k, v = draw(0, 5)
    out, k_rd, _ = cache.append_attend([Row(1, tokens=5), Row(2, tokens=0)], k=k, v=v)
    assert out is None
    assert_equal(k_rd, k)

    last_two = cache.append_attend([Row(1, tokens=2)], q[3:])
    assert (last_two.k_rd, last_two.v_rd, last_two.lse, last_two.free_pages) == (None, None, None, FREE_PAGES - 1)
    assert_close(last_two.out, attend(q[3:], k, v)[0])
    assert_equal(pickle.loads(pickle.dumps(last_two)).out, last_two.out)

    assert cache.append_attend([1], *draw(1, 1), skip_read_back=True)[1:] == (None, None)
    assert cache.append_attend([], *draw(1, 0)).out.shape == (0, 4, 64)
    assert lengths(cache) == {1: [6, 0]}


@pytest.mark.parametrize(
    "options", [{"scale": 0.05}, {"window": 7}, {"softcap": 1.5}, {"sinks": np.array([4.0, -1, 2, 3])}], ids=str
)
def test_options_and_lse(cache, options):
    q, k, v = draw(0, 30)
    out, _, _, lse = cache.append_attend([Row(1, tokens=30)], q, k, v, return_lse=True, **options)
    want_out, want_lse = attend(q, k, v, **options)
    assert_close(out, want_out)
    np.testing.assert_allclose(lse, want_lse, atol=0.02)


@pytest.mark.parametrize(("interleaved", "pair"), [(False, [0, 2]), (True, [0, 1])])
def test_rope_turns_keys_by_the_rows_rope_position(cache, interleaved, pair):
    k = np.zeros((1, 2, 64), np.float32)
    k[..., 0] = 1
    rope = attnd.Rope([0.1, 0.01], interleaved, magnitude=2)
    k_rd = cache.append_attend([Row(1, rope_position=10)], k=k, v=k, rope=rope).k_rd
    k[..., pair] = 2 * np.cos(1), 2 * np.sin(1)
    assert_close(k_rd, k)


def test_an_fp8_cache_takes_scales(make_cache):
    cache = make_cache(kv_dtype="fp8")
    k = np.full((1, 2, 64), 1000, np.float32)
    _, k_rd, v_rd = cache.append_attend([1], k=k, v=k, cache_scales=(1, 2))
    assert (k_rd.max(), v_rd.max()) == (448, 896)
    with pytest.raises(attnd.Malformed, match="cache_scales"):
        cache.read(1)


def test_rewind_moves_the_length_back(cache):
    q, k, v = draw(0, 22)
    cache.append_attend([Row(1, tokens=20)], k=k[:20], v=v[:20])
    cache.append_attend([Row(1, position=3, rewind=True)], k=k[[20]], v=v[[20]])
    kept = [0, 1, 2, 20, 21]
    assert_close(cache.append_attend([1], q[21:], k[21:], v[21:]).out, attend(q[21:], k[kept], v[kept])[0])


def test_the_schedulers_pages_need_positions(cache):
    q, k, v = draw(0, 17)
    cache.append_attend([Row(1, 0, 16, page_table=PageTable([5]))], k=k[:16], v=v[:16])
    row = Row(1, 16, page_table=PageTable(np.array([2]), keep=1))
    assert_close(cache.append_attend([row], q[16:], k[16:], v[16:]).out, attend(q[16:], k, v)[0])
    assert cache.list_sequences() == [attnd.SequenceInfo(1, [], 2)]
    assert_equal(cache.read(1, tokens=17)[1], v)
    with pytest.raises(attnd.Malformed, match="no length"):
        cache.append_attend([1], *draw(1, 1))
    with pytest.raises(attnd.Malformed, match="no length"):
        cache.read(1)


def test_fork_release_and_read(cache):
    _, k, v = draw(0, 23)
    for layer in 0, 1:
        cache.append_attend([Row(1, tokens=20)], k=k[:20], v=v[:20], layer=layer)
    cache.fork(1, [2, 2**64 - 1])
    cache.fork(1, range(3, 4), length=5)
    assert cache.describe().cache.free_pages == FREE_PAGES - 2
    cache.append_attend([1, 2, 3], k=k[20:], v=v[20:], layer=1)
    assert lengths(cache) == {1: [20, 21], 2: [20, 21], 3: [5, 6], 2**64 - 1: [20, 20]}
    assert_equal(cache.read(3, layer=1)[0], k[[0, 1, 2, 3, 4, 22]])
    assert_equal(cache.read(2, layer=1, position=19, tokens=2)[1], v[[19, 21]])

    assert cache.release([1, 2, 99]) == FREE_PAGES - 3
    cache.append_attend([1], *draw(1, 1))
    cache.discard([3, 2**64 - 1])
    assert lengths(cache) == {1: [1, 0]}


def test_describe(make_cache):
    cache = make_cache(max_rows=3, batch_invariant=True)
    described, shards = cache.describe(), 2 if isinstance(cache, attnd.Cluster) else 1
    assert (described.version, described.backend, described.batch_invariant) == (attnd.__version__, BACKEND, True)
    assert described.cache == attnd.CacheInfo(2, 2, 64, "bf16", 16, 256, 16, FREE_PAGES)
    assert described.limits == attnd.Limits(3, 65536, 256 * shards, 1 << 20, 16384, 256 << 20)


def test_fp8_tokens_are_used_only_with_the_scales_that_wrote_them(make_cache):
    cache, (q, k, v) = make_cache(kv_dtype="fp8"), level(8)
    old, new = {"cache_scales": (2, 2)}, {"cache_scales": (2, 4)}
    cache.append_attend([1, Row(3, 0, page_table=PageTable([5]))], *level(8, 8), **old)
    cache.fork(1, [2])
    for call in [
        lambda: cache.read(2, **new),
        lambda: cache.append_attend([2], q, **new),
        lambda: cache.append_attend([2], None, k, v, **new),
        lambda: cache.read(3, tokens=1, **new),
        lambda: cache.append_attend([Row(3, 1)], None, k, v, **new),
        lambda: cache.append_attend([Row(4, 16, page_table=PageTable([5, 6]))], q, k, v, **new),
    ]:
        with pytest.raises(attnd.Malformed, match=r"cache_scales is \(2, 4\).* written with \(2, 2\)"):
            call()
    # Another layer has scales of its own, and a layer or a page gets new ones when it is written from its start.
    cache.append_attend([2], q, k, v, layer=1, **new)
    cache.append_attend([Row(2, 0, rewind=True), Row(4, 0, page_table=PageTable([5]))], *level(8, 8), **new)
    assert levels(cache, 1, **old) == levels(cache, 2, **new) == levels(cache, 3, tokens=1, **new) == [8]


def test_a_schedulers_fp8_page_is_read_only_as_far_as_its_new_scales_have_written(make_cache):
    cache, page = make_cache(kv_dtype="fp8"), PageTable([7])
    cache.append_attend([Row(1, 0, 4, page_table=page)], *level(1, count=4), cache_scales=(1, 1))
    cache.append_attend([Row(1, 0)], *level(1), cache_scales=(2, 2))
    with pytest.raises(attnd.Malformed, match="only 1 slots"):
        cache.read(1, tokens=4, cache_scales=(2, 2))
    rows = [Row(2, 16, page_table=PageTable([7, 8])), Row(1, 0, 16)]  # the first reads what the second writes
    assert cache.append_attend(rows, *level(4, count=17), cache_scales=(4, 4)).out[0, 0, 0] == pytest.approx(
        4, rel=0.01
    )


def test_truncate(cache):
    cache.append_attend([Row(1, tokens=40), 2], *level(*range(41)))
    for cuts, kind in [({1: 5, 2: 2}, attnd.BadPosition), ({1: 5, 3: 0}, attnd.NoSequence), ([1], attnd.Malformed)]:
        with pytest.raises(kind):
            cache.truncate(cuts)
    assert cache.truncate({1: 2, 2: 0}) == FREE_PAGES - 1
    cache.append_attend([1], *level(7))
    assert (levels(cache, 1), levels(cache, 2)) == ([0, 1, 7], [])


def test_reserve(cache):
    with pytest.raises(attnd.NoPages):
        cache.reserve([Row(1, tokens=16 * FREE_PAGES + 1)])
    for end, left in [(lambda: cache.reserve(None), 0), (lambda: cache.append_attend([1], *level(1)), 1)]:
        cache.reserve([Row(1, tokens=40)], layer=1)
        assert (cache.describe().cache.free_pages, lengths(cache)) == (FREE_PAGES - 3, {})
        end()
        assert cache.describe().cache.free_pages == FREE_PAGES - left


REFUSALS = {
    attnd.Malformed: lambda cache: cache.append_attend([1], *draw(1, 1), layer=2),
    attnd.OverLimit: lambda cache: cache.append_attend([1, 2, 3, 4], *draw(1, 4)),
    attnd.NoSequence: lambda cache: cache.fork(5, [6]),
    attnd.SequenceExists: lambda cache: cache.fork(1, [2, 1]),
    attnd.BadPosition: lambda cache: cache.append_attend([Row(1, 0)], *draw(1, 1)),
    attnd.NoPages: lambda cache: cache.append_attend([2, Row(1, tokens=4000)], *draw(1, 4001)),
    attnd.NoSlots: lambda cache: cache.fork(1, [2, 3]),
}


@pytest.mark.parametrize("kind", REFUSALS)
def test_each_refusal_is_its_own_exception_and_changes_nothing(make_cache, kind):
    cache = make_cache(max_rows=3, max_sequences=2)
    cache.append_attend([1], *draw(0, 1))
    with pytest.raises(attnd.Refused) as raised:
        REFUSALS[kind](cache)
    assert type(raised.value) is kind
    assert pickle.loads(pickle.dumps(raised.value)).reason == kind.reason
    cache.append_attend([1, 2], *draw(2, 2))
    assert lengths(cache) == {1: [2, 0], 2: [1, 0]}


def test_tensors_far_over_the_message_limit_are_refused(make_cache):
    huge = np.zeros((70_000, 2, 64), np.float32)
    with pytest.raises(attnd.OverLimit, match="message_bytes"):
        make_cache(max_message_bytes=4096, max_tokens=70_000).append_attend([Row(1, tokens=70_000)], k=huge, v=huge)


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        ([-1], {}, "a row is -1"),
        ([2**64], {}, "18446744073709551616"),
        ([1.5], {}, "whole number"),
        (1, {}, "rows is 1, but must be a list"),
        (Row(1), {}, "must be a list"),
        ([Row(-1, 0)], {}, "sequence is -1"),
        ([Row(1, -1)], {}, "position is -1"),
        ([Row(1, 0, tokens=2**32)], {}, "tokens is 4294967296"),
        ([Row(1, 0, page_table=PageTable([-2]))], {}, "page table is -2"),
        ([1], {"layer": -1}, "layer is -1"),
        ([1], {"scale": "big"}, "scale is 'big'"),
        ([1], {"scale": 1e300}, "finite"),
        ([1], {"scale": "0.5"}, "scale is '0.5'"),
        ([1], {"window": True}, "window is True"),
        ([1], {"return_lse": "no"}, "return_lse is 'no'"),
        ([1], {"skip_read_back": None}, "skip_read_back is None"),
        ([1], {"rope": attnd.Rope([0.1], "no")}, "interleaved is 'no'"),
        ([Row(1, 0, rewind="no")], {}, "rewind is 'no'"),
        ([1], {"sinks": 3}, "sinks is 3"),
        ([1], {"rope": [0.1]}, "attnd.Rope"),
        ([1], {"cache_scales": (1,)}, "pair"),
        ([1], {"output_dtype": "fp8"}, "output_dtype is fp8"),
    ],
)
def test_bad_arguments_are_malformed_and_named(cache, rows, options, cause):
    with pytest.raises(attnd.Malformed, match=cause):
        cache.append_attend(rows, *draw(0, 1), **options)


def test_a_misspelt_option_is_named(cache):
    with pytest.raises(TypeError, match=r"no option 'windows', only layer, scale, window"):
        cache.append_attend([1], *draw(0, 1), windows=4)


def test_a_closed_cache_keeps_its_results_and_refuses_calls(cache):
    q, k, v = draw(0, 1)
    pending = cache.submit([1], q, k, v)
    cache.close()
    cache.close()
    assert_equal(pending.result().v_rd, v)
    with pytest.raises(attnd.StaleHandle, match="closed"):
        cache.append_attend([1], q, k, v)


@pytest.mark.parametrize(
    ("settings", "kind", "cause"),
    [
        ({"head_dim": 6}, attnd.EngineError, "head_dim is 6"),
        ({"pages": 4, "cache_size": 1 << 20}, attnd.EngineError, "both"),
        ({"pages": 0}, attnd.Malformed, "size is 0"),
        ({"layers": -1}, attnd.Malformed, "layers is -1"),
        ({"batch_invariant": "off"}, attnd.Malformed, "batch_invariant is 'off', but must be True or False"),
        ({"look_ahead": "off"}, attnd.Malformed, "look_ahead is 'off'"),
        ({"park_after": "0"}, attnd.Malformed, "park_after is '0'"),
        ({"backend": "tpu"}, attnd.Malformed, "backend is 'tpu'"),
        ({"kv_dtype": "f32"}, attnd.Malformed, "kv_dtype is 'f32'"),
        ({"park_after": float("inf")}, attnd.Malformed, "park_after is inf"),
    ],
)
def test_an_engine_names_a_bad_setting(settings, kind, cause):
    with pytest.raises(kind, match=cause):
        attnd.Engine(**{"backend": "cpu"} | settings)


def test_a_release_may_be_longer_than_a_message(make_cache):
    cache, sequences = make_cache(max_message_bytes=8192), range(2**64 - 2000, 2**64)
    cache.append_attend([sequences[0], sequences[-1]], *draw(0, 2))
    assert cache.release(sequences) == FREE_PAGES
