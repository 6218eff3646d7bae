"""Small seeded models, and calls that work on every version of transformers."""

import inspect
from unittest import mock

import pytest
import torch
import transformers
from support import BACKEND, assert_close

from attnd.transformers import attach, detach

# What models call their cache, as an argument and in their output.
PAST = "cache" if "cache" in inspect.signature(transformers.LlamaModel.forward).parameters else "past_key_values"

SMALL = {
    "vocab_size": 200,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
FAMILIES = {
    "llama": {},
    "qwen2": {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "qwen2_moe": {"num_experts": 2, "num_experts_per_tok": 2, "shared_expert_intermediate_size": 64},
    "qwen3": {},
    "mistral": {"sliding_window": 9},
    "gemma2": {"sliding_window": 9, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 32},
    "gpt_oss": {"sliding_window": 9, "num_local_experts": 2, "num_experts_per_tok": 2},
}
SHARING = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 9,
    "vocab_size_per_layer_input": 200,
    "hidden_size_per_layer_input": 16,
}
# Their layers are not all alike, or not plain. No MLP chooses among experts, since rounding could tip a near tie.
LAYERED = {
    "gemma4_text": SHARING | {"initializer_range": 0.05},
    "gemma3n_text": SHARING | {"activation_sparsity_pattern": [0.0] * 4, "laurel_rank": 8},
    "mimo_v2_flash": {
        "head_dim": 192,
        "v_head_dim": 128,
        "sliding_window": 9,
        "layer_types": ["full_attention", "sliding_attention"],
        "mlp_layer_types": ["dense"] * 2,
    },
    "llama4_text": {
        "attention_chunk_size": 12,
        "no_rope_layers": [1, 0],
        "moe_layers": [],
        "intermediate_size_mlp": 64,
    },
    "deepseek_v3": {"num_key_value_heads": 4, "q_lora_rank": 32, "initializer_range": 0.08},
}


@pytest.fixture(autouse=True)
def no_grad():
    """A test file takes this by importing it."""
    with torch.no_grad():
        yield


def make_model(family, attention="eager", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SMALL | (FAMILIES | LAYERED).get(family, {}) | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            parameter.data.normal_(2, 1)
        if family == "gemma4_text" and name.endswith("q_norm.weight"):  # nothing else scales its scores
            parameter.data.mul_(2 * len(parameter) ** -0.5)
    return model.to(BACKEND)


def prompts(lengths, columns=None):
    """Left-padded."""
    columns = columns or max(lengths)
    mask = torch.arange(columns) >= columns - torch.tensor(lengths)[:, None]
    ids = torch.randint(1, 200, mask.shape, generator=torch.Generator().manual_seed(1))
    return {"input_ids": (ids * mask).to(BACKEND), "attention_mask": mask.long().to(BACKEND)}


def prefill(model, ids, *mask):
    return model(ids, *mask, use_cache=True)[PAST]


def resume(model, past, ids, *mask):
    return model(ids, *mask, **{PAST: past}).logits


def forced_logits(model, input_ids, attention_mask, cuts):
    past, parts = transformers.DynamicCache(config=model.config), []
    for start, end in zip([0, *cuts], cuts, strict=False):
        parts.append(resume(model, past, input_ids[:, start:end], attention_mask[:, :end]))
    return torch.cat(parts, dim=1)[attention_mask.bool()]


def generated_logits(model, tokens=3, **inputs):
    result = model.generate(**inputs, max_new_tokens=tokens, output_logits=True, return_dict_in_generate=True)
    return torch.stack(result.logits)


def generated_and_own_logits(model, batch, tokens, **how):
    """From `generate` on the attached model, and from its own attention along the same sequences. It detaches.

    Near ties may break either way, so the sequences themselves cannot be compared.
    """
    result = model.generate(**batch, max_new_tokens=tokens, output_logits=True, return_dict_in_generate=True, **how)
    ids, logits = result.sequences, torch.stack(result.logits, dim=1)
    assert len(ids[:, -tokens:].unique(dim=0)) == len(ids)
    if "num_beams" in how:
        assert (result.beam_indices.diff() != 0).sum() > 10
        logits = logits[result.beam_indices, torch.arange(tokens)]
    detach(model)
    mask = batch["attention_mask"].repeat_interleave(how.get("num_return_sequences", 1), dim=0)
    mask = torch.nn.functional.pad(mask, (0, tokens), value=1)
    return logits, model(ids, mask, position_ids=mask.cumsum(1) - mask).logits[:, -tokens - 1 : -1]


def assert_same_on_attnd(model, run, **settings):
    """`run()` gives a tensor, or a list of them. It must use attnd once the model is attached."""
    want = run()
    with (
        attach(model, pages=64, **settings) as cache,
        mock.patch.object(cache, "append_attend", wraps=cache.append_attend) as steps,
    ):
        got = run()
    detach(model)
    assert steps.called
    for ours, theirs in zip(got, want, strict=True):
        assert_close(ours, theirs)
