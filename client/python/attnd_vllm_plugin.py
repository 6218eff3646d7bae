"""vLLM's entry point. Every vLLM process loads it, so it lies outside `attnd`, which is imported only once chosen."""

import importlib

_VERSION = "0.36"


def register() -> None:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if not AttentionBackendEnum.CUSTOM.is_overridden():  # or another plugin has the name
        register_backend(AttentionBackendEnum.CUSTOM, f"{__name__}.Backend")


def __getattr__(name: str) -> type:
    if name != "Backend":
        raise AttributeError(name)
    from vllm import __version__

    if not __version__.startswith(f"{_VERSION}."):
        raise ImportError(
            f"attnd's backend is for vLLM {_VERSION}, but this is {__version__}: pip install 'attnd[vllm]'"
        )
    backend: type = importlib.import_module("attnd.vllm").Backend
    return backend
