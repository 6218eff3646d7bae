"""Models whose recurrent or convolutional layers keep their own state, beside attention layers in attnd."""

import copy
import io

import pytest
import torch
from model_support import (
    PAST,
    assert_same_on_attnd,
    generated_and_own_logits,
    generated_logits,
    make_model,
    prefill,
    prompts,
    resume,
)
from model_support import no_grad as no_grad
from support import BACKEND, assert_close
from transformers import DynamicCache, StaticCache

import attnd
from attnd.transformers import attach, detach

LAYERS = {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2}
DELTA = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_chunk_size": 16}
HYBRIDS = {
    "qwen3_5_text": LAYERS | DELTA,
    "qwen3_next": LAYERS | DELTA | {"mlp_only_layers": [0, 1, 2, 3]},
    "olmo_hybrid": LAYERS | DELTA,
    "lfm2": LAYERS | {"layer_types": ["full_attention", "conv", "full_attention", "conv"]},
    "granitemoehybrid": LAYERS | MAMBA | {"num_local_experts": 0, "shared_intermediate_size": 64},
    "bamba": MAMBA | {"num_hidden_layers": 4, "attn_layer_indices": [1, 2]},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 128},  # a layer of its cache has both keys and a state
    "jamba": {"num_hidden_layers": 4, "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1},
    "nemotron_h": {
        "num_hidden_layers": 5,
        "layers_block_type": ["linear_attention", "full_attention", "mlp", "linear_attention", "full_attention"],
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "ssm_state_size": 16,
        "n_groups": 1,
        "chunk_size": 16,
    },
}
SAMPLES = {"do_sample": True, "num_return_sequences": 8}
IDS = prompts([12, 12])["input_ids"]

every_family = pytest.mark.parametrize("family", HYBRIDS)
some_families = pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "nemotron_h", "falcon_h1"])


def hybrid(family, attention="eager"):
    return make_model(family, attention, **HYBRIDS[family])


def steps(model, past, ids):
    return torch.cat([resume(model, past, token) for token in ids.split(1, dim=1)], dim=1)


@every_family
def test_attnd_holds_only_the_attention_layers(family):
    model = hybrid(family)
    want = steps(model, prefill(model, IDS[:, :8]), IDS[:, 8:])
    with attach(model, pages=8) as cache:
        past = prefill(model, IDS[:, :8])
        assert_close(steps(model, past, IDS[:, 8:]), want)
        assert (cache.describe().cache.layers, len(cache.list_sequences())) == (2, 2)
        del past
        assert cache.list_sequences() == []


@every_family
def test_padding_anywhere_stays_out_of_the_recurrent_state(family):
    """attnd's output for padding is not the model's own, so a later layer must not read it."""
    model, ids = hybrid(family), prompts([14] * 3)["input_ids"]
    mask = torch.ones_like(ids)
    mask[0, :5] = mask[1, 6:9] = mask[2, 2:4] = mask[2, 9:11] = 0

    def run():
        past = DynamicCache(config=model.config)
        passes = [(0, 3), (3, 9), (9, 10), (10, 13), (13, 14)]
        return [resume(model, past, ids[:, a:b], mask[:, :b])[mask[:, a:b].bool()] for a, b in passes]

    assert_same_on_attnd(model, run)


@every_family
def test_a_pass_of_one_column_of_left_padding_gives_what_sdpa_gives(family):
    """The library does not mask such a pass for recurrent layers, and eager attention gives them other numbers."""
    model = hybrid(family, "sdpa")
    assert_same_on_attnd(model, lambda: generated_logits(model, **prompts([6, 3]), prefill_chunk_size=1))


@every_family
@pytest.mark.parametrize("how", [SAMPLES, {"num_beams": 8, "num_return_sequences": 8}], ids=str)
def test_samples_and_beams_share_their_prompts_pages_and_copy_its_state(family, how):
    """The prompts take 6 and 4 pages, and each of the 16 rows takes one."""
    model = hybrid(family)
    with attach(model, pages=6 + 4 + 16 + 1):
        assert_close(*generated_and_own_logits(model, prompts([96, 64]), 6, **how))


@every_family
def test_a_shared_prompt_in_chunks(family):
    """Against the model's own chunks, since Jamba's differ from its whole prompt."""
    model, batch = hybrid(family), {name: each.repeat_interleave(3, dim=0) for name, each in prompts([30, 18]).items()}
    assert_same_on_attnd(model, lambda: generated_logits(model, **batch, prefill_chunk_size=8))


@some_families
def test_a_cache_that_was_reset_serves_equal_rows_again(family):
    model, ids = hybrid(family), IDS.repeat_interleave(2, dim=0)
    want = generated_logits(model, input_ids=ids)
    with attach(model, pages=16):
        past = prefill(model, ids.flip(1))
        past.reset()
        assert_close(generated_logits(model, input_ids=ids, **{PAST: past}), want)


