"""`attnd --model`, against every config class of transformers and against the caches that real models fill."""

import copy
import json
import re
import subprocess
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers
from support import BIN
from tiny_models import architectures, tiny_model
from transformers import CONFIG_MAPPING, DynamicCache
from transformers.cache_utils import CacheLayerMixin

from attnd import Layer
from attnd.transformers import attach

# What a file may leave to its family.
OPTIONAL = ["head_dim", "num_key_value_heads", "layer_types", "layers_block_type", "multi_query", "kv_lora_rank"]
OPTIONAL += ["is_encoder_decoder", "num_kv_shared_layers", "per_layer_config", "attn_layer_period", "sliding_window"]
DECODERS = architectures() | architectures(multimodal=True)
HYBRIDS = "bamba falcon_h1 gemma3n_text granitemoehybrid jamba lfm2_moe minimax nemotron_h qwen3_5_text zamba"
OTHERS = "bart dbrx gpt_bigcode gpt_neo hrm_text jetmoe xglm"
LAYERED = (
    "deepseek_v2 gemma2 gemma3n_text gemma4_text gpt_oss kimi_linear llama4_text longcat_flash mimo_v2_flash mistral"
)
GROUP = re.compile(
    r"layers ([\d, ]+): K/V heads (\d+), head dim (\d+), (latent, with )?values of (\d+)"
    r"(?:, a window of (\d+))?(?:, chunks of (\d+))?"
)


def read(settings, *more):
    """Returns the model's layers that the daemon holds, with their shapes; or its refusal."""
    flags = ["--model=.", "--backend=cpu", "--cpu-threads=1", "--pages=1", "--page-size=1", "--listen=unix:s", *more]
    log = ""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(settings))
        with subprocess.Popen([BIN / "attnd", *flags], stderr=subprocess.PIPE, text=True, cwd=folder) as daemon:
            for line in daemon.stderr:
                log += line
                if "listening on" in line:
                    daemon.kill()
    if "listening on" not in log:
        assert daemon.returncode in (1, 2), log
        return log
    layers, *head = map(int, re.search(r"layers (\d+), K/V heads (\d+), head dim (\d+)", log).groups())
    listed = re.search("the model's layers (.+)", log)
    indices = json.loads(f"[{listed[1]}]") if listed else range(layers)
    assert len(indices) == layers
    shapes = dict.fromkeys(indices, Layer(*head, head[1]))
    for places, heads, dim, latent, v_dim, window, chunk in GROUP.findall(log):
        shape = Layer(int(heads), int(dim), int(v_dim), int(window or 0), int(chunk or 0), bool(latent))
        shapes |= {indices[place]: shape for place in json.loads(f"[{places}]")}
    return shapes


def read_with_windows(settings):
    """Also says whether the daemon could tell them."""
    got = read(settings, "--free-windows=on")
    return (read(settings), False) if isinstance(got, str) and "--free-windows off" in got else (got, True)


def shapes_in(config, has_windows):
    """As the library's own cache and attention modules read a config."""
    text = config.get_text_config(decoder=True)
    assert not config.is_encoder_decoder
    shapes = {}
    for index, layer in enumerate(DynamicCache(config=config).layers):
        kind = (getattr(text, "layer_types", None) or getattr(text, "layers_block_type", None) or {index: ""})[index]
        if isinstance(layer, CacheLayerMixin) and kind not in ("mlp", "moe", "recurrent"):
            each = text.per_layer_config[index] if text.is_heterogeneous else text
            heads = getattr(each, "num_key_value_heads", None) or each.num_attention_heads
            heads = 1 if getattr(each, "multi_query", False) else heads
            dim = getattr(each, "head_dim", None) or getattr(each, "dim_head", None)
            dim = dim or each.hidden_size // each.num_attention_heads
            shape = Layer(heads, dim, getattr(each, "v_head_dim", None) or dim)
            if rank := getattr(each, "kv_lora_rank", None):
                shape = Layer(1, rank + each.qk_rope_head_dim, rank, latent=True)
            if kind == "chunked_attention":
                shape = shape._replace(chunk=layer.sliding_window)
            elif layer.is_sliding:
                shape = shape._replace(window=layer.sliding_window * has_windows)
                usual = 2 * heads if text.model_type == "mimo_v2_flash" else heads  # only its code says so
                shape = shape._replace(kv_heads=getattr(each, "swa_num_key_value_heads", usual))
            shapes[index] = shape
    return shapes


def left_to_the_family(settings):
    """With more heads, so that a constant default and the usual formula differ."""
    settings = copy.deepcopy(settings)
    text = settings.get("text_config") or settings
    for key in OPTIONAL:
        text.pop(key, None)
    if isinstance(text.get("num_attention_heads"), int):
        text["num_attention_heads"] *= 2
    if text is not settings:
        text.pop("model_type", None)
    return settings


def files_of_every_class(scratch):
    """Yields each with the config that the library makes of it."""
    for model_type in CONFIG_MAPPING:
        try:
            config = CONFIG_MAPPING[model_type]()
        except Exception:  # the class has no defaults, or needs another library
            continue
        whole = json.loads(config.to_json_string(use_diff=False))
        yield model_type, "whole", whole, config
        if model_type in DECODERS:
            scratch.write_text(json.dumps(bare := left_to_the_family(whole)))
            try:
                config = config.from_json_file(scratch)
            except Exception:  # with those keys changed, the library refuses the file itself
                continue
            yield model_type, "bare", bare, config


def test_each_config_class_is_read_rightly_or_refused(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        files = files_of_every_class(tmp_path / "config.json")
        runs = [
            (model_type, form, pool.submit(read_with_windows, settings), config)
            for model_type, form, settings, config in files
        ]
    right, wrong = set(), []
    for model_type, form, run, config in runs:
        got, has_windows = run.result()
        if isinstance(got, str):
            continue
        if got == (want := shapes_in(config, has_windows)):
            right.add((model_type, form))
        else:
            wrong.append(f"{model_type}, {form}: {set(got.items()) ^ set(want.items())}"[:300])
    print(Counter(form for _, form, *_ in runs), "of which right:", Counter(form for _, form in right))
    assert not wrong, "\n".join(wrong)
    for form in "whole", "bare":
        assert sum((model_type, form) in right for model_type in DECODERS) >= 170


@pytest.mark.parametrize("model_type", [*HYBRIDS.split(), *OTHERS.split()])
@torch.no_grad()
def test_the_shape_is_that_of_the_models_own_cache(model_type):
    model = tiny_model(model_type, architectures()[model_type])
    output = model(input_ids=torch.tensor([[10, 11]]), use_cache=True)
    [past] = (field for field in output.values() if isinstance(field, transformers.Cache))
    keys = {index: getattr(layer, "keys", None) for index, layer in enumerate(past.layers)}
    want = {index: tuple(each.shape[1::2]) for index, each in keys.items() if each is not None}
    assert {index: shape[:2] for index, shape in read(json.loads(model.config.to_json_string())).items()} == want


@pytest.mark.parametrize("model_type", LAYERED.split())
def test_the_layers_are_those_that_attach_gives_its_own_engine(model_type):
    model = tiny_model(model_type, architectures()[model_type])
    with attach(model, pages=8, free_windows=True) as cache:
        got = read(json.loads(model.config.to_json_string()), "--free-windows=on")
        assert list(got.values()) == cache.describe().layers
