"""The backend for layers that store keys and values."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor
from vllm import _custom_ops, envs
from vllm.config import get_current_vllm_config, get_current_vllm_config_or_none
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    max_decode_query_len,
)
from vllm.v1.attention.ops.triton_reshape_and_cache_flash import triton_reshape_and_cache_flash_diffkv

from attnd._errors import UnsupportedModel
from attnd._packed import token_bytes
from attnd.ops import Attention
from attnd.vllm._common import LOG, CommonBackend, Kind, Step, announce, check_causal

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.model_executor.layers.attention import Attention as Layer
    from vllm.v1.kv_cache_interface import AttentionSpec

_FP8 = ("fp8", "fp8_e4m3")


def _may_pack(config: VllmConfig) -> bool:
    """Connectors cut pages by head, and a speculator's model and fast prefill write plain slots.

    vLLM also gives all layers' pages one size. Recurrent states set that size, and heads that differ would be padded.
    """
    if not config.additional_config.get("attnd_pack", False):
        return False
    speculator, layers = config.speculative_config, config.model_config.model_arch_config
    has_draft_layers = speculator is not None and not speculator.method.startswith(("ngram", "suffix"))
    writes_slots = has_draft_layers or config.cache_config.kv_sharing_fast_prefill
    has_connector = config.kv_transfer_config is not None or config.cache_config.kv_offloading_size is not None
    heads_differ = len({layers[i].head_size for i in range(layers.total_num_hidden_layers)}) > 1
    return not (writes_slots or has_connector or heads_differ or config.model_config.is_hybrid)


def _objection(head_size: int, head_size_v: int, kv_cache_dtype: str | None) -> str | None:
    sizes = f"keys of {head_size} with values of {head_size_v}"
    if head_size % 8 != 0 or head_size_v % 8 != 0 or not head_size_v <= head_size <= 512:
        return f"attnd cannot serve {sizes}: both must be multiples of 8 up to 512, and values no wider than keys"
    if kv_cache_dtype in _FP8 and (head_size % 16 != 0 or head_size_v % 16 != 0 or head_size > 256):
        return f"attnd's FP8 cache cannot hold {sizes}: both must be multiples of 16 up to 256"
    return None


class Builder(AttentionMetadataBuilder[Step]):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: AttentionSpec, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        rows = vllm_config.scheduler_config.max_num_seqs
        tokens = vllm_config.scheduler_config.max_num_batched_tokens + rows * max_decode_query_len(vllm_config)
        if chunk := vllm_config.model_config.attention_chunk_size:  # vLLM makes a row of each chunk that a request has
            rows = 2 * rows + tokens // chunk
        layers = [vllm_config.compilation_config.static_forward_context[name] for name in layer_names]
        if objection := _objection(kv_cache_spec.head_size, kv_cache_spec.head_size_v, layers[0].kv_cache_dtype):
            raise UnsupportedModel(objection)  # vLLM's own check sees no values, and some models skip it
        self._attentions = {
            kind: Attention(
                q_heads=layers[0].num_heads,
                kv_heads=kv_cache_spec.num_kv_heads,
                head_dim=kv_cache_spec.head_size,
                v_dim=kv_cache_spec.head_size_v,
                page_size=kv_cache_spec.block_size,
                device=device,
                max_rows=rows,
                max_tokens=tokens,
                window=kind.window,
                batch_invariant=envs.VLLM_BATCH_INVARIANT,
            )
            for kind in set(map(Kind.of, layers))
        }

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Step:
        check_causal(common_attn_metadata)
        return Step(common_attn_metadata, common_attn_metadata.num_reqs, self._attentions)

    def update_draft_decode_metadata(self, metadata: Step) -> None:
        """A step holds nothing but the speculator's own tensors."""


class Impl(AttentionImpl[Step]):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        if alibi_slopes is not None:
            raise UnsupportedModel("attnd cannot serve ALiBi: choose another attention backend")
        if asked := [name for name, value in others.items() if value is not None]:
            raise UnsupportedModel(f"attnd cannot serve attention with {', '.join(asked)}: choose another backend")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype = float(scale), kv_cache_dtype
        self.logits_soft_cap, self.sinks = logits_soft_cap, sinks
        PlainBackend.last_model_may_pack = _may_pack(get_current_vllm_config())
        announce()

    def forward(
        self,
        layer: Layer,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        output_scale: Tensor | None = None,  # vLLM passes these two only to a backend that asks for them
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if attn_metadata is None:  # vLLM is measuring memory
            return output.zero_()
        writes = key is not None and layer.kv_sharing_target_layer_name is None
        if writes and layer.is_draft_layer:  # a speculator may withhold some tokens, which only its slots tell
            self.do_kv_cache_update(layer, key, value, kv_cache, attn_metadata.batch.slot_mapping)
        if not writes or layer.is_draft_layer:
            key = value = None

        sinks = None if self.sinks is None else self.sinks.float()  # each time, since a trainer updates them in place
        return attn_metadata.planned_for(layer).run(
            query,
            key,
            value,
            self._pages(kv_cache) if self._is_packed(layer, kv_cache) else self._sides(kv_cache),
            output,
            scale=self.scale,
            softcap=self.logits_soft_cap,
            sinks=sinks,
            cache_scales=(layer._k_scale, layer._v_scale) if self.kv_cache_dtype in _FP8 else None,
        )

    def do_kv_cache_update(
        self, layer: Layer, key: Tensor | None, value: Tensor | None, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        """Some speculators call this themselves, and so does Gemma 4's fast prefill."""
        if self._is_packed(layer, kv_cache):
            raise UnsupportedModel(
                "this model writes the cache itself, which attnd has packed: set attnd_pack to false"
            )
        slots = slot_mapping, self.kv_cache_dtype, layer._k_scale, layer._v_scale
        if layer.head_size_v == self.head_size:
            _custom_ops.reshape_and_cache_flash(key, value, *self._sides(kv_cache), *slots)
        else:
            triton_reshape_and_cache_flash_diffkv(key, value, kv_cache.transpose(1, 2), *slots)

    @staticmethod
    def _is_packed(layer: Layer, kv_cache: Tensor) -> bool:
        return bool(kv_cache.shape[3] > layer.head_size + layer.head_size_v)

    @staticmethod
    def _pages(kv_cache: Tensor) -> Tensor:
        """Of a packed cache, in which attnd orders a page's bytes for itself."""
        return kv_cache.as_strided((len(kv_cache), kv_cache.shape[1:].numel()), (kv_cache.stride(0), 1)).view(
            torch.uint8
        )

    def _sides(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        typed = kv_cache.view(torch.float8_e4m3fn) if self.kv_cache_dtype in _FP8 else kv_cache
        keys, values = typed.transpose(1, 2).tensor_split([self.head_size], 3)
        return keys, values


class PlainBackend(CommonBackend):
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", *_FP8]
    last_model_may_pack = False  # vLLM asks for the specs after it has made the model, and then shows no config

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        config = get_current_vllm_config_or_none()
        may_pack = cls.last_model_may_pack if config is None else _may_pack(config)
        packs = may_pack and spec.dtype == torch.bfloat16 and spec.head_size == spec.head_size_v in (64, 128, 256)
        LOG.info_once("attnd's cache is %s.", "packed" if packs else "not packed")
        return replace(spec, state_content_bytes=2 * token_bytes(spec.head_size)) if packs else spec

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        if objection := _objection(head_size, head_size_v, None):  # after a plain no, a model takes another backend
            raise UnsupportedModel(objection)
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *_: Any
    ) -> str | None:
        return _objection(head_size, head_size, kv_cache_dtype)
