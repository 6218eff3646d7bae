"""What attnd cannot serve stops vLLM's start, and is named."""

import subprocess
import sys

import pytest
import torch
import vllm
from served import seeded
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.attention.selector import AttentionSelectorConfig

import attnd_vllm_plugin
from attnd import UnsupportedModel

LATENT = {"head_size": 576, "use_mla": True}


def reasons_against(**layer):
    config = AttentionSelectorConfig(**{"dtype": torch.bfloat16, "kv_cache_dtype": "auto", "block_size": None} | layer)
    hopper = DeviceCapability(9, 0)
    return attnd_vllm_plugin.Backend.validate_configuration(device_capability=hopper, **config._asdict())


def test_alibi(serve):
    with pytest.raises(UnsupportedModel, match="ALiBi"):
        serve(seeded("bloom"))


def test_other_gpus_and_encoders():
    backend = attnd_vllm_plugin.Backend
    assert [major for major in (8, 9, 10, 12) if backend.supports_compute_capability(DeviceCapability(major, 0))] == [9]
    assert not any(map(backend.supports_attn_type, ["encoder", "encoder_only", "encoder_decoder"]))


def test_values_that_are_wider_than_the_keys():
    with pytest.raises(UnsupportedModel, match="keys of 128 with values of 192"):
        attnd_vllm_plugin.Backend.supports_head_size_v(128, 192)


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        ({"head_size": 576}, "multiples of 8 up to 512"),
        ({"head_size": 512, "kv_cache_dtype": "fp8"}, "FP8 cache cannot hold keys of 512"),
        (LATENT | {"kv_cache_dtype": "fp8"}, "latent keys in bf16 or f16"),
        (LATENT | {"use_sparse": True}, "sparse"),
        (LATENT | {"has_sliding_window": True}, "sliding window"),
        (LATENT | {"use_batch_invariant": True}, "batch invariance"),
        (LATENT | {"use_pcp": True}, "PCP"),
        (LATENT | {"use_dcp": True}, "DCP"),
    ],
)
def test_layers(layer, cause):
    assert cause in "; ".join(reasons_against(**layer))


def test_each_layer_gets_the_backend_of_its_own_kind():
    for layer, name in (LATENT, "LatentBackend"), ({"head_size": 512}, "PlainBackend"):
        assert reasons_against(**layer) == []
        assert attnd_vllm_plugin.Backend.full_cls_name()[1] == name


def test_another_vllm(monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.37.0")
    with pytest.raises(ImportError, match=r"is for vLLM 0\.36, but this is 0\.37\.0"):
        AttentionBackendEnum.CUSTOM.get_class()


def test_another_plugin_keeps_the_name():
    register_backend(AttentionBackendEnum.CUSTOM, "other.Backend")
    attnd_vllm_plugin.register()
    kept = AttentionBackendEnum.CUSTOM.get_path()
    AttentionBackendEnum.CUSTOM.clear_override()
    attnd_vllm_plugin.register()
    assert kept == "other.Backend"


def test_the_entry_point_does_not_import_attnd():
    code = "import sys, attnd_vllm_plugin; sys.exit('attnd' in sys.modules or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
