"""torch.compile, CUDA graphs, and a GPU that is shared."""

import pytest
import torch
from ops_support import Step, assert_near
from support import BACKEND

on_gpu = pytest.mark.skipif(BACKEND != "cuda", reason="needs a GPU, and ATTND_BACKEND=cuda")

STEPS = [
    [(9, 1), (3000, 1), (0, 0), (700, 1)],
    [(2000, 2), (2100, 1, 0, 1900), (2000, 1, 0, 1024), (1, 1)],
    [(0, 0), (100, 150), (4000, 1), (0, 0)],
]


@pytest.mark.parametrize("layout", ["two tensors", "sides in a head"])
@pytest.mark.parametrize("fp8", [False, True])
def test_run_compiles_into_one_graph(layout, fp8):
    step = Step(STEPS[1], layout=layout, fp8=(0.5, torch.tensor(2.0, device=BACKEND)) if fp8 else None)
    attention = step.attention()
    attention.plan(step.table, step.lengths, step.starts)

    def layer(q, k, v, pool):
        lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        return -attention.run(q, k, v, (pool[0], pool[1]), lse=lse, scale=0.1, cache_scales=step.fp8), lse + 1

    torch.compiler.reset()
    out, lse = torch.compile(layer, fullgraph=True, backend="aot_eager")(step.q, step.k, step.v, step.pool)
    want, want_lse = step.expected(scale=0.1)
    assert_near(-out, want)
    assert (lse - 1 - want_lse).abs().max() < 0.02
    assert step.holds(step.after)


@on_gpu
@pytest.mark.parametrize("captures_plan", [True, False])
def test_a_replay_follows_any_step(captures_plan):
    room = {"pages": 500, "width": 260}
    held = Step([(0, 40)] * 4, **room)
    attention, graph = held.attention(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = held.run(attention) if captures_plan else attention.run(held.q, held.k, held.v, held.cache)
    for seed, rows in enumerate(STEPS * 2):
        step = Step(rows, seed=seed, **room)
        for name in "table", "lengths", "starts", "q", "k", "v", "pool":
            getattr(held, name)[: len(getattr(step, name))] = getattr(step, name)
        if not captures_plan:
            attention.plan(held.table, held.lengths, held.starts)
        graph.replay()
        assert_near(out[: len(step.q)], step.expected()[0])
        assert not out[len(step.q) :].any() and held.holds(step.after)


@on_gpu
def test_a_replay_has_the_bits_of_a_call_under_batch_invariance():
    step = Step([*STEPS[1], (1000, 150)])
    attention, graph = step.attention(batch_invariant=True), torch.cuda.CUDAGraph()
    called = step.run(attention)
    with torch.cuda.graph(graph):
        out = step.run(attention)
    graph.replay()
    assert torch.equal(out, called)


@on_gpu
@pytest.mark.parametrize("rows", STEPS)
def test_a_step_ends_while_other_kernels_hold_some_sms(rows):
    step = Step([(20000, 1), *((*row[:2], *(row[2] + 1, row[3])) if row[2:] else row for row in rows)], heads=(32, 8))
    attention, out = step.attention(), torch.empty_like(step.q)
    first = step.run(attention)
    torch.cuda._sleep(1)  # a kernel's first launch waits for the whole GPU
    step.reset()
    torch.cuda.synchronize()
    mine, *others = (torch.cuda.Stream() for _ in range(5))
    for other in others:
        with torch.cuda.stream(other):
            torch.cuda._sleep(2_000_000_000)
    with torch.cuda.stream(mine):
        for _ in range(20):
            step.run(attention, out=out)
        attention.check()
    assert not any(other.query() for other in others)
    assert torch.equal(out, first)
    assert_near(out, step.expected()[0])


@on_gpu
def test_objects_on_several_streams_compete_for_the_gpu():
    steps = [Step([(6000, 1), (500, new)], heads=(32, 8), seed=new) for new in (1, 2, 100)]
    jobs = [(step, step.attention(), torch.cuda.Stream(), []) for step in steps]
    torch.cuda.synchronize()
    for _ in range(200):
        for step, attention, stream, outs in jobs:
            with torch.cuda.stream(stream):
                outs.append(step.run(attention))
    torch.cuda.synchronize()
    for step, _, _, outs in jobs:
        assert_near(outs[0], step.expected()[0])
        assert all(torch.equal(out, outs[0]) for out in outs)
