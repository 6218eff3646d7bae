"""`generate` adopts published pages only where they are those that it would compute."""

import logging
import re

import pytest
import torch
from model_support import PAST, generated_logits, make_model, prefill, prompts
from model_support import no_grad as no_grad
from support import BACKEND, assert_close

import attnd
from attnd.transformers import attach, detach

IDS = prompts([40])["input_ids"]


@pytest.fixture
def adopted(caplog):
    """Gives the tokens that the last call adopted, or else why it could not."""
    caplog.set_level(logging.INFO, "attnd.transformers")

    def last():
        message = [record.message for record in caplog.records if record.name == "attnd.transformers"][-1]
        return int(found[1]) if (found := re.match(r"adopted (\d+)", message)) else message

    return last


def test_another_copy_of_the_model_adopts_the_prompt_and_the_answer(make_cache, adopted):
    first, second, cache = make_model("llama"), make_model("llama"), make_cache(kv_dtype="f16")
    cache.drop_prefixes()
    attach(first, cache, reuse_prefixes=True)
    text = torch.cat([first.generate(IDS, max_new_tokens=30), IDS[:, :5]], dim=1)
    assert (adopted(), cache.list_sequences()) == (0, [])
    want = generated_logits(second, input_ids=text)
    attach(second, cache, reuse_prefixes=True)
    assert_close(generated_logits(second, input_ids=text), want)
    assert adopted() == 64


def test_nothing_is_published_by_default():
    with attach(model := make_model("llama"), pages=16) as cache:
        model.generate(IDS, max_new_tokens=20)
        assert cache.drop_prefixes() == 0


@pytest.mark.parametrize("family", ["gemma2", "gemma4_text", "llama4_text", "deepseek_v3"])
@pytest.mark.parametrize("how", [{}, {"prefill_chunk_size": 3}], ids=str)
def test_an_adopted_prefix_gives_the_models_own_logits(family, how, adopted):
    model, own = make_model(family), make_model(family)
    with attach(model, pages=32, free_windows=True, reuse_prefixes=True):
        text = torch.cat([model.generate(IDS, max_new_tokens=30), IDS[:, :5]], dim=1)
        for ids, tokens in (text, 64), (IDS, 32), (IDS[:, :32], 16):
            assert_close(generated_logits(model, input_ids=ids, **how), generated_logits(own, input_ids=ids))
            assert adopted() == tokens


def test_rows_adopt_as_much_as_all_of_them_can(adopted):
    model, ids = make_model("llama"), IDS.repeat(3, 1)
    ids[2, 20] += 1
    want = generated_logits(model, input_ids=ids)
    with attach(model, pages=32, reuse_prefixes=True):
        model.generate(IDS, max_new_tokens=1)
        for tokens in 16, 32:
            assert_close(generated_logits(model, input_ids=ids), want)
            assert adopted() == tokens


