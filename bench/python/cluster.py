#!/usr/bin/env python3
"""Times several daemons as one cache, from Python: a step's fan-out, and moving a sequence."""

import argparse
import contextlib
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from daemon_process import Daemon
from from_python import KV_HEADS, LAYERS, check, draw_token, microseconds, normal, reference

import attnd

CONTEXT = 64
SAMPLES = 11
MOVED_TOKENS = 4096


@contextlib.contextmanager
def daemons(arguments: argparse.Namespace, count: int, *flags: str) -> Iterator[dict[str, str]]:
    """Gives their lanes, by address."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, contextlib.ExitStack() as stack:
        common = [f"--backend={arguments.backend}", f"--layers={LAYERS}", "--pages=512", *flags]
        lanes = [f"{folder}/{i}" for i in range(count)]
        yield {stack.enter_context(Daemon(arguments.bin, *common, f"--lane={lane}")).address: lane for lane in lanes}


def time_steps(cache: attnd.Cache, rows: int) -> list[float]:
    """One at a time, pipelined, and one at a time with a rewind."""
    prompt, token = normal(0.5, 2, CONTEXT - 1, KV_HEADS, device="cpu"), draw_token(rows, "cpu")
    times = []
    for kind in "single", "pipelined", "rewind":
        for layer in range(LAYERS):
            whole = [attnd.Row(row, tokens=CONTEXT - 1) for row in range(rows)]
            cache.append_attend(whole, None, *prompt.repeat(1, rows, 1, 1), layer=layer, skip_read_back=True)
        step = [attnd.Row(row, CONTEXT - 1, rewind=True) if kind == "rewind" else row for row in range(rows)]

        def decode(kind: str = kind, step: list[attnd.Row | int] = step) -> attnd.Outputs:
            if kind != "pipelined":
                return [cache.append_attend(step, *token, layer=layer) for layer in range(LAYERS)][-1]
            return [each.result() for each in [cache.submit(step, *token, layer=layer) for layer in range(LAYERS)]][-1]

        elapsed, outputs = microseconds(decode, LAYERS, "cpu", SAMPLES)
        appended = 1 if kind == "rewind" else 1 + SAMPLES
        k, v = (
            torch.cat([old, *[new[:1]] * appended]).transpose(0, 1) for old, new in zip(prompt, token[1:], strict=True)
        )
        check(outputs.out[0], reference(token[0][0], k, v))
        cache.release(range(rows))
        times.append(elapsed)
    return times


def fan_out(arguments: argparse.Namespace) -> None:
    print("| Route, µs a step | Daemons | Alone | Pipelined | With a rewind |\n|---|---:|---:|---:|---:|")
    for route in "Lane", "Loopback":
        for count in 1, 2, 4, 8:
            with daemons(arguments, count, f"--kv-heads={KV_HEADS // count}", "--cpu-threads=1") as lanes:
                first, used = next(iter(lanes)), lanes if route == "Lane" else {}
                with (
                    attnd.connect(first, name="bench", lane=used.get(first))
                    if count == 1
                    else attnd.connect(list(lanes), name="bench", lane=used)
                ) as cache:
                    cells = " | ".join(f"{each:,.0f}" for each in time_steps(cache, arguments.rows))
            print(f"| {route} | {count} | {cells} |", flush=True)


def moves(arguments: argparse.Namespace) -> None:
    data = normal(0.5, LAYERS, 2, MOVED_TOKENS, KV_HEADS, device="cpu")

    def report(how: str, seconds: list[float], cache: attnd.Cache) -> None:
        if not all(torch.equal(torch.stack(cache.read(1, layer=i, like=data)), data[i]) for i in range(LAYERS)):
            raise SystemExit(f"{how} changed the sequence")
        print(f"| {how} | {data.nbytes / statistics.median(seconds) / 1e9:.2f} |", flush=True)

    print(f"| Moving {data.nbytes >> 20} MiB | GB/s |\n|---|---:|")
    with daemons(arguments, 2) as lanes:
        source, target = lanes
        with attnd.connect({each: each for each in lanes}, name="bench") as cluster:
            cluster.admit_to([source])
            for layer, (k, v) in enumerate(data):
                cluster.append_attend([attnd.Row(1, tokens=MOVED_TOKENS)], k=k, v=v, layer=layer, skip_read_back=True)
            seconds = []
            for to in [target, source] * 2:
                start = time.perf_counter()
                cluster.move(1, to)
                seconds.append(time.perf_counter() - start)
            report("`Cluster.move`", seconds, cluster)
            cluster.detach()

        command = [arguments.bin / "attnctl", "move", "bench", "--json"]
        seconds = [
            json.loads(subprocess.check_output([*command, "-a", at, "--to", to], stderr=subprocess.DEVNULL))["seconds"]
            for at, to in [(source, target), (target, source)] * 2
        ]
        with attnd.connect(source, name="bench") as client:
            report("`attnctl move`", seconds, client)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, default=Path("build/bin"), help="where attnd and attnctl are")
    parser.add_argument("--backend", choices=["cuda", "cpu"], default="cpu")
    parser.add_argument("--rows", type=int, default=1, choices=range(1, 65), metavar="1..64", help="of a step")
    parser.add_argument("--only", choices=["fan-out", "moves"])
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    for name, part in {"fan-out": fan_out, "moves": moves}.items():
        if arguments.only in (None, name):
            part(arguments)
            print()


if __name__ == "__main__":
    main()
