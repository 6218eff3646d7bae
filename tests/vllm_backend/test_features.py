"""Under each of vLLM's features, its log-probabilities on attnd are those of transformers."""

import logging

import pytest
import torch
from conftest import ON_GPU
from served import PAGE, TOLERANCE, prompts, seeded
from vllm.logger import _print_info_once

from attnd.ops import Attention, attend_varlen

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU, and ATTND_BACKEND=cuda")


def test_chunks_mixed_steps_and_samples_of_a_cached_prefix(serve):
    served = serve(seeded("qwen3"), async_scheduling=True)
    assert served.error(prompts(300, 1, 70), n=3) < TOLERANCE
    assert served.count("prefix_cache_hits") >= 4 * 288


def test_the_comparison_fails_if_rows_read_their_second_page_for_their_first(serve, monkeypatch):
    def plan_wrongly(attention, table, *rest, plan=Attention.plan):
        plan(attention, torch.cat([table[:, 1:2], table[:, 1:]], 1), *rest)

    monkeypatch.setattr(Attention, "plan", plan_wrongly)
    assert serve(seeded("qwen3")).error(prompts(40, 1)) > 10 * TOLERANCE


def test_one_log_line_says_that_attnd_is_in_use(serve, monkeypatch):
    records = []
    monkeypatch.setattr(logging.getLogger("vllm.attnd"), "filters", [records.append])  # vLLM resets its handlers
    _print_info_once.cache_clear()
    serve(seeded("qwen3"), enforce_eager=True, beside_flash_attention=False)
    assert sum("Using attnd" in each.getMessage() for each in records) == 1


def test_a_step_is_planned_once_for_all_its_layers(serve, monkeypatch):
    served, plans, plan = serve(seeded("qwen3"), enforce_eager=True), [], Attention.plan
    monkeypatch.setattr(Attention, "plan", lambda *arguments: plans.append(plan(*arguments)))
    assert served.error(prompts(5, 1), max_tokens=3) < TOLERANCE
    assert len(plans) == 3


def test_preemption(serve):
    served = serve(seeded("qwen3"), num_gpu_blocks_override=6, max_model_len=4 * PAGE)
    assert served.error(prompts(0, 30, 31), max_tokens=5) < TOLERANCE
    assert served.count("num_preemptions") > 0


@pytest.mark.parametrize("in_one_group", [False, True])
def test_windows_and_soft_caps(serve, in_one_group, monkeypatch):
    monkeypatch.setattr("vllm.config.model._FLOAT16_NOT_SUPPORTED_MODELS", {})  # this one is too small to overflow
    model = seeded("gemma2", sliding_window=24, attn_logit_softcapping=2.0, query_pre_attn_scalar=16)
    served = serve(model, disable_hybrid_kv_cache_manager=in_one_group)
    assert served.error(prompts(60, 2, 90)) < TOLERANCE


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", TOLERANCE), ("bfloat16", 8 * TOLERANCE)])
def test_sinks(serve, dtype, tolerance):
    """FlashAttention has sinks only in bf16, which has three bits fewer."""
    model = seeded(
        "granite_swa",
        attention_multiplier=1 / 8,
        sliding_window=24,
        layer_types=["sliding_attention", "full_attention"],
    )
    for layer in model.model.layers:
        layer.self_attn.sinks.data = torch.tensor([-1.0, 2, 4, 6])
    served = serve(model, dtype=dtype, beside_flash_attention=dtype == "bfloat16")
    assert served.error(prompts(40, 2)) < tolerance


@needs_gpu  # Triton's interpreter cannot run vLLM's convolution
def test_a_hybrid_models_attention_layers(serve):
    model = seeded("lfm2", layer_types=["conv", "full_attention"], conv_dim=256, block_dim=256, block_ff_dim=128)
    assert serve(model).error(prompts(20, 2, 9)) < TOLERANCE


