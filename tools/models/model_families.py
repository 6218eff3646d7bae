#!/usr/bin/env python3
"""Writes model_families.inc: what the installed transformers assumes where a config.json leaves a key out."""

from __future__ import annotations

import json
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers
from tiny_models import architectures
from transformers import CONFIG_MAPPING, PreTrainedConfig

COMPUTED = "computed"  # from other keys, in a way that the daemon does not know
SIZES = ("num_hidden_layers", "num_attention_heads", "hidden_size")
# Keys that the daemon reads, and whose defaults are constants.
CONSTANTS = """multi_query v_head_dim swa_num_key_value_heads swa_head_dim num_kv_shared_layers attn_layer_period
    attn_layer_offset block_types n_recurrent_loops loop_num_passes H_cycles kv_lora_rank qk_rope_head_dim index_topk
    sliding_window sliding_window_size attention_window_size attention_chunk_size no_rope_layer_interval""".split()  # noqa: SIM905
ATTENTION = {"full_attention", "sliding_attention", "chunked_attention", "hybrid", "hybrid_sliding"}

# Which layers attend when there is no layer_types, for the families whose rule the daemon knows.
LAYER_RULES: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": []},
    "jamba": {},
    "nemotron_h": {"hybrid_override_pattern": COMPUTED},
    "recurrent_gemma": {},
    **{name: {"full_attention_interval": 4} for name in ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")},
    **{name: {"block_types": ["attention"]} for name in ("falcon_h1", "lfm2")},
    **{name: {"block_types": ["recurrent"]} for name in ("falcon_mamba", "mamba", "mamba2", "rwkv", "xlstm")},
}
# What only the model's code says.
FROM_MODELING: dict[str, dict[str, Any]] = {
    "diffusion_gemma_text": {"attention_k_eq_v": True},
    "longcat_flash": {"has_pairs_of_layers": True},
    "mimo_v2_flash": {"doubles_kv_if_sliding": True},
}
# Without layer_types, these families' layers slide, but for the last of each so many.
WINDOW_PATTERNS = {"cohere2": 4, "gemma2": 2, "gemma3_text": 6, "gemma3n_text": 5, "gpt_oss": 2, "vaultgemma": 2}
WITHOUT_KV_CACHE = {"colpali", "reformer", "xlnet"}

Make = Callable[..., Any]


def _get(config: Any, key: str) -> Any:
    """For a setting that varies by layer, the value that the file gives at its top."""
    key = config.attribute_map.get(key, key)
    return vars(config)[key] if key in vars(config) else getattr(config, key, None)


def _default_of(make: Make, key: str, doubled: tuple[str, ...], usual: Callable[[Any], int]) -> dict[str, Any]:
    """Tells a constant from a formula by doubling other settings. The usual formula needs no entry."""
    base = make()
    if (value := _get(base, key)) is None:
        return {}
    try:
        other = make(**{base.attribute_map.get(name, name): 2 * _get(base, name) for name in doubled})
        if (value, _get(other, key)) == (usual(base), usual(other)):
            return {}
        return {key: value if _get(other, key) == value else COMPUTED}
    except Exception:  # the family ties its settings together
        return {key: COMPUTED}


def _is_decoder(config: PreTrainedConfig) -> bool:
    parts = [part for part in vars(config).values() if isinstance(part, PreTrainedConfig)]
    return hasattr(config, "use_cache") or any(map(_is_decoder, parts))


def _defaults(make: Make, with_sizes: bool) -> dict[str, Any]:
    config = make()
    defaults = {key: value for key in (*SIZES * with_sizes, *CONSTANTS) if (value := vars(config).get(key))}
    if "kv_lora_rank" in defaults:
        defaults.pop("v_head_dim", None)
    else:
        if "multi_query" not in defaults:
            defaults |= _default_of(make, "num_key_value_heads", SIZES[1:], lambda each: _get(each, SIZES[1]))
        defaults |= _default_of(make, "head_dim", SIZES[2:], lambda each: _get(each, SIZES[2]) // _get(each, SIZES[1]))
    if config.model_type in WINDOW_PATTERNS:
        defaults |= {"slides_by_pattern": True, "sliding_window_pattern": WINDOW_PATTERNS[config.model_type]}
    elif not hasattr(config, "layer_types") and any(
        hasattr(config, key) for key in ("sliding_window", "attention_window_size")
    ):
        defaults["slides_in_every_layer"] = True
    for layer in (config.to_dict().get("per_layer_config") or {}).values():
        defaults |= {f"global_{key}": layer[key] for key in ("head_dim", "num_key_value_heads") if key in layer}
    if config.model_type in LAYER_RULES:
        defaults |= LAYER_RULES[config.model_type]
    elif set(_get(config, "layer_types") or ()) - ATTENTION:
        defaults["layer_types"] = COMPUTED
    return defaults | FROM_MODELING.get(config.model_type, {})


def _of_composite(kind: Any, text: PreTrainedConfig, of_text: dict[str, Any]) -> dict[str, Any]:
    """A few multimodal families put defaults of their own under their text model's."""

    def make(**settings: Any) -> Any:
        return kind(text_config={"model_type": text.model_type} | settings).text_config

    try:
        own = _defaults(make, with_sizes=True)
    except Exception:  # its other parts do not fit the text model's defaults
        own = {}
    differing = {
        key: value for key, value in own.items() if of_text.get(key, None if key not in SIZES else value) != value
    }
    return {"text_config": {"model_type": text.model_type} | differing}


def families() -> dict[str, dict[str, Any]]:
    configs = {}
    for name in CONFIG_MAPPING:
        try:
            configs[name] = CONFIG_MAPPING[name]()
        except Exception:  # it has no defaults, or needs another library
            continue
    texts = {name: text for name, config in configs.items() if (text := getattr(config, "text_config", None))}
    generative = {*architectures(), *architectures(multimodal=True)}
    generative |= {text.model_type for name, text in texts.items() if name in generative}
    # Only a nested config was ever saved without its sizes. PaliGemma 2 nests Gemma 2.
    nested = {text.model_type for text in texts.values()} & set(architectures()) | {"gemma2"}

    table: dict[str, dict[str, Any]] = {}
    for name, config in configs.items():
        if config.is_encoder_decoder:
            table[name] = {"is_encoder_decoder": True}
        elif name in WITHOUT_KV_CACHE or not (name in generative or _is_decoder(config)):
            table[name] = {"has_no_kv_cache": True}
        elif name not in texts:
            table[name] = _defaults(type(config), name in nested)
    for name, text in texts.items():
        table.setdefault(name, _of_composite(type(configs[name]), text, table.get(text.model_type, {})))
    return table


def main() -> None:
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    alike = defaultdict(list)
    for name, defaults in sorted(families().items()):
        if defaults:
            alike[json.dumps(defaults)].append(name)
    rows = (
        textwrap.fill(json.dumps(names), 118, subsequent_indent="  ", break_on_hyphens=False) + f", {each}"
        for each, names in alike.items()
    )
    (Path(__file__).parents[2] / "server/config/model_families.inc").write_text(
        f"// Written by tools/models/model_families.py, from transformers {transformers.__version__}.\n"
        "// Each row has model types, and the defaults that they share.\n"
        'R"json([\n' + ",\n".join(f"[{row}]" for row in rows) + '\n])json"\n'
    )


if __name__ == "__main__":
    main()
