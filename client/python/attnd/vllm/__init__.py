"""attnd as vLLM's attention backend `CUSTOM`. `attnd_vllm_plugin` registers it."""

from __future__ import annotations

from typing import Any, ClassVar

from attnd.vllm._common import CommonBackend
from attnd.vllm._latent import LatentBackend
from attnd.vllm._plain import PlainBackend

__all__ = ["Backend"]


class Backend(PlainBackend):
    """The name `CUSTOM` has one class, but MLA layers need another, and a draft model may be of the other kind.

    vLLM has this class validate a layer, and then asks it for the name of the class to use. A model that skips both
    steps gets the plain backend.
    """

    _chosen: ClassVar[type[CommonBackend]] = PlainBackend

    @classmethod
    def validate_configuration(cls, **layer: Any) -> list[str]:
        cls._chosen = LatentBackend if layer["use_mla"] else PlainBackend
        reasons: list[str] = cls._chosen.validate_configuration(**layer)
        return reasons

    @classmethod
    def full_cls_name(cls) -> tuple[str, str]:
        return cls._chosen.__module__, cls._chosen.__qualname__
