#!/usr/bin/env python3
"""Loads a daemon that has the default limits in each way below, while another client decodes, and prints a table.

It gives that client's latency, the daemon's peak resident memory, and how the load's own calls ended.
"""

import argparse
import collections
import contextlib
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc
import numpy as np
from daemon_process import Daemon

sys.path.append(str(Path(__file__).resolve().parents[2] / "proto"))
WIRE: Any = grpc.protos("attention.proto")  # compiled now, by grpcio-tools
SERVICE = WIRE.DESCRIPTOR.services_by_name["AttentionService"]

KV_HEADS, Q_HEADS, HEAD_DIM, PAGE_SIZE, BF16 = 8, 32, 128, 16, 3
SCHEDULER_PAGES = 1024  # 64 MiB, which is most of the pool that is ever touched
MESSAGE_BYTES = 256 << 20
MOST_TOKENS = (MESSAGE_BYTES - 65536) // ((Q_HEADS + 2 * KV_HEADS) * HEAD_DIM * 2)


def start_decoding(daemon: Daemon, seconds: float) -> "subprocess.Popen[bytes]":
    flags = [f"--address={daemon.address}", "--context=1024", f"--seconds={seconds}", "--json"]
    command = [str(daemon.bin_dir / "attnctl"), "load", *flags]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)


