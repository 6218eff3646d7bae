"""A packed cache keeps every bit, and gives the results of an unpacked one."""

import pytest
import torch
from ops_support import Step, raw
from support import BACKEND

from attnd import Malformed
from attnd._packed import headers_of
from attnd.ops import Attention

HEAD_DIMS = [64, 128, 256]


def packed(vectors, device=BACKEND, page_size=16):
    """One head whose keys are the int16 `vectors`, and whose values are the same in reverse, over pages of ones."""
    pages = torch.arange(len(vectors) // page_size + 1, dtype=torch.int32, device=device)
    sizes = {"q_heads": 1, "kv_heads": 1, "head_dim": vectors.shape[1], "page_size": page_size}
    attention = Attention(**sizes, device=device, max_rows=len(pages), max_tokens=len(vectors))
    cache = torch.full((len(pages) - 1, attention.packed_page_bytes), 255, dtype=torch.uint8, device=device)
    k = vectors.view(torch.bfloat16)[:, None].to(device)
    attention.plan(pages[:-1, None], torch.full_like(pages[1:], page_size), pages * page_size)
    attention.run(torch.zeros_like(k), k, k.flip(0), cache)
    got_k, got_v = attention.unpack(cache)
    assert torch.equal(raw(got_k).flatten(), raw(k).flatten())
    assert torch.equal(raw(got_v).flatten(), raw(k.flip(0)).flatten())
    return cache


def with_misfits(head_dim, count):
    """Every other high byte lies within eight of the vector's base, and all bases occur."""
    random = torch.Generator().manual_seed(count)
    size = (4096, head_dim)
    high = torch.arange(4096)[:, None] % 121 + torch.randint(8, size, generator=random)
    where = torch.randint(head_dim, (4096, count), generator=random)
    high.scatter_(1, where, torch.randint(128, where.shape, generator=random))
    return (high << 8 | torch.randint(65536, size, generator=random) & 0x80FF).to(torch.int16)


def test_every_pattern_survives_in_every_position_of_a_wide_vector():
    patterns = torch.randperm(65536, generator=torch.Generator().manual_seed(0)).to(torch.int16)
    packed(torch.cat([patterns.roll(shift) for shift in range(128)]).view(-1, 128), page_size=8)


def test_every_pattern_survives_in_every_position_of_a_narrow_vector():
    patterns = torch.arange(65536).to(torch.int16)
    cache = packed(torch.cat([patterns.view(-1, 128).roll(shift, 1) for shift in range(128)]), page_size=8)
    assert not headers_of(cache, 8, 1, 128)[..., 1].any()


@pytest.mark.parametrize("head_dim", HEAD_DIMS)
@pytest.mark.parametrize("misfits", [0, 1, 3])
def test_only_several_misfits_make_a_vector_wide_and_both_backends_write_the_same(head_dim, misfits):
    vectors = with_misfits(head_dim, misfits)
    cache = packed(vectors)
    assert headers_of(cache, 16, 1, head_dim)[..., 1].any() == (misfits > 1)
    assert torch.equal(cache.cpu(), packed(vectors, "cpu"))


@pytest.mark.parametrize(("head_dim", "page_size"), [(64, 8), (64, 64), (128, 16), (128, 256), (256, 8), (256, 32)])
@pytest.mark.parametrize("window", [0, 300])
def test_prefill_and_decode_have_the_unpacked_bits(head_dim, page_size, window):
    step = Step([(0, 1100), (0, 37), (0, 129)], head_dim=head_dim, page_size=page_size)
    step.k[::5, :, :3] *= 2.0**-30  # wide vectors,
    step.v[::3, :, 9] = 0  # and patched ones
    step.v[::7, :, 40:] *= 2.0**20
    attention = step.attention(window=window, batch_invariant=True)
    cache = torch.full((len(step.cache[0]), attention.packed_page_bytes), 255, dtype=torch.uint8, device=BACKEND)
    assert torch.equal(step.run(attention), attention.run(step.q, step.k, step.v, cache))
    attention.plan(step.table, step.lengths)
    again = step.q[:3], step.k[:3], step.v[:3]
    assert torch.equal(attention.run(*again, step.cache), attention.run(*again, cache))


def test_what_cannot_be_packed_is_named():
    step = Step([(0, 1)])
    attention = step.attention()
    cache = torch.zeros(4, attention.packed_page_bytes + 16, dtype=torch.uint8, device=BACKEND)
    for call, message in [
        (lambda: Step([(0, 1)], head_dim=96).attention().packed_page_bytes, "head_dim is 96 .* packing needs"),
        (lambda: Step([(0, 1)], page_size=4).attention().packed_page_bytes, "page_size is 4, but packing needs"),
        (lambda: attention.run(step.q.half(), None, None, cache[:, 16:]), "q.dtype is f16, but packing needs"),
        (lambda: attention.run(step.q, None, None, cache), "cache has pages of 8464 bytes, but they must have 8448"),
        (lambda: attention.run(step.q, None, None, cache[:, 8:-8]), "cache starts at"),
        (lambda: attention.run(step.q, None, None, cache[:1, 16:].expand(2, -1)), "pages are 0 bytes apart"),
        (lambda: attention.unpack(cache), r"must be a tensor of uint8, \[pages, 8448\]"),
    ]:
        with pytest.raises(Malformed, match=message):
            call()
