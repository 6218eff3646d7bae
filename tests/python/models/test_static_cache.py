"""A static cache runs on attnd.ops, and its decode step compiles into one graph."""

import copy
import pickle

import pytest
import torch
from model_support import PAST, generated_and_own_logits, generated_logits, make_model, prompts, resume
from model_support import no_grad as no_grad
from support import BACKEND, assert_close
from torch._dynamo.utils import counters
from transformers import CompileConfig, StaticCache

import attnd
from attnd.transformers import attach, detach

EAGER = {"cache_implementation": "static", "disable_compile": True}
SAMPLES = {"do_sample": True, "num_return_sequences": 3}
IDS = prompts([80, 80])["input_ids"]


def compiled(backend):
    """On a GPU, as the library compiles by default: into CUDA graphs."""
    config = CompileConfig(fullgraph=True, **{} if BACKEND == "cuda" else {"backend": backend, "mode": None})
    config._compile_all_devices = True
    return {"cache_implementation": "static", "compile_config": config}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss"])
@pytest.mark.parametrize(
    "how", [SAMPLES, {"num_beams": 3, "num_return_sequences": 2}, {"prefill_chunk_size": 25}], ids=str
)
def test_generate_has_the_models_own_logits(family, how):
    model = make_model(family)
    with attach(model, pages=1):
        assert_close(*generated_and_own_logits(model, prompts([60, 3, 32]), 40, **how, **EAGER))


def test_a_window_that_is_longer_than_the_cache():
    model = make_model("gemma2", sliding_window=4096)
    with attach(model, pages=1):
        assert_close(*generated_and_own_logits(model, prompts([30, 3]), 8, **SAMPLES, **EAGER))


@pytest.mark.parametrize(("family", "backend"), [("llama", "aot_eager"), ("gemma2", "eager")])
def test_one_graph_serves_every_step_of_every_call(family, backend):
    """The second call's rows outgrow gemma2's window, and both calls' rows cross pages."""
    model, how = make_model(family, sliding_window=20 if family == "gemma2" else None), compiled(backend) | SAMPLES
    with attach(model, pages=1):
        model.generate(**prompts([50, 31]), max_new_tokens=20, **how)
        assert_close(*generated_and_own_logits(model, prompts([4, 12]), 40, **how))
    assert counters["stats"]["unique_graphs"] == 1
    assert not counters["inductor"]["cudagraph_skips"]


def test_a_cache_that_only_a_cycle_holds_leaves_its_graph_to_the_next():
    model = make_model("llama", num_hidden_layers=1)
    with attach(model, pages=1):
        for _ in range(2):
            result = model.generate(IDS[:, :9], max_new_tokens=4, return_dict_in_generate=True, **compiled("eager"))
            result[PAST].itself = result[PAST]
            del result
    assert counters["stats"]["unique_graphs"] == 1


def test_a_forward_that_the_user_has_compiled():
    model = make_model("llama", num_hidden_layers=1)
    with attach(model, pages=1):
        model.forward = torch.compile(model.forward, fullgraph=True, backend="eager")
        got = generated_logits(model, **prompts([12, 5]), **EAGER)
    del model.forward
    detach(model)
    assert_close(got, generated_logits(model, **prompts([12, 5])))


def test_a_loop_of_the_users_own_compiles_once():
    model = make_model("llama", num_hidden_layers=1)
    want = model(IDS).logits[:, 30:35]
    attach(model, pages=1)
    resume(model, past := StaticCache(model.config, 80), IDS[:, :30])
    step, logits = torch.compile(model, fullgraph=True, backend="eager"), []
    for end in range(31, 36):
        given = {"attention_mask": torch.ones_like(IDS[:, :end]), "next_sequence_length": 1, PAST: past}
        logits.append(step(**model.prepare_inputs_for_generation(IDS[:, :end], **given)).logits)
    assert_close(torch.cat(logits, dim=1), want)
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize(("family", "window"), [("llama", None), ("gemma2", 4096)])
def test_a_prompt_is_kept_once_and_its_padding_not_at_all(family, window):
    model = make_model(family, sliding_window=window)
    with attach(model, pages=1):
        how = EAGER | {"do_sample": True, "num_return_sequences": 8, "return_dict_in_generate": True}
        [pool] = model.generate(**prompts([640, 64]), max_new_tokens=8, **how)[PAST].pools
    assert pool._pages == 20 + 2 + 2 * 16  # a row has a page of its own, and a spare one


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_forward_passes_with_copies_crops_and_resets(family):
    model = make_model(family)
    want = model(IDS).logits
    attach(model, pages=1)
    past = StaticCache(model.config, 80)
    resume(model, past, IDS[:, :5].flip(1))
    past.reset()
    assert_close(resume(model, past, IDS[:, :40], torch.ones_like(IDS)), want[:, :40])
    twin = copy.deepcopy(past)
    twin.batch_repeat_interleave(2)
    resume(model, twin, IDS[:, :3].repeat(2, 1))
    twin.crop(-3)
    assert_close(resume(model, past, IDS[:, 40:]), want[:, 40:])
    rows = [0, 0, 1, 1]
    assert_close(resume(model, twin, IDS[rows, 40:]), want[rows, 40:])


