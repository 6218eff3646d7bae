"""Connecting, and recovering from calls of unknown outcome."""

import itertools
import random
import signal
import threading
import time

import pytest
from proxy import REPLY, REQUEST, Proxy
from support import BACKEND, FREE_PAGES, SHAPE, Daemon, assert_equal, draw, freeze, lengths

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


@pytest.mark.parametrize("stage", [REQUEST, REPLY])
def test_a_lost_step_is_appended_once(client, proxy, stage):
    proxy.lose(("AppendAttend", stage), ("Release", REPLY), ("Open", REPLY), ("StreamAppendAttend", REPLY))
    assert_equal(client.append_attend([1, 2], *draw(1, 2)).k_rd, draw(1, 2)[1])
    assert (proxy.losses, lengths(client)) == (4, {1: [2, 0], 2: [1, 0]})


def test_a_lost_refusal_is_not_turned_into_a_rewind(client, proxy):
    proxy.lose(("AppendAttend", REPLY))
    with pytest.raises(attnd.BadPosition):
        client.append_attend([Row(1, 0)], *draw(1, 1))
    assert_equal(client.read(1)[0], draw(0, 1)[1])


@pytest.mark.parametrize("first_refused", [0, 1])  # the question before Open, or the release of the targets
def test_recovery_outlasts_a_daemon_that_is_full(client, proxy, first_refused):
    releases = itertools.count()
    proxy.is_full = lambda method: method == "Release" and first_refused <= next(releases) < first_refused + 2
    proxy.lose(("Fork", REPLY))
    client.fork(1, [2])
    assert list(lengths(client)) == [1, 2]


def test_a_lost_fork_is_repeated_and_spares_a_target_in_use(client, proxy):
    proxy.lose(("Fork", REPLY))
    client.fork(1, [2, 3])
    proxy.lose(("Fork", REPLY))
    with pytest.raises(attnd.SequenceExists):
        client.fork(1, [3, 4])
    assert (proxy.losses, list(lengths(client))) == (2, [1, 2, 3])


@pytest.mark.parametrize(
    ("method", "call", "after"),
    [
        ("AppendAttend", lambda cache: cache.append_attend([1], *draw(1, 1)), {1: [2, 0]}),
        ("Fork", lambda cache: cache.fork(1, [2]), {1: [1, 0], 2: [1, 0]}),
        ("Release", lambda cache: cache.release([1]), {}),
    ],
)
def test_a_call_that_found_no_daemon_is_safe_to_repeat(client, proxy, method, call, after):
    proxy.loses = lambda *event: proxy.losses > 0 or event == (method, REPLY)
    with pytest.raises(attnd.Unreachable, match="lost by the proxy"):
        call(client)
    proxy.lose()
    call(client)
    assert lengths(client) == after


def give_up_on_a_step_that_lands(client, proxy):
    proxy.loses = lambda *event: proxy.losses > 0 or event == ("StreamAppendAttend", REPLY)
    pending = client.submit([1], *draw(1, 1))
    while not pending.done():
        time.sleep(0.01)
    proxy.lose()
    return pending


def test_no_step_gets_ahead_of_the_repeat_of_one_that_was_given_up(client, proxy):
    pending = give_up_on_a_step_that_lands(client, proxy)
    with pytest.raises(attnd.BadPosition):
        client.submit([1], *draw(2, 1)).result()
    with pytest.raises(attnd.Unreachable):
        pending.result()
    for seed in 1, 2:
        client.submit([1], *draw(seed, 1))
    assert lengths(client) == {1: [3, 0]}


def test_a_fork_can_overwrite_a_step_that_was_given_up(client, proxy):
    give_up_on_a_step_that_lands(client, proxy)
    client.fork(1, [2])
    client.append_attend([2], *draw(2, 1))
    assert lengths(client)[2] == [2, 0]


def test_a_step_that_is_always_lost_is_given_up(client, proxy):
    proxy.loses = lambda method, stage: method.endswith("AppendAttend") and stage == REPLY
    with pytest.raises(attnd.Unreachable):
        client.append_attend([1], *draw(1, 1))


def test_recovery_leaves_a_name_to_the_client_that_took_it(client, proxy, daemon):
    with attnd.connect(daemon.address, name="a") as usurper:
        proxy.lose(("AppendAttend", REQUEST))
        with pytest.raises(attnd.StaleHandle):
            client.append_attend([1], *draw(1, 1))
        client.close()
        assert lengths(usurper) == {1: [1, 0]}


def test_a_restart_is_reported(daemon):
    with attnd.connect(daemon.address, name="a") as cache:
        daemon.kill()
        pending = cache.submit([1], *draw(0, 1))
        daemon.start()
        with pytest.raises(attnd.StaleHandle, match="restarted"):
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
    threads = set(threading.enumerate())
    with pytest.raises(ZeroDivisionError), attnd.connect(daemon.address, name="a", reconnect_timeout=3600) as cache:
        daemon.kill()
        with pytest.raises(TimeoutError):
            cache.submit([1], *draw(0, 1)).result(timeout=0.5)
        _ = 1 / 0
    for thread in set(threading.enumerate()) - threads:
        thread.join(10)
        assert not thread.is_alive()


def test_a_lease_runs_out(daemon):
    with attnd.connect(daemon.address, name="a", lease=1) as cache, attnd.connect(daemon.address, name="b") as other:
        cache.append_attend([1], *draw(0, 1))
        while other.describe().cache.free_pages < FREE_PAGES:
            time.sleep(0.05)
        with pytest.raises(attnd.StaleHandle):
            cache.list_sequences()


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
