"""What attnd is measured against: a plain read, and PyTorch's SDPA (cuDNN on a GPU). Times are in microseconds."""

import functools
import itertools
import statistics
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

Case = dict[str, Any]  # a line of attnd-bench's JSON

TOLERANCE = 1e-2
SAMPLES = 5
REST_SECONDS = 0.02  # between bursts


@dataclass(frozen=True)
class Shape:
    """As much of a case as SDPA can tell apart, so that cases which differ only in their paging share a figure."""

    device: str
    dtype: torch.dtype
    q_heads: int
    kv_heads: int
    head_dim: int
    rows: tuple[tuple[int, int], ...]  # context, tokens
    window: int
    layers: int
    bursts: bool

    @staticmethod
    def of(case: Case) -> "Shape":
        return Shape(
            device=case["backend"],
            dtype={"bf16": torch.bfloat16, "f16": torch.float16}[case["dtype"]],
            q_heads=case["q_heads"],
            kv_heads=case["kv_heads"],
            head_dim=case["head_dim"],
            rows=tuple((context, tokens) for context, tokens in case["rows"]),
            window=case["window"],
            layers=case["layers"],
            bursts=case["compute_bound"],
        )


def sdpa_differences(case: Case) -> list[str]:
    """Where SDPA cannot do just what attnd does, what it does instead."""
    calls = len({tuple(row) for row in case["rows"]})
    differences = {
        "no mask, same FLOPs": any(tokens > 1 for _, tokens in case["rows"]),
        f"{calls} calls": calls > 1,
        f"{case['dtype']} cache": case["cache_dtype"] != case["dtype"],
        "holds only the window": case["window"] != 0,
        "a copy of the prompt for each fork": case["shared"] != 0,
    }
    return [text for text, applies in differences.items() if applies]


class Batch:
    """Rows of one length, which one SDPA call can take.

    SDPA's cuDNN backend has no mask that is causal from the end of a prefix. So each of a row's tokens attends, with no
    mask, to as many keys as the row's average token does under that mask. A row of one token needs no mask anyway.
    """

    def __init__(self, shape: Shape, count: int, context: int, tokens: int) -> None:
        def normal(deviation: float, *size: int) -> torch.Tensor:
            return torch.empty(*size, shape.head_dim, dtype=shape.dtype, device=shape.device).normal_(0, deviation)

        context = min(context, shape.window or context)
        self.tokens = tokens
        self.keys = context - (tokens - 1) // 2
        self.group = shape.q_heads // shape.kv_heads
        # K and V are halves of one tensor, so that an append is one kernel.
        self.cache = normal(0.5, shape.layers, 2, count, shape.kv_heads, context)
        self.new = normal(0.5, 2, count, shape.kv_heads, tokens)
        lean = 3.5 * (128 / shape.head_dim) ** 0.5
        self.q = normal(3, count, shape.q_heads, tokens) + lean * self.new[0].repeat_interleave(self.group, dim=1)
        self.out = torch.empty(0)

    def step(self, layer: int, fold: bool) -> None:
        """With `fold`, the query heads that share a K/V head go in as tokens of one head, and not by `enable_gqa`."""
        self.cache[layer, :, :, :, -self.tokens :].view(torch.int64).copy_(self.new.view(torch.int64))
        k, v = self.cache[layer, :, :, :, : self.keys]
        q = self.q.view(*k.shape[:2], -1, k.shape[3]) if fold else self.q
        self.out = scaled_dot_product_attention(q, k, v, enable_gqa=not fold)

    def forget_appends(self) -> None:
        self.cache[..., -self.tokens :, :].zero_()

    def check(self) -> None:
        """Holds the last layer's output, for one token and K/V head of the first and last rows, against float64."""
        for index in (0, -1):
            history = self.cache[-1, :, index, index, : -self.tokens]
            k, v = torch.cat([history, self.new[:, index, index]], dim=1)[:, : self.keys].double()
            heads = slice(self.group) if index == 0 else slice(-self.group, None)
            want = torch.softmax(self.q[index, heads, index].double() @ k.T / k.shape[1] ** 0.5, dim=1) @ v
            got = self.out.reshape(self.q.shape)[index, heads, index].double()
            error = float((got - want).norm() / want.norm())
            if not error <= TOLERANCE:
                raise RuntimeError(f"its output has a relative error of {error:.2g}")


def time_on_cpu(run: Callable[[], object]) -> float:
    ends = []
    for _ in range(SAMPLES + 1):
        run()
        ends.append(time.perf_counter())
    return 1e6 * statistics.median(end - start for start, end in itertools.pairwise(ends))


def time_on_gpu(graph: torch.cuda.CUDAGraph, bursts: bool) -> float:
    spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(SAMPLES + 1)]
    for start, end in spans:
        if bursts:
            torch.cuda.synchronize()
            time.sleep(REST_SECONDS)
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return 1e3 * statistics.median(float(start.elapsed_time(end)) for start, end in spans[1:])


def time_steps(shape: Shape, batches: list[Batch], fold: bool) -> float:
    rounds = 1 if shape.bursts or shape.device == "cpu" else max(2, 16 // shape.layers)

    def run(layers: list[int]) -> None:
        for layer, batch in itertools.product(layers, batches):
            batch.step(layer, fold)

    steps = [*range(shape.layers)] * rounds
    run([0])  # cuDNN builds its plans now, outside the graph
    for batch in batches:
        batch.forget_appends()
    if shape.device == "cpu":
        elapsed = time_on_cpu(lambda: run(steps))
    else:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run(steps)
        elapsed = time_on_gpu(graph, shape.bursts)
    for batch in batches:
        batch.check()
    return elapsed / len(steps)


@functools.cache
def time_sdpa(shape: Shape) -> float:
    """A step back to back, append included. Raises RuntimeError if the backend declines it or gets it wrong."""
    torch.manual_seed(0)
    batches = [Batch(shape, count, *row) for row, count in Counter(shape.rows).items()]
    on_gpu = shape.device == "cuda"
    # Each cuDNN plan is slow to build, so folding is tried there only for rows of a few tokens, which it suits.
    try_folding = not on_gpu or (not shape.bursts and any(batch.tokens > 1 for batch in batches))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if on_gpu else SDPBackend.FLASH_ATTENTION):
        return min(time_steps(shape, batches, fold) for fold in ([False, True] if try_folding else [False]))


@functools.cache
def time_cpu_read(size: int, layers: int) -> float:
    """A sum on all cores, over `size` bytes of each layer in turn."""
    data = torch.rand(layers, size // 4)
    return time_on_cpu(lambda: [layer.sum() for layer in data]) / layers


def versions(backend: str) -> str:
    if backend == "cuda":
        return f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    return f"PyTorch {torch.__version__} on {torch.get_num_threads()} threads"
