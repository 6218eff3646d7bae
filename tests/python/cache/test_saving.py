"""Saved caches."""

import contextlib
import os
import resource
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import BACKEND, SHAPE, assert_equal, draw, lengths, level, levels, run_program

import attnd
from attnd import Layer, Row, page_keys

KEYS = page_keys(range(200), 16, "weights")
SAMPLE_LAYERS = [Layer(1, 8, window=6), Layer(2, 12, v_dim=4), Layer(1, 12, v_dim=8, latent=True)]


def engine(**settings):
    return attnd.Engine(backend=BACKEND, **SHAPE | settings)


def fill(cache, sequence, tokens, **options):
    for layer in 0, 1:
        cache.append_attend([Row(sequence, tokens=tokens)], *draw(layer, tokens), layer=layer, **options)


def contents(cache, **options):
    both = ((info.id, layer) for info in cache.list_sequences() for layer in (0, 1))
    return np.concatenate([np.stack(cache.read(*each, **options)) for each in both], 1)


@pytest.fixture
def saved(tmp_path):
    with engine() as cache:
        fill(cache, 1, 100)
        cache.publish(1, KEYS)
        cache.save(tmp_path / "cache")
    return tmp_path / "cache"


def test_a_restore_brings_back_sequences_sharing_and_prefixes(make_cache, tmp_path):
    cache = make_cache()
    cache.drop_prefixes()
    fill(cache, 1, 200)
    cache.publish(1, KEYS)
    cache.fork(1, [2, 3], length=100)
    cache.release([1])
    cache.append_attend([3], *draw(2, 1))
    want = lengths(cache), cache.describe().cache.free_pages, contents(cache)
    assert cache.save(tmp_path / "a file").sequences == 2
    with pytest.raises(attnd.SequenceExists):
        cache.restore(tmp_path / "a file")

    cache.release([2, 3])
    cache.drop_prefixes()
    assert cache.restore(tmp_path / "a file").sequences == 2
    assert (lengths(cache), cache.describe().cache.free_pages) == want[:2]
    assert_equal(contents(cache), want[2])
    assert cache.adopt(4, KEYS) == 192
    assert_equal(cache.read(4, 1)[0], draw(1, 200)[1][:192])
    cache.drop_prefixes()


def test_a_file_does_not_depend_on_the_backend_or_the_packing(saved):
    for settings in {"pack": True}, {"backend": "cpu"}, {}:
        with attnd.Engine(**SHAPE | {"backend": BACKEND} | settings) as cache:
            cache.restore(saved)
            assert_equal(np.stack(cache.read(1, 1)), np.stack(draw(1, 100)[1:]))
            cache.save(saved)


def test_a_file_has_no_token_of_a_sequence_that_was_released(tmp_path):
    with engine() as cache:
        cache.append_attend([Row(1, tokens=16)], *level(123, count=16))
        cache.release([1])
        cache.append_attend([2], *level(77))
        cache.save(tmp_path / "cache")
    values = (tmp_path / "cache").read_bytes()
    assert np.float32(77).tobytes()[2:] * 64 in values
    assert np.float32(123).tobytes()[2:] * 64 not in values


def test_fp8_scales_and_the_schedulers_pages_are_kept(tmp_path):
    scales = {"cache_scales": (0.5, 2)}
    with engine(kv_dtype="fp8") as cache:
        cache.append_attend([Row(1, tokens=2), Row(2, 0, 2, page_table=[5])], *level(1, 2, 3, 4), **scales)
        cache.save(tmp_path / "cache")
    with engine(kv_dtype="fp8") as cache:
        cache.restore(tmp_path / "cache")
        assert levels(cache, 1, **scales) + levels(cache, 2, tokens=2, **scales) == [1, 2, 3, 4]
        for sequence in 1, 2:
            with pytest.raises(attnd.Malformed, match="cache_scales"):
                cache.read(sequence, tokens=1, cache_scales=(1, 1))


