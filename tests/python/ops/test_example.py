"""The example, and the code on the page for engine authors."""

import subprocess
import sys

import torch
from support import ROOT, python_blocks
from torch.nn.functional import scaled_dot_product_attention


class Unpaged:
    def run(self, q, k, v, _):
        q, k, v = (each.transpose(0, 1)[None] for each in (q, k, v))
        return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)[0].transpose(0, 1)


def test_the_example_gives_the_greedy_tokens_of_a_model_with_no_cache(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    from own_pool import LAYERS, generate, ints, make_model

    model, prompts = make_model(), [[1, 2, 3], list(range(90)), [7]]
    for prompt, sample in zip(prompts, generate(model, prompts, count=50), strict=True):
        tokens = prompt + sample[:-1]
        logits = model(ints(tokens), ints(list(range(len(tokens)))), Unpaged(), [(None, None)] * LAYERS)[-50:].float()
        chosen = logits[torch.arange(50), sample]
        assert (chosen > logits.amax(1) - 0.1 * logits.std(1)).all()  # a near tie may break either way
        assert len(set(sample)) > 10


def test_the_page_prints_what_it_says():
    code, printed = python_blocks("docs/ops.md")
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == printed
