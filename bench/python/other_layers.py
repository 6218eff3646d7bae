#!/usr/bin/env python3
"""Times attnd.ops on latent, wide and unequal heads and on trees, and counts the memory that windows give back."""

import argparse
import subprocess
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from graph_case import BYTES_BETWEEN_USES, CALLS, microseconds, normal

import attnd
from attnd.ops import Attention


class Shape(NamedTuple):
    q_heads: int
    layer: attnd.Layer
    page_size: int
    rows: int
    context: int
    new: int = 1
    shared: int = 0  # of the context, by all rows
    is_tree: bool = False


class Case:
    def __init__(self, shape: Shape) -> None:
        q_heads, (kv_heads, head_dim, v_dim, _, _, latent), page_size, rows, context, new, shared, is_tree = shape
        self.shape, self.v_dim = shape, v_dim or head_dim
        pages = (shared + rows * (context - shared)) // page_size
        common, own = torch.randperm(pages, dtype=torch.int32, device="cuda").tensor_split([shared // page_size])
        self.table = torch.cat([common.expand(rows, -1), own.view(rows, -1)], 1)
        dims = (head_dim,) if latent else (head_dim, self.v_dim)
        first = [normal(0.5, pages, page_size, kv_heads, dim) for dim in dims]
        self.bytes = sum(side.nbytes for side in first)
        copies = min(CALLS, 1 + int(-(-BYTES_BETWEEN_USES // self.bytes)))
        self.caches = [(first[0].clone(), None if latent else first[1].clone()) for _ in range(copies)]
        self.q, self.k = normal(3, rows * new, q_heads, head_dim), normal(0.5, rows * new, kv_heads, head_dim)
        self.v = None if latent else normal(0.5, rows * new, kv_heads, self.v_dim)

        sizes = {"q_heads": q_heads, "kv_heads": kv_heads, "head_dim": head_dim, "page_size": page_size}
        self.attention = Attention(**sizes, v_dim=v_dim, latent=latent)  # type: ignore[arg-type]
        ints = partial(torch.tensor, dtype=torch.int32, device="cuda")
        self.parents = [(token - 1) // 3 if is_tree else token - 1 for token in range(new)]
        starts = ints(range(0, rows * new + 1, new))
        self.attention.plan(self.table, ints([context] * rows), starts, ints(self.parents * rows) if is_tree else None)
        self.check(self.run(0))

    def run(self, call: int) -> torch.Tensor:
        return self.attention.run(self.q, self.k, self.v, self.caches[call % len(self.caches)])

    def repeat(self, calls: int) -> None:
        for call in range(calls):
            self.run(call)

    def check(self, out: torch.Tensor) -> None:
        """Holds the last token against float64."""
        self.attention.check()
        token, seen = self.shape.new - 1, [*range(self.shape.context - self.shape.new)]
        while token >= 0:
            seen.append(self.shape.context - self.shape.new + token)
            token = self.parents[token]
        keys, values = self.caches[0]
        k, v = (side[self.table[-1]].flatten(0, 1).double() for side in (keys, keys if values is None else values))
        q = self.q[-1].double().unflatten(0, (k.shape[1], -1))
        weights = (q @ k[seen].permute(1, 2, 0) / k.shape[2] ** 0.5).softmax(-1)
        want = (weights @ v[seen, :, : self.v_dim].transpose(0, 1)).flatten(0, 1)
        error = float((out[-1] - want).norm() / want.norm())
        if not error < 0.01 or not torch.equal(k[-1], self.k[-1].double()):
            raise SystemExit(f"an append is lost, or an output has a relative error of {error:.2g}")


def steps(bin_dir: Path, only: str) -> None:
    latent, wide, unequal = attnd.Layer(1, 576, 512, latent=True), attnd.Layer(4, 512), attnd.Layer(16, 192, 128)
    shapes = {f"MLA, {heads} heads": Shape(heads, latent, 64, 64, 8192) for heads in (16, 64, 128)} | {
        "MLA, 64 heads, unevenly cut": Shape(64, latent, 64, 52, 10112),
        "MLA, 16 heads, 4 drafts": Shape(16, latent, 64, 64, 8192, new=4),
        "MLA, 16 heads, 7,168 shared": Shape(16, latent, 64, 64, 8192, shared=7168),
        "MLA, 16 heads, one row": Shape(16, latent, 64, 1, 8192),
        "32/4 heads of 512": Shape(32, wide, 16, 16, 4096),
        "32/4 heads of 512, extend": Shape(32, wide, 16, 1, 8192, new=2048),
        "128/16 heads of 192 and 128": Shape(128, unequal, 16, 16, 3280),
        "16/16 heads of 192 and 128, extend": Shape(16, unequal, 16, 1, 8192, new=2048),
        "32/8 heads of 128, 16 drafts in a chain": Shape(32, attnd.Layer(8, 128), 16, 32, 4096, new=16),
        "32/8 heads of 128, 16 drafts in a tree": Shape(32, attnd.Layer(8, 128), 16, 32, 4096, new=16, is_tree=True),
    }
    print("| Layer | Rows x context, new | µs | GB/s | Of a plain read | TFLOP/s |\n|---|---|---:|---:|---:|---:|")
    for name, shape in shapes.items():
        if only not in name:
            continue
        case = Case(shape)
        calls = 2 if shape.new > 16 else CALLS
        time = microseconds(partial(case.repeat, calls), samples=15, rest=0.02 if shape.new > 16 else 0)[0] / calls
        read = float(subprocess.check_output([bin_dir / "attnd-plain-read", str(case.bytes), str(len(case.caches))]))
        pairs = shape.rows * shape.new * shape.q_heads * (shape.context - shape.new / 2)
        flops = 2 * pairs * (shape.layer.head_dim + case.v_dim)
        figures = f"{time:,.1f} | {case.bytes / time / 1e3:,.0f} | {read / time:.0%} | {flops / time / 1e6:.0f}"
        print(f"| {name} | {shape.rows} x {shape.context:,}, {shape.new:,} | {figures} |", flush=True)


def tokens_in_memory(window: int) -> int:
    """Sequences of 32,768 tokens are prefilled 2,048 at a time, and decode their last, until the pool is full."""
    k = np.ones((2048, 1, 64), np.float16)
    layers = [attnd.Layer(1, 64, window=window)] * 5 + [attnd.Layer(1, 64)]
    with attnd.Engine(layers=layers, cache_size=1 << 30, backend="cpu") as cache:
        for sequence in range(1000):
            for tokens in [2048] * 15 + [2047, 1]:
                for layer in range(len(layers)):
                    try:
                        row = attnd.Row(sequence, tokens=tokens)
                        cache.append_attend([row], None, k[:tokens], k[:tokens], layer=layer, skip_read_back=True)
                    except attnd.NoPages:
                        return sum(info.lengths[-1] for info in cache.list_sequences())
    raise SystemExit("the pool never filled")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, default=Path("build/bin"), help="the folder that has attnd-plain-read")
    parser.add_argument("--only", default="", help="the layers whose names have this text, or 'memory'")
    arguments = parser.parse_args()
    if arguments.only in "memory":
        without, with_windows = tokens_in_memory(0), tokens_in_memory(1024)
        print(f"Tokens in 1 GiB: {without:,}, and {with_windows:,} with windows: {with_windows / without:.2f} times\n")
    if arguments.only != "memory":
        if not torch.cuda.is_available():
            raise SystemExit("other_layers.py needs a GPU, but for --only memory")
        torch.manual_seed(0)
        steps(arguments.bin, arguments.only)


if __name__ == "__main__":
    main()
