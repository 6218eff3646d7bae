"""Only a multimodal model's text decoder goes to attnd."""

import pytest
import torch
import transformers
from model_support import SMALL, assert_same_on_attnd, generated_logits, prompts
from model_support import no_grad as no_grad
from support import BACKEND
from tiny_models import TEXT_TOKENS, tiny_model

import attnd
from attnd.transformers import attach, detach

IMAGE = 199
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWER |= {"image_size": 8, "patch_size": 4}  # an image is 4 tokens
FAMILIES = {
    "llava": ({"model_type": "llama"}, "clip_vision_model", {}),
    "gemma3": (
        {"model_type": "gemma3_text", "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
        "siglip_vision_model",
        {"mm_tokens_per_image": 4},
    ),
    "paligemma": (
        {"model_type": "gemma", "use_bidirectional_attention": False},
        "siglip_vision_model",
        {"projection_dim": 64},
    ),
}


def make_model(family):
    text, tower, rest = FAMILIES[family]
    parts = {"text_config": SMALL | text, "vision_config": TOWER | {"model_type": tower}}
    config = transformers.AutoConfig.for_model(family, **parts, **rest, image_token_index=IMAGE)
    torch.manual_seed(0)
    attention = {"text_config": "eager", "vision_config": "sdpa"}
    return (
        transformers.AutoModelForImageTextToText.from_config(config, attn_implementation=attention).eval().to(BACKEND)
    )


def text():
    batch = prompts([12, 9])
    batch["input_ids"].clamp_(max=IMAGE - 1)
    return batch


def text_and_images():
    batch = text()
    batch["input_ids"][:, 5:9] = IMAGE
    return batch | {"pixel_values": torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(2)).to(BACKEND)}


def test_images_under_a_causal_mask():
    model = make_model("llava")
    assert_same_on_attnd(model, lambda: generated_logits(model, **text_and_images()))


def test_a_prefix_is_published_for_text_but_not_for_images():
    model = make_model("llava")
    with attach(model, pages=32, page_size=4, reuse_prefixes=True) as cache:
        for batch, pages in (text_and_images(), 0), (text(), 3):
            model.generate(**{name: each[:1] for name, each in batch.items()}, max_new_tokens=1)
            assert cache.drop_prefixes() == pages


def test_a_model_that_takes_no_text_without_an_image():
    model = tiny_model("blip-2", "Blip2ForConditionalGeneration").to(BACKEND)
    pixels = torch.randn(1, 3, 224, 224).to(BACKEND)
    model.config.image_token_index = IMAGE
    assert_same_on_attnd(model, lambda: generated_logits(model, pixel_values=pixels))


def test_a_model_that_has_kept_offsets_from_a_larger_batch():
    model = tiny_model("qwen3_vl", "Qwen3VLForConditionalGeneration").to(BACKEND)
    ids = torch.tensor([TEXT_TOKENS[:5], TEXT_TOKENS[1:6]], device=BACKEND)
    assert_same_on_attnd(model, lambda: generated_logits(model, input_ids=ids))


@pytest.mark.parametrize(("family", "text_type"), [("gemma3", 0), ("paligemma", 1)])
def test_text_with_token_type_ids(family, text_type):
    model, batch = make_model(family), text()
    types = torch.full_like(batch["input_ids"], text_type)
    assert_same_on_attnd(model, lambda: generated_logits(model, **batch, token_type_ids=types))


@pytest.mark.parametrize("family", ["gemma3", "paligemma"])
def test_images_that_attend_in_both_directions_are_refused(family):
    model, batch = make_model(family), text_and_images()
    types = (batch["input_ids"] == IMAGE) == (family == "gemma3")
    with attach(model, pages=8) as cache:
        with pytest.raises(attnd.UnsupportedModel, match=r"bidirectional.* image"):
            model(**batch, token_type_ids=types.long())
        assert cache.list_sequences() == []


def test_the_tower_keeps_its_attention_and_each_part_gets_its_own_back():
    model, pixels = make_model("gemma3"), text_and_images()["pixel_values"]

    def attention(part):
        return [module.config._attn_implementation for module in part.modules() if hasattr(module, "config")]

    tower = model.model.vision_tower
    want, before = tower(pixels)[0], attention(model)
    attach(model, pages=8)
    assert set(attention(tower)) == {"sdpa"}
    assert torch.equal(tower(pixels)[0], want)
    detach(model)
    assert attention(model) == before
