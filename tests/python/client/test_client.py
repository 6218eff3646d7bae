"""Connecting, and recovering from calls of unknown outcome."""

import contextlib
import itertools
import random
import signal
import threading

import pytest
from proxy import REPLY, REQUEST, STEP, Proxy
from support import (
    BACKEND,
    FREE_PAGES,
    SHAPE,
    Daemon,
    assert_equal,
    draw,
    eventually,
    freeze,
    holdings,
    lengths,
    level,
    levels,
)

import attnd
from attnd import PageTable, Row


@pytest.fixture
def proxy(daemon):
    with Proxy(daemon.address) as running:
        yield running


@pytest.fixture
def client(proxy):
    with attnd.connect(proxy.address, name="a", reconnect_timeout=1) as cache:
        cache.append_attend([1], *draw(0, 1))
        yield cache


def test_tcp_works_whatever_proxy_is_set(monkeypatch):
    monkeypatch.setenv("grpc_proxy", "http://127.0.0.1:0")
    monkeypatch.setenv("no_grpc_proxy", "none.invalid")
    with Daemon("127.0.0.1:0") as daemon, attnd.connect(daemon.address, name="a") as cache:
        assert cache.describe().backend == BACKEND


def test_no_daemon_is_an_error_that_names_the_address():
    with Daemon() as daemon:
        daemon.kill()
        with pytest.raises(attnd.Unreachable, match=daemon.address):
            attnd.connect(daemon.address, name="a", reconnect_timeout=3600)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"address": "50051"}, "HOST:PORT"),
        ({"address": "unix:"}, "HOST:PORT"),
        ({"name": ""}, "name has 0 bytes"),
        ({"name": 7}, "must be a string"),
        ({"timeout": 0}, "timeout is 0"),
        ({"lease": 0.5}, "lease is 0.5"),
        ({"lease": True}, "lease is True"),
        ({"timeout": "5"}, "timeout is '5'"),
        ({"drop_partial": "no"}, "drop_partial is 'no'"),
        ({"name": "\udc80"}, "valid Unicode"),
    ],
)
def test_bad_arguments_to_connect(shared_daemon, arguments, cause):
    with pytest.raises(attnd.Malformed, match=cause):
        attnd.connect(**{"address": shared_daemon().address, "name": "a"} | arguments)


def test_detach_keeps_the_sequences_and_close_releases_them(daemon):
    with attnd.connect(daemon.address, name="a") as first:
        first.submit([Row(1, tokens=3)], *draw(0, 3))
        first.detach()
    with pytest.raises(ZeroDivisionError), attnd.connect(daemon.address, name="a") as second:
        second.append_attend([1], *draw(1, 1))
        assert (first.resumed, second.resumed, lengths(second)) == (False, True, {1: [4, 0]})
        _ = 1 / 0
    with attnd.connect(daemon.address, name="a") as third:
        assert (third.resumed, third.describe().cache.free_pages) == (False, FREE_PAGES)


def lose_and_stay_down(proxy, method, stage=REPLY):
    proxy.losses, proxy.loses = 0, lambda *event: proxy.losses > 0 or event == (method, stage)


@pytest.mark.parametrize("stage", [REQUEST, REPLY])
def test_a_step_is_appended_once_though_its_recovery_is_lost_too(client, proxy, stage):
    proxy.lose((STEP, stage), ("Recover", REQUEST), ("Recover", REPLY), (STEP, REPLY))
    assert_equal(client.append_attend([1, 2], *draw(1, 2)).k_rd, draw(1, 2)[1])
    assert (proxy.losses, lengths(client)) == (4, {1: [2, 0], 2: [1, 0]})


def test_a_repeat_is_refused_as_the_first_was_though_there_is_room_by_then(client, proxy, daemon):
    neighbour = attnd.connect(daemon.address, name="neighbour")
    neighbour.append_attend([Row(1, tokens=16 * (FREE_PAGES - 1))], None, *level(1, count=16 * (FREE_PAGES - 1))[1:])
    proxy.loses = lambda *event: event == (STEP, REPLY) and not proxy.losses and not neighbour.close()
    with pytest.raises(attnd.NoPages):
        client.append_attend([2], *draw(1, 1))
    assert (proxy.losses, list(lengths(client))) == (1, [1])


def test_repeats_give_up_no_page(client, proxy, daemon):
    """The second step takes a page, which a neighbour could have if the first were run again with a rewind."""
    client.append_attend([Row(2, tokens=15)], *level(0, count=15))
    free_pages = []

    def hook(method, stage):
        if (method, stage) == (STEP, REPLY):
            assert eventually(lambda: proxy.losses or holdings(daemon)[1] == FREE_PAGES - 3)
            free_pages.append(holdings(daemon)[1])
            return not proxy.losses

    proxy.loses = hook
    steps = [client.submit([2], *level(value)) for value in (16, 18)]
    assert [step.result().out[0, 0, 0] for step in steps] == pytest.approx([1, 2], rel=0.01)
    assert free_pages == [FREE_PAGES - 3] * 3


