"""Models whose layers differ, reuse another's keys, work in chunks or cache a latent."""

import copy

import pytest
import torch
from model_support import (
    LAYERED,
    assert_same_on_attnd,
    forced_logits,
    generated_and_own_logits,
    generated_logits,
    make_model,
    prefill,
    prompts,
    resume,
)
from model_support import no_grad as no_grad
from support import BACKEND, assert_close
from torch._dynamo.utils import counters
from transformers import CompileConfig, StaticCache

import attnd
from attnd import Layer
from attnd.transformers import attach, detach

SHAPES = {
    "gemma4_text": (Layer(2, 64, 64, window=9), Layer(2, 512, 512)),
    "gemma3n_text": (Layer(2, 64, 64, window=9), Layer(2, 64, 64)),
    "mimo_v2_flash": (Layer(2, 192, 128), Layer(4, 192, 128, window=9)),
    "llama4_text": (Layer(2, 64, 64, chunk=12), Layer(2, 64, 64)),
    "deepseek_v3": (Layer(1, 576, 512, latent=True),) * 2,
}
IDS = prompts([40, 40])["input_ids"]

every_family = pytest.mark.parametrize("family", LAYERED)


@every_family
def test_the_engine_has_each_layers_shape_and_none_for_those_that_reuse(family):
    with attach(make_model(family), pages=8, free_windows=True) as cache:
        assert tuple(cache.describe().layers) == SHAPES[family]
    with attach(make_model(family), pages=8) as cache:
        assert cache.describe().layers == [shape._replace(window=0) for shape in SHAPES[family]]


@every_family
def test_logits_of_a_padded_batch(make_cache, family):
    model, batch, cuts = make_model(family), prompts([60, 37, 49]), [15, 30, *range(31, 53), 60]
    want = forced_logits(model, **batch, cuts=cuts)
    cache = attach(model, make_cache(layers=SHAPES[family], kv_dtype="f16"))
    assert_close(forced_logits(model, **batch, cuts=cuts), want)
    assert cache.list_sequences() == []


@every_family
@pytest.mark.parametrize(
    "how",
    [{"do_sample": True, "num_return_sequences": 3}, {"num_beams": 4, "num_return_sequences": 2}, {"use_cache": False}],
    ids=str,
)
def test_generate_has_the_models_own_logits(family, how):
    model = make_model(family)
    with attach(model, pages=64, free_windows=True):
        assert_close(*generated_and_own_logits(model, prompts([29, 3, 18]), 14, **how))


@every_family
def test_a_row_may_end_in_padding(family):
    model, batch = make_model(family), {name: rows.flip(1) for name, rows in prompts([20, 17, 15]).items()}
    assert_same_on_attnd(model, lambda: generated_logits(model, 1, **batch))


@pytest.mark.parametrize("use_cache", [True, False])
def test_layers_that_reuse_may_take_only_the_last_columns(use_cache):
    model, batch = make_model("gemma4_text"), prompts([20, 3, 15])
    kept = batch["attention_mask"][:, -5:].bool()
    assert_same_on_attnd(
        model, lambda: model(**batch, logits_to_keep=5, use_cache=use_cache).logits[kept], free_windows=True
    )


@every_family
def test_a_cache_leaves_attnd_and_comes_back(family):
    model = make_model(family)

    def run():
        past = prefill(model, IDS[:, :30])
        first = resume(model, past, IDS[:, 30:35])
        past.layers[0].values.mul_(0.5)
        second = resume(model, past, IDS[:, 35:37])
        return [first, second, resume(model, past, IDS[:, 37:])]

    assert_same_on_attnd(model, run, free_windows=True)


@every_family
def test_the_short_way_to_decode_gives_the_same_bits(family, monkeypatch):
    model = make_model(family).bfloat16()
    with attach(model, pages=16, free_windows=True):
        got = generated_logits(model, 6, input_ids=IDS)
        monkeypatch.setattr("attnd._decode.DecodeStep.can_run", lambda *_: False)
        assert torch.equal(generated_logits(model, 6, input_ids=IDS), got)


