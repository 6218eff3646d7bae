#!/usr/bin/env python3
"""Times vLLM on FlashAttention-3 and on attnd, with a model of Qwen3-8B's shape and random weights. It needs a GPU."""

import argparse
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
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


class Setup(NamedTuple):
    backend: str
    packs: bool = False
    invariant: bool = False


class Results(NamedTuple):
    log_probabilities: list[list[float]]
    times: dict[Job, Times]


# Each mode's peer, and attnd.
MODES = {
    "default": (Setup("FLASH_ATTN"), Setup("CUSTOM")),
    "packed": (Setup("FLASH_ATTN"), Setup("CUSTOM", packs=True)),
    "invariant": (Setup("FLASH_ATTN", invariant=True), Setup("CUSTOM", invariant=True)),
}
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


def measure(setup: Setup, folder: str) -> Results:
    """Batch invariance slows the whole model, so it has only the last job."""
    random.seed(0)
    settings = {"dtype": "bfloat16", "max_num_seqs": 128, "max_num_batched_tokens": 8192}
    settings |= {"additional_config": {"attnd_pack": setup.packs}}
    llm = LLM(folder, load_format="dummy", skip_tokenizer_init=True, attention_backend=setup.backend, **settings)
    llm.apply_model(randomise)
    time_job(llm, Job(2, 4, 512, 8))  # to warm up
    scores = log_probabilities(llm, Job(8, 4, 2048, 8))
    return Results(scores, {job: time_job(llm, job) for job in (JOBS[-1:] if setup.invariant else JOBS)})


@cache
def results_of(setup: Setup) -> Results:
    """From a process of its own."""
    os.environ["VLLM_BATCH_INVARIANT"] = str(int(setup.invariant))
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        CONFIG.save_pretrained(folder)
        return pool.submit(measure, setup, folder).result()


def report(mode: str, peer: Results, own: Results) -> None:
    want, got = torch.tensor(peer.log_probabilities), torch.tensor(own.log_probabilities)
    error, spread = (got - want).std(), want.std(0).mean()
    if not error < spread / 5:
        raise SystemExit(f"{mode}: log-probabilities differ by {error:.3f}, and by only {spread:.3f} between prompts")
    for job, (rate, step_ms) in own.times.items():
        peers = peer.times[job]
        rates = f"{peers.tokens_a_second:,.1f} | {rate:,.1f} | {rate / peers.tokens_a_second:.3f}"
        print("| {} | {} x {}, {:,}, {:,} |".format(mode, *job), rates, f"| {peers.step_ms:.2f} | {step_ms:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MODES, default=MODES, help="the modes to run")
    results = {mode: [results_of(setup) for setup in MODES[mode]] for mode in parser.parse_args().only}
    print("| Mode | Prompts x samples, in, out | FA3: tokens/s | attnd | Ratio | FA3: ms a step | attnd |")
    print("|---|---" + "|---:" * 5 + "|")
    for mode, pair in results.items():
        report(mode, *pair)


if __name__ == "__main__":
    main()
