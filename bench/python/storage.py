#!/usr/bin/env python3
"""Times the prefix cache, the host tier and saved files, on a cache of Llama-3.1-8B's shape."""

import argparse
import contextlib
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.synchronize import Event
from pathlib import Path
from typing import Any

import numpy as np
import torch
from daemon_process import Daemon
from graph_case import HEAD_DIM, KV_HEADS, PAGE, Q_HEADS, normal
from torch.nn.functional import rms_norm, silu

import attnd

LAYERS, HIDDEN, INNER, TOKENS, CHUNK = 32, 4096, 14336, 32768, 8192
PAGES = TOKENS // PAGE
BYTES = TOKENS * LAYERS * KV_HEADS * HEAD_DIM * 4
KEYS = attnd.page_keys(range(TOKENS), PAGE, "weights")


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def make_engine(**settings: Any) -> attnd.Engine:
    return attnd.Engine(layers=LAYERS, kv_heads=KV_HEADS, head_dim=HEAD_DIM, backend="cuda", **settings)


def fill(cache: attnd.Cache, k: torch.Tensor, sequences: int = 1) -> None:
    """Several sequences take their pages in turn, so that none has two that are neighbours."""
    step = PAGE if sequences > 1 else CHUNK
    rows = [attnd.Row(sequence, tokens=step) for sequence in range(sequences)]
    for first in range(0, TOKENS, step):
        part = k[first : first + step].repeat(sequences, 1, 1)
        cache.submit(rows, None, part, part, skip_read_back=True)
    for layer in range(1, LAYERS):
        for sequence in range(sequences):
            cache.append_attend([attnd.Row(sequence, tokens=TOKENS)], None, k, k, layer=layer, skip_read_back=True)


def check(cache: attnd.Cache, k: torch.Tensor) -> None:
    if not all(torch.equal(cache.read(0, layer, like=k)[1], k) for layer in (0, LAYERS - 1)):
        raise SystemExit("a sequence has other values than it was given")


