"""CUDA tensors, and sharing a GPU with PyTorch."""

import time

import numpy as np
import pytest
import torch
from support import BACKEND, SHAPE, assert_close, assert_equal, attend, draw, run_program

import attnd
from attnd import Row
from attnd.paged import append_attend, build_attn

pytestmark = pytest.mark.skipif(BACKEND != "cuda", reason="needs a GPU, and ATTND_BACKEND=cuda")

LONG_CYCLES = 500_000_000


def on_gpu(arrays):
    return [torch.tensor(array, device="cuda").bfloat16() for array in arrays]


@pytest.fixture(params=[0, 0.002], ids=["launched", "resident"])
def engine(request):
    with attnd.Engine(backend="cuda", park_after=request.param, **SHAPE) as started:
        yield started


def test_either_kind_of_cache_returns_cuda_tensors(cache):
    data = draw(0, 100)
    q, k, v = on_gpu(data)
    strided = q.transpose(0, 1).contiguous().transpose(0, 1)
    misaligned = torch.cat([k.new_zeros(1), k.flatten()])[1:].view_as(k)
    results = cache.append_attend([Row(1, tokens=100)], strided, misaligned, v, return_lse=True)
    assert {tensor.device for tensor in (*results, *cache.read(1, like=k))} == {q.device}
    assert_close(results.out, attend(*data)[0])
    assert_close(results.lse, attend(*data)[1])
    assert_equal(results.k_rd, k)
    assert cache.append_attend([], q[:0], k[:0], v[:0]).out.shape == (0, 4, 64)


@pytest.mark.parametrize("side_stream", [False, True])
def test_a_step_follows_the_work_before_it_and_precedes_the_work_after(engine, side_stream):
    data = draw(0, 40)
    sources = on_gpu(data)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if side_stream else torch.cuda.current_stream()):
        outs = []
        for i in range(40):
            token = [torch.full_like(source[:1], torch.nan) for source in sources]
            torch.cuda._sleep(1_000_000)
            for tensor, source in zip(token, sources, strict=True):
                tensor.copy_(source[i : i + 1])
            outs.append(engine.append_attend([1], *token).out * 2)
            for tensor in token:
                tensor.fill_(torch.nan)
        assert_close(torch.cat(outs) / 2, attend(*data)[0])


def test_steps_keep_their_order_across_streams_and_kinds_of_tensor(engine):
    data = draw(0, 30)
    sources = on_gpu(data)
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()
    pending = []
    for i in range(30):
        with torch.cuda.stream(streams[i % 2]):
            torch.cuda._sleep(2_000_000 * (i % 2))
            pending.append(engine.submit([1], *(tensor[i : i + 1] for tensor in (data if i % 5 == 4 else sources))))
    torch.cuda.synchronize()
    for i, step in enumerate(pending):
        assert_close(step.result().out, attend(data[0][[i]], data[1][: i + 1], data[2][: i + 1])[0])


def test_calls_that_wait_for_the_gpu_return(engine):
    q, k, v = on_gpu(draw(0, 1))
    first_launches = [torch.erfinv, torch.digamma, torch.special.i0e, lambda x: x.cumprod(0), lambda x: x.sort()]
    for call in [lambda _: torch.cuda.synchronize(), lambda _: torch.cuda.empty_cache(), *first_launches]:
        torch.empty(1 << 28, device="cuda")
        out = engine.append_attend([Row(1, 0, rewind=True)], q, k, v).out
        call(out)
        assert_equal(out, v.repeat_interleave(2, dim=1))


