"""Windows that give their pages back: whatever needs a freed token gets it from a fork, or is refused."""

import copy
import io
import random

import pytest
import torch
from model_support import PAST, assert_same_on_attnd, make_model, prefill, prompts, resume
from model_support import no_grad as no_grad
from support import BACKEND, assert_close
from transformers import DynamicCache

import attnd
from attnd.transformers import attach, detach

IDS = prompts([60, 60])["input_ids"]
FREEING = {"free_windows": True, "page_size": 2, "pages": 2048}


def steps(model, past, ids):
    return torch.cat([resume(model, past, token) for token in ids.split(1, dim=1)], dim=1)


def test_a_long_answer_fits_in_the_pages_of_one_window():
    model, prompt = make_model("mistral"), prompts([10])
    want = model.generate(**prompt, max_new_tokens=100)
    with attach(model, pages=2, free_windows=True):
        assert torch.equal(model.generate(**prompt, max_new_tokens=100), want)
    with attach(model, pages=2), pytest.raises(attnd.NoPages):
        model.generate(**prompt, max_new_tokens=100)


def test_by_default_a_cache_can_be_cropped_to_any_length():
    model = make_model("gemma2")

    def run():
        steps(model, past := DynamicCache(), IDS[:, :40])
        past.crop(-35)
        return resume(model, past, IDS[:, 40:])

    assert_same_on_attnd(model, run)


@pytest.mark.parametrize("family", ["gemma2", "llama4_text"])
def test_a_crop_to_before_the_last_pass_is_refused_and_changes_nothing(family):
    model = make_model(family)
    want = model(IDS[:, :44]).logits[:, 38:]
    with attach(model, **FREEING):
        past = prefill(model, IDS[:, :36])
        resume(model, past, IDS[:, 36:40])
        with pytest.raises(attnd.UnsupportedModel, match=r"cannot crop this cache to 35 .* activate_past_recording"):
            past.crop(-5)
        past.crop(-2)
        assert_close(resume(model, past, IDS[:, 38:44]), want)


def test_a_layer_that_should_have_every_token_cannot_be_read_once_some_are_freed():
    model = make_model("mistral")
    want = model(IDS[:, :24]).logits[:, 20:]
    with attach(model, **FREEING):
        steps(model, past := DynamicCache(), IDS[:, :20])
        with pytest.raises(attnd.UnsupportedModel, match=r"window has freed .* DynamicCache\(config"):
            list(past)
        assert_close(resume(model, past, IDS[:, 20:24]), want)


@pytest.mark.parametrize("family", ["mistral", "gemma2", "llama4_text"])
def test_the_models_own_attention_goes_on_from_what_is_left(family):
    model, (ids, mask) = make_model(family), prompts([50, 31, 14]).values()
    want = model(ids, mask).logits[:, 42:]
    with attach(model, **FREEING):
        past = prefill(model, ids[:, :40], mask[:, :40])
        resume(model, past, ids[:, 40:42], mask[:, :42])
        detach(model)
        assert_close(resume(model, past, ids[:, 42:], mask), want)


@pytest.mark.parametrize("family", ["mistral", "gemma2"])
def test_a_draft_with_windows_is_taken_back(family):
    model, draft, prompt = make_model(family), make_model(family, intermediate_size=32), prompts([20])
    draft.generation_config.update(num_assistant_tokens=7, assistant_confidence_threshold=0)
    want = model.generate(**prompt, max_new_tokens=16)
    with attach(model, **FREEING) as cache:
        attach(draft, cache)
        assert torch.equal(model.generate(**prompt, max_new_tokens=16, assistant_model=draft), want)


def reloaded(past):
    torch.save(past, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("family", ["gemma2", "llama4_text"])
@pytest.mark.parametrize("seed", range(3))
def test_a_cache_that_records_is_cropped_across_passes(family, seed):
    """Each pass is compared with one over the whole text, which needs no cache."""
    model, own, draw = make_model(family), make_model(family), random.Random(seed)
    ids, mask = prompts([14, 5, 9]).values()
    with attach(model, **FREEING) as cache:
        past = DynamicCache(config=model.config)
        past.activate_past_recording()
        resume(model, past, ids, mask)
        for _ in range(10):
            past.crop(0)
            start = ids.shape[1]
            for _ in range(draw.randint(1, 4)):
                if draw.random() < 0.3:
                    rows = torch.tensor(draw.choices(range(len(ids)), k=3), device=BACKEND)
                    past.reorder_cache(rows)
                    ids, mask = ids[rows], mask[rows]
                count = draw.randint(1, 3)
                new = torch.tensor([draw.choices(range(1, 200), k=count) for _ in ids], device=BACKEND)
                ids, mask = torch.cat([ids, new], dim=1), torch.nn.functional.pad(mask, (0, count), value=1)
                assert_close(resume(model, past, new, mask), own(ids, mask, use_cache=False).logits[:, -count:])
            past = draw.choice([copy.deepcopy, reloaded, copy.copy])(past)
            end = draw.randint(start, ids.shape[1])
            past.crop(end - ids.shape[1])
            ids, mask = ids[:, :end], mask[:, :end]
        resume(model, past, ids[:, -1:], torch.nn.functional.pad(mask, (0, 1), value=1))
        past.crop(0)
        assert len(cache.list_sequences()) == 3


def test_a_window_that_has_grown_since_attach_is_refused():
    model = make_model("mistral")
    with attach(model, **FREEING):
        model.config.sliding_window = 20
        with pytest.raises(attnd.UnsupportedModel, match=r"its window .* attach again"):
            model(IDS, **{PAST: DynamicCache()})


def test_a_cache_that_is_given_has_its_own_windows(cache):
    with pytest.raises(attnd.Malformed, match="free_windows would set up a new engine"):
        attach(make_model("mistral"), cache, free_windows=True)
