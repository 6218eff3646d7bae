"""Wide, unequal and latent heads, chunks and trees, on a caller's pool."""

import random

import pytest
import torch
from ops_support import Step, assert_near, ints
from support import BACKEND

import attnd

SHAPES = {
    "512": {"head_dim": 512},
    "320": {"head_dim": 320, "v_dim": 264},
    "192 and 128": {"head_dim": 192, "v_dim": 128},
    "136 and 72": {"head_dim": 136, "v_dim": 72},
    "128 and 64": {"head_dim": 128, "v_dim": 64},
    "latent": {"head_dim": 576, "v_dim": 512, "latent": True, "heads": (16, 1)},
    "small latent": {"head_dim": 288, "v_dim": 256, "latent": True, "heads": (10, 2)},
}
each_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


def any_tree(draw, tokens):
    return [draw.randint(max(token - 5, -1), token - 1) for token in range(tokens)]


@each_shape
@pytest.mark.parametrize(("page_size", "dtype"), [(2, torch.float16), (16, torch.bfloat16), (64, torch.float16)])
def test_decodes_and_extends(shape, page_size, dtype):
    Step([(1100, 1), (0, 1), (1150, 2, 0, 1024), (64, 0)], page_size=page_size, dtype=dtype, **shape).verify()
    step = Step([(0, 70), (300, 21), (31, 1)], page_size=page_size, dtype=dtype, layout="sides in a head", **shape)
    step.verify(window=200, softcap=3.0, sinks=torch.linspace(-1, 4, step.q.shape[1], device=BACKEND))


@pytest.mark.parametrize("q_heads", [1, 20, 64, 128])
def test_any_number_of_heads_reads_one_latent_key(q_heads):
    Step([(900, 1), (700, 3, 0, 512)], **SHAPES["latent"] | {"heads": (q_heads, 1)}).verify(scale=0.07)


def test_narrower_values_in_fp8():
    Step([(700, 1), (90, 33)], fp8=(0.5, 2.0), **SHAPES["192 and 128"]).verify()


@each_shape
def test_a_token_has_the_same_bits_decoded_as_in_an_extend(shape):
    step = Step([(1190, 20)], **shape)
    extended = step.verify(batch_invariant=True)
    attention = step.attention(batch_invariant=True)
    attention.plan(step.table, step.lengths)
    assert torch.equal(attention.run(step.q[-1:], None, None, step.cache), extended[-1:])


@each_shape
def test_padding_gets_zeros_and_a_bad_row_nan(shape):
    step = Step([(3000, 1), (5, 1), (9, 1)], **shape)
    step.lengths[1], step.table[0, 0] = 0, 1 << 20
    attention, out = step.attention(), torch.ones(3, step.q.shape[1], step.v_dim, dtype=step.q.dtype, device=BACKEND)
    with pytest.raises(attnd.BadPosition):
        step.run(attention, out=out)
        attention.check()
    assert out[0].isnan().all()
    assert (out[1] == 0).all()
    assert_near(out[2:], step.expected()[0][2:])


@pytest.mark.parametrize("chunk", [1, 50, 128, 1000])
def test_chunks(chunk):
    Step([(999, 1), (1000, 1), (1900, 1), (1950, 2, 2, 1800), (80, 300)]).verify(chunk=chunk)
    Step([(1999, 2), (1900, 1, 0, 1800)]).verify(chunk=chunk, batch_invariant=True)


@pytest.mark.parametrize("seed", range(10))
def test_trees_beside_other_rows(seed):
    draw = random.Random(seed)
    rows = [(1100, draw.randint(2, 8)), (1030, 5, 0, 1024), (0, 9), (120, draw.choice([30, 256])), (7, 300), (50, 1)]
    parents = [any_tree(draw, new) if new <= 256 else [*range(-1, new - 1)] for _, new, *_ in rows]
    mask = draw.choice([{}, {"window": 3}, {"window": 100}, {"chunk": 128}, {"batch_invariant": True}])
    shape = draw.choice([{}, {}, {"head_dim": 256}, SHAPES["192 and 128"], SHAPES["latent"] | {"heads": (4, 1)}])
    count = draw.choice([3, 6])
    Step(rows[:count], parents=parents[:count], seed=seed, **shape).verify(**mask)


@pytest.mark.parametrize(("tokens", "wrong"), [(3, [-1, 1, 0]), (3, [-2, 0, 1]), (3, [-1]), (257, [-1] * 257)])
def test_parents_that_are_no_tree_spoil_only_their_row(tokens, wrong):
    step = Step([(40, 2), (20, tokens)], parents=[[-1, -1], wrong])
    attention = step.attention()
    with pytest.raises(attnd.Malformed, match="parents is wrong in row 1"):
        step.run(attention)
        attention.check()
    out = attention.run(step.q, step.k, step.v, step.cache)
    assert out[2:].isnan().all()
    step.parents[1] = None
    assert_near(out[:2], step.expected()[0][:2])


def test_empty_parents_are_too_few():
    step = Step([(40, 2)], parents=[[]])
    attention = step.attention()
    with pytest.raises(attnd.Malformed, match="parents is wrong in row 0"):
        step.run(attention)
        attention.check()


@pytest.mark.parametrize("kind", ["plain", "latent", "packed"])
def test_keeping_paths_moves_their_tokens_and_nothing_else(kind):
    step = Step([(0, 40), (0, 30), (0, 9)], **SHAPES["latent"] if kind == "latent" else {})
    attention = step.attention()
    if kind == "packed":
        step.cache = torch.zeros(step.pool.shape[1], attention.packed_page_bytes, dtype=torch.uint8, device=BACKEND)

    def sides():
        both = attention.unpack(step.cache) if kind == "packed" else step.cache
        return torch.cat([side for side in both if side is not None], -1).flatten(0, 1).nan_to_num()

    step.run(attention)
    want = sides()
    attention.keep_paths(step.cache, step.table, ints([14, 20, 5]), ints([[-1] * 4] * 3))
    attention.keep_paths(step.cache, step.table, ints([14, 20, 5]), ints([[1, 2, 5, 20], [-1] * 4, [0, 3, -1, -1]]))
    want[step.slots[0][14:18]] = want[step.slots[0][[15, 16, 19, 34]]]
    want[step.slots[2][6]] = want[step.slots[2][8]]
    assert torch.equal(sides(), want)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"head_dim": 576}, "head_dim is 576"),
        ({"v_dim": 128}, "v_dim is 128"),
        ({"latent": True}, "v_dim is missing"),
        ({"window": 4, "chunk": 4}, "only one"),
    ],
)
def test_a_shape_that_cannot_be_is_refused(settings, message):
    with pytest.raises(attnd.Malformed, match=message):
        Step([(0, 1)]).attention(**settings)


def test_what_a_wide_layer_cannot_take_is_refused():
    with pytest.raises(attnd.Malformed, match="need bf16 or f16"):
        Step([(0, 1)], head_dim=512, fp8=(1.0, 1.0)).verify()
    step = Step([(0, 1)], **SHAPES["latent"])
    with pytest.raises(attnd.Malformed, match="values are part of its keys"):
        step.attention().run(step.q, step.k, step.k[..., :512], step.cache)