def test_the_host_does_not_wait_for_a_step_or_for_pos():
    q, k, v = on_gpu(draw(0, 1))
    pool = {"k": k.new_zeros(2, 2, 16, 64), "v": k.new_zeros(2, 2, 16, 64), "table": torch.tensor([[1, 0]])}
    handle = build_attn(None, pool, {"page": 16, "n_q": 4, "n_kv": 2, "hd": 64}, 32)
    pos = torch.full([1], 99, dtype=torch.int32, device="cuda")
    with attnd.Engine(backend="cuda", **SHAPE) as engine:
        for warm in False, True:
            pos.fill_(99)
            torch.cuda._sleep(LONG_CYCLES * warm)
            pos.zero_()
            outs = [engine.append_attend([Row(1, 0, rewind=True)], q, k, v).out, append_attend(handle, q, k, v, pos)[0]]
        assert not torch.cuda.current_stream().query()
    for out in outs:
        assert_equal(out.view(1, 4, 64), v.repeat_interleave(2, dim=1))
    handle.check()


@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize("tokens", [1, 100])
def test_a_launched_step_ends_while_other_kernels_hold_some_sms(tokens, on_host):
    data = draw(0, 12000)
    _, k, v = on_gpu(data)
    last = [tensor[-tokens:].cpu() if on_host else tensor[-tokens:] for tensor in on_gpu(data)]
    rows = [Row(1, len(k) - tokens, tokens, rewind=True)]
    with attnd.Engine(backend="cuda", **SHAPE | {"pages": 1000}) as engine:
        engine.append_attend([Row(1, tokens=len(k))], k=k, v=v)
        alone = engine.append_attend(rows, *last).out
        torch.cuda._sleep(1)  # a kernel's first launch waits for the whole GPU
        torch.cuda.synchronize()
        mine, *others = (torch.cuda.Stream() for _ in range(5))
        for other in others:
            with torch.cuda.stream(other):
                torch.cuda._sleep(4 * LONG_CYCLES)
        with torch.cuda.stream(mine):
            outs = [engine.append_attend(rows, *last).out for _ in range(20)]
        mine.synchronize()
        assert not any(other.query() for other in others)
        assert all(torch.equal(out, alone) for out in outs)


def test_the_last_gpu_can_be_chosen_and_one_past_it_is_refused():
    gpus, data = torch.cuda.device_count(), draw(0, 9)
    with attnd.Engine(gpu=gpus - 1, **SHAPE) as engine:
        tensors = [tensor.to(f"cuda:{gpus - 1}") for tensor in on_gpu(data)]
        assert_close(engine.append_attend([Row(1, tokens=9)], *tensors).out, attend(*data)[0])
    assert torch.cuda.current_device() == 0
    with pytest.raises(attnd.EngineError, match=f"GPU {gpus}"):
        attnd.Engine(gpu=gpus, **SHAPE)
    torch.cuda.synchronize()


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_capture_in_a_graph_is_refused(engine):
    q, k, v = on_gpu(draw(0, 1))
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(attnd.EngineError, match="CUDA graph"):
        engine.append_attend([1], q, k, v)
    assert_equal(engine.append_attend([1], q, k, v).k_rd, k)


def test_closing_frees_the_pool_though_results_are_held():
    q, k, v = on_gpu(draw(0, 1))
    engine = attnd.Engine(backend="cuda", kv_heads=2, head_dim=64, cache_size=4 << 30)
    held = [engine.submit([1], q, k, v), engine.submit([1], *draw(1, 1))]
    free = torch.cuda.mem_get_info()[0]
    engine.close()
    assert torch.cuda.mem_get_info()[0] - free > 3 << 30
    assert_equal(held[0].result().k_rd, k)


def test_an_idle_engine_leaves_a_capture_alone_though_it_frees_memory(engine):
    q, k, v = on_gpu(draw(0, 1))
    large = np.zeros((2, 3000, 2, 64), np.float32)
    staged = [engine.submit([Row(2, 0, 3000, rewind=True)], None, *large) for _ in range(40)]  # over 128 MiB
    staged[-1].result()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = v * 2
        engine.read(2, tokens=0)  # which lets go of the staging memory
        time.sleep(1.5)
    graph.replay()
    assert_equal(doubled, 2 * v)
    assert_equal(engine.append_attend([1], q, k, v).k_rd, k)


def test_the_import_does_not_load_the_driver():
    run_program("assert 'libcuda.so' not in open('/proc/self/maps').read()")
