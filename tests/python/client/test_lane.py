"""What is particular to a client with a lane. The shared cases run on one too."""

import signal
import threading

import pytest
from proxy import Proxy
from support import BACKEND, SHAPE, Daemon, assert_equal, draw, freeze, lengths
from test_client import traffic

import attnd
from attnd import Row


def test_only_steps_that_are_too_large_for_the_lane_cross_a_socket(daemon):
    calls = []
    with Proxy(daemon.address) as proxy, attnd.connect(proxy.address, name="a", lane=daemon.lane) as cache:
        proxy.loses = lambda method, stage: calls.append(method)
        cache.append_attend([1], *draw(0, 1))
        cache.submit([1], *draw(1, 1)).result()
        assert calls == []

        sizes = [1, 1000, 200, 200, 200, 1000, 1000, 1]
        pending = [cache.submit([Row(2, tokens=size)], *draw(i, size)) for i, size in enumerate(sizes)]
        for i, size in enumerate(sizes):
            assert_equal(pending[i].result().v_rd, draw(i, size)[2])
        assert set(calls) == {"StreamAppendAttend"}


def test_a_small_lane_and_grpc_together_give_an_engines_results():
    with (
        Daemon(lane_size="64KiB") as daemon,
        attnd.connect(daemon.address, name="a", lane=daemon.lane) as cache,
        attnd.Engine(backend=BACKEND, **SHAPE) as engine,
    ):
        for got, want in zip(traffic(cache, 0), traffic(engine, 0), strict=True):
            assert_equal(got, want)


def test_steps_behind_a_refusal_go_again(daemon):
    with attnd.connect(daemon.address, name="a", lane=daemon.lane) as cache:
        pending = [cache.submit([Row(i, position=i % 2)], *draw(i, 1)) for i in range(40)]
        for step in pending[1::2]:
            with pytest.raises(attnd.NoSequence):
                step.result()
        assert lengths(cache) == {i: [1, 0] for i in range(0, 40, 2)}


@pytest.mark.parametrize("call", ["append_attend", "submit"])
def test_steps_that_time_out_in_a_lane_are_appended_once(daemon, call):
    with attnd.connect(daemon.address, name="a", lane=daemon.lane, timeout=0.5) as cache:
        freeze(daemon.process)
        threading.Timer(1, daemon.process.send_signal, [signal.SIGCONT]).start()
        for i in range(5):
            getattr(cache, call)([1], *draw(i, 1))
        assert lengths(cache) == {1: [5, 0]}


def test_a_restart_is_reported(daemon):
    with attnd.connect(daemon.address, name="a", lane=daemon.lane) as cache:
        daemon.kill()
        daemon.start()
        with pytest.raises(attnd.StaleHandle, match="another instance"):
            cache.append_attend([1], *draw(0, 1))


def test_a_lane_that_cannot_be_had_is_named_and_fences_nobody():
    with Daemon(max_lanes=1) as daemon, attnd.connect(daemon.address, name="a", lane=daemon.lane) as holder:
        for path, kind, cause in [
            (daemon.lane, attnd.NoSlots, "--max-lanes"),
            (daemon.lane + "-typo", attnd.Unreachable, "lane-typo: No such file"),
            (daemon.address.removeprefix("unix:"), attnd.Unreachable, "for attnd's --lane"),
        ]:
            with pytest.raises(kind, match=cause):
                attnd.connect(daemon.address, name="a", lane=path)
        holder.append_attend([1], *draw(0, 1))


def test_another_daemons_lane_is_refused_and_fences_nobody(daemons):
    one, other = daemons(), daemons()
    with attnd.connect(one.address, name="a") as holder:
        with pytest.raises(attnd.Malformed, match="belongs to another daemon"):
            attnd.connect(one.address, name="a", lane=other.lane)
        with pytest.raises(attnd.Malformed, match="belongs to another daemon"):
            attnd.connect({"a": one.address, "b": other.address}, name="a", lane={other.address: one.lane})
        holder.append_attend([1], *draw(0, 1))


def test_steps_go_back_to_the_lane_after_a_loss(daemon):
    calls = []
    with Proxy(daemon.address) as proxy, attnd.connect(proxy.address, name="a", lane=daemon.lane) as cache:
        proxy.loses = lambda method, stage: calls.append(method) or len(calls) == 1
        cache.release([1])
        cache.append_attend([1], *draw(0, 1))
        assert set(calls) == {"Release", "Recover"}
