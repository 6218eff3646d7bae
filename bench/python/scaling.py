#!/usr/bin/env python3
"""Gives a daemon a usual job and then one ten times as large, and prints what each cost in time and host memory."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from daemon_process import Daemon

import attnd

HEAD_DIM = 64
CHUNK = 8192
STEPS = 20


def draw(tokens: int) -> np.ndarray:
    """Random multiples of 1/64, which bf16 holds exactly."""
    return np.random.default_rng(tokens).integers(-64, 64, (tokens, 1, HEAD_DIM)).astype(np.float32) / 64


def check(got: np.ndarray, query: np.ndarray, cached: np.ndarray) -> None:
    """Where `cached` is both the keys and the values."""
    weights = np.exp(cached[:, 0] @ query[0] / HEAD_DIM**0.5, dtype=np.float64)
    want = weights @ cached[:, 0] / weights.sum()
    if not np.linalg.norm(got - want) <= 0.01 * np.linalg.norm(want):
        raise SystemExit("an output is wrong")


def fill_and_decode(cache: attnd.Cache, count: int, length: int, rows_a_step: int) -> float:
    """Gives the seconds that it took."""
    tokens, began = draw(length), time.perf_counter()
    for sequence in range(count):
        for start in range(0, length, CHUNK):
            chunk = tokens[start : start + CHUNK]
            cache.append_attend([attnd.Row(sequence, tokens=len(chunk))], None, chunk, chunk, skip_read_back=True)
    last = np.repeat(tokens[-1:], rows_a_step, axis=0)
    for first in list(range(0, count, rows_a_step)) * STEPS:
        rows = [attnd.Row(sequence, length - 1, rewind=True) for sequence in range(first, first + rows_a_step)]
        out = cache.append_attend(rows, last, last, last).out
    if len(cache.list_sequences()) != count:
        raise SystemExit("a sequence is lost")
    cache.release(range(count))
    seconds = time.perf_counter() - began
    check(out[-1], last[0], tokens)
    return seconds


# How many sequences, of what length, and how many of them a step.
JOBS: dict[str, Callable[[int], tuple[int, int, int]]] = {
    "100 rows a step": lambda times: (100 * times, 1024, 100 * times),
    "1,600 sequences": lambda times: (1600 * times, 64, 100),
    "100,000 tokens of context": lambda times: (1, 100_000 * times, 1),
}


def measure(bin_dir: Path, backend: str, size: tuple[int, int, int]) -> tuple[float, float]:
    """Seconds, and the MiB by which the daemon grew. On the CPU that includes the pages in use."""
    flags = [f"--backend={backend}", "--kv-heads=1", f"--head-dim={HEAD_DIM}", "--pages=65536"]
    with Daemon(bin_dir, *flags) as daemon, attnd.connect(daemon.address, name="scaling") as cache:
        before = daemon.mebibytes()
        return fill_and_decode(cache, *size), daemon.mebibytes() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--bin", type=Path, default=Path("build/bin"), help="where attnd is")
    arguments = parser.parse_args()
    print("| Job | Seconds | Ten times the job | MiB | Ten times the job |\n|---|---:|---:|---:|---:|")
    for name, size in JOBS.items():
        usual, large = (measure(arguments.bin, arguments.backend, size(times)) for times in (1, 10))
        print(f"| {name} | {usual[0]:.2f} | {large[0]:.2f} | {usual[1]:.0f} | {large[1]:.0f} |", flush=True)


if __name__ == "__main__":
    main()
