"""Paged attention for LLM serving, from daemons (`connect`) or in this process (`Engine`).

`attnd.ops` attends on the caller's own pool, `attnd.paged` decodes on a copy of one, and `attnd.transformers` puts a
model on a cache. Only those three import PyTorch.
"""

from attnd._cache import Cache
from attnd._client import Client
from attnd._cluster import Cluster
from attnd._connect import connect
from attnd._engine import Engine
from attnd._errors import (
    AttndError,
    BadPosition,
    Draining,
    EngineError,
    Malformed,
    Mismatch,
    NoPages,
    NoSequence,
    NoSlots,
    OverLimit,
    Refused,
    SequenceExists,
    ShardLost,
    StaleHandle,
    Unauthenticated,
    Unreachable,
    UnsupportedModel,
)
from attnd._keys import PageKeys, page_keys
from attnd._native import __version__
from attnd._pending import Pending
from attnd._types import (
    CacheInfo,
    Contents,
    Description,
    KeptPath,
    Layer,
    LayerGroup,
    Limits,
    NameInfo,
    Outputs,
    PageTable,
    Rope,
    Row,
    SequenceInfo,
    StepOptions,
    Tls,
)

__all__ = [
    "AttndError",
    "BadPosition",
    "Cache",
    "CacheInfo",
    "Client",
    "Cluster",
    "Contents",
    "Description",
    "Draining",
    "Engine",
    "EngineError",
    "KeptPath",
    "Layer",
    "LayerGroup",
    "Limits",
    "Malformed",
    "Mismatch",
    "NameInfo",
    "NoPages",
    "NoSequence",
    "NoSlots",
    "Outputs",
    "OverLimit",
    "PageKeys",
    "PageTable",
    "Pending",
    "Refused",
    "Rope",
    "Row",
    "SequenceExists",
    "SequenceInfo",
    "ShardLost",
    "StaleHandle",
    "StepOptions",
    "Tls",
    "Unauthenticated",
    "Unreachable",
    "UnsupportedModel",
    "__version__",
    "connect",
    "page_keys",
]
