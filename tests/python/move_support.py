"""What the tests of moves share: sequences to compare, and faults to cause on the way."""

import contextlib
import itertools
import subprocess

from proxy import REQUEST, Proxy
from support import (
    BIN,
    draw,
    lengths,
)

from attnd import Row


def fill(cache, sequence, tokens):
    _, k, v = draw(sequence, tokens, kv_heads=cache.describe().cache.kv_heads)
    cache.append_attend([Row(sequence, tokens=tokens)], k=k, v=v)
    cache.append_attend([Row(sequence, tokens=tokens - 1)], k=v[1:], v=k[1:], layer=1)


def contents(cache, **options):
    return {
        (sequence, layer): [side.tobytes() for side in cache.read(sequence, layer=layer, **options)]
        for sequence in lengths(cache)
        for layer in (0, 1)
    }


def attnctl(*arguments, code=0):
    finished = subprocess.run([BIN / "attnctl", *arguments], capture_output=True, text=True, timeout=120, check=False)
    assert finished.returncode == code, finished.stderr
    return finished


def on_call(proxy, method, count, action):
    """Runs `action` before that call of the method is passed on."""
    calls = iter(range(1, 10**9))

    def hook(called, stage):
        if (called, stage) == (method, REQUEST) and next(calls) == count:
            action()

    proxy.loses = hook


@contextlib.contextmanager
def cut_off_at(point, *daemons):
    """Proxies that lose everything from one request or reply on. To the daemons, that is their client's death."""
    events = itertools.count()
    with contextlib.ExitStack() as stack:
        proxies = [stack.enter_context(Proxy(daemon.address)) for daemon in daemons]

        def arm(on_loss=lambda: None):
            for proxy in proxies:
                proxy.loses = lambda *_: next(events) >= point and not on_loss()

        yield proxies, arm
