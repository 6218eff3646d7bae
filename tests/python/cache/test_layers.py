"""Layers that differ, windows that free their pages, and trees."""

import ml_dtypes
import numpy as np
import pytest
import torch
from support import BACKEND, assert_close, assert_equal, attend, draw, lengths, level, levels

import attnd
from attnd import KeptPath, Layer, Row
from attnd.ops import Attention

LAYERS = (
    Layer(2, 64, window=40),
    Layer(2, 512),
    Layer(2, 64, window=40),
    Layer(4, 192, v_dim=128, chunk=48),
    Layer(2, 576, v_dim=512, latent=True),
)
WINDOWED = (Layer(2, 64, window=40), Layer(2, 64))


def tokens_for(layer, seed, count):
    """q, k and v, and the values that attention weighs."""
    q, k, v = draw(seed, count, 8, layer.kv_heads, layer.head_dim)
    values = (k if layer.latent else v)[..., : layer.v_dim]
    return q, k, None if layer.latent else values, values


def part(tensors, picks):
    return [None if tensor is None else tensor[picks] for tensor in tensors]


def test_each_layer_keeps_its_own_shape_through_forks_rewinds_and_reads(make_cache):
    cache = make_cache(layers=LAYERS)
    description = cache.describe()
    assert [group.layers for group in description.groups] == [[0, 2], [1], [3], [4]]
    assert description.layers == [layer._replace(v_dim=layer.v_dim or layer.head_dim) for layer in LAYERS]
    data = [tokens_for(layer, seed, 140) for seed, layer in enumerate(LAYERS)]

    def step(rows, picks, histories):
        for number, (layer, (*inputs, values)) in enumerate(zip(LAYERS, data, strict=True)):
            q, k, v = part(inputs, picks)
            out, k_rd, v_rd = cache.append_attend(rows, q, k, v, layer=number)
            mask = {"window": layer.window, "chunk": layer.chunk}
            want = [attend(inputs[0][own[-new:]], inputs[1][own], values[own], **mask)[0] for own, new in histories]
            assert_close(out, np.concatenate(want))
            assert_equal(k_rd, k)
            assert v_rd is None if layer.latent else (v_rd == v).all()

    first = [*range(130)]
    step([Row(1, tokens=100)], first[:100], [(first[:100], 100)])
    step([Row(1, tokens=30)], first[100:], [(first, 30)])
    cache.fork(1, [2], length=121)
    step([1, Row(2, 110, 2, rewind=True)], [130, 131, 132], [([*first, 130], 1), ([*first[:110], 131, 132], 2)])

    assert [info.firsts for info in cache.list_sequences()] == [[80, 0, 80, 96, 0], [64, 0, 64, 96, 0]]
    for number, (_, k, v, _) in enumerate(data):
        k_rd, v_rd = cache.read(2, number, position=108)
        assert_equal(k_rd, k[[108, 109, 131, 132]])
        assert v_rd is None if v is None else (v_rd == v[[108, 109, 131, 132]]).all()
    assert cache.release([1, 2]) == description.cache.free_pages


def test_a_window_holds_only_what_its_last_step_saw_and_names_what_it_freed(make_cache):
    cache = make_cache(layers=WINDOWED)
    for first in range(0, 250, 25):
        for layer in 0, 1:
            cache.append_attend([Row(1, tokens=25)], *level(*range(first, first + 25)), layer=layer)
    assert [group.used_pages for group in cache.describe().groups] == [5, 16]

    for call in (
        lambda: cache.append_attend([Row(1, 214, rewind=True)], *level(0)),
        lambda: cache.append_attend([Row(1, 214)], level(0)[0]),
        lambda: cache.truncate({1: 214}),
        lambda: cache.fork(1, [2], length=214),
        lambda: cache.read(1, position=175),
        lambda: cache.keep_paths([KeptPath(1, 214, [1])]),
    ):
        with pytest.raises(attnd.BadPosition, match="position 175 of sequence 1, but the window of layer 0 has freed"):
            call()
    assert lengths(cache) == {1: [250, 250]}
    assert levels(cache, 1, position=176) == [*range(176, 250)]
    assert levels(cache, 1, layer=1) == [*range(250)]
    assert cache.append_attend([Row(1, 215, rewind=True)], *level(215)).out[0, 0, 0] == pytest.approx(195.5, 0.01)


def test_a_step_may_narrow_its_layers_window_but_not_widen_it(make_cache):
    cache = make_cache(layers=WINDOWED)
    assert cache.append_attend([Row(1, tokens=4)], *level(1, 2, 3, 5), window=2).out[-1, 0, 0] == 4
    with pytest.raises(attnd.Malformed, match="keeps a window of only 40"):
        cache.append_attend([1], *level(0), window=41)


def test_a_token_is_refused_at_its_first_layer_or_not_at_all():
    with attnd.Engine(layers=[Layer(2, 64), Layer(2, 64, window=1000)] * 2, pages=3, backend=BACKEND) as cache:
        for layer in range(4):
            assert cache.append_attend([Row(1, tokens=48)], *level(1, count=48), layer=layer).free_pages == 0
        with pytest.raises(attnd.NoPages):
            cache.append_attend([1], *level(1))


def test_groups_draw_on_one_pool():
    layers = [Layer(2, 64, window=16)] * 5 + [Layer(2, 64)]
    with attnd.Engine(layers=layers, pages=20, backend=BACKEND) as cache:
        for sequence, steps, tokens in (1, 85, 16), (2, 1, 320), (3, 85, 16):
            for _ in range(steps):
                for layer in range(6):
                    cache.append_attend([Row(sequence, tokens=tokens)], *level(sequence, count=tokens), layer=layer)
            assert levels(cache, sequence, layer=5) == [sequence] * (steps * tokens)
            assert cache.release([sequence]) == 20


