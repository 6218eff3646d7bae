import contextlib
import itertools

import pytest
from support import BACKEND, Daemon, with_shape

import attnd


def half_of(settings, shard):
    if "kv_heads" in settings:
        return settings | {"kv_heads": (settings["kv_heads"] + shard) // 2}
    layers = (each if each.latent else each._replace(kv_heads=each.kv_heads // 2) for each in settings["layers"])
    return settings | {"layers": tuple(layers)}


@pytest.fixture(scope="session")
def shared_daemon():
    """Starts one daemon for each set of settings."""
    daemons = {}
    with contextlib.ExitStack() as stack:

        def get(shard=None, **settings):
            key = (shard, *sorted(settings.items()))
            if key not in daemons:
                daemons[key] = stack.enter_context(Daemon(**settings))
            return daemons[key]

        yield get


@pytest.fixture(params=["engine", "client", "lane", "shards"])
def make_cache(request, shared_daemon):
    """Makes caches of one kind, so that a case runs on each."""
    names = (f"{request.node.name[:100]}-{i}" for i in itertools.count())
    with contextlib.ExitStack() as stack:

        def make(**settings):
            if request.param == "engine":
                return stack.enter_context(attnd.Engine(backend=BACKEND, **with_shape(settings)))
            if request.param == "shards":
                shards = [shared_daemon(i, **half_of(with_shape(settings), i)) for i in (0, 1)]
                return stack.enter_context(attnd.connect([each.address for each in shards], name=next(names)))
            daemon = shared_daemon(**settings)
            lane = daemon.lane if request.param == "lane" else None
            return stack.enter_context(attnd.connect(daemon.address, name=next(names), lane=lane))

        yield make


@pytest.fixture
def cache(make_cache):
    return make_cache()


@pytest.fixture
def daemon():
    """One that a case may stop."""
    with Daemon() as own:
        yield own


@pytest.fixture
def daemons():
    """Starts as many of those as a case needs, each with its own settings."""
    with contextlib.ExitStack() as stack:
        yield lambda **settings: stack.enter_context(Daemon(**settings))
