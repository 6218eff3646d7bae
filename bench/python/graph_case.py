"""A step on a caller's pool, its contenders, and how in_model.py times them in CUDA graphs."""

import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from attnd.ops import Attention

Q_HEADS, KV_HEADS, HEAD_DIM, PAGE = 32, 8, 128, 16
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
