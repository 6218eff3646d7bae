#!/usr/bin/env python3
"""Times vLLM on one attention backend, with a model of Qwen3-8B's shape and dummy weights. It needs a GPU."""

import argparse
import random
import statistics
import tempfile
import time

from transformers import Qwen3Config
from vllm import LLM, SamplingParams
from vllm.sampling_params import RequestOutputKind

# Prompts, samples of each, tokens in, and tokens out.
JOBS = (1, 1, 1024, 256), (1, 1, 32768, 256), (64, 1, 2048, 256), (8, 16, 1024, 1024), (8, 16, 8192, 512)


def run(llm: LLM, prompts: int, samples: int, tokens_in: int, tokens_out: int) -> tuple[float, float]:
    """Returns the tokens made in a second, prefill included, and the median step's milliseconds."""
    engine, steps, made = llm.llm_engine, [], 0
    sampling = SamplingParams(
        n=samples, max_tokens=tokens_out, ignore_eos=True, detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY
    )
    start = time.perf_counter()
    for _ in range(prompts):
        prompt = random.choices(range(100_000), k=tokens_in)
        engine.add_request(str(random.getrandbits(64)), {"prompt_token_ids": prompt}, sampling)
    while engine.has_unfinished_requests():
        before = time.perf_counter()
        finished = engine.step()
        steps.append(time.perf_counter() - before)
        made += sum(len(sample.token_ids) for request in finished for sample in request.outputs)
    if made != prompts * samples * tokens_out:
        raise SystemExit(f"vLLM made {made} tokens of {prompts * samples * tokens_out}")
    return made / (time.perf_counter() - start), 1e3 * statistics.median(steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=["CUSTOM", "FLASH_ATTN"])
    backend = parser.parse_args().backend
    random.seed(0)
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}
    with tempfile.TemporaryDirectory() as folder:
        config = Qwen3Config(architectures=["Qwen3ForCausalLM"], max_position_embeddings=40960, **sizes)
        config.save_pretrained(folder)
        settings = {"dtype": "bfloat16", "max_num_seqs": 128, "max_num_batched_tokens": 8192}
        llm = LLM(folder, load_format="dummy", skip_tokenizer_init=True, attention_backend=backend, **settings)
    run(llm, 2, 4, 512, 8)
    print("| Prompts x samples, in, out | Tokens a second | ms a step |\n|---|---:|---:|")
    for job in JOBS:
        print("| {} x {}, {:,}, {:,} | {:,.0f} | {:.2f} |".format(*job, *run(llm, *job)), flush=True)


if __name__ == "__main__":
    main()