class Client:
    """A connection and a name. It takes a reply only when it reads."""

    def __init__(self, daemon: Daemon) -> None:
        options = {"max_receive_message_length": -1, "use_local_subchannel_pool": 1, "http2.bdp_probe": 0}
        options |= {"enable_http_proxy": 0, "enable_retries": 0}
        self.channel: Any = grpc.insecure_channel(daemon.address, [(f"grpc.{k}", v) for k, v in options.items()])
        opened = self.call("Open", WIRE.OpenRequest(name=f"load-{id(self)}").SerializeToString())
        self.handle = WIRE.OpenResponse.FromString(opened).handle

    def call(self, method: str, request: bytes) -> Any:
        return self.channel.unary_unary(f"/{SERVICE.full_name}/{method}")(request, timeout=120)

    def stream(self, method: str, requests: Iterator[bytes]) -> Any:
        return self.channel.stream_stream(f"/{SERVICE.full_name}/{method}")(requests)

    def step(
        self, rows: int, tokens: int, context: int, *, appends: bool = False, first: int = 0, **options: int
    ) -> bytes:
        """Over the scheduler's pages, which need no filling."""
        step = WIRE.AppendAttendRequest(handle=self.handle, options=options)
        table = np.arange(-(-context // PAGE_SIZE)) % (8192 if appends else SCHEDULER_PAGES)
        for row in range(first, first + rows):
            pages = np.roll(table, row).tolist()  # so that no two rows share a prefix
            step.rows.add(sequence=row, position=context - tokens, tokens=tokens, page_table={"pages": pages})
        for tensor, heads in [(step.q, Q_HEADS), (step.k, KV_HEADS), (step.v, KV_HEADS)][: 3 if appends else 1]:
            tensor.dtype, tensor.shape[:] = BF16, (rows * tokens, heads, HEAD_DIM)
            tensor.data = np.random.default_rng(0).integers(0x3C00, 0x3F00, tuple(tensor.shape), np.uint16).tobytes()
        return step.SerializeToString()  # type: ignore[no-any-return]


class Load:
    """Each public method is one kind: it prepares, and gives what its clients then do again and again."""

    def __init__(self, daemon: Daemon, on_gpu: bool) -> None:
        self._daemon = daemon
        self._on_gpu = on_gpu

    def alone(self) -> list[Callable[[], object]]:
        return []

    def pipeline(self) -> list[Callable[[], object]]:
        return [self._pipelined(8, 1, 262144 if self._on_gpu else 1024)]

    def extends(self) -> list[Callable[[], object]]:
        return [self._pipelined(1, 512, 1 << 20) if self._on_gpu else self._pipelined(1, 128, 512)]

    def deaf(self) -> list[Callable[[], object]]:
        client = Client(self._daemon)
        step = client.step(1, 256, 256, window=1)
        return [lambda: self._ignore(client.stream("StreamAppendAttend", iter([step] * 1000)))] * 64

    def answers(self) -> list[Callable[[], object]]:
        client = Client(self._daemon)
        client.call("AppendAttend", client.step(1, 1, 32760, window=1))
        read = WIRE.ReadCacheRequest(handle=client.handle, tokens=32760).SerializeToString()
        return [lambda: self._ignore(client.stream("ReadCache", iter([read])))] * 64

    def largest(self, clients: int = 2) -> list[Callable[[], object]]:
        client = Client(self._daemon)
        step = client.step(1, MOST_TOKENS, MOST_TOKENS, appends=True, window=1)
        return [lambda: client.call("AppendAttend", step)] * clients

    def flood(self) -> list[Callable[[], object]]:
        return self.largest(clients=16)

    def lists(self) -> list[Callable[[], object]]:
        """Requests just under the limit: of one-byte ids, of empty rows, and of one field again and again."""
        client = Client(self._daemon)
        ids = b"\x12\x80\x80\x80\x7f" + bytes(127 << 21)
        rows, fields = (field * (127 << 20) for field in (b"\x1a\x00", b"\x3a\x00"))
        calls = [("Release", ids), ("AppendAttend", rows), ("AppendAttend", fields)]
        return [lambda: client.call(*calls[time.monotonic_ns() % 3])] * 2

    def everything(self) -> list[Callable[[], object]]:
        client = Client(self._daemon)
        for first in range(0, 508, 4):  # nearly all of --max-table-entries
            client.call("AppendAttend", client.step(4, 1, 1 << 20, first=first, window=1))
        return self.deaf() + self.answers() + self.flood() + self.lists()

    def _pipelined(self, rows: int, tokens: int, context: int) -> Callable[[], object]:
        client = Client(self._daemon)
        step = client.step(rows, tokens, context)
        return lambda: collections.deque(client.stream("StreamAppendAttend", iter([step] * 128)), 0)

    @staticmethod
    def _ignore(call: Any) -> None:
        try:
            with contextlib.suppress(grpc.FutureTimeoutError):
                call.result(timeout=5)
        finally:
            call.cancel()


def outcome_of(action: Callable[[], object]) -> str:
    try:
        action()
    except grpc.RpcError as error:
        trailers: Any = error.trailing_metadata() or ()
        return str(dict(trailers).get("attnd-refused", error.code().name))
    return "ok"


def measure(daemon: Daemon, actions: list[Callable[[], object]], seconds: float) -> str:
    end = time.monotonic() + seconds
    longest: dict[str, float] = {}

    def repeat(action: Callable[[], object]) -> None:
        while (start := time.monotonic()) < end:
            outcome = outcome_of(action)
            longest[outcome] = max(longest.get(outcome, 0), time.monotonic() - start)
            time.sleep(0 if outcome == "ok" else 0.2)

    peak = 0.0
    with start_decoding(daemon, seconds) as decoder, ThreadPoolExecutor(len(actions) + 1) as threads:
        running = [threads.submit(repeat, action) for action in actions]
        while decoder.poll() is None or not all(each.done() for each in running):
            peak = max(peak, daemon.mebibytes())
            time.sleep(0.02)
        for each in running:
            each.result()
        result = json.loads(decoder.communicate()[0])
    latency = f"{result['p50_us']:,.0f} / {result['p99_us']:,.0f}" if "p50_us" in result else result["error"]
    return f"{latency} | {peak:,.0f} | " + ", ".join(f"{name} {took:.1f} s" for name, took in sorted(longest.items()))


def main() -> None:
    kinds = [name for name in vars(Load) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loads", nargs="*", metavar="LOAD", default=kinds, help=f"of {', '.join(kinds)} (default: all)")
    parser.add_argument("--backend", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--bin", type=Path, default=Path("build/bin"), help="where attnd and attnctl are")
    parser.add_argument("--seconds", type=float, default=10, help="for each load")
    arguments = parser.parse_args()
    if unknown := set(arguments.loads) - set(kinds):
        sys.exit(f"there is no load {unknown.pop()!r}")

    print("| Load | Decode, µs: p50 / p99 | Peak MiB | The load's longest call, by outcome |\n|---|---:|---:|---|")
    for kind in arguments.loads:
        with Daemon(
            arguments.bin, f"--backend={arguments.backend}", "--pages=16384", "--scheduler-pages=8192"
        ) as daemon:
            actions = getattr(Load(daemon, arguments.backend == "cuda"), kind)()
            print(f"| `{kind}` | {measure(daemon, actions, arguments.seconds)} |", flush=True)


if __name__ == "__main__":
    main()
