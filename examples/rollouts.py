#!/usr/bin/env python3
"""G samples of one prompt, which is computed once and whose pages they share."""

import numpy as np
from toy_model import VOCABULARY, forward, open_cache

import attnd


def roll_out(cache: attnd.Cache, prompt: list[int], group: int, length: int, temperature: float) -> list[list[int]]:
    """Leaves the samples in sequences 0 to group - 1."""
    rng = np.random.default_rng(0)
    logits = forward(cache, {0: prompt}).repeat(group, axis=0)
    cache.fork(0, range(1, group))
    samples: list[list[int]] = [[] for _ in range(group)]
    while True:
        for sample, scores in zip(samples, logits + temperature * rng.gumbel(size=logits.shape), strict=True):
            sample.append(int(scores.argmax()))
        if len(samples[0]) == length:
            return samples
        logits = forward(cache, {sequence: sample[-1:] for sequence, sample in enumerate(samples)})


if __name__ == "__main__":
    prompt = np.random.default_rng(0).integers(VOCABULARY, size=1000).tolist()
    with open_cache(__doc__, pages=128) as cache:
        free_pages = cache.describe().cache.free_pages
        for sample in roll_out(cache, prompt, group=8, length=16, temperature=1):
            print(*sample)
        unshared = sum(sequence.pages for sequence in cache.list_sequences())
        print(f"{free_pages - cache.describe().cache.free_pages} pages in use, where copies would take {unshared}")