@pytest.mark.parametrize("busy_with", ["Recover", "Fork"])
def test_recovery_outlasts_a_daemon_that_is_full(client, proxy, busy_with):
    refusals = itertools.count()
    proxy.is_full = lambda method: proxy.losses > 0 and method == busy_with and next(refusals) < 2
    proxy.lose(("Fork", REPLY))
    client.fork(1, [2])
    assert list(lengths(client)) == [1, 2]


@pytest.mark.parametrize("stage", [REQUEST, REPLY])
@pytest.mark.parametrize(
    ("method", "call", "after"),
    [
        (STEP, lambda cache: cache.append_attend([1], *draw(1, 1)), {1: [2, 0]}),
        (STEP, lambda cache: cache.append_attend([Row(1, 1)], *draw(1, 1)), {1: [2, 0]}),
        ("Fork", lambda cache: cache.fork(1, [2]), {1: [1, 0], 2: [1, 0]}),
        ("Release", lambda cache: cache.release([1]), {}),
    ],
)
def test_a_call_that_found_no_daemon_is_safe_to_repeat(daemon, proxy, method, call, after, stage):
    with attnd.connect(proxy.address, name="a", reconnect_timeout=0.1) as client:
        client.append_attend([1], *draw(0, 1))
        lose_and_stay_down(proxy, method, stage)
        for _ in range(2):
            with pytest.raises(attnd.Unreachable, match="lost by the proxy"):
                call(client)
        proxy.lose()
        client.append_attend([9], *draw(2, 1))  # another thread's, say
        call(client)
        assert lengths(client) == after | {9: [1, 0]}


def test_a_step_that_landed_unanswered_is_never_dropped_or_followed_unawares(client, proxy):
    lose_and_stay_down(proxy, STEP)
    with pytest.raises(attnd.Unreachable):
        client.append_attend([Row(2, tokens=2000)], *level(1, count=2000))
    proxy.lose()
    for row, cause in [(2, "took effect unanswered"), (Row(2, 0), "has 2000 tokens")]:
        with pytest.raises(attnd.BadPosition, match=cause):
            client.append_attend([row], *level(2))
    client.append_attend([Row(2, 2000)], *level(2))
    client.append_attend([2], *level(3))
    assert levels(client, 2) == [1] * 2000 + [2, 3]


def test_each_sequence_of_a_step_that_landed_unanswered_is_guarded_by_itself(client, proxy):
    lose_and_stay_down(proxy, STEP)
    with pytest.raises(attnd.Unreachable):
        client.append_attend([1, 2, 3], *level(5, 5, 5))
    proxy.lose()
    client.release([2])
    client.append_attend([Row(3, 1)], *level(6))
    with pytest.raises(attnd.BadPosition, match="sequence 1 took effect"):
        client.append_attend([1], *level(5))
    client.append_attend([2, 3], *level(7, 7))
    assert lengths(client) == {1: [2, 0], 2: [1, 0], 3: [3, 0]}


@pytest.mark.parametrize("method", [STEP, "Fork"])
def test_a_repeat_that_the_daemon_has_forgotten_is_still_not_applied(client, proxy, method):
    call = (lambda: client.fork(1, [2])) if method == "Fork" else lambda: client.append_attend([2], *level(5))
    lose_and_stay_down(proxy, method)
    with pytest.raises(attnd.Unreachable):
        call()
    proxy.lose()
    for _ in range(70):
        client.append_attend([9], *level(1))
    with pytest.raises(attnd.BadPosition, match="took effect") if method == STEP else contextlib.nullcontext():
        call()
    assert lengths(client)[2] == [1, 0]


def test_no_step_gets_ahead_of_the_repeat_of_one_that_was_given_up(client, proxy):
    lose_and_stay_down(proxy, STEP)
    pending = client.submit([1], *draw(1, 1))
    assert eventually(pending.done)
    proxy.lose()
    with pytest.raises(attnd.BadPosition):
        client.submit([1], *draw(2, 1)).result()
    with pytest.raises(attnd.Unreachable):
        pending.result()
    for seed in 1, 2:
        client.submit([1], *draw(seed, 1))
    assert lengths(client) == {1: [3, 0]}


def test_a_step_that_is_always_lost_is_given_up_and_the_client_goes_on(client, proxy):
    proxy.loses = lambda *event: event == (STEP, REPLY)
    with pytest.raises(attnd.Unreachable):
        client.append_attend([1], *draw(1, 1))
    assert (proxy.losses, lengths(client)) == (5, {1: [2, 0]})


def test_a_discard_outlasts_an_outage(client, proxy):
    proxy.loses = lambda *_: True
    client.discard([1])
    with pytest.raises(attnd.Unreachable):
        client.list_sequences()
    proxy.lose()
    assert lengths(client) == {}


