"""Small seeded models, against their own eager attention."""

import copy

import pytest
import torch
import transformers
from support import BACKEND, FREE_PAGES, assert_close

import attnd
from attnd.transformers import attach, detach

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


def make_model(family, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SMALL | FAMILIES.get(family, {}) | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            parameter.data.normal_(2, 1)
    return model.to(BACKEND)


def prompts(lengths, columns=None):
    """Left-padded."""
    columns = columns or max(lengths)
    mask = torch.arange(columns) >= columns - torch.tensor(lengths)[:, None]
    ids = torch.randint(1, 200, mask.shape, generator=torch.Generator().manual_seed(1))
    return {"input_ids": (ids * mask).to(BACKEND), "attention_mask": mask.long().to(BACKEND)}


@pytest.fixture
def cache(make_cache):
    return make_cache(kv_dtype="f16")


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def forced_logits(model, input_ids, attention_mask, cuts):
    past, parts = transformers.DynamicCache(config=model.config), []
    for start, end in zip([0, *cuts], cuts, strict=False):
        parts.append(model(input_ids[:, start:end], attention_mask[:, :end], past_key_values=past).logits)
    return torch.cat(parts, dim=1)[attention_mask.bool()]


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
    """Near ties may break either way, so the sequences themselves are not compared."""
    model, batch = make_model(family), prompts([19, 3, 12])
    attach(model, cache)
    result = model.generate(**batch, max_new_tokens=12, output_logits=True, return_dict_in_generate=True, **how)
    ids, logits = result.sequences, torch.stack(result.logits, dim=1)
    if "num_beams" in how:
        assert (result.beam_indices.diff() != 0).sum() > 10
        logits = logits[result.beam_indices, torch.arange(12)]
    del result
    assert cache.list_sequences() == []

    detach(model)
    mask = batch["attention_mask"].repeat_interleave(how.get("num_return_sequences", 1), dim=0)
    mask = torch.nn.functional.pad(mask, (0, 12), value=1)
    assert_close(logits, model(ids, mask, position_ids=mask.cumsum(1) - mask).logits[:, 18:-1])
    assert len(ids[:, 19:].unique(dim=0)) == len(ids)


@pytest.mark.parametrize(("family", "tokens"), [("llama", 4), ("gpt_oss", 1)])
def test_generate_goes_on_from_padding_on_the_right_as_the_model_does(make_cache, family, tokens):
    model, batch = make_model(family), {name: rows.flip(1) for name, rows in prompts([19, 15, 12, 12, 12]).items()}

    def logits():
        result = model.generate(**batch, max_new_tokens=tokens, output_logits=True, return_dict_in_generate=True)
        return torch.stack(result.logits)

    want = logits()
    attach(model, make_cache(kv_dtype="f16", max_rows=2, max_tokens=7))
    assert_close(logits(), want)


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
    prompt = model(ids[:, :32]).past_key_values
    for _ in range(2):
        past = copy.deepcopy(prompt)
        past.batch_repeat_interleave(4)
        assert cache.describe().cache.free_pages == FREE_PAGES - 2
        assert (model.generate(ids.repeat(4, 1), past_key_values=past, max_new_tokens=8) == want).all()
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
    past = model(ids[:, :10]).past_key_values
    filler = torch.zeros((FREE_PAGES - 1) * 16, 2, 64)
    cache.append_attend([attnd.Row(1, tokens=len(filler))], k=filler, v=filler)
    with pytest.raises(attnd.NoPages):
        model(ids[:, 10:], past_key_values=past)
    cache.release([1])
    assert_close(model(ids[:, 10:], past_key_values=past).logits, want)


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


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("bloom", {}, "attention code of its own"),
        ("mamba", {}, "linear_attention|ordinary cache"),
        ("llama4_text", {"attention_chunk_size": 4, "intermediate_size_mlp": 64}, "chunked_attention"),
        ("deepseek_v3", {"num_key_value_heads": 4}, "differ in their heads or head dims"),
        ("diffllama", {}, "changes, shares or adds to its keys and values"),
        ("jetmoe", {}, "changes, shares or adds to its keys and values"),
        ("llama", {"head_dim": 6}, "head dim is 6"),
        ("llama", {"is_causal": False}, "bidirectional"),
        ("llama", {"num_hidden_layers": 3}, "needs a cache of 3 layers and 2 K/V heads of 64, but this one has 2"),
    ],
)
def test_a_model_that_cannot_be_served_says_why_and_keeps_its_attention(cache, family, changes, reason):
    model, ids = make_model(family, **changes), prompts([5])["input_ids"]
    want = model(ids).logits
    with pytest.raises(attnd.UnsupportedModel, match=f"cannot serve {type(model).__name__}: .*({reason})"):
        attach(model, *[cache] * (family == "llama"))
    assert torch.equal(model(ids).logits, want)


def test_a_call_that_cannot_be_served_says_why(cache):
    model, ids = make_model("mistral", attention_dropout=0.1), prompts([12])["input_ids"]
    foreign = model(ids).past_key_values
    attach(model, cache)
    holed = torch.ones_like(ids).index_fill(1, torch.tensor([4], device=BACKEND), 0)
    packed = torch.arange(12, device=BACKEND)[None] % 6
    for call, reason in [
        (lambda: model(ids, torch.zeros(1, 1, 12, 12, device=BACKEND)), "prepared mask"),
        (lambda: model(ids, holed), "padding between its tokens"),
        (lambda: model(ids[:, :1], holed[:, :6], past_key_values=model(ids[:, :5]).past_key_values), "not what it was"),
        (lambda: model(ids, position_ids=packed, use_cache=False), "packed"),
        (lambda: model(ids, output_attentions=True), "output_attentions"),
        (lambda: model(ids, past_key_values=foreign), "filled without attnd"),
        (lambda: model.generate(ids, max_new_tokens=2, cache_implementation="static"), "StaticCache"),
        (lambda: copy.deepcopy(model)(ids), "copy of an attached one"),
        (torch.enable_grad()(lambda: model(ids).logits.sum().backward()), "no gradients"),
        (lambda: model.train()(ids), "dropout"),
    ]:
        with pytest.raises(attnd.UnsupportedModel, match=reason):
            call()


def test_a_cache_of_attnds_is_refused_by_a_model_that_has_left_it(cache):
    model, ids = make_model("llama"), prompts([12])["input_ids"]
    attach(model, cache)
    past = model(ids).past_key_values
    detach(model)
    with pytest.raises(attnd.UnsupportedModel, match="attach"):
        model(ids[:, :1], past_key_values=past)