def test_single_tokens_across_a_page_a_crop_and_a_change_of_mode():
    model = make_model("llama")
    want = model(IDS).logits
    attach(model, pages=1)
    past = StaticCache(model.config, 80)
    resume(model, past, IDS[:, :28])
    for column in [28, 29, 30, 29, *range(30, 36)]:
        past.crop(column - int(past.get_seq_length()))
        with torch.inference_mode(column == 32), torch.no_grad():
            assert_close(resume(model, past, IDS[:, column : column + 1]), want[:, column : column + 1])


def test_two_living_caches_keep_their_own_plans():
    model = make_model("llama")
    want = model(IDS).logits
    attach(model, pages=1)
    passes = [(IDS[:1, :7], StaticCache(model.config, 80)), (IDS[:, :9], StaticCache(model.config, 80))]
    prepare = model.prepare_inputs_for_generation
    first, second = [prepare(ids, attention_mask=torch.ones_like(ids), **{PAST: past}) for ids, past in passes]
    assert_close(model(**first).logits, want[:1, :7])
    assert_close(model(**second).logits, want[:, :9])


def test_a_windowed_layer_gives_back_the_room_of_a_long_prompt():
    model, batch = make_model("mistral"), prompts([500, 70])
    with attach(model, pages=1):
        assert_close(*generated_and_own_logits(model, batch, 40, **SAMPLES, **EAGER))
    with attach(model, pages=1):
        [pool] = model.generate(**batch, max_new_tokens=2, return_dict_in_generate=True, **EAGER)[PAST].pools
    assert pool._pages == 2 * 3  # a window may straddle two pages, and a row has a spare one


def test_inputs_that_were_prepared_before_the_rows_were_reordered():
    model = make_model("llama")
    want = model(IDS[:, :9]).logits[:, 8:]
    attach(model, pages=1)
    resume(model, past := StaticCache(model.config, 80), IDS[:, :8].flip(0))
    given = {"attention_mask": torch.ones_like(IDS[:, :9]), "next_sequence_length": 1, PAST: past}
    inputs = model.prepare_inputs_for_generation(IDS[:, :9], **given)
    past.reorder_cache(torch.tensor([1, 0]))
    assert_close(model(**inputs).logits, want)


def test_an_fp8_cache_is_as_in_the_engine():
    model, batch = make_model("llama").bfloat16(), prompts([40, 9])
    with attach(model, pages=16, kv_dtype="fp8", cache_scales=(0.5, 0.25)):
        how = batch | {"num_beams": 2, "tokens": 2}
        assert_close(generated_logits(model, **how, **EAGER), generated_logits(model, **how), 0.05)  # of bf16


def test_a_refused_pass_leaves_the_cache_as_it_was():
    model = make_model("llama")
    want = model(IDS).logits[:, 8:]
    attach(model, pages=1)
    resume(model, past := StaticCache(model.config, 80), IDS[:, :8])
    weight = model.model.layers[1].self_attn.k_proj.weight
    weight *= 2**20
    with pytest.raises(attnd.UnsupportedModel, match="layer 1's keys"):
        resume(model, past, IDS[:, 8:])
    weight /= 2**20
    assert_close(resume(model, past, IDS[:, 8:]), want)


def test_what_cannot_be_done_says_why(shared_daemon):
    model, windowed = make_model("llama"), make_model("mistral")
    mask = torch.ones_like(IDS[:, :9])
    holed = mask.index_fill(1, torch.tensor([0], device=BACKEND), 0)

    def filled(model, columns=8):
        resume(model, past := StaticCache(model.config, 40), IDS[:, :columns])
        return past

    def crop_past_the_window():
        resume(windowed, past := filled(windowed, 64), IDS[:, :1])
        past.crop(-60)
        resume(windowed, past, IDS[:, :1])

    def on_a_daemon():
        with attnd.connect(shared_daemon(kv_dtype="f16").address, name="static") as client:
            attach(model, client)
            filled(model)

    foreign = filled(model)
    attach(model, pages=1)
    attach(windowed, pages=1)
    for call, reason in [
        (lambda: resume(model, foreign, IDS[:, :1]), "filled without attnd"),
        (lambda: resume(model, filled(model), IDS), "room for 40 tokens, but needs 88"),
        (lambda: resume(model, filled(model), IDS[:, :1], holed), "not what it was"),
        (lambda: resume(model, filled(model), IDS[:1, :1]), "not what it was"),
        (lambda: resume(model, filled(model), IDS[:, :1], holed.flip(1)), "pad on the left"),
        (lambda: resume(model, StaticCache(windowed.config, 40), IDS[:, :20]), "window is not the mask's"),
        (lambda: resume(windowed, filled(model), IDS[:, :1]), "belongs to another model"),
        (lambda: resume(make_model("llama"), filled(model), IDS[:, :1]), "model that is not attached"),
        (lambda: filled(model).layers[0].keys, "use a DynamicCache to read"),
        (lambda: pickle.dumps(filled(model)), "cannot be saved"),
        (crop_past_the_window, "have left its window"),
        (on_a_daemon, "attached to a daemon"),
    ]:
        with pytest.raises(attnd.UnsupportedModel, match=reason):
            call()
