"""Models whose layers are not all plain and alike. Their log-probabilities on attnd are those of transformers."""

import pytest
import torch
from conftest import ON_GPU
from served import TOLERANCE, VOCABULARY, prompts, seeded

from attnd.ops import Attention

WINDOWED, FULL = "sliding_attention", "full_attention"


def widths(served):
    """Of each layer's K and V together, in vLLM's pool."""
    [each] = served.llms[0].apply_model(
        lambda model: [layer.self_attn.attn.kv_cache.shape[3] for layer in model.model.layers]
    )
    return each


def gemma_that_reuses_k_and_v(family, **settings):
    model = seeded(
        family,
        num_hidden_layers=4,
        layer_types=[WINDOWED, FULL] * 2,
        num_kv_shared_layers=2,
        sliding_window=24,
        vocab_size_per_layer_input=VOCABULARY,
        hidden_size_per_layer_input=16,
        **settings,
    )
    for layer in model.model.layers:  # these families do not scale their scores
        layer.self_attn.q_norm.weight.data /= 8
    return model


@pytest.mark.parametrize("fast_prefill", [False, True])
def test_heads_of_512_beside_windows_and_layers_that_reuse_k_and_v(serve, fast_prefill):
    model = gemma_that_reuses_k_and_v("gemma4_text")
    settings = {"kv_sharing_fast_prefill": fast_prefill, "additional_config": {"attnd_pack": True}}
    served = serve(model, dtype="bfloat16", beside_flash_attention=False, **settings)
    assert widths(served) == [128, 1024, 128, 1024]  # none is packed
    assert served.error(prompts(50, 2, 90)) < 8 * TOLERANCE  # bf16 has three bits fewer than f16


def test_gemma_3n_whose_last_layers_reuse_k_and_v(serve):
    model = gemma_that_reuses_k_and_v("gemma3n_text", activation_sparsity_pattern=[0.0] * 4)
    assert serve(model, dtype="bfloat16").error(prompts(50, 2)) < 8 * TOLERANCE


def test_values_narrower_than_keys(serve):
    # vLLM reads the config under the checkpoint's names, and transformers under its own.
    as_vllm_reads_it = {
        "hybrid_layer_pattern": [0, 1],
        "sliding_window_size": 24,
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 2,
        "swa_head_dim": 192,
        "swa_v_head_dim": 128,
        "add_swa_attention_sink_bias": True,
        "layernorm_epsilon": 1e-5,
        "partial_rotary_factor": 0.334,
    }
    rope = {"rope_type": "default", "rope_theta": 1e6, "partial_rotary_factor": 0.334}
    model = seeded(
        "mimo_v2_flash",
        head_dim=192,
        v_head_dim=128,
        num_key_value_heads=1,
        sliding_window=24,
        layer_types=[FULL, WINDOWED],
        mlp_layer_types=["dense"] * 2,
        rope_parameters={FULL: rope, WINDOWED: rope},
        **as_vllm_reads_it,
    )
    served = serve(model, beside_flash_attention=False)
    assert widths(served) == [320, 320]
    assert served.error(prompts(40, 2)) < TOLERANCE

    @torch.inference_mode()
    def write_as_a_speculator_does(model):
        layer = model.model.layers[0].self_attn.attn
        token = torch.arange(320).to(layer.kv_cache).view(1, 1, 320)
        slot = torch.tensor([layer.kv_cache.shape[2] + 3], device=token.device)
        layer.impl.do_kv_cache_update(layer, *token.split([192, 128], 2), layer.kv_cache, slot)
        return layer.kv_cache[1, 0, 3].tolist()

    assert served.llms[0].apply_model(write_as_a_speculator_does) == [list(range(320))]


def test_chunked_attention(serve):
    """One prompt spans chunks and steps, and the other's answer crosses into a new chunk."""
    dense = {"moe_layers": [], "interleave_moe_layer_step": 0, "intermediate_size_mlp": 128}
    model = seeded("llama4_text", attention_chunk_size=32, no_rope_layers=[1, 0], **dense)
    assert serve(model).error(prompts(20, 10, 130), max_tokens=5) < TOLERANCE


@pytest.mark.skipif(ON_GPU and not hasattr(torch.ops._C_cache_ops, "concat_and_cache_mla"), reason="needs vLLM's ops")
@pytest.mark.parametrize("drafts", [0, 2])
def test_latent_attention(serve, drafts, monkeypatch):
    """Samples of a cached prefix decode, or verify their drafts, in the same steps as others' prefill."""
    sizes = {"num_key_value_heads": 4, "q_lora_rank": 64, "qk_nope_head_dim": 64, "v_head_dim": 64}
    model = seeded("deepseek_v2", first_k_dense_replace=2, **sizes)
    speculator = {"speculative_config": {"method": "draft_model", "num_speculative_tokens": drafts}} if drafts else {}
    served = serve(model, beside_flash_attention=False, **speculator)
    row_tokens, plan = set(), Attention.plan

    def note(attention, table, lengths, starts):
        row_tokens.update(starts.diff().tolist())
        plan(attention, table, lengths, starts)

    if not ON_GPU:  # a graph is replayed without Python
        monkeypatch.setattr(Attention, "plan", note)
    assert served.error(prompts(290, 1, 9, 150), temperature=0, max_tokens=6) < TOLERANCE
    assert served.count("prefix_cache_hits") >= 2 * 288
    assert ON_GPU or 1 + drafts in row_tokens
    if drafts:  # of the model itself
        drafted = served.count("spec_decode_num_draft_tokens")
        assert served.count("spec_decode_num_accepted_tokens") >= 0.75 * drafted > 0