@pytest.mark.parametrize("stage", [REQUEST, REPLY])
@pytest.mark.parametrize("is_cluster", [False, True])
def test_close_is_safe_to_repeat(daemon, proxy, stage, is_cluster):
    cache = attnd.connect([proxy.address] if is_cluster else proxy.address, name="a", reconnect_timeout=0.1)
    cache.append_attend([1], *draw(0, 1))
    lose_and_stay_down(proxy, "Close", stage)
    for _ in range(2):
        with pytest.raises(attnd.Unreachable):
            cache.close()
    proxy.lose()
    cache.close()
    assert holdings(daemon) == ({}, FREE_PAGES)


@pytest.mark.parametrize("point", range(4))
def test_recovery_leaves_a_name_to_the_client_that_took_it(client, proxy, daemon, point):
    """The successor comes at one point or another of the recovery."""
    events, successors = itertools.count(), []

    def hook(*_):
        if (event := next(events)) == point:
            successors.append(attnd.connect(daemon.address, name="a"))
            successors[0].append_attend([Row(1, 1, 200, rewind=True)], *level(2, count=200))
        return event == 0

    proxy.loses = hook
    with pytest.raises(attnd.StaleHandle, match="reopened"):
        client.append_attend([1], *draw(1, 1))
    client.close()
    assert lengths(successors[0]) == {1: [201, 0]}


def test_a_restart_is_reported(daemon):
    with attnd.connect(daemon.address, name="a") as cache:
        daemon.kill()
        pending = cache.submit([1], *draw(0, 1))
        daemon.start()
        with pytest.raises(attnd.StaleHandle, match="another instance"):
            pending.result()


@pytest.mark.parametrize("pipelined", [False, True])
def test_a_daemon_that_freezes_for_longer_than_the_timeout_is_waited_for(daemon, pipelined):
    with attnd.connect(daemon.address, name="a", timeout=0.5) as cache:
        freeze(daemon.process)
        threading.Timer(2 if pipelined else 1, daemon.process.send_signal, [signal.SIGCONT]).start()
        for i in range(5):
            (cache.submit if pipelined else cache.append_attend)([1], *draw(i, 1))
        assert lengths(cache) == {1: [5, 0]}


def test_leaving_on_an_error_ends_recovery(daemon):
    with pytest.raises(ZeroDivisionError), attnd.connect(daemon.address, name="a", reconnect_timeout=3600) as cache:
        daemon.kill()
        pending = cache.submit([1], *draw(0, 1))
        with pytest.raises(TimeoutError):
            pending.result(timeout=0.5)
        _ = 1 / 0
    with pytest.raises(attnd.Unreachable, match="closed before"):
        pending.result(timeout=0)


def test_a_client_renames_and_lists_names_and_reads_metrics(daemon):
    with attnd.connect(daemon.address, name="a") as cache:
        cache.append_attend([Row(1, tokens=20)], *draw(0, 20))
        cache.rename("b", tag=7)
        assert cache.list_names() == [attnd.NameInfo("b", sequences=1, pages=2, lease=300, tag=7, detached=False)]
        assert cache.metrics()["attnd_tokens_total"] == 20


def test_draining_is_raised(daemon):
    with attnd.connect(daemon.address, name="a") as cache, pytest.raises(attnd.Draining):
        cache.submit([1], *draw(0, 1)).result()
        daemon.process.terminate()
        while True:  # the open stream outlasts the listener
            cache.submit([Row(1, 0, rewind=True)], *draw(0, 1)).result()


def traffic(cache, seed):
    """Pipelined appends, rewinds, table changes and forks. Returns all that they gave."""
    rng = random.Random(seed)
    held = {sequence: [0, 0] for sequence in range(3)}
    pending = []
    for i in range(120):
        layer, rows = rng.randrange(2), []
        for sequence in rng.sample(sorted(held), 2):
            length, tokens = held[sequence][layer], rng.choice([1, 1, 9])
            position = rng.randint(0, length) if rng.random() < 0.15 else length
            rows.append(Row(sequence, None if position == length else position, tokens, rewind=position < length))
            held[sequence][layer] = position + tokens
        if i % 30 > 20:
            table = PageTable(rng.sample(range(4), rng.randint(1, 3))) if i % 3 == 0 else None
            rows.append(Row(100, rng.randrange(16), page_table=table))
        pending.append(cache.submit(rows, *draw(i, sum(row.tokens for row in rows)), layer=layer))
        if i % 40 == 39:
            cache.fork(0, [i])
            held[i] = list(held[0])
    assert lengths(cache) == held | {100: []}
    return [step.result().out for step in pending] + [cache.read(sequence, layer=1)[0] for sequence in held]


@pytest.mark.parametrize("seed", range(4))
def test_random_losses_change_no_result(proxy, seed):
    rng = random.Random(seed)
    # The gaps are long enough for a recovery and the call that it repeats.
    script = iter([loses for _ in range(1000) for loses in [False] * rng.randint(8, 16) + [True]])
    with attnd.connect(proxy.address, name="a") as cache, attnd.Engine(backend=BACKEND, **SHAPE) as engine:
        proxy.loses = lambda *_: next(script)
        for got, want in zip(traffic(cache, seed), traffic(engine, seed), strict=True):
            assert_equal(got, want)
    assert proxy.losses > 5
