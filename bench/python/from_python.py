#!/usr/bin/env python3
"""Times the Python package: a call by each route, attnd.paged, and a GPU shared with a model."""

import argparse
import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import torch
from daemon_process import Daemon
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import attnd
from attnd.paged import append_attend, build_attn

Q_HEADS, KV_HEADS, HEAD_DIM, PAGE = 32, 8, 128, 16
LAYERS = 32
TOLERANCE = 1e-2


def normal(deviation: float, *size: int, device: str) -> torch.Tensor:
    return torch.empty(*size, HEAD_DIM, dtype=torch.bfloat16, device=device).normal_(0, deviation)


def draw_token(rows: int, device: str) -> tuple[torch.Tensor, ...]:
    """q leans towards its own key, so that a lost append shows."""
    k, v = normal(0.5, 2, rows, KV_HEADS, device=device)
    return normal(3, rows, Q_HEADS, device=device) + 3.5 * k.repeat_interleave(Q_HEADS // KV_HEADS, dim=1), k, v


def check(got: torch.Tensor, want: torch.Tensor) -> None:
    error = float((got.double().view_as(want) - want).norm() / want.double().norm())
    if not error <= TOLERANCE:
        raise SystemExit(f"an output has a relative error of {error:.2g}")


def reference(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """For one token's q, over k and v of [heads, tokens, head_dim]."""
    scores: torch.Tensor = q.double().view(KV_HEADS, -1, HEAD_DIM) @ k.double().mT / HEAD_DIM**0.5
    return scores.softmax(dim=-1) @ v.double()


def microseconds(run: Callable[[], Any], calls: int, device: str, samples: int = 11) -> tuple[float, Any]:
    """The median time of a call, over runs that make that many; and the last run's result."""
    times = []
    for _ in range(samples + 1):
        start = time.perf_counter()
        result = run()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times[1:]) / calls, result


@contextlib.contextmanager
def daemon(bin_dir: Path, listen: str, backend: str, *flags: str, lane: str | None = None) -> Iterator[attnd.Cache]:
    with (
        Daemon(
            bin_dir, f"--listen={listen}", f"--backend={backend}", *flags, *[f"--lane={lane}"] * bool(lane)
        ) as running,
        attnd.connect(running.address, name="bench", lane=lane) as cache,
    ):
        yield cache


def time_route(cache: attnd.Cache, rows: int, device: str) -> str:
    """Contexts are 64 tokens and stay in the caches, so that what is timed is the call."""
    as_arrays, device = device == "numpy", device.replace("numpy", "cpu")
    k, v = normal(0.5, 2, 63, KV_HEADS, device=device)
    for layer in range(LAYERS):
        cache.append_attend([attnd.Row(0, tokens=63)], k=k, v=v, layer=layer)
    cache.fork(0, range(1, rows))
    token = draw_token(rows, device)
    want = reference(token[0][0], *(torch.cat(pair).transpose(0, 1) for pair in [(k, token[1][:1]), (v, token[2][:1])]))
    last = [attnd.Row(row, 63, rewind=True) for row in range(rows)]
    if as_arrays:
        token = tuple(tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16) for tensor in token)

    def one_at_a_time() -> attnd.Outputs:
        for layer in range(LAYERS):
            outputs = cache.append_attend(last, *token, layer=layer)
            if device == "cuda":
                torch.cuda.current_stream().synchronize()
        return outputs

    def pipelined() -> attnd.Outputs:
        pending = [cache.submit(last, *token, layer=layer) for layer in range(LAYERS)]
        outputs = [step.result() for step in pending]
        if device == "cuda":
            torch.cuda.current_stream().synchronize()
        return outputs[-1]

    cells = []
    for run in one_at_a_time, pipelined:
        elapsed, outputs = microseconds(run, LAYERS, "cpu", samples=201 if rows == 1 else 31)
        check(torch.tensor(outputs.out[0].astype(float)) if as_arrays else outputs.out[0], want)
        cells.append(f"{elapsed:.0f}")
    cache.release(range(rows))
    return " | ".join(cells)


