"""What attnd.ops computes."""

import random

import pytest
import torch
from ops_support import LAYOUTS, Step, assert_near, ints, raw
from support import BACKEND

RAGGED = [(3, 1), (0, 200), (2500, 1), (127, 1), (128, 3), (900, 33), (40, 0)]
DECODE = [(3, 1), (0, 1), (2500, 1), (127, 1), (128, 3), (1023, 2)]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("page_size", [1, 4, 8, 32, 256])
@pytest.mark.parametrize("rows", [RAGGED, DECODE], ids=["mixed", "decode"])
def test_layouts_and_page_sizes(layout, page_size, rows):
    Step(rows, layout=layout, page_size=page_size).verify()


@pytest.mark.parametrize("head_dim", [16, 64, 80, 128, 192, 256])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("rows", [RAGGED, DECODE], ids=["mixed", "decode"])
def test_head_dims_and_dtypes(head_dim, dtype, fp8, rows):
    scales = (torch.tensor([0.25, 2.0], device=BACKEND), 0.5) if fp8 else None
    Step(rows, heads=(6, 2), head_dim=head_dim, dtype=dtype, fp8=scales).verify()


def test_a_pool_of_one_page():
    Step([(200, 1)], page_size=256, heads=(1, 1), pages=1).verify()


@pytest.mark.parametrize("seed", range(40))
def test_random_steps_with_nested_prefixes(seed):
    draw = random.Random(seed)
    rows, most = [(draw.randrange(2000), 1)], draw.choice([1, 1, 4, 40])
    for _ in range(draw.choice([0, 3, 40])):
        source = draw.randrange(len(rows))
        shared = draw.choice([0, rows[source][0], rows[source][0], draw.randint(0, rows[source][0])])
        rows.append((shared + draw.randrange(draw.choice([1, 30, 400])), draw.randint(0, most), source, shared))
    heads = draw.choice([(1, 1), (8, 2), (7, 1), (80, 1)])
    options = {
        "window": draw.choice([0, 0, 1, 300]),
        "softcap": draw.choice([0, 3]),
        "scale": draw.choice([None, -0.1]),
    }
    sinks = draw.choice([None, torch.linspace(-2, 6, heads[0], device=BACKEND)])
    Step(rows, heads=heads, page_size=draw.choice([1, 16, 64]), seed=seed).verify(sinks=sinks, **options)


def test_more_rows_than_the_planner_keeps_in_shared_memory():
    Step([(300, 1)] + [(300 + row % 7, 1, 0, 288) for row in range(1500)], heads=(4, 4), head_dim=16).verify()


@pytest.mark.parametrize("new", [2, 100])
def test_a_row_sees_what_a_later_row_appends(new):
    step = Step([(320 - new, new), (320, 1, 0, 320)])
    step.table, step.lengths, step.starts = step.table.flip(0), step.lengths.flip(0), ints([0, 1, 1 + new])
    want = step.expected()[0].roll(1, 0)
    step.q, step.k, step.v = (each.roll(1, 0) for each in (step.q, step.k, step.v))
    assert_near(step.run(step.attention()), want)


def test_attending_only_writes_nothing():
    step = Step(RAGGED)
    attention = step.attention()
    first = step.run(attention)
    assert torch.equal(attention.run(step.q, None, None, step.cache), first)
    assert step.holds(step.after)


def test_padding_gets_zeros():
    step = Step([(70, 1), (5, 2), (300, 1)])
    want, step.lengths[1] = step.expected()[0], 0
    step.q, step.k, step.v = (torch.cat([each, each]) for each in (step.q, step.k, step.v))
    out, lse = torch.full_like(step.q, torch.nan), torch.full(step.q.shape[:2], torch.nan, device=BACKEND)
    step.run(step.attention(max_tokens=4), out=out, lse=lse)
    assert_near(out[[0, 3]], want[[0, 3]])
    assert not out[[1, 2, 4, 5, 6, 7]].any() and not lse[[1, 2, 4, 5, 6, 7]].any()
    step.after[:, step.fresh[1:3]] = step.before[:, step.fresh[1:3]]
    assert step.holds(step.after)


def test_a_run_before_any_plan_is_all_padding():
    step = Step(DECODE)
    assert not step.attention().run(step.q, step.k, step.v, step.cache).any()
    assert step.holds(step.before)


@pytest.mark.parametrize("new", [1, 50])
def test_a_warm_up_on_tables_of_zeros_touches_only_page_0(new):
    step = Step([(600, new)] * 20)
    step.table.zero_()
    attention = step.attention()
    step.run(attention)
    attention.check()
    assert torch.equal(raw(step.pool[:, 1:]).flatten(), raw(step.before[:, 16:]).flatten())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scale", [0.25, 1.0, 4.0])
def test_a_late_score_may_be_far_above_the_earlier_ones(dtype, scale):
    """Batch invariance keeps the runs of tiles long, in a step as small as this."""
    Step([(2000, 1), (2000, 3), (2000, 40)], dtype=dtype).verify(batch_invariant=True, scale=scale)


def test_rows_share_what_their_windows_cover():
    Step([(3000, 1), (3000, 1, 0, 2900), (3001, 1, 0, 2900), (3000, 1, 0, 2500)]).verify(window=1000)
