"""`generate` computes and keeps a prompt once, however many rows go on from it."""

import pytest
import torch
from model_support import PAST, generated_and_own_logits, generated_logits, make_model, prompts
from model_support import no_grad as no_grad
from support import FREE_PAGES, assert_close

from attnd.transformers import attach

SAMPLES = {"do_sample": True, "num_return_sequences": 8}


@pytest.mark.parametrize(
    "how", [SAMPLES, {"num_beams": 8, "num_return_sequences": 8}, SAMPLES | {"prefill_chunk_size": 50}], ids=str
)
def test_samples_and_beams_fit_in_a_pool_that_holds_each_prompt_once(how):
    """The prompts take 6 and 4 pages, and each of the 16 rows takes one."""
    model = make_model("llama")
    with attach(model, pages=6 + 4 + 16 + 1):
        assert_close(*generated_and_own_logits(model, prompts([96, 64]), 6, **how))


def pages_taken(model, cache, **inputs):
    result = model.generate(**inputs, max_new_tokens=2, return_dict_in_generate=True)
    assert result[PAST].get_seq_length() == 33
    return FREE_PAGES - cache.describe().cache.free_pages


def test_rows_are_shared_only_if_all_their_inputs_are_equal(make_cache):
    model, cache, ids = make_model("llama"), make_cache(kv_dtype="f16"), prompts([32])["input_ids"].repeat(3, 1)
    embeds, mask = model.get_input_embeddings()(ids), torch.ones_like(ids)
    embeds[2, 5] += 1
    mask[0, 0] = 0
    cases = [{"input_ids": ids}, {"inputs_embeds": embeds}, {"input_ids": ids, "attention_mask": mask}]
    wants = [generated_logits(model, **inputs) for inputs in cases]
    attach(model, cache)
    assert [pages_taken(model, cache, **inputs) for inputs in cases] == [2 + 3, 2 * 2 + 3, 2 * 2 + 2]
    for inputs, want in zip(cases, wants, strict=True):
        assert_close(generated_logits(model, **inputs), want)


def test_hidden_states_have_every_row():
    model, ids = make_model("llama"), prompts([12, 12])["input_ids"].repeat_interleave(2, dim=0)

    def prompt_states():
        result = model.generate(ids, max_new_tokens=1, output_hidden_states=True, return_dict_in_generate=True)
        return torch.stack(result.hidden_states[0])

    want = prompt_states()
    with attach(model, pages=8):
        assert_close(prompt_states(), want)


def test_a_hook_on_the_model_itself_sees_every_row():
    model, seen = make_model("llama"), []
    model.register_forward_hook(lambda module, args, out: seen.append(len(out.logits)))
    with attach(model, pages=16):
        model.generate(**prompts([12]), max_new_tokens=2, **SAMPLES)
    assert seen[-2:] == [8, 8]


def test_a_hook_that_treats_rows_differently_sees_them_all():
    model, ids = make_model("llama"), prompts([12])["input_ids"].repeat(2, 1)
    steering = torch.randn(2, 1, 64).to(model.device)
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, out: out + steering[: len(out)])
    want = generated_logits(model, input_ids=ids)
    with attach(model, pages=8):
        assert_close(generated_logits(model, input_ids=ids), want)