def test_the_rotary_embedding_leaves_a_latent_keys_value_alone(make_cache):
    cache = make_cache(layers=LAYERS)
    k = np.ones((1, 2, 576), np.float32)
    k_rd = cache.append_attend([Row(1, rope_position=1)], k=k, layer=4, rope=attnd.Rope([np.pi / 2] * 32)).k_rd
    k[..., 512:544] = -1
    np.testing.assert_allclose(k_rd, k, atol=0.01)


@pytest.mark.parametrize("settings", [{}, {"pack": True}, {"layers": WINDOWED}], ids=["plain", "packed", "windowed"])
def test_a_trees_kept_path_is_what_decoding_it_would_have_left(make_cache, settings):
    cache, rope = make_cache(**settings), attnd.Rope(0.9 ** np.arange(32))
    parents, path = [-1, 0, 0, -1, 2, 1, 4, 3, 6], [0, 2, 4, 6, 8]
    data = draw(0, 310)
    for layer in 0, 1:
        cache.append_attend([Row(1, tokens=300)], *part(data, slice(300)), layer=layer, rope=rope)
    cache.fork(1, [2])
    for layer in 0, 1:
        rows, picks = [Row(1, tokens=9, parents=parents), Row(2, tokens=5)], [*range(9), *path]
        out = cache.append_attend(rows, *part(data, 300 + np.array(picks)), layer=layer, rope=rope).out
        assert_close(out[path], out[9:])

    cache.fork(1, [3])
    tree = cache.read(3, position=300)
    cache.keep_paths([KeptPath(1, 300, path)])
    assert lengths(cache) == {1: [305, 305], 2: [305, 305], 3: [309, 309]}
    for layer in 0, 1:
        assert_equal(np.stack(cache.read(1, layer, position=272)), np.stack(cache.read(2, layer, position=272)))
    assert_equal(np.stack(cache.read(3, position=300)), np.stack(tree))


def test_a_wide_tree_on_16_bit_tensors(cache):
    parents = [(token - 1) // 3 for token in range(100)]
    q, k, v = (tensor.astype(ml_dtypes.bfloat16) for tensor in draw(0, 200))
    cache.append_attend([Row(1, tokens=100)], k=k[:100], v=v[:100])
    out = cache.append_attend([Row(1, tokens=100, parents=parents)], q[100:], k[100:], v[100:], window=50).out
    assert_close(out, attend(q[100:], k, v, window=50, parents=parents)[0])


def test_bad_trees_and_paths_are_refused(cache):
    cache.append_attend([Row(1, tokens=3)], *level(1, 2, 3))
    for kind, message, call in [
        (attnd.Malformed, "earlier token", lambda: cache.append_attend([Row(1, parents=[0])], *level(0))),
        (attnd.Malformed, "has 2 values", lambda: cache.append_attend([Row(1, parents=[-1, 0])], *level(0))),
        (attnd.OverLimit, "256", lambda: cache.append_attend([Row(1, 3, 257, parents=[-1] * 257)], *draw(0, 257))),
        (attnd.Malformed, "not after", lambda: cache.keep_paths([KeptPath(1, 0, [1, 1])])),
        (attnd.BadPosition, "has 0 in layer 1", lambda: cache.keep_paths([KeptPath(1, 0, [1])])),
        (attnd.NoSequence, "2", lambda: cache.keep_paths([KeptPath(2, 0, [])])),
    ]:
        with pytest.raises(kind, match=message):
            call()
    assert levels(cache, 1) == [1, 2, 3]


WRONG_POOLS = {
    "v_cache is None": lambda keys, values: (keys, None),
    "k_cache is None": lambda keys, values: (None, values),
    r"k_cache is \[2, 8, 2, 64\]": lambda *sides: [side.view(2, 8, 2, 64) for side in sides],
    r"k_cache is \[4, 2, 4, 64\]": lambda *sides: [side.transpose(1, 2) for side in sides],
    r"v_cache is \[1, 4, 2, 64\]": lambda keys, values: (keys, values[:1]),
}


@pytest.mark.parametrize("message", WRONG_POOLS)
def test_no_path_is_kept_in_a_callers_pool_of_another_shape(message):
    attention = Attention(q_heads=2, kv_heads=2, head_dim=64, page_size=4, device=BACKEND)
    pool = torch.arange(32, dtype=torch.bfloat16, device=BACKEND).view(2, 4, 4, 1, 1).repeat(1, 1, 1, 2, 64)
    before = pool.clone()
    path = (torch.tensor(each, dtype=torch.int32, device=BACKEND) for each in ([[0, 1]], [2], [[0, 3]]))
    with pytest.raises(attnd.Malformed, match=message):
        attention.keep_paths(WRONG_POOLS[message](*pool), *path)
    assert torch.equal(pool, before)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"layers": [Layer(1, 64), Layer(1, 64, v_dim=68)]}, "in layer 1, v_dim is 68"),
        ({"layers": [Layer(1, 512)], "kv_dtype": "fp8"}, "need bf16 or f16"),
        ({"layers": [Layer(1, 128, v_dim=64)], "pack": True}, "packing needs"),
        ({"layers": WINDOWED, "scheduler_pages": 1}, "one table for all layers"),
        ({"layers": [Layer(1, 64, window=size) for size in range(9)]}, "only 8 kinds"),
        ({"layers": WINDOWED, "kv_heads": 2}, "must not be given"),
    ],
)
def test_layers_that_cannot_be_are_refused(settings, message):
    with pytest.raises(attnd.AttndError, match=message):
        attnd.Engine(backend=BACKEND, pages=4, **settings)
