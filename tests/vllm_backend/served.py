"""A small model in vLLM, and its references: the same in transformers and, on a GPU, in vLLM on FlashAttention."""

import copy

import torch
import transformers
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

VOCABULARY, PAGE = 128, 16
TOLERANCE = 0.03  # of a log-probability: f16 against float32


def seeded(family, **changes):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 256, "intermediate_size": 128, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "max_position_embeddings": 1024}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, initializer_range=0.1, **sizes | tokens | changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for weight in model.parameters():  # but not the rotary frequencies, which vLLM computes for itself
        weight.data = weight.data.half().float()
    return model


def prompts(common, *own):
    random = torch.Generator().manual_seed(common)
    first, *rests = (torch.randint(3, VOCABULARY, [size], generator=random).tolist() for size in (common, *own))
    return [first + rest for rest in rests]


def start(folder, backend, settings):
    settings = copy.deepcopy(settings)
    if settings.get("speculative_config", {}).get("method") == "draft_model":
        settings["speculative_config"] |= {"model": str(folder), "attention_backend": backend}
    if backend == "FLASH_ATTN":  # a process has one set of metrics, and vLLM would take version 4 for FP8
        settings |= {"disable_log_stats": True, "attention_config": {"flash_attn_version": 3}}
    return LLM(
        str(folder), attention_backend=backend, skip_tokenizer_init=True, **{"disable_log_stats": False} | settings
    )


def differences(sample, other):
    """Up to the first token in which the two samples differ."""
    for own, others, token, other_token in zip(
        sample.logprobs, other.logprobs, sample.token_ids, other.token_ids, strict=True
    ):
        yield from (own[each].logprob - others[each].logprob for each in own.keys() & others.keys())
        if token != other_token:
            return


class Served:
    def __init__(self, model, folder, on_gpu, beside_flash_attention=True, **settings):
        self.reference = model
        model.save_pretrained(folder)
        defaults = {"dtype": "float16", "max_num_seqs": 8, "max_num_batched_tokens": 128, "max_model_len": 512}
        defaults |= {"block_size": PAGE, "kv_cache_memory_bytes": 4 << 20, "enforce_eager": not on_gpu}
        defaults |= {"gpu_memory_utilization": 0.05}
        backends = ["CUSTOM", "FLASH_ATTN"] if on_gpu and beside_flash_attention else ["CUSTOM"]
        self.llms = [start(folder, backend, defaults | settings) for backend in backends]

    def error(self, prompts, **sampling):
        """The worst over each step's likeliest tokens. transformers scores what vLLM drew, so no tie parts them."""
        sampling = SamplingParams(
            **{"max_tokens": 4, "seed": 0} | sampling, logprobs=5, ignore_eos=True, detokenize=False
        )
        inputs, errors = [{"prompt_token_ids": each} for each in prompts], []
        results = [llm.generate(inputs, sampling, use_tqdm=False) for llm in self.llms]
        for prompt, *of_prompt in zip(prompts, *results, strict=True):
            for sample, *others in zip(*(each.outputs for each in of_prompt), strict=True):
                with torch.no_grad():
                    logits = self.reference(torch.tensor([[*prompt, *sample.token_ids[:-1]]])).logits
                for want, got in zip(logits[0, len(prompt) - 1 :].log_softmax(1), sample.logprobs, strict=True):
                    errors += [each.logprob - float(want[token]) for token, each in got.items()]
                errors += [each for other in others for each in differences(sample, other)]
        return float(torch.tensor(errors).abs().max())

    def count(self, metric):
        return sum(each.value for each in self.llms[0].get_metrics() if each.name == f"vllm:{metric}")

    def close(self):
        while self.llms:
            self.llms.pop().llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()
