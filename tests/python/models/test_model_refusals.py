"""What attnd cannot compute is refused with its cause, and nothing has changed by then."""

import pytest
import torch
from model_support import PAST, assert_same_on_attnd, make_model, prefill, prompts, resume
from model_support import no_grad as no_grad
from support import BACKEND, assert_close
from transformers import DynamicCache

import attnd
from attnd.transformers import attach

IDS = prompts([12])["input_ids"]
PACKED = torch.arange(12, device=BACKEND)[None] % 7


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("bloom", {}, "attention code of its own"),
        ("mamba", {}, "recurrent"),
        ("diffllama", {}, "changes its keys or values"),
        ("jetmoe", {}, "changes its keys or values"),
        ("doge", {}, "computes with its mask"),
        ("bert", {}, "not set up as a decoder"),
        ("llama", {"head_dim": 6}, "head dim is 6"),
        ("llama", {"head_dim": 516}, "head dim is 516"),
        ("llama", {"is_causal": False}, "bidirectional"),
        ("gemma", {"use_bidirectional_attention": True}, "bidirectional"),
        ("gemma2", {"use_bidirectional_attention": True}, "bidirectional"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional"),
    ],
)
def test_a_model_that_cannot_be_served_says_why_and_keeps_its_attention(family, changes, reason):
    model = make_model(family, **changes)
    want = model(IDS).logits
    with pytest.raises(attnd.UnsupportedModel, match=f"cannot serve {type(model).__name__}: .*{reason}"):
        attach(model, pages=8)
    assert torch.equal(model(IDS).logits, want)


def test_a_cache_of_another_shape_and_a_wrong_kind_of_model():
    model = make_model("llama")
    with attnd.Engine(backend=BACKEND, layers=1, kv_heads=2, head_dim=64, pages=8) as cache:
        with pytest.raises(attnd.UnsupportedModel, match="2 layers, but this one has 1"):
            attach(model, cache)
        assert cache.list_sequences() == []
    for wrong, reason in [(model.model, "AutoModelForCausalLM"), ("gpt2", "is a str"), (model.double(), "float64")]:
        with pytest.raises(attnd.UnsupportedModel, match=reason):
            attach(wrong, pages=8)


def test_a_call_that_cannot_be_served_says_why():
    model = make_model("mistral", attention_dropout=0.1)
    holed = torch.ones_like(IDS).index_fill(1, torch.tensor([4], device=BACKEND), 0)
    attach(model, pages=16)
    for call, reason in [
        (lambda: model(IDS, torch.zeros(1, 1, 12, 12, device=BACKEND)), "prepared mask"),
        (lambda: model(IDS, holed), "padding between its tokens"),
        (lambda: resume(model, prefill(model, IDS[:, :5]), IDS[:, :1], holed[:, :6]), "not what it was"),
        (lambda: resume(model, prefill(model, IDS[:, :5]), IDS[:, :1], holed[:, :1]), "a column for each"),
        (lambda: model(IDS, position_ids=PACKED, use_cache=False), "packed"),
        (lambda: model(IDS, cu_seq_lens_q=torch.tensor([0, 7, 12])), "packed"),
        (lambda: model(IDS, length=torch.tensor([12])), "'length'.* leave it out"),
        (lambda: model(IDS, is_causal=False), "bidirectional, by is_causal"),
        (lambda: model(IDS, output_attentions=True), "output_attentions"),
        (lambda: resume(model, type("OwnCache", (DynamicCache,), {})(), IDS), "cannot use a OwnCache"),
        (lambda: model.generate_batch(IDS.tolist()), "page tables only to FlashAttention"),
        (torch.enable_grad()(lambda: model(IDS).logits.sum().backward()), "no gradients"),
        (lambda: model.train()(IDS), "dropout"),
    ]:
        with pytest.raises(attnd.UnsupportedModel, match=reason):
            call()


@pytest.mark.parametrize("trained", ["prefix", "sinks"])
def test_a_gradient_that_only_attention_would_give_is_refused(trained):
    model, prefix = make_model("gpt_oss").requires_grad_(False), torch.ones(1, 2, 3, 64, device=BACKEND)
    for tensor in model.lm_head.weight, prefix if trained == "prefix" else model.model.layers[0].self_attn.sinks:
        tensor.requires_grad_()
    attach(model, pages=8)
    with torch.enable_grad(), pytest.raises(attnd.UnsupportedModel, match="no gradients"):
        resume(model, DynamicCache([(prefix, prefix)] * 2), IDS).sum().backward()


def test_packed_position_ids_are_refused_just_where_the_model_would_keep_them_apart():
    model = make_model("llama")
    assert_same_on_attnd(model, lambda: model(IDS, position_ids=PACKED).logits)
    attach(model, pages=8)
    model.config._attn_implementation = "flash_attention_2"
    with pytest.raises(attnd.UnsupportedModel, match="packed"):
        model(IDS, position_ids=PACKED)
    model.config._attn_implementation = "eager"
    model.train().gradient_checkpointing_enable()
    with torch.enable_grad(), pytest.raises(attnd.UnsupportedModel, match="packed"):
        model(IDS, position_ids=PACKED)


def test_a_window_that_only_the_cache_has():
    """Llama's mask ignores the setting, but the library's cache does not."""
    model = make_model("llama", "sdpa", sliding_window=5)

    def run():
        past = prefill(model, IDS[:, :9])
        return [resume(model, past, token) for token in IDS[:, 9:].split(1, dim=1)]

    assert_same_on_attnd(model, run)
    attach(model, pages=8)
    with pytest.raises(attnd.UnsupportedModel, match="shorter window than its mask"):
        resume(model, prefill(model, IDS[:, :9]), IDS[:, 9:])


@pytest.mark.parametrize(
    ("grown", "shrunk", "name"),
    [("v", "o", "values"), ("o", "v", "values"), ("k", "q", "keys"), ("q", "k", "queries")],
)
def test_numbers_out_of_f16s_range_are_refused_and_leave_the_cache_as_it_was(grown, shrunk, name):
    model = make_model("llama")
    want = model(IDS).logits[:, 8:]

    def rescale(factor):
        attention = model.model.layers[1].self_attn
        getattr(attention, f"{grown}_proj").weight *= factor
        getattr(attention, f"{shrunk}_proj").weight /= factor

    attach(model, pages=8)
    past, empty = prefill(model, IDS[:, :8]), DynamicCache()
    rescale(2**20)
    for each in past, empty:
        with pytest.raises(attnd.UnsupportedModel, match=f"layer 1's {name} .* kv_dtype='bf16'"):
            model(IDS[:, 8:], **{PAST: each})
    assert empty.get_seq_length() == 0
    rescale(2**-20)
    assert_close(resume(model, past, IDS[:, 8:]), want)

    rescale(2**20)
    attach(model, pages=8, kv_dtype="bf16")
    assert_close(model(IDS).logits[:, 8:], want, 0.05)  # bf16 has 3 bits fewer than f16