@pytest.mark.parametrize(("how", "tokens"), [({"do_sample": True}, 64), ({"num_beams": 4}, 32)], ids=str)
def test_each_sample_is_published_under_its_own_tokens_and_no_beam_is(how, tokens, adopted):
    model, own = make_model("llama"), make_model("llama")
    with attach(model, pages=64, reuse_prefixes=True):
        texts = model.generate(IDS, max_new_tokens=30, num_return_sequences=4, suppress_tokens=[0], **how)  # the pad
        result = model.generate(texts, max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
        assert_close(torch.stack(result.logits, dim=1), own(result.sequences).logits[:, -4:-1])
        assert adopted() == tokens


def first_layer(model):
    return model.model.layers[0].self_attn


def swap_rows(model):
    weight = first_layer(model).k_proj.weight.data
    weight[[0, 1]] = weight[[1, 0]]


def add_adapter(model):
    attention = first_layer(model)
    attention.k_proj = torch.nn.Sequential(attention.k_proj, torch.nn.Tanh()).eval()


CHANGES = {
    "through_data": lambda model: first_layer(model).v_proj.weight.data.mul_(1.5),
    "one_bit": lambda model: first_layer(model).v_proj.weight.data.view(torch.int32)[5, 7].add_(1),
    "signs": lambda model: first_layer(model).v_proj.weight.data.neg_(),
    "one_columns_signs": lambda model: model.model.layers[0].mlp.down_proj.weight.data[:, 1].neg_(),
    "swap_rows": swap_rows,
    "small_tensor": lambda model: model.model.layers[0].input_layernorm.weight.data[3:9].mul_(2),
    "state_dict": lambda model: model.load_state_dict({name: 0.9 * each for name, each in model.state_dict().items()}),
    "buffer": lambda model: model.model.rotary_emb.inv_freq.mul_(0.5),
    "attribute": lambda model: setattr(first_layer(model), "scaling", 0.3),
    "config": lambda model: setattr(model.config, "sliding_window", 5),
    "adapter": add_adapter,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_never_meets_the_old_pages(change, adopted):
    model, own = make_model("mistral"), make_model("mistral")
    with attach(model, pages=32, reuse_prefixes=True):
        model.generate(IDS, max_new_tokens=1)
        CHANGES[change](model)
        CHANGES[change](own)
        for tokens in 0, 32:
            assert_close(generated_logits(model, input_ids=IDS), generated_logits(own, input_ids=IDS))
            assert adopted() == tokens


def test_another_precision_never_meets_the_old_pages(adopted):
    model = make_model("llama").bfloat16().float()
    with attach(model, pages=32, reuse_prefixes=True):
        model.generate(IDS, max_new_tokens=1)
        with torch.autocast(BACKEND, torch.bfloat16):
            model.generate(IDS, max_new_tokens=1)
        assert adopted() == 0
        model.bfloat16().generate(IDS, max_new_tokens=1)
        assert adopted() == 0


def test_tokens_from_weights_that_changed_during_the_call_are_not_published(adopted):
    model = make_model("llama")
    weight = first_layer(model).v_proj.weight.data

    def update(ids, scores):
        if ids.shape[1] == 45:
            weight.neg_()
        return scores

    with attach(model, pages=32, reuse_prefixes=True):
        text = model.generate(IDS, max_new_tokens=30, logits_processor=[update])
        assert "the model changed during the call" in adopted()
        model.generate(text, max_new_tokens=1)
        assert adopted() == 0
        weight.neg_()
        model.generate(text, max_new_tokens=1)
        assert adopted() == 32


def with_hook(model):
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, out: -out)
    return {}


def with_own_forward(model):
    model.model.layers[0].mlp.forward = lambda hidden: hidden
    return {}


OTHER_CALLS = {
    "inputs_embeds": lambda model: {"inputs_embeds": -model.get_input_embeddings()(IDS)},
    "position_ids": lambda model: {"position_ids": 2 * torch.arange(40, device=BACKEND)[None]},
    "attention_mask": lambda model: {"attention_mask": prompts([35], 40)["attention_mask"]},
    "not an empty": lambda model: {PAST: prefill(model, IDS[:, 20:]), "attention_mask": torch.ones_like(IDS)},
    "output_hidden_states": lambda model: {"output_hidden_states": True},
    "training": lambda model: model.train() and {},
    "hook": with_hook,
    "forward method": with_own_forward,
}


@pytest.mark.parametrize("cause", OTHER_CALLS)
def test_a_call_that_token_ids_do_not_determine_neither_adopts_nor_publishes(cause, adopted):
    model, own = make_model("llama"), make_model("llama")
    want = generated_logits(own, 20, input_ids=IDS, **OTHER_CALLS[cause](own))
    with attach(model, pages=32, reuse_prefixes=True) as cache:
        model.generate(IDS, max_new_tokens=1)
        assert_close(generated_logits(model, 20, input_ids=IDS, **OTHER_CALLS[cause](model)), want)
        assert cause in adopted()
        assert cache.drop_prefixes() == 2


def test_a_wrapper_that_prepares_other_inputs_does_not_adopt_the_plain_models_pages(adopted):
    model = make_model("llama")
    own = model.prepare_inputs_for_generation

    class Wrapper:
        def prepare(self, *args, **kwargs):
            inputs = own(*args, **kwargs)
            return inputs | {"input_ids": None, "inputs_embeds": -model.get_input_embeddings()(inputs["input_ids"])}

    def logits_with(prepare):
        model.prepare_inputs_for_generation = prepare
        return generated_logits(model, inputs=IDS)

    want = logits_with(Wrapper().prepare)
    with attach(model, pages=32, reuse_prefixes=True):
        for tokens in 0, 32:
            logits_with(own)
            assert adopted() == tokens
        assert_close(logits_with(Wrapper().prepare), want)
        assert "prepare_inputs_for_generation" in adopted()


def test_an_early_exit_publishes_none_of_its_layers():
    model = make_model("llama")
    want = model.generate(IDS, max_new_tokens=10)
    with attach(model, pages=32, reuse_prefixes=True) as cache:
        assert torch.equal(model.generate(IDS, max_new_tokens=10, assistant_early_exit=1), want)
        assert cache.drop_prefixes() == 0


def test_rotary_frequencies_that_follow_the_length_are_not_reused(adopted):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    model = make_model("llama", rope_parameters=rope, max_position_embeddings=32)
    with attach(model, pages=32, reuse_prefixes=True) as cache:
        model.generate(IDS, max_new_tokens=1)
        assert "rotary frequencies" in adopted()
        assert cache.drop_prefixes() == 0


def test_a_model_that_could_never_reuse_a_prefix_is_refused():
    hybrid = make_model("lfm2", layer_types=["conv", "full_attention"])
    with pytest.raises(attnd.UnsupportedModel, match=r"recurrent state.* leave reuse_prefixes off"):
        attach(hybrid, pages=8, reuse_prefixes=True)
    with pytest.raises(attnd.UnsupportedModel, match="fills 2 of the cache's 3 layers"):
        attach(make_model("llama"), pages=8, layers=3, reuse_prefixes=True)


def test_detach_takes_the_overrides_away():
    model = make_model("llama")
    with attach(model, pages=8, reuse_prefixes=True) as cache:
        detach(model)
        model.generate(IDS, max_new_tokens=1)
        assert "generate" not in vars(model) and cache.drop_prefixes() == 0
