"""Small seeded models, against their own eager attention."""

import copy

import pytest
import torch
import transformers
from model_support import (
    FAMILIES,
    PAST,
    forced_logits,
    generated_and_own_logits,
    generated_logits,
    make_model,
    prefill,
    prompts,
    resume,
)
from model_support import no_grad as no_grad
from support import FREE_PAGES, assert_close

import attnd
from attnd.transformers import attach, detach


@pytest.fixture
def cache(make_cache):
    return make_cache(kv_dtype="f16")


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_over_64_forced_steps(cache, family):
    model, batch = make_model(family), prompts([94, 71, 80])
    cuts = [20, *range(30, 95)]
    want = forced_logits(model, **batch, cuts=cuts)
    assert attach(model, cache) is cache
    assert_close(forced_logits(model, **batch, cuts=cuts), want)
    assert cache.describe().cache.free_pages == FREE_PAGES


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
@pytest.mark.parametrize(
    "how",
    [
        {},
        {"do_sample": True, "num_return_sequences": 3, "top_k": 5},
        {"num_beams": 3, "num_return_sequences": 2},
        {"use_cache": False},
        {"prefill_chunk_size": 5},
    ],
    ids=str,
)
def test_generate_has_the_models_own_logits_along_each_sequence(cache, family, how):
    model = make_model(family)
    attach(model, cache)
    assert_close(*generated_and_own_logits(model, prompts([19, 3, 12]), 12, **how))
    assert cache.list_sequences() == []


@pytest.mark.parametrize(("family", "tokens"), [("llama", 4), ("gpt_oss", 1)])
def test_generate_goes_on_from_padding_on_the_right_as_the_model_does(make_cache, family, tokens):
    model, batch = make_model(family), {name: rows.flip(1) for name, rows in prompts([19, 15, 12, 12, 12]).items()}

    want = generated_logits(model, tokens, **batch)
    attach(model, make_cache(kv_dtype="f16", max_rows=2, max_tokens=7))
    assert_close(generated_logits(model, tokens, **batch), want)


def test_rejected_draft_tokens_are_rewound(cache):
    model, draft, prompt = make_model("llama"), make_model("llama", num_hidden_layers=1), prompts([10])
    want = model.generate(**prompt, max_new_tokens=20)
    attach(model, cache)
    attach(draft, cache)
    assert torch.equal(model.generate(**prompt, max_new_tokens=20, assistant_model=draft), want)


def test_copies_of_a_prompts_cache_are_forks(cache):
    model, ids = make_model("llama"), prompts([40])["input_ids"]
    want = model.generate(ids, max_new_tokens=8)
    attach(model, cache)
    prompt = prefill(model, ids[:, :32])
    for _ in range(2):
        past = copy.deepcopy(prompt)
        past.batch_repeat_interleave(4)
        assert cache.describe().cache.free_pages == FREE_PAGES - 2
        assert (model.generate(ids.repeat(4, 1), **{PAST: past}, max_new_tokens=8) == want).all()
    del past
    prompt.reset()
    assert cache.list_sequences() == []


def test_a_batch_past_the_limits_is_split(make_cache):
    model, batch = make_model("mistral"), prompts([30, 1, 1, 2, 25])
    want = forced_logits(model, **batch, cuts=[29, 30])
    for limits in {"max_rows": 2, "max_tokens": 7}, {"max_message_bytes": 8192}:
        attach(model, make_cache(kv_dtype="f16", **limits))
        assert_close(forced_logits(model, **batch, cuts=[29, 30]), want)


def test_a_pass_that_finds_no_pages_can_be_repeated(cache):
    model, ids = make_model("llama"), prompts([40])["input_ids"]
    want = model(ids).logits[:, 10:]
    attach(model, cache)
    past = prefill(model, ids[:, :10])
    filler = torch.zeros((FREE_PAGES - 1) * 16, 2, 64)
    cache.append_attend([attnd.Row(1, tokens=len(filler))], k=filler, v=filler)
    with pytest.raises(attnd.NoPages):
        resume(model, past, ids[:, 10:])
    cache.release([1])
    assert_close(resume(model, past, ids[:, 10:]), want)


@pytest.mark.parametrize(("dtype", "kv_dtype"), [(torch.float32, "f16"), (torch.bfloat16, "bf16")])
def test_one_call_starts_an_engine_that_fits_and_detach_undoes_it(dtype, kv_dtype):
    model, ids = make_model("qwen3").to(dtype), prompts([20])["input_ids"]
    want = model(ids).logits
    with attach(model, pages=8) as cache:
        held = model(ids)
        assert cache.describe().cache == attnd.CacheInfo(2, 2, 64, kv_dtype, 16, 8, 0, 6)
        assert_close(held.logits, want, 0.01 if dtype == torch.float32 else 0.05)  # bf16 rounds its own scores
    detach(model)
    assert torch.equal(model(ids).logits, want)


def test_a_cache_is_read_out_and_taken_back_within_the_limits(make_cache):
    model, batch = make_model("mistral"), prompts([30, 1, 17])
    ids, mask = batch.values()
    want = model(ids, mask).logits[:, -1:]
    attach(model, make_cache(kv_dtype="f16", max_rows=2, max_tokens=7))
    past = transformers.DynamicCache()
    resume(model, past, ids[:, :-1], mask[:, :-1])
    assert_close(resume(model, transformers.DynamicCache(past), ids[:, -1:], mask), want)
