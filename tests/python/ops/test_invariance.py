"""Under batch invariance, a token's results depend only on its q, the keys and values that it sees, and the options."""

import itertools
import random

import pytest
import torch
from ops_support import FP8, Step, assert_near, ints, raw
from support import BACKEND
from torch.nn.functional import scaled_dot_product_attention

from attnd import BadPosition, EngineError, Malformed
from attnd.ops import Attention, attend_varlen

CUTS = [512, *range(1024, 16384, 1024), *range(16384, 65536, 2048), *range(65536, 131072 + 1, 4096)]
SINKS = torch.tensor([-1.0, 3], device=BACKEND)


class Sequences:
    """Three sequences in a pool, of which the second and the third are forks of the first."""

    def __init__(self, length, forks, head_dim=64, dtype=torch.bfloat16, cache_dtype=None, window=0, **options):
        generator = torch.Generator().manual_seed(length)
        self.length, self.forks, self.options = length, [0, *forks], options
        self.shape = {"q_heads": 2, "kv_heads": 1, "head_dim": head_dim, "window": window}
        self.queries = 2 * torch.randn(1009, 2, head_dim, generator=generator).to(BACKEND, dtype)
        first = torch.randn(2, length, 1, head_dim, generator=generator).to(BACKEND)
        first[0, ::997] *= 4  # so that the highest score moves
        values = torch.stack(
            [torch.cat([first[:, :at], first[:, at:].roll(at, 3) * (-1) ** (at > 0)], 1) for at in self.forks], 1
        )
        self.values = values.to(dtype).to(cache_dtype or dtype)

    def paged(self, page_size):
        """Sets the pool, in which the forks have the first's pages."""
        self.attention = Attention(**self.shape, page_size=page_size, device=BACKEND, max_rows=64, batch_invariant=True)
        self.cache = tuple(self.values.view(2, -1, page_size, *self.values.shape[3:]))
        self.table = torch.arange(len(self.cache[0]), dtype=torch.int32, device=BACKEND).view(3, -1)
        for row, at in zip(self.table, self.forks, strict=True):
            row[: at // page_size] = self.table[0, : at // page_size].clone()
        return self

    def step(self, rows):
        """Each row is (sequence, first position, end). Returns the bits of out and lse, by sequence and position."""
        tokens = [(sequence, position) for sequence, first, end in rows for position in range(first, end)]
        starts = [0, *itertools.accumulate(end - first for _, first, end in rows)]
        self.attention.plan(self.table[[row[0] for row in rows]], ints([row[2] for row in rows]), ints(starts))
        q, lse = self.queries[[position % 1009 for _, position in tokens]], torch.empty(len(tokens), 2, device=BACKEND)
        out = self.attention.run(q, None, None, self.cache, lse=lse, **self.options)
        self.attention.check()
        assert out.isfinite().all()
        return list(zip(tokens, map(bytes, torch.cat([raw(out).flatten(1), raw(lse)], 1).numpy()), strict=True))


def check_random_steps(sequences, cuts, seed):
    """Each token that is next to a cut is computed alone, and then in rows of any size among others."""
    draw = random.Random(seed)
    near = [(draw.randrange(3), position) for cut in cuts for position in (cut - 1, cut)]
    sequences.paged(16)
    known = dict(sequences.step([(sequence, position, position + 1)])[0] for sequence, position in near)
    for page_size in 1, 256:
        sequences.paged(page_size)
        left = draw.sample(near, len(near))
        while left:
            rows, count, reach = [], draw.randint(1, 12), draw.choice([1, 1, 3, 20, 70])
            for sequence, position in left[:count]:
                rows.append((sequence, position - draw.randrange(reach), position + 1 + draw.randrange(reach)))
                rows += [(other, position, position + 1) for other in range(3) if draw.random() < 0.3]
            for token, bits in sequences.step(rows):
                assert known.setdefault(token, bits) == bits, f"{token} in {rows}"
            del left[:count]


def test_random_steps_on_both_sides_of_every_cut():
    check_random_steps(Sequences(131072 + 256, [5000, 70000]), CUTS, seed=0)


@pytest.mark.parametrize(
    "settings",
    [
        {"head_dim": 128},
        {"head_dim": 256},
        {"head_dim": 96, "dtype": torch.float16},
        {"cache_dtype": FP8, "cache_scales": (0.5, 2.0)},
        {"cache_dtype": FP8, "cache_scales": (1.0, 1.0), "head_dim": 256, "dtype": torch.float16},
        {"window": 40},
        {"window": 1500},
        {"softcap": 5.0, "sinks": SINKS},
        {"scale": 30.0},
    ],
    ids=str,
)
def test_random_steps_with_each_option(settings):
    check_random_steps(Sequences(4352, [1030, 3000], **settings), [100, 128, *CUTS[:5]], seed=1)


@pytest.mark.parametrize(("window", "head_dim"), [(0, 64), (0, 128), (2200, 128), (0, 256)])
def test_the_results_are_right(window, head_dim):
    rows = [(3000, 1), (3000, 3, 0, 2900), (5990, 1, 0, 2000), (0, 90), (20000, 1), (2000, 200)]
    Step(rows, head_dim=head_dim).verify(window, batch_invariant=True)


def test_a_bad_row_that_shares_a_prompt_gets_nan_and_spoils_no_other():
    step = Step([(5000, 1), (5000, 1, 0, 1024)])
    step.table[1, 200] = 10**6
    attention, out = step.attention(batch_invariant=True), torch.zeros_like(step.q)
    with pytest.raises(BadPosition):
        step.run(attention, out=out)
        attention.check()
    assert out[1].isnan().all()
    assert_near(out[:1], step.expected()[0][:1])


@pytest.mark.parametrize(("window", "scale", "dtype"), [(0, None, torch.bfloat16), (50, 0.2, torch.float16)])
def test_a_trainer_gets_the_samplers_bits_and_the_gradients_of_sdpa(window, scale, dtype):
    step = Step([(0, 1100), (0, 0), (0, 1), (0, 70)], dtype=dtype)
    leaves = [each.detach().requires_grad_() for each in (step.q, step.k, step.v)]
    out = attend_varlen(*leaves, step.starts, scale, window)
    assert torch.equal(
        raw(out.detach()), raw(step.run(step.attention(window=window, batch_invariant=True), scale=scale))
    )

    exact = [each.detach().double().requires_grad_() for each in leaves]
    age = torch.arange(len(out), device=BACKEND)[:, None] - torch.arange(len(out), device=BACKEND)
    owner = torch.arange(4, device=BACKEND).repeat_interleave(step.lengths)
    mask = (age >= 0) & (age < (window or len(out))) & (owner[:, None] == owner)
    want = scaled_dot_product_attention(*(each.transpose(0, 1) for each in exact), mask, scale=scale, enable_gqa=True)
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out)
    wanted = torch.autograd.grad(want.transpose(0, 1), exact, weights.double())
    for got, true in zip(torch.autograd.grad(out, leaves, weights), wanted, strict=True):
        assert (got - true).norm() < 0.01 * true.norm()


@pytest.mark.parametrize("starts", [[], [1, 5], [0, 4], [0, 6, 5]])
def test_a_trainers_sequences_must_cover_its_tokens(starts):
    step = Step([(0, 5)])
    with pytest.raises(Malformed, match="cu_seqlens must rise from 0 to q's 5 tokens"):
        attend_varlen(step.q, step.k, step.v, ints(starts))


def test_a_trainers_scale_must_be_positive():
    step = Step([(0, 5)])
    with pytest.raises(Malformed, match="needs it to be positive"):
        attend_varlen(step.q, step.k, step.v, step.starts, scale=0.0)


def test_a_trainer_needs_a_recent_pytorch(monkeypatch):
    step = Step([(0, 5)])
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.8.1"))
    with pytest.raises(EngineError, match="or later"):
        attend_varlen(step.q, step.k, step.v, step.starts)


def test_a_trainer_may_have_no_tokens():
    q = torch.empty(0, 2, 64, dtype=torch.bfloat16, device=BACKEND, requires_grad=True)
    attend_varlen(q, q, q, ints([0])).sum().backward()
    assert q.grad.shape == q.shape
