"""Listing and moving names with `attnctl`."""

import itertools
import json
import signal
import subprocess
import threading

import pytest
from move_support import attnctl, contents, cut_off_at, fill, on_call
from proxy import Proxy
from support import (
    BIN,
    FREE_PAGES,
    draw,
    holdings,
    lengths,
    level,
    levels,
    names_on,
)

import attnd
from attnd import PageTable, Row

EMPTY = ({}, FREE_PAGES)


def test_attnctl_lists_names_as_text(daemons):
    daemon, name = daemons(), 'a "name"\n\x1b[31m'
    assert attnctl("names", "-a", daemon.address).stdout == ""
    with attnd.connect(daemon.address, name=name, lease=30) as cache:
        fill(cache, 1, 40)
        listed = json.loads(attnctl("names", "-a", daemon.address, "--json").stdout)
        assert listed["names"][0].pop("idle_s") >= 0
        assert listed == {"names": [{"sequences": 1, "pages": 3, "lease_s": 30, "name": name}]}
        heading, line = attnctl("names", "-a", daemon.address).stdout.splitlines()
        *counts, _, shown = line.split(maxsplit=4)
        assert (heading.split()[-1], counts, shown) == ("name", ["1", "3", "30"], json.dumps(name))
        fill(cache, 2, 2)  # it has not been fenced


def test_attnctl_moves_a_name_and_its_scheduler_follows(daemons):
    old, new = daemons(), daemons(page_size=8)
    with attnd.connect(old.address, name="me") as cache:
        fill(cache, 1, 100)
        cache.fork(1, [2])
        cache.fork(1, [3], length=0)
        before = contents(cache)
        finished = attnctl("move", "me", "-a", old.address, "--to", new.address, "--json")
        report = json.loads(finished.stdout)
        assert (report["sequences"], report["bytes"]) == (3, 2 * 199 * 512)
        assert finished.stderr.endswith("###] 100%\n")
        with pytest.raises(attnd.StaleHandle):
            cache.append_attend([1], *draw(0, 1))
    with attnd.connect(new.address, name="me") as cache:
        assert (cache.resumed, contents(cache)) == (True, before)
        assert (holdings(old), holdings(new)[0]) == (EMPTY, {"me": 3})


def test_attnctl_moves_one_shard(daemons):
    first, old, new = (daemons(kv_heads=1) for _ in range(3))
    cache = attnd.connect([first.address, old.address], name="me")
    fill(cache, 1, 32)
    before = contents(cache)
    for unfit, cause in [(first, "another shard"), (daemons(kv_heads=1, page_size=8), "but --to has pages of 8")]:
        assert cause in attnctl("move", "me#1/2", "-a", old.address, "--to", unfit.address, code=2).stderr
    attnctl("move", "me#1/2", "-a", old.address, "--to", new.address, "--chunk-mib=1")
    with pytest.raises(attnd.ShardLost) as lost:
        cache.append_attend([1], *draw(0, 1))
    assert isinstance(lost.value.__cause__, attnd.StaleHandle)
    cache.detach()
    with attnd.connect([first.address, new.address], name="me") as cache:
        assert contents(cache) == before


def test_attnctl_refuses_a_hopeless_move_before_it_fences_anyone(daemons):
    old, taken = daemons(), daemons()
    with (
        attnd.connect(old.address, name="me") as cache,
        attnd.connect(taken.address, name="me") as namesake,
        Proxy(old.address) as alias,
    ):
        fill(cache, 1, 100)
        fill(namesake, 1, 2)

        def error(to, name="me", code=2):
            return attnctl("move", name, "-a", old.address, "--to", to, code=code).stderr

        assert "no such name" in error(taken.address, name="nobody")
        assert "has the name already" in error(alias.address)
        assert "other sequences under that name" in error(taken.address)
        assert "but --to has 2 layers of 2 K/V heads of 64 in f16" in error(daemons(kv_dtype="f16").address)
        assert "needs 7 pages, but --to has 4 free" in error(daemons(pages=20).address)
        assert "has 100 tokens, but --to allows 64" in error(daemons(max_context=64).address)
        assert "needs 25 pages, but --to has 24 free" in error(daemons(page_size=4, pages=40).address)
        assert "7 table entries, but allows 6" in error(daemons(max_table_entries=6).address)
        assert f"no answer from {old.address}-not" in error(f"{old.address}-not", code=3)
        cache.append_attend([Row(2, 0, page_table=PageTable([0]))], *draw(0, 1))
        assert "scheduler's pages" in error(daemons().address)
        assert (len(lengths(cache)), holdings(old)[0], holdings(taken)[0]) == (2, {"me": 2}, {"me": 1})


