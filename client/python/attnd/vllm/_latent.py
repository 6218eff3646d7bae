"""The backend for MLA layers. attnd decodes and verifies drafts; vLLM writes the cache and does the prefill."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata, max_decode_query_len

from attnd.ops import Attention
from attnd.vllm._common import CommonBackend, Kind, Step, announce, check_causal

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.model_executor.layers.attention import MLAAttention as Layer
    from vllm.v1.kv_cache_interface import AttentionSpec


@dataclass
class Metadata(MLACommonMetadata):
    step: Step | None = None  # of the decoding rows, which vLLM puts first


class Builder(MLACommonMetadataBuilder[Metadata]):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH  # vLLM's prefill cannot be captured
    query_len_support = QueryLenSupport.VARLEN
    supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: AttentionSpec, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device, Metadata)
        rows = vllm_config.scheduler_config.max_num_seqs
        layers = [vllm_config.compilation_config.static_forward_context[name] for name in layer_names]
        self._attentions = {
            kind: Attention(
                q_heads=self.num_heads,
                kv_heads=1,
                head_dim=kv_cache_spec.head_size,
                v_dim=self.mla_dims.kv_lora_rank,
                latent=True,
                page_size=kv_cache_spec.block_size,
                device=device,
                max_rows=rows,
                max_tokens=rows * self.reorder_batch_threshold,
            )
            for kind in set(map(Kind.of, layers))
        }

    @classmethod
    def get_varlen_cudagraph_max_query_len(cls, vllm_config: VllmConfig, kv_cache_spec: AttentionSpec) -> int:
        return int(max_decode_query_len(vllm_config))

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Metadata:
        check_causal(common_attn_metadata)
        metadata: Metadata = super().build(common_prefix_len, common_attn_metadata, fast_build)
        metadata.step = Step(common_attn_metadata, metadata.num_decodes, self._attentions)
        return metadata

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        """A step holds nothing but the speculator's own tensors."""


class Impl(MLACommonImpl[Metadata]):
    supports_pcp = False

    def __init__(self, **layer: Any) -> None:
        super().__init__(**layer)
        announce()

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Metadata, layer: Layer
    ) -> tuple[Tensor, None]:
        assert attn_metadata.step
        whole = q if isinstance(q, Tensor) else torch.cat(q, -1)
        cache = kv_c_and_k_pe_cache.unsqueeze(2), None
        return attn_metadata.step.planned_for(layer).run(whole, None, None, cache, scale=self.scale), None


class LatentBackend(CommonBackend, MLACommonBackend):
    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *_: Any
    ) -> str | None:
        if not cls.supports_kv_cache_dtype(kv_cache_dtype):
            return f"attnd keeps latent keys in bf16 or f16, not in {kv_cache_dtype}"
        return None
