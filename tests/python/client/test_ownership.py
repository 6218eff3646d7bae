"""Whose a name's sequences are: after a takeover, a death, a lease's end, or os.fork()."""

import gc
import time

import pytest
from support import FREE_PAGES, eventually, holdings, lengths, level, levels, names_on, run_program

import attnd
from attnd import Row


@pytest.fixture(params=["client", "cluster"])
def connect(request, daemon):
    address = daemon.address if request.param == "client" else {"only": daemon.address}
    return lambda **settings: attnd.connect(address, name="me", **settings)


def vanish(connect, **settings):
    """A client gives sequence 1 two tokens, and goes with no word to the daemon."""
    connect(**settings).append_attend([Row(1, tokens=2)], *level(1, 1))
    gc.collect()


def await_log(daemon, words):
    return next(line for line in daemon.process.stderr if words in line)


def test_fencing_is_logged_and_the_fenced_client_is_told_why(daemon):
    first, second = (attnd.connect(daemon.address, name='a\n"name"') for _ in range(2))
    with pytest.raises(attnd.StaleHandle, match="reopened"):
        first.list_sequences()
    assert r'"a\n\"name\""' in await_log(daemon, "fences")
    first.detach()
    assert second.list_sequences() == []


@pytest.mark.parametrize(
    ("given", "detached_with", "while_open", "after"),
    [(None, None, 300, 0), (0, None, 0, 0), (9, None, 9, 9), (None, 7, 300, 7)],
)
def test_the_lease_while_open_and_after_detaching(daemon, connect, given, detached_with, while_open, after):
    cache = connect(lease=given)
    assert names_on(daemon)["me"]["lease_s"] == while_open
    cache.detach(detached_with)
    assert names_on(daemon)["me"]["lease_s"] == after


def test_an_idle_client_keeps_its_lease(connect):
    with connect(lease=1) as cache:
        cache.append_attend([1], *level(1))
        time.sleep(2.2)
        assert levels(cache, 1) == [1]


def test_a_vanished_clients_pages_come_back_and_that_is_logged(daemon, connect):
    vanish(connect, lease=1)
    assert eventually(lambda: holdings(daemon) == ({}, FREE_PAGES))
    assert '"me"' in await_log(daemon, "expired")


def test_a_bare_id_does_not_follow_a_vanished_clients_tokens(connect):
    vanish(connect)
    connect()  # another that vanishes changes nothing
    cache = connect()
    for tensors in level(7), level(7)[:1]:
        with pytest.raises(attnd.BadPosition, match="did not detach"):
            cache.append_attend([1], *tensors)
    cache.append_attend([2], *level(5))
    cache.append_attend([Row(1, 2)], *level(7))
    cache.append_attend([1], *level(8))
    cache.detach()
    with connect() as cache:
        cache.append_attend([1, 2], *level(9, 6))
        assert (levels(cache, 1), levels(cache, 2)) == ([1, 1, 7, 8, 9], [5, 6])


def test_a_released_orphans_id_can_be_used_again(connect):
    vanish(connect)
    with connect() as cache:
        cache.release([1])
        cache.append_attend([1], *level(7))
        assert lengths(cache) == {1: [1, 0]}


FORKING = """
    import gc, threading
    kind, address, lane = sys.argv[1:]

    def make(name):
        if kind == "engine":
            return attnd.Engine(backend=BACKEND, **SHAPE)
        addresses = [address] if kind == "cluster" else address
        return attnd.connect(addresses, name=name, lane=lane if kind == "lane" else None)

    cache = make("parent")
    cache.append_attend([1], *level(1))
    is_over = threading.Event()

    def keep_stepping(cache):
        while not is_over.is_set():
            assert cache.submit([attnd.Row(2, 0, rewind=True)], *level(3)).result().v_rd[0, 0, 0] == 3

    def use():
        calls = [cache.list_sequences, cache.describe, cache.close, lambda: cache.read(1), lambda: cache.release([1])]
        calls += [lambda: cache.append_attend([1], *level(9)), lambda: cache.submit([1], *level(9))]
        calls += [lambda: pending.result()] * (kind != "engine")  # an engine's may be over, and hold nothing of it
        for call in calls:
            with pytest.raises(attnd.AttndError, match="forked"):
                call()
        cache.discard([1])

    def make_own():
        with make("child") as own:
            assert own.append_attend([1], *level(9)).out[0, 0, 0] == 9

    stepper = threading.Thread(target=keep_stepping, args=[cache])
    stepper.start()
    try:
        for action in [use, gc.collect] + [make_own] * (kind != "engine" or BACKEND == "cpu"):
            pending = cache.submit([3], *level(2))
            if not (child := os.fork()):
                signal.alarm(30)
                action()
                del cache, pending, stepper
                gc.collect()
                sys.exit()
            assert os.waitpid(child, 0)[1] == 0, action
            assert pending.result().out[0, 0, 0] == 2
    finally:
        is_over.set()
    stepper.join()
    assert cache.append_attend([1], *level(3)).out[0, 0, 0] == 2
    assert levels(cache, 2) == [3]
"""


@pytest.mark.parametrize("kind", ["engine", "client", "lane", "cluster"])
def test_a_forked_child_is_refused_harms_nobody_and_can_open_its_own(daemon, kind):
    run_program(FORKING, kind, daemon.address, daemon.lane)


def test_a_fork_does_not_wait_for_a_daemon_that_has_stopped_reading(daemon):
    program = """
        address, pid = sys.argv[1:]
        cache, large = attnd.connect(address, name="me"), level(1, count=3000)
        cache.append_attend([attnd.Row(1, tokens=3000)], None, *large[1:])
        for is_frozen in False, True:
            if is_frozen:
                os.kill(int(pid), signal.SIGSTOP)
                time.sleep(0.1)  # its threads run on for a moment
                pending = cache.submit([attnd.Row(1, 0, 3000, rewind=True)], None, *large[1:])
                time.sleep(0.5)
            if not (child := os.fork()):
                refused = pytest.raises(attnd.Malformed, match="forked")
                with refused if is_frozen else attnd.connect(address, name="child"):
                    attnd.connect(address, name="another").close()
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
        os.kill(int(pid), signal.SIGCONT)
        assert pending.result().v_rd.all()
    """
    run_program(program, daemon.address, str(daemon.process.pid))
