"""What the backends for plain and for latent layers have in common."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from vllm.logger import init_logger
from vllm.v1.attention.backend import AttentionBackend, CommonAttentionMetadata
from vllm.v1.kv_cache_layout import KVCacheLayout

from attnd._errors import UnsupportedModel
from attnd._native import __version__
from attnd.ops import Attention

if TYPE_CHECKING:
    from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase as Layer
    from vllm.platforms.interface import DeviceCapability
    from vllm.v1.kv_cache_interface import AttentionSpec

LOG = init_logger("vllm.attnd")  # vLLM prints only the loggers under its own


def announce() -> None:
    LOG.info_once("Using attnd %s for attention.", __version__)


def check_causal(batch: CommonAttentionMetadata) -> None:
    if batch.causal is not True:
        raise UnsupportedModel("attnd's attention is causal, but this model or its speculator attends both ways")


class Kind(NamedTuple):
    """Of a group's layers, those of one kind share a plan."""

    window: int | None
    is_draft: bool

    @classmethod
    def of(cls, layer: Layer) -> Kind:
        return cls(getattr(layer, "sliding_window", None), layer.is_draft_layer)


@dataclass
class Step:
    """A step is planned by the first layer that runs it, so that a CUDA graph of the model has the plan too."""

    batch: CommonAttentionMetadata
    rows: int  # attnd serves the batch's first so many
    attentions: dict[Kind, Attention]
    first_layers: dict[Kind, Layer] = field(default_factory=dict)

    def planned_for(self, layer: Layer) -> Attention:
        kind, batch, rows = Kind.of(layer), self.batch, self.rows
        # A speculator changes the batch in place between its drafts, each of which may have layers of its own.
        if kind.is_draft or self.first_layers.setdefault(kind, layer) is layer:
            self.attentions[kind].plan(
                batch.block_table_tensor[:rows], batch.seq_lens[:rows], batch.query_start_loc[: rows + 1]
            )
        return self.attentions[kind]


class CommonBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: AttentionSpec | None = None) -> list[int]:
        return [16, 32, 64, 128, 256]  # vLLM splits any multiple of one into pages of that

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        """Those in which a page's bytes lie together, as a packed one's must."""
        return KVCacheLayout.LBNHC, KVCacheLayout.LBHNC, KVCacheLayout.BLNHC, KVCacheLayout.BLHNC

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability) -> bool:
        return tuple(capability) == (9, 0)
