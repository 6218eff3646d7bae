"""Paged attention for LLM serving, from a daemon (`connect`) or in this process (`Engine`).

`attnd.paged` is a drop-in for callers with a pool of their own, and `attnd.transformers` puts a model on a cache.
Only those two import PyTorch.
"""

from attnd._cache import Cache, Pending
from attnd._client import Client, connect
from attnd._credentials import Tls
from attnd._engine import Engine
from attnd._errors import (
    AttndError,
    BadPosition,
    Draining,
    EngineError,
    Malformed,
    NoPages,
    NoSequence,
    NoSlots,
    OverLimit,
    Refused,
    SequenceExists,
    StaleHandle,
    Unauthenticated,
    Unreachable,
    UnsupportedModel,
)
from attnd._native import __version__
from attnd._types import CacheInfo, Description, Limits, Outputs, PageTable, Rope, Row, SequenceInfo, StepOptions

__all__ = [
    "AttndError",
    "BadPosition",
    "Cache",
    "CacheInfo",
    "Client",
    "Description",
    "Draining",
    "Engine",
    "EngineError",
    "Limits",
    "Malformed",
    "NoPages",
    "NoSequence",
    "NoSlots",
    "Outputs",
    "OverLimit",
    "PageTable",
    "Pending",
    "Refused",
    "Rope",
    "Row",
    "SequenceExists",
    "SequenceInfo",
    "StaleHandle",
    "StepOptions",
    "Tls",
    "Unauthenticated",
    "Unreachable",
    "UnsupportedModel",
    "__version__",
    "connect",
]
