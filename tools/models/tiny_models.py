"""Builds a tiny model, with seeded random weights, of any architecture in transformers."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto import modeling_auto

VOCABULARY = 256
TEXT_TOKENS = range(10, 200)  # no special token is among them
_MOST_PARAMETERS = 130_000_000

# Each size, and its names. A token takes every expert: were it to choose, rounding could tip a near tie.
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input text_vocab_size encoder_hash_byte_group_vocab",
    128: "max_position_embeddings n_positions max_seq_len",
    64: """hidden_size n_embd d_model embed_dim emb_dim embedding_size word_embed_proj_dim out_hidden_size
        intermediate_size ffn_dim n_inner d_ff dff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dim_ff lru_width
        intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size mamba_d_ssm projection_dim""",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size
        moe_shared_expert_intermediate_size share_expert_dim q_lora_rank o_lora_rank""",
    16: """head_dim v_head_dim swa_head_dim kv_channels attention_head_dim d_head dim_head kv_lora_rank mamba_d_state
        hidden_size_per_layer_input ssm_state_size linear_key_head_dim linear_value_head_dim mamba_chunk_size""",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads",
    6: "sliding_window sliding_window_size attention_chunk_size attention_window_size window_size",
    4: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth
        num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads
        swa_num_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts
        num_experts_per_tok moe_topk moe_k top_k_experts""",
    2: "num_key_value_heads num_kv_heads swa_num_key_value_heads zero_expert_num",
    1: "n_group topk_group first_k_dense_replace n_shared_experts",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}
_LAYERS = _SIZE_OF["num_hidden_layers"]
_SET_IF_NONE = {"head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts", "n_shared_experts"}

# What a family needs beyond that.
_SETTINGS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1], "mamba_d_head": 16},
    "chameleon": {"vocabulary_map": {"<image>": 255}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64, "moe_num_experts": 2, "moe_top_k": 2},
    },
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2, "mamba_d_head": 16},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 201},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 201},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "reformer": {"axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def architectures(multimodal: bool = False) -> dict[str, str]:
    """The model's class for each model type."""
    names = (
        modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
        if multimodal
        else modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    )
    return dict(names)


def _shrunk(config: PreTrainedConfig) -> dict[str, Any]:
    """The arguments for a tiny config of the same class."""
    values = vars(config)
    fields = {field.name: field.default for field in dataclasses.fields(config)}
    layers = values.get(config.attribute_map.get("num_hidden_layers", "num_hidden_layers"))
    small: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, PreTrainedConfig):
            small[name] = _shrunk(value) | ({"model_type": value.model_type} if value.model_type else {})
        elif name not in fields:
            continue
        elif name in _SIZE_OF and (type(value) is int or (value is None and name in _SET_IF_NONE)):
            small[name] = _SIZE_OF[name]
        elif name.endswith(("_token_id", "_token_index")) and isinstance(value, int):
            small[name] = 0 if name.startswith("pad") else VOCABULARY - 1 - len(small) % 50
        elif isinstance(value, list) and len(value) == layers:  # one layer of each kind at least
            kinds = [each for index, each in enumerate(value) if each not in value[:index]]
            small[name] = (kinds * _LAYERS)[:_LAYERS]
        elif name in ("is_decoder", "use_cache"):
            small[name] = True
    if "kv_lora_rank" in small:
        small |= {name: size for name, size in {"num_key_value_heads": 4, "head_dim": 8}.items() if name in small}
    return small | _SETTINGS.get(config.model_type, {})


def _fit_rotary_sections(model: torch.nn.Module) -> None:
    """A multimodal model shares its rotary frequencies out among the axes of an image, in sizes of its own."""
    module: Any
    for module in model.modules():
        if getattr(module, "mrope_section", None) and hasattr(module, "inv_freq"):
            axes, frequencies = len(module.mrope_section), module.inv_freq.numel()
            share = frequencies // axes
            module.mrope_section = [share] * (axes - 1) + [frequencies - share * (axes - 1)]


def tiny_model(model_type: str, class_name: str) -> Any:
    config_class: Any = CONFIG_MAPPING[model_type]
    model_class = getattr(transformers, class_name)
    config = config_class(**_shrunk(config_class()))
    if type(text := getattr(config, "text_config", None)) is model_class.config_class:  # of a multimodal family
        config = text
    with torch.device("meta"):
        parameters = model_class._from_config(config, attn_implementation="eager").num_parameters()
    if parameters > _MOST_PARAMETERS:
        raise ValueError(f"it still has {parameters:,} parameters")
    torch.manual_seed(0)
    model = model_class._from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    # With the library's small weights, attention would be almost uniform and would hardly move the logits.
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            parameter.data.normal_(0, 0.12)
        elif "sink" in name:
            parameter.data.normal_(1, 1)
    _fit_rotary_sections(model)
    return model