def calls(bin_dir: Path, backend: str) -> None:
    engine = partial(attnd.Engine, layers=LAYERS, pages=256, backend=backend)
    served = partial(daemon, bin_dir)
    flags = (backend, f"--layers={LAYERS}", "--pages=256")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        routes: dict[str, tuple[Callable[[], Any], str]] = {"`Engine`, host tensors": (engine, "cpu")}
        if backend == "cuda":
            routes["`Engine`, CUDA tensors"] = engine, "cuda"
            routes["`Engine(park_after=0.05)`, host tensors"] = partial(engine, park_after=0.05), "cpu"
            routes["`Engine(park_after=0.05)`, CUDA tensors"] = partial(engine, park_after=0.05), "cuda"
        routes["Daemon, lane"] = partial(served, f"unix:{folder}/socket", *flags, lane=f"{folder}/lane"), "cpu"
        routes["Daemon, Unix socket"] = partial(served, f"unix:{folder}/socket", *flags), "cpu"
        routes["Daemon, loopback"] = partial(served, "127.0.0.1:0", *flags), "cpu"
        for name in "Daemon, lane", "Daemon, loopback":
            routes[f"{name}, NumPy"] = routes[name][0], "numpy"
        print("| Route, µs a step | 1 row | pipelined | 32 rows | pipelined |\n|---|---|---|---|---|")
        for name, (start, device) in routes.items():
            with start() as cache:
                print(f"| {name} | {time_route(cache, 1, device)} | {time_route(cache, 32, device)} |", flush=True)