def test_attnctl_keeps_a_sequence_that_got_scheduler_pages_just_before_the_fence(daemons):
    old, new = daemons(), daemons()
    with Proxy(old.address) as proxy, attnd.connect(old.address, name="me") as cache:
        on_call(proxy, "Open", 1, lambda: cache.append_attend([Row(2, 0, page_table=PageTable([0]))], *draw(0, 1)))
        assert "scheduler's pages" in attnctl("move", "me", "-a", proxy.address, "--to", new.address, code=2).stderr
        assert (holdings(old)[0], holdings(new)) == ({"me": 1}, EMPTY)


@pytest.mark.parametrize("event", ["old dies", "new dies", "the scheduler returns", "Ctrl-C", "attnctl dies"])
def test_attnctl_leaves_the_name_whole_in_one_place(daemons, event):
    old, new = daemons(), daemons(max_tokens=10)
    cache = attnd.connect(old.address, name="me")
    fill(cache, 1, 200)
    before = contents(cache)
    cache.detach()
    action, code, text = {
        "old dies": (old.kill, 3, "Nothing was moved"),
        "new dies": (new.kill, 3, f"no answer from {new.address}"),
        "the scheduler returns": (lambda: attnd.connect(old.address, name="me").detach(), 4, "stale-handle"),
        "Ctrl-C": (lambda: process.send_signal(signal.SIGINT), 130, "interrupted"),
        "attnctl dies": (lambda: process.kill(), -signal.SIGKILL, ""),
    }[event]
    with Proxy(old.address) as proxy:
        on_call(proxy, "ReadCache", 15, action)
        command = [BIN / "attnctl", "move", "me", "-a", proxy.address, "--to", new.address]
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        assert text in process.communicate(timeout=120)[1]
        assert process.returncode == code
    if event == "attnctl dies":
        (left,) = names_on(new).values()
        assert (left["name"][:11], left["lease_s"]) == ("attnd-move-", 60)
    elif event != "new dies":
        assert holdings(new) == EMPTY
    if event != "old dies":
        with attnd.connect(old.address, name="me") as cache:
            assert contents(cache) == before


def kill_attnctl_at(point, old, new):
    """Returns whether the move had that many requests and replies."""
    with cut_off_at(point, old, new) as (proxies, arm):
        started = threading.Event()
        arm(lambda: started.wait() and process.kill())
        command = [BIN / "attnctl", "move", "me", "-a", proxies[0].address, "--to", proxies[1].address]
        process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        started.set()
        return process.wait(60) != 0


def leave_on(daemon, *values):
    cache = attnd.connect(daemon.address, name="me")
    cache.append_attend([Row(1, tokens=len(values))], *level(*values))
    cache.detach()


def test_attnctl_can_die_at_any_point_and_the_same_command_finishes(daemons):
    old, new = daemons(), daemons()
    for point in itertools.count(12):  # before that, it only looks
        leave_on(old, 3, 4)
        was_killed = kill_attnctl_at(point, old, new)
        attnctl("move", "me", "-a", old.address, "--to", new.address)
        with attnd.connect(new.address, name="me") as cache:
            cache.append_attend([1], *level(5))
            assert (levels(cache, 1), holdings(old), holdings(new)[0]) == ([3, 4, 5], EMPTY, {"me": 1})
        if not was_killed:
            break
    assert point > 30


@pytest.mark.parametrize("went_on", [["old"], ["new"], ["old", "new"]], ids=" and ".join)
def test_attnctl_keeps_what_a_scheduler_did_while_the_name_was_on_both(daemons, went_on):
    ends = {"old": daemons(), "new": daemons()}
    leave_on(ends["old"], 3)
    with Proxy(ends["old"].address) as proxy:
        proxy.is_full = lambda method: method == "Close"
        assert (
            "on both daemons" in attnctl("move", "me", "-a", proxy.address, "--to", ends["new"].address, code=4).stderr
        )
    for end in went_on:
        leave_on(ends[end], 4)
    attnctl("move", "me", "-a", ends["old"].address, "--to", ends["new"].address, code=2 if len(went_on) == 2 else 0)
    assert holdings(ends["old"])[0] == ({"me": 1} if len(went_on) == 2 else {})
    with attnd.connect(ends["new"].address, name="me") as cache:
        assert levels(cache, 1) == [3, 4]


def test_a_lease_waits_out_a_killed_move_and_reaches_the_target(daemons):
    old, new = daemons(), daemons()
    cache = attnd.connect(old.address, name="me")
    cache.append_attend([1], *level(3))
    assert kill_attnctl_at(30, old, new)
    with pytest.raises(attnd.StaleHandle):
        cache.list_sequences()
    attnctl("move", "me", "-a", old.address, "--to", new.address)
    assert names_on(new)["me"]["lease_s"] == 300
