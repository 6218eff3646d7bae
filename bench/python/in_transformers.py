#!/usr/bin/env python3
"""Times transformers' generate() on SDPA and on attnd, with layers of Llama 3 8B's shape and seeded random weights."""

import argparse
import copy
import statistics
import time
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, CompileConfig, LlamaConfig

from attnd.transformers import attach

VOCABULARY = 32000
TOLERANCE = 0.05  # both are in bf16 throughout
SHAPES: dict[str, dict[str, Any]] = {
    "cuda": {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8},
    "cpu": {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2},
}


class Job(NamedTuple):
    prompts: int
    tokens_in: int
    samples: int = 1  # of each prompt
    padded: bool = False  # the prompts have from 1 to `tokens_in` tokens
    compiled: bool = False

    @property
    def layers(self) -> int:
        """Compiling takes seconds for each."""
        return 4 if self.compiled else 16

    @property
    def tokens_out(self) -> int:
        return 64 if self.compiled else 32

    def __str__(self) -> str:
        prompts = f"{self.prompts} x {'1 to ' * self.padded}{self.tokens_in:,}"
        return f"{prompts} | {self.samples} | {'compiled' if self.compiled else 'eager'}, {self.layers} layers"


JOBS = {
    "one": Job(1, 128),
    "batch": Job(32, 1024),
    "padded": Job(32, 1024, padded=True),
    "samples": Job(1, 8192, samples=16),
    "compiled-one": Job(1, 128, compiled=True),
    "compiled-samples": Job(1, 8192, samples=16, compiled=True),
}


class Times(NamedTuple):
    tokens_a_second: float  # prefill included
    step_ms: float  # the median


def make_model(layers: int, device: str) -> Any:
    shape: dict[str, Any] = {"num_hidden_layers": layers, "vocab_size": VOCABULARY, "max_position_embeddings": 16384}
    shape |= SHAPES[device]
    config = LlamaConfig(**shape, eos_token_id=None, pad_token_id=0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa").eval()


def settings_of(job: Job, device: str) -> dict[str, Any]:
    ids = torch.randint(1, VOCABULARY, (job.prompts, job.tokens_in))
    mask = torch.arange(job.tokens_in) >= torch.randint(job.tokens_in if job.padded else 1, (job.prompts, 1))
    settings = {"input_ids": ids.to(device), "attention_mask": mask.long().to(device), "max_new_tokens": job.tokens_out}
    if job.samples > 1:
        settings |= {"do_sample": True, "num_return_sequences": job.samples}
    if job.compiled:
        config: Any = CompileConfig(fullgraph=True)
        if device == "cpu":
            config.backend, config.mode, config._compile_all_devices = "eager", None, True
        settings |= {"cache_implementation": "static", "compile_config": config}
    return settings


def logits_along(model: Any, settings: dict[str, Any], tokens: torch.Tensor) -> torch.Tensor:
    """Of every step, with the model made to choose `tokens`, which is [steps, rows, 1]."""
    steps, logits = iter(tokens), []

    def force(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        logits.append(scores.clone())
        return torch.full_like(scores, -torch.inf).scatter_(1, next(steps), 0)

    model.generate(**settings, logits_processor=[force])
    return torch.stack(logits)


def time_run(model: Any, settings: dict[str, Any], tokens: int) -> Times:
    """The host is never more than a step ahead of the GPU, since `generate` must see whether to stop."""
    moments = []

    def note(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        moments.append(time.perf_counter())
        return scores

    start = time.perf_counter()
    model.generate(**settings, logits_processor=[note]).cpu()
    elapsed = time.perf_counter() - start
    return Times(tokens / elapsed, 1e3 * statistics.median(after - before for before, after in pairwise(moments)))


def compare(job: Job, device: str, count: int) -> float:
    """Prints a row, and returns the relative error of attnd's logits in the worst step."""
    torch.manual_seed(0)
    torch.compiler.reset()
    theirs, settings = make_model(job.layers, device), settings_of(job, device)
    models = ours, _ = copy.deepcopy(theirs), theirs
    tokens = torch.randint(1, VOCABULARY, (job.tokens_out, job.prompts * job.samples, 1), device=device)
    with attach(ours, cache_size=4 << 30 if device == "cuda" else 64 << 20):
        got, want = (logits_along(model, settings, tokens).flatten(1) for model in models)  # which also warms up
        error = float(((got - want).norm(dim=1) / want.norm(dim=1)).max())
        runs = [[time_run(model, settings, tokens.numel()) for model in models] for _ in range(count)]
    medians = [Times(*map(statistics.median, zip(*each, strict=True))) for each in zip(*runs, strict=True)]
    cells = [f"{each.tokens_a_second:,.0f}" for each in medians] + [f"{each.step_ms:.2f}" for each in medians]
    print(f"| {job} | {' | '.join(cells)} | {error:.3f} |", flush=True)
    return error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=list(SHAPES), default="cuda", help="the CPU runs a tiny size, as a check")
    parser.add_argument("--only", nargs="+", choices=list(JOBS), default=list(JOBS), help="the rows to run")
    parser.add_argument("--runs", type=int, default=9, help="of which each figure is the median")
    arguments = parser.parse_args()
    jobs = [JOBS[name] for name in arguments.only]
    if arguments.device == "cpu":
        jobs = [job._replace(prompts=min(job.prompts, 2), tokens_in=job.tokens_in // 64) for job in jobs]
    print(
        "| Prompts | Samples | Step | attnd, tokens/s | SDPA | attnd, ms a step | SDPA | Error |\n" + "|---" * 8 + "|"
    )
    errors = [compare(job, arguments.device, arguments.runs) for job in jobs]
    if not all(error <= TOLERANCE for error in errors):
        raise SystemExit(f"attnd's logits differ from SDPA's by more than {TOLERANCE}")


if __name__ == "__main__":
    main()
