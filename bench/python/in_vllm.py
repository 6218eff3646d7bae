#!/usr/bin/env python3
"""Times vLLM on FlashAttention-3 and on attnd, with a model of Qwen3-8B's shape and random weights. It needs a GPU."""

import argparse
import multiprocessing
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch
from transformers import Qwen3Config
from vllm import LLM, SamplingParams
from vllm.sampling_params import RequestOutputKind

CONFIG = Qwen3Config(
    architectures=["Qwen3ForCausalLM"],
    hidden_size=4096,
    intermediate_size=12288,
    num_hidden_layers=36,
    num_key_value_heads=8,
    max_position_embeddings=40960,
)


class Job(NamedTuple):
    prompts: int
    samples: int  # of each
    tokens_in: int
    tokens_out: int


class Times(NamedTuple):
    tokens_a_second: float  # prefill included
    step_ms: float  # the median


JOBS = [Job(1, 1, 1024, 256), Job(1, 1, 32768, 256), Job(64, 1, 2048, 256)]
JOBS += [Job(8, 16, 1024, 1024), Job(8, 16, 8192, 512)]


def prompts_of(job: Job) -> list[dict[str, list[int]]]:
    return [{"prompt_token_ids": random.choices(range(CONFIG.vocab_size), k=job.tokens_in)} for _ in range(job.prompts)]


def time_job(llm: LLM, job: Job) -> Times:
    engine, steps, made, prompts = llm.llm_engine, [], 0, prompts_of(job)
    sampling = SamplingParams(n=job.samples, max_tokens=job.tokens_out, ignore_eos=True, detokenize=False)
    sampling.output_kind = RequestOutputKind.FINAL_ONLY
    start = time.perf_counter()
    for prompt in prompts:
        engine.add_request(str(random.getrandbits(64)), prompt, sampling)
    while engine.has_unfinished_requests():
        before = time.perf_counter()
        finished = engine.step()
        steps.append(time.perf_counter() - before)
        made += sum(len(sample.token_ids) for request in finished for sample in request.outputs)
    if made != job.prompts * job.samples * job.tokens_out:
        raise SystemExit(f"vLLM made {made} tokens for {job}")
    return Times(made / (time.perf_counter() - start), 1e3 * statistics.median(steps))


def log_probabilities(llm: LLM, job: Job) -> list[list[float]]:
    """Of one token, which every sample is made to repeat. After the first, only attention tells the prompts apart."""
    sampling = SamplingParams(n=job.samples, max_tokens=job.tokens_out, allowed_token_ids=[7], logprobs=0)
    results = llm.generate(prompts_of(job), sampling, use_tqdm=False)
    return [[step[7].logprob for step in sample.logprobs[1:]] for result in results for sample in result.outputs]


def randomise(model: torch.nn.Module) -> None:
    """vLLM's dummy weights are so small that attention would make no difference."""
    torch.manual_seed(0)
    for _, weight in sorted(model.named_parameters()):
        weight.data.normal_(*((1, 0.1) if weight.ndim == 1 else (0, 0.02)))


def measure(backend: str, folder: str, packs: bool) -> tuple[list[list[float]], list[Times]]:
    random.seed(0)
    settings = {"dtype": "bfloat16", "max_num_seqs": 128, "max_num_batched_tokens": 8192}
    settings |= {"additional_config": {"attnd_pack": packs}}
    llm = LLM(folder, load_format="dummy", skip_tokenizer_init=True, attention_backend=backend, **settings)
    llm.apply_model(randomise)
    time_job(llm, Job(2, 4, 512, 8))  # to warm up
    return log_probabilities(llm, Job(8, 4, 2048, 8)), [time_job(llm, job) for job in JOBS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="VLLM_BATCH_INVARIANT=1 applies to both backends.")
    parser.add_argument("--pack", action="store_true", help="give attnd a packed cache")
    packs = parser.parse_args().pack
    results = []
    with tempfile.TemporaryDirectory() as folder:
        CONFIG.save_pretrained(folder)
        for backend in "FLASH_ATTN", "CUSTOM":
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                results.append(process.submit(measure, backend, folder, packs).result())

    (want, peers), (got, ours) = results
    error, spread = (torch.tensor(got) - torch.tensor(want)).std(), torch.tensor(want).std(0).mean()
    print(f"Log-probabilities differ by {error:.3f} between the backends, and by {spread:.3f} between prompts.")
    print("| Prompts x samples, in, out | FA3: tokens/s | attnd | Ratio | FA3: ms a step | attnd |")
    print("|---" + "|---:" * 5 + "|")
    for job, peer, own in zip(JOBS, peers, ours, strict=True):
        rates = f"{peer.tokens_a_second:,.1f} | {own.tokens_a_second:,.1f} | {own[0] / peer[0]:.3f}"
        print("| {} x {}, {:,}, {:,} |".format(*job), rates, f"| {peer.step_ms:.2f} | {own.step_ms:.2f} |")
    if not error < spread / 5:
        raise SystemExit("the two backends do not agree")


if __name__ == "__main__":
    main()
