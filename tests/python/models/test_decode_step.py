"""A model of its engine's own dtype decodes by a shorter way, which must give the same."""

from unittest import mock

import pytest
import torch
from model_support import make_model, prefill, prompts, resume
from model_support import no_grad as no_grad
from torch.utils._python_dispatch import TorchDispatchMode

import attnd
from attnd._decode import DecodeStep
from attnd.transformers import attach

IDS, MASK = prompts([24, 9, 17]).values()


def decode(model, past):
    return torch.cat([resume(model, past, IDS[:, end - 1 : end], MASK[:, :end]) for end in range(21, 25)])


@pytest.mark.parametrize(
    ("family", "dtype", "settings"),
    [
        ("llama", torch.float16, {}),
        ("gemma2", torch.bfloat16, {}),
        ("gpt_oss", torch.bfloat16, {}),
        ("gpt_neox", torch.bfloat16, {"kv_dtype": "fp8", "cache_scales": (0.5, 0.25)}),
    ],
)
def test_it_gives_the_bits_of_an_ordinary_step(family, dtype, settings):
    model = make_model(family).to(dtype)
    with attach(model, pages=16, **settings) as cache:
        with mock.patch.object(DecodeStep, "can_run", return_value=False):
            want = decode(model, prefill(model, IDS[:, :20], MASK[:, :20]))
        past = prefill(model, IDS[:, :20], MASK[:, :20])
        with mock.patch.object(cache, "append_attend", None):
            assert torch.equal(decode(model, past), want)


def test_a_pass_that_finds_no_pages_can_be_repeated():
    model = make_model("llama").bfloat16()
    with attach(model, pages=3) as cache:
        want = resume(model, prefill(model, IDS[:1, :16]), IDS[:1, 16:17])
        past, other = prefill(model, IDS[:1, :16]), prefill(model, IDS[:1])
        with pytest.raises(attnd.NoPages):
            resume(model, past, IDS[:1, 16:17])
        del other
        assert torch.equal(resume(model, past, IDS[:1, 16:17]), want)
        assert cache.describe().cache.free_pages == 1


class Counter(TorchDispatchMode):
    ops = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops += 1
        return op(*args, **kwargs or {})


def test_a_layer_takes_fewer_pytorch_ops_than_with_sdpa():
    def ops_a_layer(attaches):
        counts = []
        for layers in 1, 2:
            model = make_model("llama", "sdpa", num_hidden_layers=layers).bfloat16()
            if attaches:
                attach(model, pages=8)
            past, token = prefill(model, IDS[:1]), IDS[:1, :1]
            with Counter() as counter:
                resume(model, past, token)
            counts.append(counter.ops)
        return counts[1] - counts[0]

    assert ops_a_layer(attaches=True) < ops_a_layer(attaches=False)
