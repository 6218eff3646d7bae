#!/usr/bin/env python3
"""Kills a chat worker in mid-conversation. Its successor adopts the conversation's pages from the daemon."""

import argparse
import logging
import multiprocessing
import os
import sys
from multiprocessing.connection import Connection
from typing import Any

QUESTIONS = [
    "Name the capital of France, and say a little about it.",
    "Which river flows through that city?",
]


def work(arguments: argparse.Namespace, front_end: Connection) -> None:
    """Answers each conversation that it is sent, and keeps nothing of its own between them."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from transformers.utils.logging import disable_progress_bar

    import attnd
    import attnd.transformers

    log = logging.getLogger("attnd.transformers")  # it says how much of each prompt was adopted
    log.addHandler(logging.StreamHandler(sys.stdout))
    log.setLevel(logging.INFO)
    disable_progress_bar()  # it has a semaphore, which a killed worker would leak

    on_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)
    model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype="auto" if on_hopper else torch.float32)
    model.to("cuda" if on_hopper else "cpu")
    daemon = attnd.connect(arguments.connect, name=f"worker-{os.getpid()}", lease=60)
    with attnd.transformers.attach(model, daemon, reuse_prefixes=True):
        while messages := front_end.recv():
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
            output = model.generate(**prompt.to(model.device), max_new_tokens=arguments.max_new_tokens)[0]
            front_end.send(
                (tokenizer.decode(output[prompt.input_ids.shape[1] :], skip_special_tokens=True), len(output))
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--connect", metavar="ADDRESS", required=True, help="a daemon with this model's --model")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
    parser.add_argument("--max-new-tokens", type=int, default=60)
    arguments = parser.parse_args()

    context = multiprocessing.get_context("spawn")
    messages = []
    for turn, question in enumerate(QUESTIONS, 1):
        ours, theirs = context.Pipe()
        worker = context.Process(target=work, args=(arguments, theirs), daemon=True)
        worker.start()
        theirs.close()
        print(f"> {question}", flush=True)
        messages.append({"role": "user", "content": question})
        try:
            ours.send(messages)
            answer, tokens = ours.recv()
        except (EOFError, ConnectionError):
            sys.exit("the worker failed, with the error above")
        messages.append({"role": "assistant", "content": answer})
        print(answer, flush=True)
        if turn < len(QUESTIONS):
            worker.kill()
            print(f"killed the worker after {tokens} tokens", flush=True)
        else:
            ours.send(None)
        worker.join()


if __name__ == "__main__":
    main()
