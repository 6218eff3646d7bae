"""Steps in flight together, from one thread, several threads and asyncio; and waits that can be left."""

import asyncio
import contextlib
import itertools
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from proxy import REQUEST, Proxy
from support import (
    FREE_PAGES,
    SHAPE,
    assert_close,
    assert_equal,
    attend,
    draw,
    freeze,
    holdings,
    lengths,
    level,
    levels,
    run_program,
)

import attnd


def one_by_one(tensors):
    return zip(*(tensor[:, None] for tensor in tensors), strict=True)


def test_submitted_steps_see_each_other_and_may_reuse_their_tensors(cache):
    data = draw(0, 200)
    buffers = draw(1, 1)
    pending = []
    for token in one_by_one(data):
        for buffer, tensor in zip(buffers, token, strict=True):
            buffer[:] = tensor
        pending.append(cache.submit([1], *buffers))
    assert lengths(cache) == {1: [200, 0]}
    outs = [step.result().out for step in reversed(pending)]
    assert all(step.done() for step in pending)
    assert_close(np.concatenate(outs[::-1]), attend(*data)[0])


def test_threads_share_a_cache(cache):
    def decode(sequence):
        data = draw(sequence, 50)
        outs = [cache.append_attend([sequence], *token).out for token in one_by_one(data)]
        assert_close(np.concatenate(outs), attend(*data)[0])
        assert_equal(cache.read(sequence)[0], data[1])
        cache.release([sequence])

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(decode, range(12)))
    assert lengths(cache) == {}


def test_tasks_await_steps_and_their_refusals(cache):
    async def decode(sequence):
        data = draw(sequence, 30)
        outs = [(await cache.submit([sequence], *token)).out for token in one_by_one(data)]
        assert_close(np.concatenate(outs), attend(*data)[0])
        with pytest.raises(attnd.BadPosition):
            await cache.submit([attnd.Row(sequence, 99)], *draw(0, 1))

    async def main():
        await asyncio.gather(*map(decode, range(10)))

    asyncio.run(main())


def test_steps_behind_a_refused_one_never_land_a_token_early(daemon):
    with attnd.connect(daemon.address, name="a") as cache:
        refused = cache.submit([1], *draw(0, 1), softcap=-1)
        while not refused.done():
            time.sleep(0.001)
        behind, unrelated = cache.submit([1], *draw(1, 1)), cache.submit([2], *draw(2, 1))
        with pytest.raises(attnd.Malformed):
            refused.result()
        again = cache.submit([1], *draw(0, 1))
        with pytest.raises((attnd.BadPosition, attnd.NoSequence)):
            behind.result()
        assert_equal(unrelated.result().k_rd, draw(2, 1)[1])
        assert_equal(again.result().k_rd, draw(0, 1)[1])
        cache.append_attend([1], *draw(1, 1))
        assert lengths(cache) == {1: [2, 0], 2: [1, 0]}


def test_steps_that_build_on_a_refused_one_are_not_sent(daemon):
    with attnd.connect(daemon.address, name="a") as cache:
        first, *behind = [cache.submit([1], *draw(0, 1), softcap=-1) for _ in range(200)]
        with pytest.raises(attnd.Malformed):
            first.result()
        for pending in behind:
            with pytest.raises(attnd.BadPosition, match="an earlier step on sequence 1 has failed"):
                pending.result()
        assert cache.metrics()["attnd_refusals_total"] == 1


def test_a_refusal_that_nobody_asks_about_costs_one_more(daemon):
    with attnd.connect(daemon.address, name="a") as cache:
        cache.append_attend([1], *draw(0, 1))
        cache.submit([1], *draw(1, 1), softcap=-1)
        assert lengths(cache) == {1: [1, 0]}
        with pytest.raises(attnd.BadPosition):
            cache.append_attend([1], *draw(2, 1))
        cache.append_attend([1], *draw(1, 1))


@pytest.fixture(params=["engine", "client", "lane"])
def slow(request, daemon):
    """A cache, a step that takes long, and what lets it end."""
    if request.param == "engine":
        with attnd.Engine(**SHAPE | {"pages": 1024}, backend="cpu", cpu_threads=1) as cache:
            yield cache, ([attnd.Row(1, tokens=6000)], *draw(0, 6000, q_heads=16)), lambda: None
    else:
        with attnd.connect(daemon.address, name="a", lane=daemon.lane if request.param == "lane" else None) as cache:
            freeze(daemon.process)
            yield cache, ([attnd.Row(1, tokens=3)], *draw(0, 3)), lambda: daemon.process.send_signal(signal.SIGCONT)


def test_a_wait_lets_other_threads_run_and_ctrl_c_leaves_the_step_to_finish(slow):
    cache, step, resume = slow
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
    ctrl_c = threading.Timer(0.1, signal.pthread_kill, [threading.get_ident(), signal.SIGINT])
    with pytest.raises(KeyboardInterrupt):
        ctrl_c.start()
        cache.append_attend(*step)
    behind = cache.submit([1], *draw(1, 1))
    with pytest.raises(TimeoutError):  # so the interrupt did not wait for the step's end
        behind.result(timeout=0.01)
    resume()
    behind.result()
    assert_equal(cache.read(1)[0], np.concatenate([step[2], draw(1, 1)[1]]))


