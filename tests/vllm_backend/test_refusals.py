"""What attnd cannot serve stops vLLM's start, and is named."""

import subprocess
import sys

import pytest
import vllm
from served import seeded
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

import attnd_vllm_plugin
from attnd import UnsupportedModel


def test_alibi(serve):
    with pytest.raises(UnsupportedModel, match="ALiBi"):
        serve(seeded("bloom"))


def test_other_gpus_and_encoders():
    backend = attnd_vllm_plugin.Backend
    assert [major for major in (8, 9, 10, 12) if backend.supports_compute_capability(DeviceCapability(major, 0))] == [9]
    assert not any(map(backend.supports_attn_type, ["encoder", "encoder_only", "encoder_decoder"]))


def test_values_of_another_size_than_the_keys():
    with pytest.raises(UnsupportedModel, match="keys of 192 with values of 128"):
        attnd_vllm_plugin.Backend.supports_head_size_v(192, 128)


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
