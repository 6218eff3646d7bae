"""Wrong arguments are refused at once, and wrong contents harm nothing else."""

import os

import pytest
import torch
from ops_support import FP8, Step, assert_near, ints
from support import BACKEND

import attnd
from attnd.ops import Attention

SHAPE = {"q_heads": 8, "kv_heads": 2, "head_dim": 64, "page_size": 16, "device": BACKEND}


@pytest.mark.parametrize(
    ("name", "value"),
    [("q_heads", 7), ("kv_heads", 0), ("head_dim", 260), ("head_dim", 20), ("page_size", 24), ("page_size", "16"),
     ("max_rows", 0), ("max_tokens", 2**30), ("window", -1), ("batch_invariant", "off"), ("device", "tpu")],
)  # fmt: skip
def test_a_wrong_setting_is_named(name, value):
    with pytest.raises(attnd.Malformed, match=name):
        Attention(**SHAPE | {name: value})


def misaligned(tensor):
    return tensor.new_zeros(tensor.numel() + 1)[1:].view(tensor.shape)


WRONG_RUNS = {
    r"q\.shape": lambda s: {"q": s.q[:, :4]},
    r"q\.dtype": lambda s: {"q": s.q.float()},
    "q is a list": lambda s: {"q": []},
    "q starts at": lambda s: {"q": misaligned(s.q)},
    r"k\.dtype": lambda s: {"k": s.k.half()},
    r"k\.shape": lambda s: {"k": s.k[:1]},
    "k and v": lambda s: {"v": None},
    "v's strides": lambda s: {"v": s.v.mT.contiguous().mT},
    "v is on meta": lambda s: {"v": s.v.to("meta")},
    "cache must be a pair": lambda s: {"cache": s.pool},
    r"k_cache\.dtype": lambda s: {"cache": [each.view(torch.int16) for each in s.cache]},
    r"v_cache\.dtype": lambda s: {"cache": (s.cache[0], s.cache[1].to(FP8))},
    r"v_cache\.shape": lambda s: {"cache": (s.cache[0], s.cache[1][1:])},
    "k_cache has 0 pages": lambda s: {"cache": [each[:0] for each in s.cache]},
    r"out\.shape": lambda s: {"out": s.q.flatten(1).clone()},
    r"lse\.dtype": lambda s: {"lse": s.q[..., 0].clone()},
    "scale is nan": lambda s: {"scale": float("nan")},
    "softcap": lambda s: {"softcap": -1},
    "sinks has 3": lambda s: {"sinks": torch.zeros(3, device=BACKEND)},
    "not FP8": lambda s: {"cache_scales": (1.0, 1.0)},
    "cache_scales is 0": lambda s: {"cache": [each.to(FP8) for each in s.cache], "cache_scales": (0.0, 1.0)},
}


@pytest.mark.parametrize("message", WRONG_RUNS)
def test_a_wrong_argument_of_run_is_named(message):
    step = Step([(20, 1), (9, 2)])
    attention = step.attention()
    attention.plan(step.table, step.lengths, step.starts)
    with pytest.raises(attnd.Malformed, match=message):
        attention.run(**{"q": step.q, "k": step.k, "v": step.v, "cache": step.cache} | WRONG_RUNS[message](step))
    assert step.holds(step.before)


WRONG_PLANS = {
    r"page_table\.dtype": lambda s: (s.table.long(), s.lengths),
    "page_table's last stride": lambda s: (s.table.T.contiguous().T, s.lengths),
    "lengths has 1": lambda s: (s.table, s.lengths[:1]),
    "starts has 2": lambda s: (s.table, s.lengths, s.starts[:2]),
    "max_rows": lambda s: (s.table.repeat(2, 1), s.lengths.repeat(2)),
}