def interrupt(call, moment):
    """Raises KeyboardInterrupt at the call's nth function entry or return from C. Returns whether it has that many."""
    moments = itertools.count()

    def profile(frame, event, _):
        if event in ("call", "c_return") and next(moments) == moment:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        call()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return next(moments) > moment


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # the moment may be in a finalizer
@pytest.mark.parametrize("pipelined", [False, True])
def test_ctrl_c_at_any_moment_leaves_a_step_whole_or_undone(cache, pipelined):
    data = draw(0, 2)

    def step():
        if pipelined:
            cache.submit([1, 2], *data).result()
            cache.submit([3, 4], *data)
            cache.release([3, 4])
        else:
            cache.append_attend([1, 2], *data)

    for moment in itertools.count():
        cache.submit([1, 2], *data).result(timeout=20)
        before = lengths(cache)[1][0]
        was_interrupted = interrupt(step, moment)
        cache.submit([1, 2], *data).result(timeout=20)
        after = lengths(cache)
        assert after[1] == after[2] and after[1][0] - before in (1, 2)
        cache.release(after)
        if not was_interrupted:
            break
    assert moment > 30


def press_ctrl_c_during(call, proxy, request):
    """Holds up the call's nth request until Ctrl-C has ended its wait. Returns whether it made that many."""
    requests, has_ended, was_pressed = itertools.count(), threading.Event(), []

    def hook(method, stage):
        if stage == REQUEST and not has_ended.is_set() and next(requests) == request:
            was_pressed.append(True)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            has_ended.wait(30)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    proxy.loses = hook
    with contextlib.suppress(KeyboardInterrupt, attnd.Refused):
        call()
    has_ended.set()
    return bool(was_pressed)


@pytest.fixture(params=["client", "shards"])
def proxied(request, daemons):
    is_sharded = request.param == "shards"
    with Proxy(daemons(kv_heads=2 - is_sharded).address) as proxy:
        address = [daemons(kv_heads=1).address, proxy.address] if is_sharded else proxy.address
        with attnd.connect(address, name="a") as cache:
            cache.append_attend([attnd.Row(1, tokens=3)], *level(1, 1, 1))
            yield cache, proxy


@pytest.mark.parametrize("pipelined", [False, True])
def test_ctrl_c_counts_no_refused_step(proxied, pipelined):
    cache, proxy = proxied
    step = [attnd.Row(1, tokens=4000)], *level(2, count=4000)
    assert press_ctrl_c_during(
        lambda: cache.submit(*step).result() if pipelined else cache.append_attend(*step), proxy, 0
    )
    cache.append_attend([1], *level(7))
    assert levels(cache, 1) == [1, 1, 1, 7]


def test_ctrl_c_leaves_a_rewind_whole(proxied):
    cache, proxy = proxied
    for request in itertools.count():
        cache.append_attend([attnd.Row(1, 0, 3, rewind=True)], *level(1, 1, 1))
        was_pressed = press_ctrl_c_during(
            lambda: cache.append_attend([attnd.Row(1, 1, rewind=True)], *level(7)), proxy, request
        )
        assert levels(cache, 1) == [1, 7]
        if not was_pressed:
            break
    assert request > 0


def test_ctrl_c_undoes_a_fork_spares_a_target_in_use_and_finishes_a_release(proxied):
    cache, proxy = proxied
    cache.fork(1, [2])
    assert press_ctrl_c_during(lambda: cache.fork(1, [3]), proxy, 0)
    assert list(lengths(cache)) == [1, 2]
    press_ctrl_c_during(lambda: cache.fork(1, [2]), proxy, 0)
    assert list(lengths(cache)) == [1, 2]
    assert press_ctrl_c_during(lambda: cache.release([1]), proxy, 0)
    assert list(lengths(cache)) == [2]


@pytest.mark.parametrize("kind", ["engine", "client", "lane", "cluster"])
def test_a_signal_handler_may_close_the_cache_during_a_step(daemon, kind):
    program = """
        kind, address, lane, pid = sys.argv[1:]
        if kind == "engine":
            cache, tokens = attnd.Engine(**SHAPE | {"pages": 1024}, backend="cpu", cpu_threads=1), 6000
        else:
            addresses = [address] if kind == "cluster" else address
            cache, tokens = attnd.connect(addresses, name="a", lane=lane if kind == "lane" else None), 1
            os.kill(int(pid), signal.SIGSTOP)
            time.sleep(0.1)

        def close(*_):
            os.kill(int(pid), signal.SIGCONT)
            cache.close()

        step = [attnd.Row(1, tokens=tokens)], *draw(0, tokens, q_heads=16)
        signal.signal(signal.SIGALRM, close)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        assert_equal(cache.append_attend(*step).k_rd, step[2])
        time.sleep(0.2)
        with pytest.raises(attnd.StaleHandle, match="closed"):
            cache.list_sequences()
    """
    run_program(program, kind, daemon.address, daemon.lane, str(daemon.process.pid))
    assert holdings(daemon) == ({}, FREE_PAGES)


def test_a_cancelled_task_leaves_its_step_to_finish(slow):
    cache, step, resume = slow
    pending = cache.submit(*step)

    async def give_up():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(pending, 0.01)
        resume()

    asyncio.run(give_up())
    assert_equal(pending.result().k_rd, step[2])


@pytest.mark.parametrize("kind", ["engine", "client"])
def test_the_interpreter_exits_while_a_daemon_thread_steps(daemon, kind):
    program = f"""
import attnd, numpy, threading
cache = attnd.Engine(backend="cpu", **{SHAPE}) if {kind == "engine"} else attnd.connect({daemon.address!r}, name="a")
data, stepped = numpy.zeros((3, 1, 2, 64), "f"), threading.Event()
def step():
    while cache.append_attend([attnd.Row(1, 0, rewind=True)], *data):
        stepped.set()
threading.Thread(target=step, daemon=True).start()
stepped.wait()
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
