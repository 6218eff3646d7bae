#!/usr/bin/env python3
"""Records what goes into and comes out of one attention layer of a real model, as the demo's fixture."""

import argparse
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYER = 15
PROMPT = (
    "I look after a small bakery that opens at seven, and our sourdough has come out flat for two weeks running. "
    "We feed the starter at noon with equal weights of rye flour and water, mix the dough at six in the evening, "
    "fold it four times, shape it at ten, and leave the loaves in the cold room until four the next morning. "
    "Nothing in the recipe has changed, but three things around it have. The mill sent flour from the new harvest, "
    "the weather turned warm, so that the kitchen is now 27 degrees at night instead of 21, and we replaced the seal "
    "on the oven door. The crumb is tight near the base with a few large holes under the crust, the taste is sharper "
    "than before, and the dough feels slack and sticky when we turn it out of the baskets. Which of the three changes "
    "is the most likely cause? Suggest one experiment for each night of the coming week, changing a single thing at "
    "a time, and tell me what I should measure and write down each morning."
)


def record() -> dict[str, torch.Tensor]:
    """Runs the prompt in bfloat16, the model's own format. Every tensor is [tokens, heads, head_dim]."""
    recorded: dict[str, torch.Tensor] = {}

    def attend(
        module: torch.nn.Module, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, None]:
        out, _ = sdpa_attention_forward(module, q, k, v, *args, **kwargs)
        if module.layer_idx == LAYER:
            recorded.update(q=q[0].transpose(0, 1), k=k[0].transpose(0, 1), v=v[0].transpose(0, 1), out=out[0])
        return out, None

    AttentionInterface.register("recording", attend)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16, attn_implementation="recording")
    inputs: Any = AutoTokenizer.from_pretrained(MODEL).apply_chat_template(
        [{"role": "user", "content": PROMPT}], add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    with torch.inference_mode():
        model(**inputs)
    return {name: tensor.contiguous() for name, tensor in recorded.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, nargs="?", default=Path(__file__).with_name("smollm2.safetensors"))
    output = parser.parse_args().output
    tensors = record()
    save_file(tensors, output, metadata={"source": f"{MODEL}, layer {LAYER}"})
    print(f"{output}: {len(tensors['q'])} tokens, {output.stat().st_size} bytes")


if __name__ == "__main__":
    main()