@pytest.mark.parametrize(
    ("pages", "host_pages", "swapped"), [(7, 7, [False, True]), (7, 0, [False] * 2), (6, 7, [True] * 2)]
)
def test_sequences_go_to_whichever_tier_has_room(tmp_path, pages, host_pages, swapped):
    with engine(host_cache_size=1 << 20) as cache:
        fill(cache, 1, 100)
        cache.fork(1, [2], length=50)
        cache.swap_out([2])
        cache.save(tmp_path / "cache")
    with engine(pages=pages, scheduler_pages=0, host_cache_size=host_pages << 14) as cache:
        cache.restore(tmp_path / "cache")
        assert [info.swapped for info in cache.list_sequences()] == swapped
        assert_equal(cache.read(2)[0], draw(0, 100)[1][:50])


def test_a_smaller_cache_keeps_the_start_of_a_prefix(saved):
    with engine() as cache:
        cache.restore(saved)
        cache.release([1])
        cache.save(saved)
    with engine(pages=4, scheduler_pages=0) as cache:
        assert cache.restore(saved).published_pages == 4
        assert cache.adopt(1, KEYS) == 64


def test_any_damage_is_refused_by_its_cause_and_changes_nothing(saved):
    whole = saved.read_bytes()
    places = [*range(200), *range(200, len(whole), 4099), *range(len(whole) - 260, len(whole))]
    with engine() as cache:
        fill(cache, 7, 20)
        before = cache.describe()

        def refuse(data, cause):
            saved.write_bytes(data)
            with pytest.raises(attnd.Malformed, match=cause):
                cache.restore(saved)

        for place in places:
            refuse(whole[:place], "cut short")
            refuse(whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :], "damaged|not a saved cache")
        refuse(whole + b"\n", "more after its end")
        refuse(whole[:8] + np.uint32([2, 2**32 - 3]).tobytes() + whole[16:], "version 2")
        assert (cache.describe(), [*lengths(cache)], cache.adopt(1, KEYS)) == (before, [7], 0)


@pytest.mark.parametrize(
    ("settings", "kind", "cause"),
    [
        ({"head_dim": 128}, attnd.Malformed, "another shape: its layer 0 has 2 K/V heads of 64"),
        ({"page_size": 32}, attnd.Malformed, "another shape"),
        ({"kv_dtype": "f16"}, attnd.Malformed, "another shape"),
        ({"pages": 22}, attnd.NoPages, "too large"),
        ({"max_context": 64}, attnd.OverLimit, "too large"),
    ],
)
def test_a_cache_that_does_not_fit_the_file_refuses_it(saved, settings, kind, cause):
    with engine(**settings) as cache:
        before = cache.describe()
        with pytest.raises(kind, match=cause):
            cache.restore(saved)
        assert cache.describe() == before


def test_a_save_that_fails_or_is_killed_leaves_the_older_file(saved):
    older = saved.read_bytes()
    with engine() as cache:
        fill(cache, 2, 200)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
        try:
            with pytest.raises(OSError, match="cannot write"):
                cache.save(saved)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert ([*saved.parent.iterdir()], saved.read_bytes()) == ([saved], older)

        killed = """
            import resource, signal
            cache = attnd.Engine(backend="cpu", **SHAPE)
            cache.append_attend([attnd.Row(1, tokens=200)], *draw(0, 200))
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
            cache.save(sys.argv[1])
        """
        with pytest.raises(AssertionError):
            run_program(killed, saved)
        assert (len([*saved.parent.iterdir()]), saved.read_bytes()) == (2, older)

        assert cache.save(saved).bytes == saved.stat().st_size
        assert ([*saved.parent.iterdir()], saved.stat().st_mode & 0o777) == ([saved], 0o600)
        with pytest.raises(FileNotFoundError):
            cache.restore(saved.parent / "missing")


def sample_tokens(layer):
    """q, k and v of 22 tokens, in small whole numbers."""
    shape = SAMPLE_LAYERS[layer]
    k = np.arange(22 * shape.kv_heads * shape.head_dim, dtype=np.float32).reshape(22, shape.kv_heads, -1) % 199 + layer
    return 0 * k, k, None if shape.latent else -k[..., : shape.v_dim]


