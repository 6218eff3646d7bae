"""A vLLM platform that runs its GPU model runner on the CPU, with Triton's interpreter and no graphs.

Import it before anything that imports Triton. As a program, it is the `vllm` command.
"""

import os

os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}

import contextlib

import torch
import vllm.platforms
from triton.runtime import interpreter
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum


class CpuHost(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dist_backend = "gloo"
    simple_compile_backend = "eager"
    capability = DeviceCapability(9, 0)

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        backend = selected_backend.get_class()
        if reasons := backend.validate_configuration(
            device_capability=cls.capability, **attn_selector_config._asdict()
        ):
            raise ValueError(reasons)
        return ".".join(backend.full_cls_name())

    @classmethod
    def get_mla_prefill_backend_cls(cls, selector_config):
        from vllm.v1.attention.backends.mla.prefill.cpu_sdpa import CPUSDPAMLAPrefillBackend

        return CPUSDPAMLAPrefillBackend

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = "cpu_host.Worker"


ANSWERS = {
    "get_current_memory_usage": 0,
    "import_kernels": None,
    "is_pin_memory_available": False,
    "manual_seed_all": None,
    "num_compute_units": 1,
    "opaque_attention_op": True,
    "set_device": None,
    "support_hybrid_kv_cache": True,
}
for question, answer in ANSWERS.items():
    setattr(CpuHost, question, staticmethod(lambda *_, answer=answer: answer))
vllm.platforms.current_platform = CpuHost()
torch.accelerator.empty_host_cache = lambda: None  # new in a later PyTorch than the tests'


def allow_loop_bounds(patch=interpreter._patch_lang_tensor):
    """The interpreter calls int() on an array of one value, which NumPy no longer allows."""

    def patch_more(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.flat[0]))

    interpreter._patch_lang_tensor = patch_more


def write_slots(key, value, keys, values, slots, *_):
    """vLLM's CUDA kernel for that, in a 16-bit cache."""
    tokens = (slots >= 0).nonzero().flatten()
    where = slots[tokens] // keys.shape[1], slots[tokens] % keys.shape[1]
    keys[where], values[where] = key[tokens], value[tokens]


def write_latents(latents, rotary, cache, slots, **_):
    tokens = (slots >= 0).nonzero().flatten()
    cache[slots[tokens] // cache.shape[1], slots[tokens] % cache.shape[1]] = torch.cat([latents, rotary], 1)[tokens]


def gather_latents(src_cache, dst, block_table, cu_seq_lens, seq_starts, **_):
    _cpu_ops.gather_mla_context_cache_cpu(
        src_cache=src_cache, dst=dst, block_table=block_table, starts=seq_starts, cu_seq_lens=cu_seq_lens
    )


# These need the platform, and the first replaces CUDA's streams, events and pinned memory.
import vllm.v1.worker.cpu.shm  # noqa: E402
from vllm import _cpu_ops  # noqa: E402
from vllm.model_executor.layers.attention import mla_attention  # noqa: E402
from vllm.v1.attention.ops.merge_attn_states import _merge_attn_states_torch  # noqa: E402
from vllm.v1.worker import gpu_worker, worker_base  # noqa: E402

allow_loop_bounds()
vllm._custom_ops.reshape_and_cache_flash = write_slots
vllm._custom_ops.concat_and_cache_mla = write_latents
vllm._custom_ops.gather_and_maybe_dequant_cache = gather_latents
mla_attention.merge_attn_states = _merge_attn_states_torch  # the interpreter takes seconds over Triton's


class Worker(gpu_worker.Worker):
    def init_device(self):
        self.device = torch.device("cpu")
        place = self.rank, self.distributed_init_method, self.local_rank
        gpu_worker.init_worker_distributed_environment(self.vllm_config, *place, CpuHost.dist_backend)
        self._init_workspace_and_model_runner()

    def determine_available_memory(self):
        return self.cache_config.kv_cache_memory_bytes

    def compile_or_warm_up_model(self):
        return worker_base.CompilationTimes(0, 0)

    def _maybe_get_memory_pool_context(self, tag):
        return contextlib.nullcontext()


if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    main()
