#!/usr/bin/env python3
"""Counts how pretrained models' keys and values pack, as their caches hold them after reading this project's manual."""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from attnd._packed import headers_of
from attnd.ops import Attention

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "EleutherAI/pythia-160m"]
TEXT = Path(__file__).parents[2] / "docs/api.md"
PAGE = 16


def cache_of(name: str, tokens: int) -> Tensor:
    """[K or V, layer, token, head, dim], after rotary embedding."""
    ids = AutoTokenizer.from_pretrained(name)(TEXT.read_text(), return_tensors="pt").input_ids[:, :tokens]
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    with torch.no_grad():
        layers = model.base_model(ids, use_cache=True).past_key_values.layers
    return (
        torch.stack(
            [torch.cat([each.keys, each.values]) for each in layers if getattr(each, "keys", None) is not None], 1
        )
        .transpose(2, 3)
        .contiguous()
    )


def wide_shares(k: Tensor, v: Tensor) -> list[float]:
    """Of the keys and of the values, in percent. It checks that every bit comes back."""
    tokens, heads, dim = k.shape
    pages = torch.arange(tokens // PAGE + 1, dtype=torch.int32)
    attention = Attention(q_heads=heads, kv_heads=heads, head_dim=dim, page_size=PAGE, device="cpu")
    cache = torch.zeros(tokens // PAGE, attention.packed_page_bytes, dtype=torch.uint8)
    attention.plan(pages[:-1, None], torch.full_like(pages[1:], PAGE), pages * PAGE)
    attention.run(k, k, v, cache)
    if not torch.equal(
        torch.stack(attention.unpack(cache)).flatten(1, 2).view(torch.int16), torch.stack([k, v]).view(torch.int16)
    ):
        raise SystemExit("a bit is lost")
    return [100 * float(side.float().mean()) for side in headers_of(cache, PAGE, heads, dim)[..., 1].unbind(2)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--save", type=Path, help="a file for a sample of each model's vectors, for in_model.py")
    arguments, samples = parser.parse_args(), {}
    print("| Model | Head dim | Wide keys, % | In the worst layer | Wide values, % | In the worst layer |")
    print("|---" + "|---:" * 5 + "|")
    for name in arguments.models:
        cache = cache_of(name, 1024)
        samples[name] = cache.flatten(1, 3)[:, torch.randperm(cache[0, ..., 0].numel())[:8192]]
        shares = torch.tensor([wide_shares(k, v) for k, v in cache.unbind(1)])
        print(
            f"| {name} | {cache.shape[-1]} |",
            *(f"{each.mean():.3f} | {each.max():.3f} |" for each in shares.T),
            flush=True,
        )
    if arguments.save:
        torch.save(samples, arguments.save)


if __name__ == "__main__":
    main()
