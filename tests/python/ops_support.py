"""A step on a caller's pool, and what it should give in float64. Slots that hold no token are NaN."""

import itertools
import math

import torch
from support import BACKEND, mask_of

from attnd.ops import Attention

FP8 = torch.float8_e4m3fn
# The order in memory of [side, page, slot, head, dim].
LAYOUTS = {
    "two tensors": (0, 1, 2, 3, 4),
    "sides in a page": (1, 0, 2, 3, 4),
    "heads before slots": (1, 0, 3, 2, 4),
    "sides in a head": (1, 2, 3, 0, 4),
    "heads outermost": (0, 3, 1, 2, 4),
}


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=BACKEND)


def raw(tensor):
    return tensor.contiguous().view(torch.uint8).cpu()


class Step:
    """A row is (old tokens, new tokens), and may go on with an earlier row and how many tokens it shares with that."""

    def __init__(
        self, rows, *, heads=(8, 2), head_dim=64, page_size=16, dtype=torch.bfloat16, fp8=None, layout="two tensors",
        seed=0, pages=None, width=None, v_dim=None, latent=False, parents=None,
    ):  # fmt: skip
        random = torch.Generator().manual_seed(seed)
        self.rows, self.fp8, self.page_size = [row[:2] for row in rows], fp8, page_size
        self.shape = {"q_heads": heads[0], "kv_heads": heads[1], "head_dim": head_dim, "page_size": page_size}
        self.shape |= {"v_dim": v_dim, "latent": latent}
        self.v_dim, self.parents = v_dim or head_dim, parents
        needs = [math.ceil((old + new) / page_size) for old, new in self.rows]
        pages = pages or sum(needs) + 1
        free = torch.randperm(pages, generator=random).tolist()
        table = torch.full((len(rows), width or max(needs) + 1), -5, dtype=torch.int32)
        for r, (_, _, *source) in enumerate(rows):
            table[r, : needs[r]] = torch.tensor([free.pop() for _ in range(needs[r])], dtype=torch.int32)
            if source:
                table[r, : source[1] // page_size] = table[source[0], : source[1] // page_size]

        # Every slot is given a value, and then those that hold no token lose it.
        values = torch.randn(2, pages * page_size, heads[1], head_dim, generator=random).to(dtype)
        self.slots = [(table[r, :, None].long() * page_size + torch.arange(page_size)).flatten()[: old + new]
                      for r, (old, new) in enumerate(self.rows)]  # fmt: skip
        self.fresh = torch.cat([slots[old:] for slots, (old, _) in zip(self.slots, self.rows, strict=True)])
        self.scales = torch.stack([torch.as_tensor(each).cpu().expand(heads[1]) for each in fp8 or (1.0, 1.0)])
        after = torch.full(values.shape, torch.nan)
        held = torch.cat(self.slots)
        after[:, held] = values[:, held].float() / self.scales[:, None, :, None]
        after[1, ..., 0 if latent else self.v_dim :] = torch.nan
        before = after.index_fill(1, self.fresh, torch.nan)
        self.before, self.after = (each.to(FP8 if fp8 else dtype) for each in (before, after))

        q = 2 * torch.randn(len(self.fresh), heads[0], head_dim, generator=random).to(dtype)
        fused = torch.cat([q, *values[:, self.fresh]], 1).to(BACKEND)
        self.q, self.k, self.v = fused.split([heads[0], heads[1], heads[1]], 1)
        order, sizes = LAYOUTS[layout], (2, pages, page_size, heads[1], head_dim)
        memory = torch.empty([sizes[i] for i in order], dtype=self.before.dtype, device=BACKEND)
        self.pool = memory.permute([order.index(i) for i in range(5)])
        self.cache = self.pool[0], None if latent else self.pool[1, ..., : self.v_dim]
        self.v = None if latent else self.v[..., : self.v_dim]
        self.table, self.lengths = table.to(BACKEND), ints([old + new for old, new in self.rows])
        self.starts = ints([0] + [new for _, new in self.rows]).cumsum(0, dtype=torch.int32)
        self.reset()

    def reset(self):
        self.pool.copy_(self.before.view(self.pool.shape))

    def attention(self, **settings):
        limits = {"max_rows": len(self.rows), "max_tokens": max(len(self.q), 1)}
        return Attention(device=BACKEND, **self.shape | limits | settings)

    def run(self, attention, **options):
        attention.plan(self.table, self.lengths, self.starts, self.parents and ints([*itertools.chain(*self.parents)]))
        return attention.run(self.q, self.k, self.v, self.cache, cache_scales=self.fp8, **options)

    def expected(self, window=0, chunk=0, scale=None, softcap=0, sinks=None):
        """Returns out and lse."""
        pool = self.after.to(BACKEND).double() * self.scales[:, None, :, None].to(BACKEND)
        outs, lses = [], []
        for row, q in enumerate(self.q.split([new for _, new in self.rows])):
            slots, (old, new) = self.slots[row], self.rows[row]
            k, v = pool[:, slots].repeat_interleave(q.shape[1] // pool.shape[2], 2).transpose(1, 2)
            scores = q.double().transpose(0, 1) @ k.mT * (q.shape[2] ** -0.5 if scale is None else scale)
            scores = softcap * (scores / softcap).tanh() if softcap else scores
            seen = torch.from_numpy(mask_of(old, new, window, chunk, self.parents and self.parents[row]))
            scores = scores.masked_fill(~seen.to(BACKEND), -math.inf)
            v = (k if self.shape["latent"] else v)[..., : self.v_dim]
            lse = scores.logsumexp(2) if sinks is None else scores.logsumexp(2).logaddexp(sinks[:, None].double())
            outs.append(((scores - lse[..., None]).exp() @ v).transpose(0, 1))
            lses.append(lse.T)
        return torch.cat(outs), torch.cat(lses)

    def holds(self, values):
        return torch.equal(raw(self.pool).flatten(), raw(values).flatten())

    def verify(self, window=0, batch_invariant=False, chunk=0, **options):
        attention = self.attention(window=window, chunk=chunk, batch_invariant=batch_invariant)
        lse = torch.empty(self.q.shape[1::-1], device=BACKEND).T
        out = self.run(attention, lse=lse, **options)
        attention.check()
        want, want_lse = self.expected(window, chunk, **options)
        assert_near(out, want)
        assert ((lse - want_lse).abs() < 0.02).all()
        assert self.holds(self.after)
        return out


def assert_near(got, want):
    """Each head of each token is within 1%."""
    errors = (got.double() - want).norm(dim=2) / want.norm(dim=2)
    assert (errors < 0.01).all(), f"{(~(errors < 0.01)).nonzero()[:4].tolist()} are off, by up to {errors.max():.3g}"
