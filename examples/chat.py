#!/usr/bin/env python3
"""Chat with a pretrained model whose attention is attnd's. Each line of input is a turn."""

import argparse
import os
import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, TextStreamer

import attnd
import attnd.transformers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
parser.add_argument("--connect", metavar="ADDRESS", help="a daemon started with --model and this model's config.json")
parser.add_argument("--max-new-tokens", type=int, default=200)
arguments = parser.parse_args()

on_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)
model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype="auto" if on_hopper else torch.float32)
model.to("cuda" if on_hopper else "cpu")
daemon = attnd.connect(arguments.connect, name=f"chat-{os.getpid()}", lease=3600) if arguments.connect else None

with attnd.transformers.attach(model, daemon):
    messages = []
    past = DynamicCache()  # attnd keeps the earlier turns
    cached: list[int] = []
    print("Type a message, or Ctrl-D to leave.", file=sys.stderr)
    for line in sys.stdin:
        messages.append({"role": "user", "content": line.strip()})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        ids = prompt.input_ids[0].tolist()
        # The last answer may not come back as the tokens that were generated.
        while cached != ids[:-1][: len(cached)]:
            cached.pop()
        past.crop(len(cached) - past.get_seq_length())
        output = model.generate(
            **prompt.to(model.device),
            past_key_values=past,
            max_new_tokens=arguments.max_new_tokens,
            streamer=TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
        )[0].tolist()
        cached = output[:-1]
        messages.append(
            {"role": "assistant", "content": tokenizer.decode(output[len(ids) :], skip_special_tokens=True)}
        )