def test_an_fp8_cache_has_the_checkpoints_scales(serve):
    """Values are so small that they would round to nothing without their scales."""
    model = seeded("qwen3")
    for layer in model.model.layers:
        layer.self_attn.v_proj.weight.data /= 1024
        layer.self_attn.o_proj.weight.data *= 1024
    served = serve(model, dtype="bfloat16", kv_cache_dtype="fp8", enable_prefix_caching=False)
    unscaled = served.error(prompts(40, 2))

    def set_scales(model):
        for layer in model.model.layers:
            layer.self_attn.attn._k_scale.fill_(1 / 8)
            layer.self_attn.attn._v_scale.fill_(1 / 8192)

    for llm in served.llms:
        llm.apply_model(set_scales)
    assert served.error(prompts(40, 2)) < 0.3 < unscaled / 2  # FP8 has three bits


@pytest.mark.parametrize("speculator", [None, "ngram", "draft_model"])
def test_a_packed_cache_unless_a_draft_model_writes_it(serve, speculator):
    drafts = {"speculative_config": {"method": speculator, "num_speculative_tokens": 2}} if speculator else {}
    served = serve(seeded("qwen3"), dtype="bfloat16", additional_config={"attnd_pack": True}, **drafts)
    [width] = served.llms[0].apply_model(lambda model: model.model.layers[0].self_attn.attn.kv_cache.shape[3])
    assert width == (128 if speculator == "draft_model" else 132)
    assert served.error(prompts(70, 2, 9), n=2) < 8 * TOLERANCE  # bf16 has three bits fewer than f16


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_chains_of_drafts(serve, method):
    served = serve(seeded("qwen3"), speculative_config={"method": method, "num_speculative_tokens": 3})
    prompt = [token for i in range(3, 128) for token in (i, 3)]
    assert served.error([prompt, prompt[:40]], temperature=0, max_tokens=9) < TOLERANCE
    drafted = served.count("spec_decode_num_draft_tokens")
    assert drafted > 0
    if method == "draft_model":  # which is the model itself
        assert served.count("spec_decode_num_accepted_tokens") >= 0.75 * drafted


def test_batch_invariance_gives_attention_the_same_bits_in_decode_and_prefill(serve, monkeypatch):
    """The rest of a model is invariant only on a GPU, so attention is given the same inputs again."""
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    served, calls, run = serve(seeded("qwen3", num_hidden_layers=1), enforce_eager=True), [], Attention.run

    def note(attention, q, k, v, *rest, **options):
        calls.append([each.clone() for each in (q, k, v, run(attention, q, k, v, *rest, **options))])

    monkeypatch.setattr(Attention, "run", note)
    assert served.error(prompts(300, 1)) < TOLERANCE
    q, k, v, out = map(torch.cat, zip(*calls, strict=True))
    monkeypatch.setattr(Attention, "run", run)
    assert torch.equal(attend_varlen(q, k, v, torch.tensor([0, 304])), out)


@needs_gpu
def test_batch_invariance_in_graphs(serve, monkeypatch):
    """In bf16, vLLM then captures the model without compiling it."""
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert serve(seeded("qwen3"), dtype="bfloat16").error(prompts(300, 1, 70), n=2) < 8 * TOLERANCE


@needs_gpu
@pytest.mark.parametrize("graphs", ["FULL", "PIECEWISE", "FULL_DECODE_ONLY"])
def test_graphs(serve, graphs):
    served = serve(seeded("qwen3"), compilation_config={"cudagraph_mode": graphs})
    assert served.error(prompts(300, 1, 70, 9), n=3, max_tokens=40) < TOLERANCE


@needs_gpu
def test_sleep_mode_and_a_pool_that_is_committed_after_capture(serve):
    served = serve(seeded("qwen3"), beside_flash_attention=False, enable_sleep_mode=True, kv_cache_memory_bytes=None)
    [llm] = served.llms
    assert llm.llm_engine.vllm_config.cache_config.enable_extensible_kv_cache
    for _ in range(2):
        assert served.error(prompts(300, 1, 70), n=2) < TOLERANCE
        llm.sleep()
        llm.wake_up()


@pytest.mark.skipif(ON_GPU and torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensor_parallelism(serve):
    served = serve(seeded("qwen3"), tensor_parallel_size=2)
    assert served.error(prompts(40, 2, 9), n=2) < TOLERANCE
