"""A small model in vLLM, and the same in transformers as its reference."""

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
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").half().float().eval()


def prompts(common, *own):
    random = torch.Generator().manual_seed(common)
    first, *rests = (torch.randint(3, VOCABULARY, [size], generator=random).tolist() for size in (common, *own))
    return [first + rest for rest in rests]


class Served:
    def __init__(self, model, folder, on_gpu, **settings):
        self.reference = model
        model.save_pretrained(folder)
        settings = copy.deepcopy(settings)
        if settings.get("speculative_config", {}).get("method") == "draft_model":
            settings["speculative_config"] |= {"model": str(folder), "attention_backend": "CUSTOM"}
        defaults = {"max_num_seqs": 8, "max_num_batched_tokens": 128, "block_size": PAGE, "max_model_len": 512}
        defaults |= (
            {"gpu_memory_utilization": 0.05} if on_gpu else {"enforce_eager": True, "kv_cache_memory_bytes": 4 << 20}
        )
        self.llm = LLM(
            str(folder),
            attention_backend="CUSTOM",
            dtype="float16",
            skip_tokenizer_init=True,
            disable_log_stats=False,
            **defaults | settings,
        )

    def error(self, prompts, **sampling):
        """The worst over each step's likeliest tokens. The reference scores what vLLM drew, so no tie parts them."""
        sampling = SamplingParams(
            **{"max_tokens": 4, "seed": 0} | sampling, logprobs=5, ignore_eos=True, detokenize=False
        )
        results = self.llm.generate([{"prompt_token_ids": each} for each in prompts], sampling, use_tqdm=False)
        errors = []
        for prompt, result in zip(prompts, results, strict=True):
            for sample in result.outputs:
                with torch.no_grad():
                    logits = self.reference(torch.tensor([[*prompt, *sample.token_ids[:-1]]])).logits
                for want, got in zip(logits[0, len(prompt) - 1 :].log_softmax(1), sample.logprobs, strict=True):
                    errors += [each.logprob - want[token] for token, each in got.items()]
        return float(torch.stack(errors).abs().max())

    def count(self, metric):
        return sum(each.value for each in self.llm.get_metrics() if each.name == f"vllm:{metric}")

    def close(self):
        self.llm.llm_engine.engine_core.shutdown()
        del self.llm
        cleanup_dist_env_and_memory()