def swapping() -> None:
    k = normal(1, TOKENS, KV_HEADS, HEAD_DIM)
    on_gpu = torch.empty(BYTES, dtype=torch.uint8, device="cuda")
    on_host = torch.empty(BYTES, dtype=torch.uint8, pin_memory=True)
    copies = partial(on_host.copy_, on_gpu), partial(on_gpu.copy_, on_host)
    plain = [min(seconds(copy) for _ in range(3)) for copy in copies]
    print("| 4 GiB | Out, GB/s | Of a plain copy | In, GB/s | Of a plain copy |\n|---|---:|---:|---:|---:|")
    print(f"| A plain pinned copy | {BYTES / plain[0] / 1e9:.1f} | | {BYTES / plain[1] / 1e9:.1f} | |")
    for name, sequences in ("Pages in order", 1), ("Scattered pages", 2):
        with make_engine(pages=2 * PAGES, host_cache_size=BYTES) as cache:
            fill(cache, k, sequences)
            laps = [(seconds(lambda: cache.swap_out([0])), seconds(lambda: cache.read(0, tokens=1))) for _ in range(5)]
            check(cache, k)
        times = [statistics.median(way) for way in zip(*laps, strict=True)]
        cells = (f"{BYTES / own / 1e9:.1f} | {peer / own:.0%}" for own, peer in zip(times, plain, strict=True))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def first_token() -> None:
    """Every layer has the same random weights, which are eight times the L2."""
    sizes = [(HIDDEN + 2 * KV_HEADS * HEAD_DIM, HIDDEN), (HIDDEN, HIDDEN), (2 * INNER, HIDDEN), (HIDDEN, INNER)]
    to_qkv, from_heads, up, down = (normal(size[1] ** -0.5, *size) for size in sizes)
    prompt = normal(1, TOKENS + 1, HIDDEN)
    results = []

    def answer(cache: attnd.Engine) -> None:
        for x in prompt[cache.adopt(0, KEYS) :].split(CHUNK):
            for layer in range(LAYERS):
                qkv = (rms_norm(x, [HIDDEN]) @ to_qkv.T).view(len(x), -1, HEAD_DIM)
                q, k, v = qkv.split([Q_HEADS, KV_HEADS, KV_HEADS], 1)
                out = cache.append_attend([attnd.Row(0, tokens=len(x))], q, k, v, layer=layer, skip_read_back=True).out
                x = x + out.flatten(1) @ from_heads.T
                gate, value = (rms_norm(x, [HIDDEN]) @ up.T).chunk(2, 1)
                x = x + (silu(gate) * value) @ down.T
        results.append(x[-1].cpu())

    times: dict[str, list[float]] = {"Computed": [], "Adopted from the GPU": [], "Adopted from the host": []}
    with make_engine(pages=2 * PAGES, host_cache_size=2 * BYTES) as cache:
        for _ in range(3):
            cache.drop_prefixes()
            for name, own in times.items():
                own.append(seconds(lambda: answer(cache)))
                cache.publish(0, KEYS)
                if "GPU" in name:
                    cache.swap_out([0])
                cache.release([0])
    if not all(torch.equal(result, results[0]) for result in results):
        raise SystemExit("an adopted prompt gives another result")
    print("| The first token after 32,768 | ms |\n|---|---:|")
    for name, own in times.items():
        print(f"| {name} | {1e3 * statistics.median(own):,.1f} |")


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def index(backend: str) -> None:
    """A page has one token of one small head here, as the index does not depend on a page's size."""
    k = np.ones((PAGES, 1, 4), np.float32)
    print("| Published pages | `adopt` of 2,048, µs | `publish`, µs | A step that evicts 2,048, µs | Bytes a page |")
    print("|---:|---:|---:|---:|---:|")
    for prompts in 8, 512:
        keys = [attnd.PageKeys(np.random.default_rng(seed).bytes(32 * PAGES)) for seed in range(prompts)]
        with attnd.Engine(kv_heads=1, head_dim=4, page_size=1, pages=prompts * PAGES, backend=backend) as cache:

            def append(sequence: int, cache: attnd.Engine = cache) -> None:
                cache.append_attend([attnd.Row(sequence, tokens=PAGES)], None, k, k, skip_read_back=True)

            for sequence in range(prompts):
                append(sequence)
            before = resident_bytes()
            publishing = [seconds(lambda each=each: cache.publish(*each)) for each in enumerate(keys)]  # type: ignore[misc]
            grown = resident_bytes() - before
            cache.release(range(prompts))
            adopting = []
            for number in np.random.default_rng(0).integers(prompts, size=101):
                adopting.append(seconds(lambda own=keys[number]: cache.adopt(0, own)))  # type: ignore[misc]
                if cache.list_sequences()[0].lengths != [PAGES]:
                    raise SystemExit("a prefix is lost")
                cache.release([0])
            evicting = [seconds(lambda sequence=sequence: append(sequence)) for sequence in range(7)]  # type: ignore[misc]
        cells = " | ".join(f"{1e6 * statistics.median(each):,.0f}" for each in (adopting, publishing, evicting))
        print(f"| {prompts * PAGES:,} | {cells} | {grown / prompts / PAGES:.0f} |", flush=True)


def saving(folder: Path) -> None:
    k = normal(1, TOKENS, KV_HEADS, HEAD_DIM)

    def copy(path: Path) -> None:
        shutil.copyfile(path, path.with_name("copy"))
        with path.with_name("copy").open("rb") as file:
            os.fsync(file.fileno())

    print("| 4 GiB | A plain copy, GB/s | Save, GB/s | Of that | Restore, GB/s | Of that |")
    print("|---|---:|---:|---:|---:|---:|")
    for pack in False, True:
        with tempfile.TemporaryDirectory(dir=folder) as own, make_engine(pages=PAGES, pack=pack) as cache:
            path = Path(own) / "cache"
            fill(cache, k)
            save = seconds(lambda: cache.save(path))  # noqa: B023
            cache.release([0])
            restore, plain = seconds(lambda: cache.restore(path)), seconds(lambda: copy(path))  # noqa: B023
            check(cache, k)
        cells = " | ".join(f"{BYTES / each / 1e9:.2f} | {plain / each:.0%}" for each in (save, restore))
        print(f"| {'Packed' if pack else 'Unpacked'} | {BYTES / plain / 1e9:.2f} | {cells} |", flush=True)


