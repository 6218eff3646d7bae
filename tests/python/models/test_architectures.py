"""A sample of tools/models/sweep_models.py: one architecture for each way of building attention."""

import pytest
from sweep_models import judge
from tiny_models import architectures

SAME = "bart bert cohere2 gemma3 gpt2 gpt_bigcode gpt_neox granitemoe_swa mllama olmo3 opt phi3 smollm3"
SAME += " granitemoehybrid lfm2_moe nemotron_h qwen3_5_moe_text qwen3_next"
SAME += " deepseek_v2 gemma3n_text gemma4_text longcat_flash minicpm3 zamba2"
SAME_ON_TEXT = "idefics3 mistral3 qwen2_audio qwen2_vl qwen3_vl"
REFUSED = {
    "bloom": "attention code of its own",
    "deepseek_v32": "only full, sliding and chunked attention",
    "minimax": "MiniMaxCache",
    "rwkv": "recurrent",
}
CLASSES = architectures(multimodal=True) | architectures()


@pytest.mark.parametrize("model_type", [*SAME.split(), *SAME_ON_TEXT.split()])
def test_it_gives_the_same_logits(model_type):
    verdict = judge(model_type, CLASSES[model_type])
    assert verdict.kind == "same", verdict.detail


@pytest.mark.parametrize("model_type", REFUSED)
def test_it_is_refused_with_the_cause(model_type):
    verdict = judge(model_type, CLASSES[model_type])
    assert verdict.kind == "refused" and REFUSED[model_type] in verdict.detail
