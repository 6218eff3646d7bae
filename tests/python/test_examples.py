"""The examples, and the code in the docs."""

import re
import subprocess
import sys

import numpy as np
import pytest
from support import PRETRAINED, ROOT, python_blocks


def run(*arguments, stdin=None):
    command = [sys.executable, *arguments]
    return subprocess.run(command, input=stdin, stdout=subprocess.PIPE, text=True, check=True, timeout=280).stdout


@pytest.fixture
def examples(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")


@pytest.mark.parametrize("remote", [False, True])
def test_the_scripts_run(shared_daemon, remote):
    def connect(pages):
        return ["--connect", shared_daemon(pages=pages, scheduler_pages=0).address] if remote else []

    printed = run(ROOT / "examples/scheduler.py", *connect(24))
    assert len(printed.splitlines()) == 10
    assert re.search("0 swaps, [1-9] preemptions" if remote else "[1-9] swaps, 0 preemptions", printed)  # no host tier
    *samples, pages = run(ROOT / "examples/rollouts.py", *connect(128)).splitlines()
    assert len(set(samples)) == 8
    assert pages == "78 pages in use, where copies would take 512"


def test_the_scheduler_gives_each_request_its_own_greedy_tokens(examples, make_cache):
    from scheduler import make_requests, serve
    from toy_model import forward

    cache, requests = make_cache(pages=24, scheduler_pages=0, host_cache_size=1 << 20), make_requests()
    serve(cache, requests)
    assert cache.list_sequences() == []
    assert sum(request.swaps for request in requests) > 0 == sum(request.preemptions for request in requests)
    for request in requests:
        assert len(set(request.tokens[-60:])) > 5
        chunk = request.tokens[:-60]
        for token in request.tokens[-60:]:
            [logits] = forward(cache, {0: chunk})
            assert logits[token] > logits.max() - 0.1 * np.std(logits)  # a near tie may break either way
            chunk = [token]
        cache.release([0])


def test_greedy_rollouts_equal_the_one_decoded_alone(examples, make_cache):
    from rollouts import roll_out

    prompt = list(range(37))
    [alone] = roll_out(make_cache(batch_invariant=True), prompt, group=1, length=24, temperature=0)
    assert roll_out(make_cache(batch_invariant=True), prompt, group=5, length=24, temperature=0) == [alone] * 5
    assert len(set(alone)) > 5


def test_a_trainer_scores_the_bits_that_were_sampled():
    same, gradient = run(ROOT / "examples/same_bits.py").splitlines()
    assert same == "192 of 192 tokens have the same bits"
    assert float(gradient.split()[-1]) > 0


@pytest.mark.pretrained
@pytest.mark.parametrize("remote", [False, True])
def test_chat_remembers_the_turn_before(shared_daemon, remote):
    connect = ["--connect", shared_daemon(layers=30, kv_heads=3).address] if remote else []
    turns = "What is the capital of France?\nWhich river flows through that city?\n"
    printed = run(ROOT / "examples/chat.py", "--model", PRETRAINED, "--max-new-tokens=30", *connect, stdin=turns)
    assert "Paris" in printed.splitlines()[0]
    assert "Seine" in printed


@pytest.mark.pretrained
def test_a_killed_workers_successor_adopts_the_conversation(daemons):
    address = daemons(layers=30, kv_heads=3).address
    printed = run(ROOT / "examples/failover.py", "--model", PRETRAINED, "--max-new-tokens=30", "--connect", address)
    before, tokens, after = re.split(r"killed the worker after (\d+) tokens", printed)
    assert "adopted 0 of" in before and "Paris" in before
    assert f"adopted {(int(tokens) - 1) // 16 * 16} of" in after and "Seine" in after


@pytest.mark.pretrained
@pytest.mark.parametrize(
    "page", ["README.md", "docs/python.md", "docs/transformers.md", "docs/layers.md", "docs/prefixes.md"]
)
def test_the_docs_print_what_they_say(page):
    code, printed = python_blocks(page)
    assert run("-c", code) == printed
