"""Under batch invariance, every way in gives a trainer's bits."""

import torch
from support import BACKEND, draw

from attnd import Row
from attnd.ops import attend_varlen


def test_chunks_and_decode_steps_have_the_bits_of_one_pass(make_cache):
    cache = make_cache(batch_invariant=True)
    q, k, v = (torch.from_numpy(each).bfloat16() for each in draw(0, 1100))
    sizes = [300, 211, 1, 1, 500, 10, 1, 1, 75]
    steps = zip(sizes, q.split(sizes), k.split(sizes), v.split(sizes), strict=True)
    out = torch.cat([cache.append_attend([Row(1, tokens=size)], *tensors).out for size, *tensors in steps])
    assert torch.equal(out, attend_varlen(q.to(BACKEND), k.to(BACKEND), v.to(BACKEND), torch.tensor([0, 1100])).cpu())
