#!/usr/bin/env python3
"""Times attnd.ops on a GPU beside cuDNN, in CUDA graphs: inside a decoder layer, on shared prompts, and on extends."""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

from attnd.ops import Attention

Q_HEADS, KV_HEADS, HEAD_DIM, PAGE = 32, 8, 128, 16
HIDDEN, INNER = 4096, 14336
GROUP = Q_HEADS // KV_HEADS
CALLS = 8  # in a graph
BYTES_BETWEEN_USES = 400e6

Attend = Callable[[int, Tensor], Tensor]  # of a call's number, and its q, k and v side by side


def normal(deviation: float, *size: int) -> Tensor:
    return torch.empty(size, dtype=torch.bfloat16, device="cuda").normal_(0, deviation)


def microseconds(*runs: Callable[[], object], samples: int = 41, rest: float = 0) -> list[float]:
    """The median time of each on the GPU. Each becomes a graph, and the graphs take turns."""
    graphs = []
    for run in runs:
        run()
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1]):
            run()
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(samples):
        for graph, own in zip(graphs, times, strict=True):
            time.sleep(rest)
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda._sleep(200_000)  # so that the graph is queued before the clock starts
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            own.append(1e3 * start.elapsed_time(end))
    return [statistics.median(own) for own in times]


class Case:
    """Each of `prompts` has `samples` rows, which then have `own` tokens, the last `new` of them new.

    The pool repeats `vectors`, which is [K or V, count, head dim], or else is random.
    """

    def __init__(
        self,
        prompts: int,
        samples: int,
        prompt: int,
        own: int,
        new: int = 1,
        fp8: bool = False,
        vectors: Tensor | None = None,
    ) -> None:
        self.dim = HEAD_DIM if vectors is None else vectors.shape[2]
        self.prompts, self.samples, self.rows = prompts, samples, prompts * samples
        self.prompt, self.length, self.new = prompt, prompt + own, new
        shared, pages = prompts * prompt // PAGE, (prompts * prompt + self.rows * own) // PAGE
        ids = torch.randperm(pages, dtype=torch.int32, device="cuda")
        first = ids[:shared].view(prompts, prompt // PAGE).repeat_interleave(samples, 0)
        self.table = torch.cat([first, ids[shared:].view(self.rows, -1)], 1)
        self.lengths = torch.full([self.rows], self.length, dtype=torch.int32, device="cuda")
        self.starts = torch.arange(self.rows + 1, dtype=torch.int32, device="cuda") * new
        pool = normal(0.5, 2, pages, PAGE, KV_HEADS, self.dim).to(torch.float8_e4m3fn if fp8 else torch.bfloat16)
        if vectors is not None:
            pool = vectors[:, torch.arange(pool[0, ..., 0].numel(), device="cuda") % vectors.shape[1]].view_as(pool)
        self.copies = min(CALLS, 1 + int(-(-BYTES_BETWEEN_USES // pool.nbytes)))
        self.pools = [pool.clone() for _ in range(self.copies)]
        self.attention = Attention(q_heads=Q_HEADS, kv_heads=KV_HEADS, head_dim=self.dim, page_size=PAGE)
        self.plan()

        tokens = self.rows * new
        self.qkv = torch.cat([normal(3, tokens, Q_HEADS, self.dim), normal(0.5, tokens, 2 * KV_HEADS, self.dim)], 1)
        got = self.attnd(0, self.qkv)
        self.attention.check()
        self.check(got)

    def plan(self) -> None:
        self.attention.plan(self.table, self.lengths, self.starts if self.new > 1 else None)

    def dense(self, rows: slice | list[int], first: int = 0, end: int | None = None) -> Tensor:
        """[K or V, row, head, position, dim]"""
        pages = self.table[rows, first // PAGE : (end or self.length) // PAGE]
        held = self.pools[0].view(torch.uint8)[:, pages].view(self.pools[0].dtype).bfloat16()
        return held.flatten(2, 3).transpose(2, 3).contiguous()

    def check(self, out: Tensor) -> None:
        """Holds the last token of the first and last rows against float64."""
        tokens = [self.new - 1, len(out) - 1]
        k, v = self.dense([0, -1]).double()
        q, new_k, _ = self.qkv[tokens].double().split([Q_HEADS, KV_HEADS, KV_HEADS], 1)
        want = (q.view(2, KV_HEADS, GROUP, self.dim) @ k.mT / self.dim**0.5).softmax(-1) @ v
        error = float((out[tokens].double().view_as(want) - want).norm() / want.norm())
        if not error < 0.01 or not torch.allclose(k[:, :, -1], new_k, rtol=0.07, atol=0.002):
            raise SystemExit(f"an append is lost, or an output has a relative error of {error:.2g}")

    def attnd(self, call: int, qkv: Tensor) -> Tensor:
        q, k, v = qkv.split([Q_HEADS, KV_HEADS, KV_HEADS], 1)
        keys, values = self.pools[call % self.copies]
        return self.attention.run(q, k, v, (keys, values))

    def packed(self) -> Attend:
        """On a packed copy of the pool, which must give the same bits."""
        filler = Attention(q_heads=KV_HEADS, kv_heads=KV_HEADS, head_dim=self.dim, page_size=PAGE, max_rows=512)
        ids = torch.arange(513, dtype=torch.int32, device="cuda")
        first = torch.empty(self.pools[0].shape[1], filler.packed_page_bytes, dtype=torch.uint8, device="cuda")
        for pages, plain in zip(first.split(512), self.pools[0].split(512, 1), strict=True):
            filler.plan(ids[: len(pages), None], torch.full_like(ids[: len(pages)], PAGE), ids[: len(pages) + 1] * PAGE)
            k, v = plain.flatten(1, 2)
            filler.run(k, k, v, pages)
        caches = [first] + [first.clone() for _ in range(1, self.copies)]

        def attend(call: int, qkv: Tensor) -> Tensor:
            q, k, v = qkv.split([Q_HEADS, KV_HEADS, KV_HEADS], 1)
            return self.attention.run(q, k, v, caches[call % self.copies])

        if not torch.equal(attend(0, self.qkv), self.attnd(0, self.qkv)):
            raise SystemExit("a packed cache gives other bits")
        return attend

    def cudnn(self) -> Attend:
        """On contiguous K and V. An extend has no mask, and as many keys as its average token sees."""
        first = self.dense(slice(None))
        caches = [first] + [first.clone() for _ in range(1, self.copies if first.nbytes < 1 << 30 else 1)]
        seen = self.length - self.new // 2

        def attend(call: int, qkv: Tensor) -> Tensor:
            cache, by_row = caches[call % len(caches)], qkv.view(self.rows, self.new, -1, self.dim).transpose(1, 2)
            cache[:, :, :, -self.new :] = by_row[:, Q_HEADS:].unflatten(1, (2, -1)).transpose(0, 1)
            k, v = cache[:, :, :, :seen]
            return (
                scaled_dot_product_attention(by_row[:, :Q_HEADS], k, v, enable_gqa=True).transpose(1, 2).flatten(0, 1)
            )

        if self.new == 1:
            self.check(attend(0, self.qkv))
        return attend

    def cascade(self) -> Attend:
        """cuDNN on each prompt once, cuDNN on each row's own tokens, and a merge."""
        both = self.dense(slice(0, None, self.samples), end=self.prompt), self.dense(slice(None), first=self.prompt)
        caches = [[cache.clone() for cache in both] for _ in range(self.copies)]

        def with_lse(q: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
            out, lse = torch.ops.aten._scaled_dot_product_cudnn_attention(q, cache[0], cache[1], None, True)[:2]
            return out, lse.view(*q.shape[:3], 1)

        def attend(call: int, qkv: Tensor) -> Tensor:
            prompts, own = caches[call % self.copies]
            q = qkv[:, :Q_HEADS]
            own[:, :, :, -1] = qkv[:, Q_HEADS:].unflatten(1, (2, -1)).transpose(0, 1)
            by_prompt = with_lse(q.unflatten(0, (self.prompts, -1)).transpose(1, 2), prompts)
            first, first_lse = (each.transpose(1, 2).flatten(0, 1) for each in by_prompt)
            rest, rest_lse = (each.flatten(1, 2) for each in with_lse(q.unflatten(1, (KV_HEADS, -1)), own))
            return first.lerp(rest, (rest_lse - first_lse).sigmoid().bfloat16())

        self.check(attend(0, self.qkv))
        return attend

    def repeat(self, attend: Attend, calls: int = CALLS) -> None:
        for call in range(calls):
            attend(call, self.qkv)


def in_a_layer() -> None:
    """What attention adds to a layer of Llama-3.1-8B's shape, whose weights alone are eight times the L2."""
    sizes = [(HIDDEN + 2 * KV_HEADS * HEAD_DIM, HIDDEN), (HIDDEN, HIDDEN), (2 * INNER, HIDDEN), (HIDDEN, INNER)]
    to_qkv, from_heads, up, down = (normal(size[1] ** -0.5, *size) for size in sizes)

    def layers(attend: Attend, x: Tensor) -> None:
        for call in range(CALLS):
            qkv = (rms_norm(x, [HIDDEN]) @ to_qkv.T).view(len(x), -1, HEAD_DIM)
            x = x + attend(call, qkv).flatten(1) @ from_heads.T
            gate, value = (rms_norm(x, [HIDDEN]) @ up.T).chunk(2, 1)
            x = x + (silu(gate) * value) @ down.T

    print("| Rows x context | cuDNN | attnd | x cuDNN | Packed | x cuDNN |\n|---|---:|---:|---:|---:|---:|")
    shapes = [(1, 1024), (1, 4096), (1, 16384), (8, 4096), (8, 16384), (32, 4096), (128, 1024), (128, 1040)]
    for rows, context, fp8 in [*((*shape, False) for shape in shapes), (32, 4096, True)]:
        case, x = Case(rows, 1, 0, context, fp8=fp8), normal(1, rows, HIDDEN)
        attends: list[Attend] = [
            lambda _, qkv: qkv[:, :Q_HEADS],
            case.cudnn() if not fp8 else Case(rows, 1, 0, context).cudnn(),
            case.attnd,
            *([] if fp8 else [case.packed()]),
        ]
        without, *others = microseconds(*(partial(layers, attend, x) for attend in attends))
        report(
            f"{rows} x {context:,}{', FP8' * fp8}", *((each - without) / CALLS for each in others), own=len(others) - 1
        )


def report(name: str, *times: float, own: int = 1) -> None:
    """The last `own` are attnd's, and are also given as multiples of the first."""
    cells = [f"{each:,.1f}" for each in times[:-own]] + [
        f"{each:,.1f} | {each / times[0]:.3f}" for each in times[-own:]
    ]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def shared_prompts() -> None:
    print("| Prompts x samples, prompt, own tokens | cuDNN | Cascade | attnd | x cuDNN |\n|---|---:|---:|---:|---:|")
    for shape in (1, 16, 16384, 64), (8, 16, 4096, 512), (8, 8, 16384, 1024), (16, 16, 512, 2048), (1, 256, 4096, 256):
        case = Case(*shape)
        runs = (partial(case.repeat, attend) for attend in (case.cudnn(), case.cascade(), case.attnd))
        report("{} x {}, {:,}, {:,}".format(*shape), *(each / CALLS for each in microseconds(*runs, samples=11)))


def extends() -> None:
    """In bursts of two calls, since a GPU that multiplies for longer lowers its clock."""
    print("| New tokens, after | cuDNN | attnd | x cuDNN |\n|---|---:|---:|---:|")
    for new, old in (256, 16384), (1024, 16384), (2048, 14336), (8192, 8192), (1024, 131072), (4096, 0):
        case = Case(1, 1, 0, old + new, new)
        runs = (partial(case.repeat, attend, 2) for attend in (case.cudnn(), case.attnd))
        report(f"{new:,}, {old:,}", *(each / 2 for each in microseconds(*runs, samples=9, rest=0.02)))


def packing(saved: Path | None) -> None:
    """Dependent calls with nothing between."""
    some, every = normal(0.5, 2, 2, 1 << 16, HEAD_DIM)
    some[:, ::20, :2] *= 2**-30
    every[:, :, :2] *= 2**-30
    kinds = {"Normal": None, "One vector in 20 wide": some, "All wide, as random bits are": every}
    kinds |= {name: each.cuda() for name, each in ({} if saved is None else torch.load(saved)).items()}
    print("| K and V | Step | cuDNN | Unpacked | x cuDNN | Packed | x cuDNN |\n|---|---|---:|---:|---:|---:|---:|")
    for name, vectors in kinds.items():
        case = Case(32, 1, 0, 4096 * HEAD_DIM // (HEAD_DIM if vectors is None else vectors.shape[2]), vectors=vectors)
        runs = (partial(case.repeat, attend) for attend in (case.cudnn(), case.attnd, case.packed()))
        report(f"{name} | 32 x {case.length:,}", *(each / CALLS for each in microseconds(*runs, samples=11)), own=2)
    case = Case(1, 1, 0, 16384, 2048)
    runs = (partial(case.repeat, attend, 2) for attend in (case.cudnn(), case.attnd, case.packed()))
    report("Normal | 2,048 after 14,336", *(each / 2 for each in microseconds(*runs, samples=9, rest=0.02)), own=2)


def invariance() -> None:
    """Dependent calls with nothing between. Samples have from 1 to their most tokens of their own."""
    print("| Step | Default | `batch_invariant` | x default |\n|---|---:|---:|---:|")
    steps = {
        f"{p} x {s} samples of {n:,}, with up to {own:,}": (p, s, n, own)
        for p, s, n, own in [(8, 16, 4096, 1024), (8, 8, 16384, 2048)]
    }
    decodes = (1, 1024), (1, 4096), (8, 4096), (1, 131072), (32, 4096), (128, 1024)
    steps |= {f"{rows} x {context:,}": (rows, 1, 0, context) for rows, context in decodes}
    extends = (256, 16384), (1024, 16384), (2048, 14336), (4096, 0)
    shapes = [(name, shape, 1) for name, shape in steps.items()]
    shapes += [(f"{new:,} after {old:,}", (1, 1, 0, old + new), new) for new, old in extends]
    for name, shape, new in shapes:
        default = Case(*shape, new)
        if default.samples > 1:
            default.lengths -= torch.randint_like(default.lengths, shape[3])
        invariant = copy.copy(default)
        invariant.attention = Attention(
            q_heads=Q_HEADS, kv_heads=KV_HEADS, head_dim=HEAD_DIM, page_size=PAGE, batch_invariant=True
        )
        default.plan()
        invariant.plan()
        want, got = (case.attnd(0, case.qkv).float() for case in (default, invariant))
        if not (got - want).norm() < 0.01 * want.norm():
            raise SystemExit("batch invariance gives other results")
        calls = CALLS if new == 1 else 2
        runs = (partial(case.repeat, case.attnd, calls) for case in (default, invariant))
        report(name, *(each / calls for each in microseconds(*runs, samples=9, rest=0.02 * (new > 1))))


def host_microseconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(21):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(20):
            call()
        times.append(1e6 * (time.perf_counter() - start) / 20)
    return statistics.median(times)


def planning() -> None:
    print("| Step | `plan` on the GPU | `plan` on the host | `run` on the host |\n|---|---:|---:|---:|")
    for name, shape in {
        "1 row of 4,096": (1, 1, 0, 4096),
        "256 rows of 4,096": (256, 1, 0, 4096),
        "The same, 16 to a prompt": (16, 16, 3840, 256),
        "The same, all on one prompt": (1, 256, 3840, 256),
    }.items():
        case = Case(*shape)
        [on_gpu] = microseconds(partial(case.repeat, lambda *_, case=case: case.plan()))
        q, k, v = case.qkv.split([Q_HEADS, KV_HEADS, KV_HEADS], 1)
        run = partial(case.attention.run, q, k, v, (case.pools[0][0], case.pools[0][1]), torch.empty_like(q))
        print(f"| {name} | {on_gpu / CALLS:.1f} | {host_microseconds(case.plan):.1f} | {host_microseconds(run):.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vectors", type=Path, help="real keys and values to pack, as packing.py saves them")
    parts: dict[str, Callable[[], None]] = {"layer": in_a_layer, "shared": shared_prompts, "extend": extends}
    parts |= {"packed": lambda: packing(arguments.vectors), "invariant": invariance, "plan": planning}
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("in_model.py needs a GPU")
    torch.manual_seed(0)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        for name in arguments.only:
            parts[name]()
            print()


if __name__ == "__main__":
    main()
