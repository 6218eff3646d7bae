"""A real model, which is downloaded on the first run."""

import pytest
import torch
from model_support import prefill, resume
from support import BACKEND, PRETRAINED
from transformers import AutoModelForCausalLM, AutoTokenizer

from attnd.transformers import attach, detach

pytestmark = pytest.mark.pretrained

SHAPE = {"layers": 30, "kv_heads": 3, "head_dim": 64}
QUESTIONS = ["What is the capital of France?", "Write a short poem about rain.", "Why is the sky blue? Be brief.", "Hi"]
TEXT = (
    "A lighthouse keeper on a small island kept a log of every ship that passed. On the first day he wrote down three "
    "fishing boats and a ferry. On the second day the fog was so thick that he saw nothing, but he heard two horns. On "
    "the third day a storm broke the great lamp, and he stood all night on the gallery with a lantern in each hand, so "
    "that the ferry could find the harbour."
)


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(PRETRAINED, padding_side="left")


@pytest.fixture(scope="module")
def loaded():
    return AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32).to(BACKEND)


@pytest.fixture
def model(loaded):
    with torch.no_grad():
        yield loaded
    detach(loaded)


# The tolerances are the formats' own: f16 has 11 bits and bf16 has 8, and 30 layers add their errors.
@pytest.mark.parametrize(("kv_dtype", "tolerance"), [("f16", 0.01), ("bf16", 0.08)])
@pytest.mark.parametrize("make_cache", ["engine", "client"], indirect=True)
def test_logits_over_64_forced_steps(make_cache, model, tokenizer, kv_dtype, tolerance):
    ids = tokenizer(TEXT, return_tensors="pt").input_ids.to(BACKEND)
    want = model(ids).logits[0, -64:]
    attach(model, make_cache(**SHAPE, kv_dtype=kv_dtype))
    past = prefill(model, ids[:, :-64])
    got = torch.cat([resume(model, past, token)[0] for token in ids[:, -64:].split(1, dim=1)])
    assert ((got - want).norm(dim=1) / want.norm(dim=1)).max() < tolerance


def test_greedy_text_of_a_padded_batch(make_cache, model, tokenizer):
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")

    def generate():
        return tokenizer.batch_decode(model.generate(**batch.to(BACKEND), max_new_tokens=24, do_sample=False))

    want = generate()
    attach(model, make_cache(**SHAPE, kv_dtype="f16"))
    assert generate() == want
    assert "Paris" in want[0]