def host_time(device: str) -> None:
    """Until a step is queued, on an idle GPU. Its first layer needs a new plan, and its second has the same.

    Calls start 1 ms apart at both contexts, so that the host's caches have as long to go cold.
    """
    print("| Context | New plan | Same plan |\n|---|---|---|")
    for context in 16384, 524288:
        tokens, chunk = 200 if device == "cuda" else 3, 8192
        with attnd.Engine(layers=2, pages=(context + tokens) // PAGE + 1, backend=device) as cache:
            k, v = normal(0.5, 2, chunk, KV_HEADS, device=device)
            for i in range(2 * context // chunk):
                cache.append_attend([attnd.Row(0, tokens=chunk)], k=k, v=v, layer=i % 2, skip_read_back=True)
            token = draw_token(1, device)
            times: list[list[float]] = [[], []]
            for i in range(2 * tokens):
                start = time.perf_counter()
                pending = cache.submit([0], *token, layer=i % 2)
                times[i % 2].append(1e6 * (time.perf_counter() - start))
                out = pending.result().out.cpu()
                while time.perf_counter() < start + 1e-3:
                    pass
            held = (
                torch.cat([old.repeat(context // chunk, 1, 1), new.expand(tokens, -1, -1)]).transpose(0, 1)
                for old, new in [(k, token[1]), (v, token[2])]
            )
            check(out, reference(token[0][0], *held).cpu())
        print(f"| {context:,} | {statistics.median(times[0]):.0f} | {statistics.median(times[1]):.0f} |", flush=True)


def beside_a_model(bin_dir: Path, device: str) -> None:
    """Each layer multiplies by 128 MiB of weights, and then attends to 1 x 16,384."""
    layers, context = 8, 16384
    weights = torch.randn(8192, 8192, dtype=torch.bfloat16, device=device)
    k, v = normal(0.5, 2, context, KV_HEADS, device=device)
    q = draw_token(1, device)[0]
    want = reference(q[0], k.transpose(0, 1), v.transpose(0, 1))

    def report(name: str, attend: Callable[[int], torch.Tensor]) -> None:
        def token() -> torch.Tensor:
            return [(weights[:1] @ weights, attend(layer))[1] for layer in range(layers)].pop()

        elapsed, out = microseconds(token, layers, device, samples=5)
        check(out.to(device), want)
        print(f"| {name} | {elapsed:,.0f} |", flush=True)

    def on(cache: attnd.Cache, where: str) -> Callable[[int], torch.Tensor]:
        for layer in range(layers):
            for first in range(0, context, 2048):
                chunk = {"k": k[first : first + 2048].to(where), "v": v[first : first + 2048].to(where)}
                cache.append_attend([attnd.Row(0, tokens=2048)], **chunk, layer=layer)
        rows, last = [attnd.Row(0, context - 1, rewind=True)], (k[-1:].to(where), v[-1:].to(where))
        return lambda layer: cache.append_attend(rows, q.to(where), *last, layer=layer).out

    print("| Beside a model | µs a layer |\n|---|---|")
    dense = [[side.transpose(0, 1)[None].contiguous() for side in (k, v)] for _ in range(layers)]
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if device == "cuda" else SDPBackend.FLASH_ATTENTION):
        sdpa = partial(scaled_dot_product_attention, q[:, :, None], enable_gqa=True)
        report("SDPA", lambda layer: sdpa(dense[layer][0], dense[layer][1]))
    for park_after in 0, 0.001:
        with attnd.Engine(layers=layers, pages=1024, backend=device, park_after=park_after) as cache:
            report(f"`Engine(park_after={park_after})`", on(cache, device))
    for flag in "--park-after=0", "--park-after=50ms":
        flags = (device, f"--layers={layers}", "--pages=1024", flag)
        with (
            tempfile.TemporaryDirectory(dir="/tmp") as folder,
            daemon(bin_dir, f"unix:{folder}/socket", *flags, lane=f"{folder}/lane") as served,
        ):
            report(f"Daemon, lane, `{flag}`", on(served, "cpu"))


def drop_in(device: str) -> None:
    """Each call reads 512 MiB, which is ten times the L2."""
    rows, context, steps = 8, 16384, 500 if device == "cuda" else 2
    k, v = normal(0.5, 2, rows, KV_HEADS, context, device=device)
    table = torch.randperm(rows * context // PAGE, device=device).view(rows, -1)
    pool = {"table": table.int()}
    for name, side in ("k", k), ("v", v):
        pool[name] = (
            side.view(rows, KV_HEADS, -1, PAGE, HEAD_DIM).transpose(1, 2).flatten(0, 1)[table.flatten().argsort()]
        )
    handle = build_attn(None, pool, {"page": PAGE, "n_q": Q_HEADS, "n_kv": KV_HEADS, "hd": HEAD_DIM}, context)
    q, k_new, v_new = draw_token(rows, device)
    pos = torch.full([rows], context - 1, dtype=torch.int32, device=device)
    wants = [
        reference(
            q[row], *(torch.cat([old[row, :, :-1], new[row, :, None]], 1) for old, new in [(k, k_new), (v, v_new)])
        )
        for row in range(rows)
    ]

    def with_attnd() -> torch.Tensor:
        return append_attend(handle, q, k_new, v_new, pos)[0]

    def with_pytorch() -> torch.Tensor:
        k[:, :, -1], v[:, :, -1] = k_new, v_new
        return scaled_dot_product_attention(q[:, :, None], k, v, enable_gqa=True)

    def loop(call: Callable[[], torch.Tensor]) -> torch.Tensor:
        return [call() for _ in range(steps)].pop()

    print("| 8 x 16,384 | µs a call | GB/s |\n|---|---|---|")
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if device == "cuda" else SDPBackend.FLASH_ATTENTION):
        for name, call in ("`attnd.paged`", with_attnd), ("PyTorch's append and SDPA", with_pytorch):
            elapsed, out = microseconds(partial(loop, call), steps, device)
            check(out.contiguous(), torch.stack(wants))
            print(f"| {name} | {elapsed:.1f} | {2 * k.nbytes / elapsed / 1e3:,.0f} |", flush=True)
    handle.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, default=Path(__file__).parents[2] / "build/bin", help="where attnd is")
    parser.add_argument("--backend", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--only", choices=["calls", "host", "beside", "drop-in"])
    arguments = parser.parse_args()
    torch.manual_seed(0)
    parts: dict[str, Callable[[str], None]] = {"calls": partial(calls, arguments.bin), "host": host_time}
    parts["beside"] = partial(beside_a_model, arguments.bin)
    for name, part in (parts | {"drop-in": drop_in}).items():
        if arguments.only in (None, name):
            part(arguments.backend)
            print()


if __name__ == "__main__":
    main()
