"""The kernel for an engine that owns its GPU and its pages, and for the trainer that scores its samples."""

from attnd._attention import Attention
from attnd._varlen import attend_varlen

__all__ = ["Attention", "attend_varlen"]