@some_families
def test_copies_go_their_own_ways(family):
    model = hybrid(family)

    def run():
        past = prefill(model, IDS[:, :8])
        twin, file = copy.deepcopy(past), io.BytesIO()
        torch.save(past, file)
        twin.reorder_cache(torch.tensor([1, 1], device=BACKEND))
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        return [steps(model, each, IDS[:, start : start + 4]) for each, start in [(twin, 0), (past, 8), (loaded, 4)]]

    assert_same_on_attnd(model, run)


@some_families
def test_a_cache_goes_on_across_attach_and_detach(family):
    model = hybrid(family)
    want, past = model(IDS).logits[:, 6:], prefill(model, IDS[:, :6])
    with attach(model, pages=8):
        attached = steps(model, past, IDS[:, 6:9])
        detach(model)
        assert_close(torch.cat([attached, steps(model, past, IDS[:, 9:])], dim=1), want)


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "granitemoehybrid", "falcon_h1"])
def test_cropping_is_as_the_library_allows_it(family):
    model = hybrid(family)

    def run():
        with pytest.raises(RuntimeError, match="activate_past_recording"):
            prefill(model, IDS).crop(-2)
        past = prefill(model, IDS[:, :6])
        past.activate_past_recording()
        steps(model, past, IDS[:, :3])
        past.crop(-2)
        assert past.get_seq_length() == 7
        return resume(model, past, IDS[:, 7:])

    assert_same_on_attnd(model, run)


def test_assisted_decoding_takes_back_rejected_tokens():
    model, draft = hybrid("lfm2"), make_model("llama")
    want = generated_logits(model, 8, input_ids=IDS[:1])
    with attach(model, pages=8):
        assert_close(generated_logits(model, 8, input_ids=IDS[:1], assistant_model=draft), want)


@some_families
def test_a_pass_without_a_cache(family):
    model = hybrid(family)
    assert_same_on_attnd(model, lambda: model(IDS, use_cache=False).logits)


def test_a_copy_of_the_model_is_not_attached():
    model = hybrid("qwen3_5_text")
    want = model(IDS).logits
    with attach(model, pages=8):
        assert torch.equal(copy.deepcopy(model)(IDS).logits, want)


def test_a_compiled_model():
    model = hybrid("lfm2")
    want = model(IDS).logits[:, 10:]
    compiled = torch.compile(model, backend="eager")
    with attach(compiled, pages=8):
        assert_close(steps(compiled, prefill(compiled, IDS[:, :10]), IDS[:, 10:]), want)


@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h", "falcon_h1"])
@pytest.mark.parametrize("cause", ["pages", "weights", "mask"])
def test_after_a_refused_pass_the_cache_is_refused_until_it_is_reset(family, cause):
    model = hybrid(family)
    want = model(IDS).logits
    refused = {
        "pages": {"input_ids": IDS.repeat(1, 8)},
        "weights": {"input_ids": IDS, "output_attentions": True},
        "mask": {"input_ids": IDS, "attention_mask": torch.zeros(2, 1, 12, 24, device=BACKEND)},
    }
    with attach(model, pages=4):
        past = prefill(model, IDS)
        with pytest.raises((attnd.NoPages, attnd.UnsupportedModel), match=cause[:4]):
            model(**refused[cause], **{PAST: past})
        for use in (lambda: resume(model, past, IDS), lambda: copy.deepcopy(past)):
            with pytest.raises(attnd.UnsupportedModel, match="reset the cache"):
                use()
        past.reset()
        assert_close(resume(model, past, IDS), want)


def test_a_cache_of_a_refused_kind_is_not_left_a_pass_ahead_for_the_detached_model():
    model = hybrid("qwen3_5_text")
    past = type("OwnCache", (DynamicCache,), {})(config=model.config)
    with attach(model, pages=4), pytest.raises(attnd.UnsupportedModel, match="cannot use a OwnCache"):
        resume(model, past, IDS)
    detach(model)
    with pytest.raises(attnd.UnsupportedModel, match="reset the cache"):
        resume(model, past, IDS)


def test_a_refusal_before_any_recurrent_layer_leaves_the_cache_as_it_was():
    model = hybrid("lfm2")
    want = model(IDS).logits[:, 8:]
    with attach(model, pages=4):
        past = prefill(model, IDS[:, :8])
        with pytest.raises(attnd.NoPages):
            resume(model, past, IDS.repeat(1, 8))
        assert_close(resume(model, past, IDS[:, 8:]), want)


@some_families
def test_a_static_cache_is_refused_by_name(family):
    model = hybrid(family)
    with attach(model, pages=4):
        for call in (
            lambda: model.generate(IDS, max_new_tokens=2, cache_implementation="static"),
            lambda: resume(model, StaticCache(model.config, 16), IDS),
        ):
            with pytest.raises(attnd.UnsupportedModel, match="recurrent or convolutional layers, which a StaticCache"):
                call()