def start_sequences(cache: attnd.Cache, count: int, tokens: int, layers: int) -> None:
    """A page spans all layers, so it is taken, and swapped, whichever of them are written."""
    k = np.random.default_rng(0).standard_normal((tokens, KV_HEADS, HEAD_DIM), np.float32).astype(np.float16)
    for sequence in range(count):
        for layer in range(layers):
            cache.append_attend([attnd.Row(sequence, tokens=tokens)], None, k, k, layer=layer, skip_read_back=True)


def keep_swapping(address: str, is_ready: Event, is_on: Event) -> None:
    with attnd.connect(address, name="swapper") as cache:
        start_sequences(cache, 1, 8192, layers=1)
        is_ready.set()
        while is_on.wait():
            cache.swap_out([0])
            cache.read(0, tokens=1)


def neighbours(bin_dir: Path) -> None:
    """One client decodes over a lane, while another swaps 1 GiB out and in, without a pause."""
    processes = multiprocessing.get_context("spawn")
    is_ready, is_on = processes.Event(), processes.Event()
    with contextlib.ExitStack() as stack:
        lane = f"{stack.enter_context(tempfile.TemporaryDirectory())}/lane"
        flags = f"--layers={LAYERS}", "--cache-size=24GiB", "--host-cache-size=2GiB", f"--lane={lane}"
        daemon = stack.enter_context(Daemon(bin_dir, "--backend=cuda", *flags))
        swapper = processes.Process(target=keep_swapping, args=(daemon.address, is_ready, is_on))
        swapper.start()
        stack.callback(swapper.kill)
        cache = stack.enter_context(attnd.connect(daemon.address, name="decoder", lane=lane))
        start_sequences(cache, 32, 4096, layers=4)
        if not is_ready.wait(60):
            raise SystemExit("the other client did not start")
        print("| Rows x context | Alone: median; p99, µs | Beside swaps | p99, x alone | Swapped, GB/s |")
        print("|---|---:|---:|---:|---:|")
        for count in 1, 8, 32:
            rng = np.random.default_rng(count)
            q, k = (rng.standard_normal((count, heads, HEAD_DIM)).astype(np.float16) for heads in (Q_HEADS, KV_HEADS))
            rows = [attnd.Row(sequence, 4095, rewind=True) for sequence in range(count)]
            want = [cache.append_attend(rows, q, k, k, layer=layer).out for layer in range(4)]
            figures, swapped = [], 0.0
            for switch in is_on.clear, is_on.set:
                switch()
                time.sleep(0.3)
                times, start, before = [], time.perf_counter(), swapped_bytes(cache)
                for call in range(6000):
                    begun = time.perf_counter()
                    out = cache.append_attend(rows, q, k, k, layer=call % 4, skip_read_back=True).out
                    times.append(1e6 * (time.perf_counter() - begun))
                    if call % 50 < 4 and not np.array_equal(out, want[call % 4]):
                        raise SystemExit("a step gives another result")
                swapped = (swapped_bytes(cache) - before) / (time.perf_counter() - start)
                figures.append(np.percentile(times, [50, 99]))
            cells = " | ".join(f"{median:.0f}; {tail:.0f}" for median, tail in figures)
            print(
                f"| {count} x 4,096 | {cells} | {figures[1][1] / figures[0][1]:.2f} | {swapped / 1e9:.0f} |", flush=True
            )


def swapped_bytes(cache: attnd.Client) -> float:
    return sum(value for name, value in cache.metrics().items() if "swap" in name and name.endswith("bytes_total"))


def main() -> None:
    parts: dict[str, Callable[[], None]] = {
        "swap": swapping,
        "first-token": first_token,
        "index": lambda: index("auto"),
        "save": lambda: saving(arguments.folder),
        "neighbours": lambda: neighbours(arguments.bin),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--bin", type=Path, default=Path("build/bin"), help="the folder that has attnd")
    parser.add_argument("--folder", type=Path, default=Path(), help="where to save 8 GiB for a while")
    arguments: argparse.Namespace = parser.parse_args()
    if not torch.cuda.is_available() and arguments.only != ["index"]:
        raise SystemExit("storage.py needs a GPU, but for --only index")
    torch.manual_seed(0)
    for name in arguments.only:
        parts[name]()
        print()


if __name__ == "__main__":
    main()
