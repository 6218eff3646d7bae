#!/usr/bin/env python3
"""Continuous batching in a cache that is too small for all its requests at once."""

from collections import deque
from dataclasses import dataclass

import numpy as np
from toy_model import VOCABULARY, forward, open_cache

import attnd

TOKENS_A_STEP = 64


@dataclass
class Request:
    id: int
    tokens: list[int]  # the prompt, and then the answer so far
    final_length: int
    cached: int = 0
    swaps: int = 0
    preemptions: int = 0


def next_chunks(running: list[Request]) -> dict[int, list[int]]:
    """The oldest go first, so decodes come before prompts, and prompts are cut to fit."""
    chunks, room = {}, TOKENS_A_STEP
    for request in running:
        if chunk := request.tokens[request.cached : request.cached + room]:
            chunks[request.id] = chunk
            room -= len(chunk)
    return chunks


def set_aside(cache: attnd.Cache, request: Request) -> None:
    """Its next step brings its pages back from host memory. With no room there, it starts over from its tokens."""
    if request.cached == 0:
        return
    try:
        cache.swap_out([request.id])
        request.swaps += 1
    except attnd.NoPages:
        cache.release([request.id])
        request.cached, request.preemptions = 0, request.preemptions + 1


def serve(cache: attnd.Cache, requests: list[Request]) -> None:
    waiting = deque(requests)
    running: list[Request] = []
    while waiting or running:
        # Admit a request when its tokens fit, beside a page for each of the others. Its answer may not fit.
        if waiting and all(request.cached >= len(request.tokens) - 1 for request in running):
            pool = cache.describe().cache
            if not running or len(waiting[0].tokens) < (pool.free_pages - len(running)) * pool.page_size:
                running.append(waiting.popleft())

        chunks = next_chunks(running)
        try:
            logits = forward(cache, chunks)
        except attnd.NoPages:
            if len(running) == 1:
                raise
            waiting.appendleft(running.pop())  # the youngest
            set_aside(cache, waiting[0])
            continue

        for request, row in zip(list(running), logits, strict=False):
            request.cached += len(chunks[request.id])
            if request.cached == len(request.tokens):
                request.tokens.append(int(row.argmax()))
            if len(request.tokens) == request.final_length:
                running.remove(request)
                cache.release([request.id])


def make_requests() -> list[Request]:
    rng = np.random.default_rng(0)
    prompts = [rng.integers(VOCABULARY, size=rng.integers(10, 150)).tolist() for _ in range(10)]
    return [Request(i, prompt, len(prompt) + 60) for i, prompt in enumerate(prompts)]


if __name__ == "__main__":
    requests = make_requests()
    with open_cache(__doc__, pages=24, host_cache_size=1 << 20) as cache:
        serve(cache, requests)
    for each in requests:
        print(f"request {each.id}: {len(each.tokens)} tokens, {each.swaps} swaps, {each.preemptions} preemptions")
