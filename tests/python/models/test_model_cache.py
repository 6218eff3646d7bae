"""Whatever is done to an attached model's cache object, it behaves as a DynamicCache does."""

import copy
import io
import random

import pytest
import torch
from model_support import PAST, assert_same_on_attnd, make_model, prefill, prompts, resume
from model_support import no_grad as no_grad
from support import BACKEND, assert_close, lengths
from transformers import DynamicCache

import attnd
from attnd.transformers import attach, detach

IDS = prompts([16, 16])["input_ids"]
PROMPT, REST = IDS[:, :12], IDS[:, 12:]


def saved(past):
    file = io.BytesIO()
    torch.save(past, file)
    return file.getvalue()


def reloaded(past):
    return torch.load(io.BytesIO(saved(past)), weights_only=False)


def with_copied_layers(past):
    twin = copy.copy(past)
    twin.layers = list(map(copy.copy, past.layers))
    return twin


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("duplicate", [DynamicCache, reloaded, copy.deepcopy, copy.copy, with_copied_layers])
def test_a_duplicate_and_its_source_both_go_on(family, duplicate):
    model = make_model(family)

    def run():
        past = prefill(model, IDS[:, :7])
        twin = duplicate(past)
        return [resume(model, twin, REST), resume(model, past, REST.flip(0)), resume(model, twin, REST[:, :1])]

    assert_same_on_attnd(model, run)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_its_tensors_are_the_models_own_and_reading_them_changes_nothing(family):
    model = make_model(family)

    def run():
        past = prefill(model, PROMPT)
        iterated = [tensor for keys, values, _ in past for tensor in (keys, values)]
        return [*iterated, resume(model, past, REST), past.layers[0].values, past.layers[1].keys]

    assert_same_on_attnd(model, run)


def assign(past, other):
    past.layers[1].keys, past.layers[1].values = other.layers[1].keys, other.layers[1].values


def swap_layers(past, other):
    past.layers.reverse()


def take_a_layer(past, other):
    past.layers[0] = other.layers[0]


def shorten_by_assignment(past, other):
    for layer in past.layers:
        layer.keys, layer.values = layer.keys[:, :, 5:], layer.values[:, :, 5:]


def append_by_hand(past, other):
    for index, (keys, values, _) in enumerate(other):
        past.update(keys, values, index)


EDITS = {edit.__name__: edit for edit in (assign, swap_layers, take_a_layer, shorten_by_assignment, append_by_hand)}
EDITS["in_place"] = lambda past, _: past.layers[0].values[:, :, 2:9].mul_(-3)
EDITS["reorder_one_layer"] = lambda past, _: past.layers[1].reorder_cache(torch.tensor([1, 1]))
EDITS["select_by_slice"] = lambda past, _: [past.batch_repeat_interleave(2), past.batch_select_indices(slice(2))]
EDITS["crop_all"] = lambda past, _: past.crop(-20)


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_counts(edit):
    model = make_model("llama")

    def run():
        past = prefill(model, PROMPT)
        EDITS[edit](past, prefill(model, PROMPT.flip(1)))
        return resume(model, past, REST)

    assert_same_on_attnd(model, run)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("seed", range(4))
def test_random_operations_on_padded_batches(family, seed):
    model, batch = make_model(family), prompts([12, 5, 8])

    def run():
        draw, logits = random.Random(seed), []
        past = DynamicCache(config=model.config)
        past.activate_past_recording()
        resume(model, past, *batch.values())
        past.crop(0)  # a cache that records expects one after each pass
        live = [(past, batch["attention_mask"])]
        for _ in range(30):
            past, mask = live.pop(draw.randrange(len(live)))
            match draw.randrange(5):
                case 0:
                    live.append((draw.choice([copy.deepcopy, with_copied_layers, reloaded])(past), mask))
                case 1:
                    rows = draw.choices(range(len(mask)), k=draw.randint(1, 4))
                    past.batch_select_indices(torch.tensor(rows))
                    mask = mask[rows]
                case 2:
                    draw.choice(past.layers).values.mul_(0.8)
            ids = torch.tensor([draw.choices(range(1, 200), k=3) for _ in mask], device=BACKEND)
            mask = torch.nn.functional.pad(mask, (0, 3), value=1)
            logits.append(resume(model, past, ids, mask))
            past.crop(-(dropped := draw.randrange(3)))
            live.append((past, mask[:, : mask.shape[1] - dropped]))
        return logits

    assert_same_on_attnd(model, run)


def test_a_cache_goes_between_the_models_own_attention_and_attnds():
    model = make_model("gemma2")
    want = model(IDS).logits[:, 12:]
    past = prefill(model, PROMPT)
    with attach(model, pages=8) as cache:
        first = resume(model, past, REST[:, :2])
        assert list(lengths(cache).values()) == [[14, 14]] * 2
        detach(model)
        assert_close(torch.cat([first, resume(model, past, REST[:, 2:])], dim=1), want)
        assert cache.list_sequences() == []


def test_a_saved_cache_does_not_need_attnd():
    model = make_model("gemma2")
    with attach(model, pages=8) as cache:
        past = prefill(model, PROMPT)
        assert b"attnd" not in saved(past)
        assert len(cache.list_sequences()) == 2


def test_beams_and_copies_move_no_tensors(monkeypatch):
    model = make_model("gemma2")
    with attach(model, pages=64) as cache:
        monkeypatch.setattr(cache, "read", None)
        past = copy.deepcopy(prefill(model, PROMPT))
        past.batch_repeat_interleave(3)
        model.generate(IDS, **{PAST: past}, num_beams=3, max_new_tokens=4)
        assert len(cache.list_sequences()) == 6


def test_what_cannot_be_done_names_attnd_and_the_way_out():
    model = make_model("gemma2")
    windowed = prefill(model, PROMPT)
    with attach(model, pages=16):
        resume(model, windowed, REST[:, :1])
        with pytest.raises(attnd.UnsupportedModel, match=r"attnd cannot crop .* activate_past_recording"):
            windowed.crop(-3)
    with pytest.raises(attnd.StaleHandle, match=r"attnd could not return .*closed.* start with an empty one"):
        list(windowed)


def test_layers_of_different_lengths_are_refused_and_stay_so():
    model = make_model("llama")
    attach(model, pages=8)
    past = prefill(model, PROMPT)
    past.layers[1].crop(-1)
    with pytest.raises(attnd.UnsupportedModel, match="layer 1 has 11 tokens, but attnd needs 12"):
        resume(model, past, REST)
    assert [layer.get_seq_length() for layer in past.layers] == [12, 11]
