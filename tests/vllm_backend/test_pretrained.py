import pytest
import torch
import transformers
from conftest import ON_GPU
from support import PRETRAINED
from vllm import LLM, SamplingParams


@pytest.mark.pretrained
def test_greedy_text_is_that_of_transformers():
    prompt, tokens = "The three primary colours are", 12
    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
    reference = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)
    want = reference.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=tokens, do_sample=False)

    settings = (
        {"gpu_memory_utilization": 0.05} if ON_GPU else {"enforce_eager": True, "kv_cache_memory_bytes": 16 << 20}
    )
    llm = LLM(PRETRAINED, attention_backend="CUSTOM", dtype="float16", max_model_len=128, max_num_seqs=2, **settings)
    [result] = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=tokens), use_tqdm=False)
    assert result.outputs[0].text == tokenizer.decode(want[0, -tokens:], skip_special_tokens=True)
