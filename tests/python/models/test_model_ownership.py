"""An attached model can still be called, changed, copied and shared as its owner likes."""

import copy

import pytest
import torch
from model_support import PAST, assert_same_on_attnd, generated_logits, make_model, prefill, prompts, resume
from model_support import no_grad as no_grad
from support import assert_close

import attnd
from attnd.transformers import attach, detach

IDS = prompts([12])["input_ids"]


class Wrapper(torch.nn.Module):
    """Calls `forward` itself, as PEFT does."""

    def __init__(self, model):
        super().__init__()
        self.inner = model

    def forward(self, **inputs):
        return self.inner.forward(**inputs)


CALLERS = {
    "forward": lambda model: model.forward,
    "decoder": lambda model: model.model,
    "decoder's forward": lambda model: model.model.forward,
    "wrapper": Wrapper,
    "compiled": lambda model: torch.compile(model, backend="eager"),
}


@pytest.mark.parametrize("caller", CALLERS)
def test_each_way_to_call_a_model(caller):
    model = make_model("llama", num_hidden_layers=1)
    call = CALLERS[caller](model)  # what is compiled before `attach` must notice it

    def run():
        first = call(input_ids=IDS[:, :10], use_cache=True)
        return [first[0], call(input_ids=IDS[:, 10:], **{PAST: first[PAST]})[0]]

    assert_same_on_attnd(model, run)


@pytest.mark.parametrize("wrap", [Wrapper, CALLERS["compiled"]])
def test_attach_and_detach_take_a_wrapper(wrap):
    model = make_model("llama")
    with attach(wrap(model), pages=8) as cache:
        past = prefill(model, IDS)
        assert len(cache.list_sequences()) == 1
    detach(wrap(model))
    assert prefill(model, IDS).get_seq_length() == past.get_seq_length()


@pytest.mark.parametrize("how", ["load_state_dict", "assign", "data"])
def test_sinks_are_followed(how):
    model = make_model("gpt_oss")

    def set_sinks(value):
        sinks = {name: each for name, each in model.named_parameters() if name.endswith("sinks")}
        if how == "data":
            for each in sinks.values():
                each.data.fill_(value)
        else:
            new = {name: torch.full_like(each, value) for name, each in sinks.items()}
            model.load_state_dict(new, strict=False, assign=how == "assign")

    def run():
        set_sinks(-1)
        past = prefill(model, IDS[:, :8])
        set_sinks(5)
        return resume(model, past, IDS[:, 8:])

    assert_same_on_attnd(model, run)


def test_the_config_is_followed():
    model = make_model("mistral")
    config = model.config

    def run():
        logits = []
        for config.sliding_window, config.num_hidden_layers in (3, 1), (9, 2):
            logits.append(generated_logits(model, input_ids=IDS))
        return logits

    assert_same_on_attnd(model, run)
    attach(model, pages=8)
    config.output_attentions = True
    with pytest.raises(attnd.UnsupportedModel, match="output_attentions"):
        model(IDS)


def test_a_layer_that_is_added_later_is_refused():
    model, longer = make_model("llama"), make_model("llama", num_hidden_layers=3)
    attach(model, pages=8)
    model.model.layers.append(longer.model.layers[2])
    model.config.num_hidden_layers = 3
    with pytest.raises(attnd.UnsupportedModel, match="attach again"):
        model(IDS)


def test_a_config_that_is_replaced_in_every_module_is_refused():
    model = make_model("llama")
    want, config = generated_logits(model, input_ids=IDS), copy.deepcopy(model.config)
    attach(model, pages=8)
    for module in model.modules():
        if hasattr(module, "config"):
            module.config = config
    with pytest.raises(attnd.UnsupportedModel, match=r"config .* replaced since attach, attach again"):
        generated_logits(model, input_ids=IDS)
    attach(model, pages=8)
    assert_close(generated_logits(model, input_ids=IDS), want)


def test_a_last_layer_that_bypasses_attnd_leaves_the_cache_as_it_was():
    model = make_model("llama")
    want = model(IDS).logits[:, -2:]
    attach(model, pages=8)
    past, last = prefill(model, IDS[:, :-2]), model.model.layers[-1].self_attn

    def cache_without_attending(hidden_states, **arguments):
        arguments[PAST].update(hidden_states[:, None], hidden_states[:, None], last.layer_idx)
        return hidden_states, None

    last.forward = cache_without_attending
    with pytest.raises(attnd.UnsupportedModel, match="outside attnd's attention"):
        resume(model, past, IDS[:, -2:])
    del last.forward
    assert_close(resume(model, past, IDS[:, -2:]), want)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_assisted_generation_with_an_early_exit(family):
    model = make_model(family, num_hidden_layers=3)
    model.lm_head.weight *= 20  # a draft goes on only while the model is confident
    want = model.generate(IDS, max_new_tokens=10)
    attach(model, pages=8)
    assert torch.equal(model.generate(IDS, max_new_tokens=10, assistant_early_exit=1), want)
    assert model.config.num_hidden_layers == 3