@pytest.mark.parametrize("family", ["mimo_v2_flash", "deepseek_v3"])
def test_a_static_caches_step_is_one_graph(family):
    torch.compiler.reset()
    counters.clear()
    config = CompileConfig(fullgraph=True, **{} if BACKEND == "cuda" else {"backend": "eager", "mode": None})
    config._compile_all_devices = True
    how = {"cache_implementation": "static", "compile_config": config, "do_sample": True, "num_return_sequences": 2}
    with attach(model := make_model(family), pages=1):
        assert_close(*generated_and_own_logits(model, prompts([30, 12]), 6, **how))
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize("family", ["gemma3n_text", "llama4_text"])
def test_a_static_cache_is_refused_where_it_cannot_hold_the_layers(family):
    with attach(model := make_model(family), pages=1), pytest.raises(attnd.UnsupportedModel, match="DynamicCache"):
        resume(model, StaticCache(model.config, 64), IDS)


@pytest.mark.parametrize(
    ("family", "layers", "cause"),
    [
        ("llama4_text", [Layer(2, 64)] * 2, "64 in chunks of 12 in the cache's layer 0, which has 2 K/V heads of 64:"),
        ("gemma3n_text", [Layer(2, 64, window=8), Layer(2, 64)], "window of 9 in .* layer 0, which has .* window of 8"),
        ("gemma3n_text", [Layer(2, 64, window=9)] * 2, "heads of 64 in the cache's layer 1, which has .* window of 9"),
        ("deepseek_v3", [Layer(1, 512)] * 2, "576 with latent values of 512"),
    ],
)
def test_a_cache_that_does_not_fit_is_refused_by_layer(family, layers, cause):
    with attnd.Engine(backend=BACKEND, layers=layers, pages=8) as cache:
        with pytest.raises(attnd.UnsupportedModel, match=cause):
            attach(make_model(family), cache)
        assert cache.list_sequences() == []


def test_a_refusal_in_a_layer_that_reuses_leaves_the_cache_as_it_was():
    model = make_model("gemma3n_text")
    want = model(IDS).logits[:, 30:]
    with attach(model, pages=16, free_windows=True):
        past, last = prefill(model, IDS[:, :30]), model.model.layers[-1].self_attn
        last.train().attention_dropout = 0.1
        with pytest.raises(attnd.UnsupportedModel, match="dropout"):
            resume(model, past, IDS[:, 30:])
        last.eval()
        assert_close(resume(model, past, IDS[:, 30:]), want)
        with pytest.raises(attnd.UnsupportedModel, match="return_shared_kv_states"):
            model(IDS, return_shared_kv_states=True)


def test_a_prompt_that_takes_several_steps_is_refused_if_that_frees_what_a_layer_reuses():
    model = make_model("gemma3n_text")
    want = generated_logits(model, input_ids=IDS)
    with attach(model, pages=16, free_windows=True, max_tokens=30):
        with pytest.raises(attnd.UnsupportedModel, match="set prefill_chunk_size"):
            model(IDS)
        assert_close(generated_logits(model, input_ids=IDS, prefill_chunk_size=25), want)


class Adapted(torch.nn.Module):
    def __init__(self, base, bias=False):
        super().__init__()
        self.base, self.down = base, torch.nn.Linear(base.in_features, 4, bias=bias).to(BACKEND)
        self.up = torch.nn.Linear(4, base.out_features, bias=False).to(BACKEND)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def test_a_latents_projection_may_have_an_adapter_but_no_bias_or_hook():
    model = make_model("deepseek_v3")
    attention = model.model.layers[0].self_attn
    base = attention.kv_b_proj
    attention.kv_b_proj = Adapted(base)
    assert_same_on_attnd(model, lambda: generated_logits(model, input_ids=IDS))
    attach(model, pages=16)
    attention.kv_b_proj = Adapted(base, bias=True)
    with pytest.raises(attnd.UnsupportedModel, match=r"kv_b_proj .* has a bias"):
        model(IDS)
    base.register_forward_hook(lambda *_: None)
    with pytest.raises(attnd.UnsupportedModel, match=r"kv_b_proj .* has a hook"):
        model(IDS)


def test_a_copy_of_a_latent_model_and_a_detached_one_expand_their_own_keys():
    model = make_model("deepseek_v3")
    want = model(IDS).logits
    with attach(model, pages=16):
        twin = copy.deepcopy(model)
    detach(model)
    assert torch.equal(twin(IDS).logits, want) and torch.equal(model(IDS).logits, want)