@pytest.mark.parametrize("message", WRONG_PLANS)
def test_a_refused_plan_leaves_the_last_one(message):
    step = Step([(20, 1), (9, 2)])
    attention = step.attention()
    attention.plan(step.table, step.lengths, step.starts)
    with pytest.raises(attnd.Refused, match=message):
        attention.plan(*WRONG_PLANS[message](step))
    assert_near(attention.run(step.q, step.k, step.v, step.cache), step.expected()[0])


def run_to_the_end(step, attention):
    """Returns out, and the one refusal, wherever the device lets it be raised."""
    out, refusals = torch.zeros_like(step.q), []
    for call in (
        lambda: attention.plan(step.table, step.lengths, step.starts),
        lambda: attention.run(step.q, step.k, step.v, step.cache, out=out),
        attention.check,
        attention.check,
    ):
        try:
            call()
        except attnd.BadPosition as refusal:
            refusals.append(str(refusal))
    [refusal] = refusals
    return out, refusal


@pytest.mark.parametrize("new", [1, 40])
@pytest.mark.parametrize(
    ("tensor", "index", "value"),
    [("table", (1, 70), 10**6), ("table", (1, 0), -1), ("table", (1, 75), -(2**31)), ("lengths", 1, 2**31 - 1),
     ("lengths", 1, -3)],
)  # fmt: skip
def test_a_bad_row_gets_nan_and_the_rows_that_share_with_it_are_right(new, tensor, index, value):
    step = Step([(1100, 1), (1200, new, 0, 1024), (1050, 1, 0, 1024)])
    want, attention = step.expected()[0], step.attention()
    getattr(step, tensor)[index] = value
    out, refusal = run_to_the_end(step, attention)
    assert "[1]" in refusal
    assert out[1:-1].isnan().all()
    assert_near(out[[0, -1]], want[[0, -1]])
    step.after[:, step.fresh[1:-1]] = step.before[:, step.fresh[1:-1]]
    assert step.holds(step.after)


def test_a_bad_page_in_a_shared_prefix_spoils_all_its_rows():
    step = Step([(1100, 1), (1200, 1, 0, 1024), (50, 1)])
    want, step.table[:2, 9] = step.expected()[0], 10**6
    out, _ = run_to_the_end(step, step.attention())
    assert out[:2].isnan().all()
    assert_near(out[2:], want[2:])


@pytest.mark.parametrize("starts", [[0, 2, 1], [1, 2, 3], [0, 1, 99], [0, -1, 3], [0, 1, 4]])
def test_wrong_starts_spoil_the_step_and_not_the_next(starts):
    step = Step([(500, 1), (90, 2)])
    attention, right, step.starts = step.attention(max_tokens=8), step.starts, ints(starts)
    out, refusal = run_to_the_end(step, attention)
    assert ("fewer tokens" if starts[-1] == 4 else "starts") in refusal
    assert out.isnan().all() and step.holds(step.before)
    step.starts = right
    assert_near(step.run(attention), step.expected()[0])


def test_an_empty_q_has_too_few_tokens():
    step = Step([(500, 1)])
    step.q, step.k, step.v = step.q[:0], None, None
    assert "fewer tokens" in run_to_the_end(step, step.attention())[1]


def test_a_table_that_changes_after_the_plan_reaches_nothing_outside_the_cache():
    step = Step([(500, 1), (90, 40)])
    attention = step.attention()
    attention.plan(step.table, step.lengths, step.starts)
    step.table.fill_(2**30)
    guarded = torch.zeros(2, 3, *step.cache[0].shape[1:], dtype=step.q.dtype, device=BACKEND)
    pool = torch.cat([guarded, step.pool, guarded], 1)
    attention.run(step.q, step.k, step.v, tuple(pool[:, 3:-3]))
    attention.check()
    assert not pool[:, :3].any() and not pool[:, -3:].any()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_is_refused():
    attention = Attention(**SHAPE)
    if (child := os.fork()) == 0:
        try:
            attention._native.check(0)
        except attnd.EngineError:
            os._exit(0)
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    attention.check()