def test_a_save_takes_no_room_from_the_steps_beside_it(tmp_path):
    with engine(pages=64, scheduler_pages=0) as cache, ThreadPoolExecutor(1) as thread:
        fill(cache, 1, 1010)
        saves, steps = thread.submit(lambda: [cache.save(tmp_path / "cache") for _ in range(20)]), 0
        while not saves.done():
            for layer in 0, 1:
                cache.append_attend([Row(1, 1010, rewind=True)], *level(steps % 100), layer=layer)
            steps += 1
        assert [each.sequences for each in saves.result()] == [1] * 20
        assert levels(cache, 1, layer=1, position=1010) == [(steps - 1) % 100]


def test_a_prompt_that_is_released_during_a_save_loses_its_last_page_first(tmp_path):
    keys = page_keys(range(1024), 16, "weights")
    with engine(pages=64, scheduler_pages=0) as cache, ThreadPoolExecutor(1) as thread:
        for delay in np.linspace(0, 0.002, 20):
            cache.drop_prefixes()
            fill(cache, 1, 1024)
            cache.publish(1, keys)
            save = thread.submit(cache.save, tmp_path / "cache")
            time.sleep(delay)
            cache.release([1])
            save.result()
            fill(cache, 2, 1)
            assert cache.adopt(3, keys) == 1008
            cache.release([2, 3])


def test_ctrl_c_ends_an_engines_restore_with_no_change(saved):
    pipe, data = saved.with_name("pipe"), saved.read_bytes()
    os.mkfifo(pipe)

    def feed():
        with contextlib.suppress(BrokenPipeError), pipe.open("wb") as file:
            signal.raise_signal(signal.SIGINT)
            file.write(data)

    with engine() as cache, ThreadPoolExecutor(1) as thread:
        thread.submit(feed)
        with pytest.raises(KeyboardInterrupt):
            cache.restore(pipe)
        assert (lengths(cache), cache.drop_prefixes()) == ({}, 0)


def test_a_restore_gives_its_prefixes_up_to_a_step(tmp_path):
    keys = page_keys(range(1024), 16, "weights")
    with engine(pages=64, scheduler_pages=0) as cache, ThreadPoolExecutor(1) as thread:
        fill(cache, 1, 1024)
        cache.publish(1, keys)
        cache.release([1])
        cache.save(tmp_path / "cache")
        cache.drop_prefixes()
        os.mkfifo(tmp_path / "pipe")
        restore = thread.submit(cache.restore, tmp_path / "pipe")
        with (tmp_path / "pipe").open("wb", buffering=0) as pipe:
            pipe.write((tmp_path / "cache").read_bytes())
            while cache.describe().cache.free_pages > 0 and not restore.done():
                time.sleep(0.001)
            fill(cache, 2, 32)
        assert restore.result().published_pages == 62
        assert cache.adopt(3, keys) == 62 * 16


def test_a_file_of_the_first_format_still_opens():
    """It has sequence 5, a fork 6 of its first 21 tokens that is swapped out, and its first 20 published."""
    with attnd.Engine(layers=SAMPLE_LAYERS, page_size=4, pages=32, host_cache_size=1 << 20, backend=BACKEND) as cache:
        cache.restore(Path(__file__).with_name("format-1.attnd"))
        assert [(each.id, each.lengths, each.firsts, each.swapped) for each in cache.list_sequences()] == [
            (5, [22] * 3, [12, 0, 0], False),
            (6, [21] * 3, [12, 0, 0], True),
        ]
        assert cache.adopt(7, page_keys(range(22), 4, "sample")) == 20
        for layer in range(3):
            q, k, v = sample_tokens(layer)
            for sequence, end in (5, 22), (6, 21), (7, 20):
                k_rd, v_rd = cache.read(sequence, layer, position=12)
                assert_equal(k_rd, k[12:end])
                assert v is None or (v_rd == v[12:end]).all()
            cache.append_attend([7], q[:1], layer=layer, rope=attnd.Rope([0.0]))
            with pytest.raises(attnd.Malformed, match="rope"):
                cache.append_attend([7], q[:1], layer=layer)
