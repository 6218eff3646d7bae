"""Real vLLM on attnd, with small seeded models. With ATTND_BACKEND=cuda, it compiles them and uses graphs."""
# ruff: noqa: E402

import os

ON_GPU = os.environ.get("ATTND_BACKEND") == "cuda"
os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1"}
os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
if not ON_GPU:
    import cpu_host  # noqa: F401

import pytest
from served import Served

import attnd_vllm_plugin

attnd_vllm_plugin.register()  # the build's package has no entry points


def pytest_collection_modifyitems(items):
    """Batch invariance goes last. vLLM then replaces PyTorch's ops for good, with ones that are slow on the CPU."""
    items.sort(key=lambda item: "test_batch_invariance" in item.name)


@pytest.fixture
def serve(tmp_path):
    started = []

    def start(model, **settings):
        started.append(Served(model, tmp_path, ON_GPU, **settings))
        return started[-1]

    yield start
    for each in started:
        each.close()