def test_models_that_share_the_config_and_copies_are_left_alone():
    model = make_model("llama")
    earlier = type(model)(model.config).to(model.device)
    want, earlier_want = model(IDS).logits, earlier(IDS).logits
    attach(model, pages=8).close()  # so any use of attnd raises
    later = type(model)(model.config).to(model.device)
    later.load_state_dict(model.state_dict())
    assert torch.equal(earlier(IDS).logits, earlier_want)
    twin = copy.deepcopy(model)
    assert twin.model.config is twin.config is not model.config
    for other in later, twin:
        assert torch.equal(other(IDS).logits, want)
    for how in {}, {"cache_implementation": "static", "disable_compile": True}:
        assert_close(generated_logits(twin, 1, input_ids=IDS, **how)[0], want[:, -1])
    attach(twin, pages=8)
    assert_close(twin(IDS).logits, want)


def test_a_model_that_is_built_from_the_attached_decoders_config():
    model = make_model("llama")
    want = model(IDS).logits
    attach(model, pages=8)
    second, third = (type(model)(model.model.config).to(model.device) for _ in range(2))
    for other in second, third:
        other.load_state_dict(model.state_dict())
    with pytest.raises(attnd.UnsupportedModel, match="config of a decoder that is attached"):
        second(IDS)
    attach(second, pages=8)
    assert_close(second(IDS).logits, want)
    detach(model)
    for other in model, third:
        assert torch.equal(other(IDS).logits, want)


def test_a_layer_that_is_built_from_the_attached_decoders_config():
    model = make_model("llama")
    attach(model, pages=8)
    layers = model.model.layers
    layers[1] = type(layers[1])(model.model.config, 1).to(model.device)
    attach(model, pages=8)
    got = model(IDS).logits
    detach(model)
    assert_close(got, model(IDS).logits)


def test_a_model_that_shares_layers_with_an_attached_one_is_refused():
    model = make_model("llama")
    attach(model, pages=8)
    with pytest.raises(attnd.UnsupportedModel, match="shares layers with another model that is attached"):
        attach(copy.copy(model), pages=8)


def test_a_model_whose_decoder_is_compiled():
    model = make_model("llama", num_hidden_layers=1)
    model.model = torch.compile(model.model, backend="eager")
    assert_same_on_attnd(model, lambda: model(IDS).logits)


@pytest.mark.parametrize("recorded", ["hidden_states", "router_logits"])
def test_outputs_that_the_config_asks_for_are_recorded_once(recorded):
    model = make_model("qwen2_moe", **{f"output_{recorded}": True})
    want = copy.deepcopy(model)(IDS)[recorded]
    attach(model, pages=8)
    assert_close(torch.stack(model(IDS)[recorded]), torch.stack(want))


def state_of(model):
    """Every attribute of every module and config, by identity where it can change in place."""
    owners = [*model.modules(), model.config]
    return [
        {
            name: {key: id(each) for key, each in value.items()} if isinstance(value, dict) else id(value)
            for name, value in vars(owner).items()
        }
        for owner in owners
    ]


@pytest.mark.parametrize("refused", [False, True], ids=["detached", "refused"])
def test_the_model_ends_exactly_as_it_was(refused):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}  # which keeps state from the longest pass
    model = make_model("llama", max_position_embeddings=8, rope_parameters=rope)
    model(IDS)
    model.model.layers[0].train()
    before = state_of(model)
    if refused:
        with pytest.raises(attnd.Malformed, match="cache_scales"):
            attach(model, pages=8, kv_dtype="fp8")
    else:
        attach(model, pages=8)
        detach(model)
    assert state_of(model) == before


def test_a_refused_attach_leaves_the_earlier_one():
    model = make_model("llama")
    with attach(model, pages=8) as cache:
        past = prefill(model, IDS)
        with pytest.raises(attnd.UnsupportedModel, match="needs a cache of 2 layers"):
            attach(model, pages=8, layers=1)
        resume(model, past, IDS)
        assert [info.lengths for info in cache.list_sequences()] == [[24, 24]]
