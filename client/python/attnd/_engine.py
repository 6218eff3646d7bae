"""The embedded engine: the runtime in this process."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from attnd import _native
from attnd._cache import Cache
from attnd._calls import Step, flag, make_description, make_layer, real, whole
from attnd._errors import EngineError, Malformed
from attnd._pending import Pending
from attnd._tensors import DType, torch_dtype
from attnd._types import Layer, Outputs, Tensor

_BACKENDS = ("auto", "cuda", "cpu")  # in the order of BackendChoice
_DAY = 86400


class Engine(Cache):
    """A cache in this process. The settings are the daemon's flags, but for two defaults that suit a model beside it.

    `layers` is a list of each one's shape, or else a number of them with 8 `kv_heads` of `head_dim` 128 by default.
    The pool has 1 GiB unless `pages` or `cache_size`, in bytes, says otherwise. The kernel stays on the GPU for
    `park_after` seconds after a step, which holds up the process's other kernels for that long; at 0, a step is an
    ordinary launch in the current stream.
    """

    def __init__(
        self,
        *,
        layers: int | Sequence[Layer] = 1,
        kv_heads: int | None = None,
        head_dim: int | None = None,
        kv_dtype: str = "bf16",
        page_size: int = 16,
        pack: bool = False,
        pages: int | None = None,
        cache_size: int | None = None,
        host_cache_size: int = 0,
        scheduler_pages: int = 0,
        backend: str = "auto",
        gpu: int | None = None,
        batch_invariant: bool = False,
        park_after: float = 0.0,
        look_ahead: bool = True,
        cpu_threads: int = 0,
        max_rows: int | None = None,
        max_tokens: int | None = None,
        max_q_heads: int | None = None,
        max_context: int | None = None,
        max_sequences: int | None = None,
        max_table_entries: int | None = None,
        max_message_bytes: int | None = None,
    ) -> None:
        if backend not in _BACKENDS:
            raise Malformed(f"backend is {backend!r}, but must be 'auto', 'cuda' or 'cpu'")
        if kv_dtype not in ("bf16", "f16", "fp8"):
            raise Malformed(f"kv_dtype is {kv_dtype!r}, but must be 'bf16', 'f16' or 'fp8'")
        if not 0 <= real("park_after", park_after) <= _DAY:
            raise Malformed(f"park_after is {park_after}, but must be from 0 to {_DAY} seconds")
        if pages == 0 or cache_size == 0:
            raise Malformed("the cache's size is 0, but must be positive")

        by_layer = []
        if isinstance(layers, (list, tuple)):
            if not layers or kv_heads is not None or head_dim is not None:
                raise Malformed(
                    "layers is a list, so it must not be empty, and kv_heads and head_dim must not be given"
                )
            by_layer = [make_layer(f"layers[{i}]", layer) for i, layer in enumerate(layers)]

        def given(name: str, value: int | None, bits: int = 32) -> int | None:
            return None if value is None else whole(name, value, bits)

        self._engine = _native.Engine(
            backend=_BACKENDS.index(backend),
            gpu=given("gpu", gpu, 31),
            by_layer=by_layer,
            layers=len(by_layer) or whole("layers", layers),
            kv_heads=given("kv_heads", kv_heads),
            head_dim=given("head_dim", head_dim),
            dtype=DType[kv_dtype],
            page_size=whole("page_size", page_size),
            pack=flag("pack", pack),
            pages=given("pages", pages) or 0,
            bytes=given("cache_size", cache_size, 64) or (0 if pages else 1 << 30),
            host_bytes=whole("host_cache_size", host_cache_size, 64),
            scheduler_pages=whole("scheduler_pages", scheduler_pages),
            batch_invariant=flag("batch_invariant", batch_invariant),
            park_after=float(park_after),
            look_ahead=flag("look_ahead", look_ahead),
            cpu_threads=whole("cpu_threads", cpu_threads),
            max_rows=given("max_rows", max_rows),
            max_tokens=given("max_tokens", max_tokens),
            max_q_heads=given("max_q_heads", max_q_heads),
            max_context=given("max_context", max_context),
            max_sequences=given("max_sequences", max_sequences),
            max_table_entries=given("max_table_entries", max_table_entries, 64),
            max_message_bytes=given("max_message_bytes", max_message_bytes, 64),
        )
        self._gpu = gpu or 0
        description = make_description(self._engine.describe())
        super().__init__(self._engine, description, takes_cuda=description.backend == "cuda")

    def _submit(self, step: Step) -> Pending:
        work, outputs = self._launch(step)
        return Pending(work, step, self._waker, outputs)

    def _launch(self, step: Step, late_positions: Tensor = None) -> tuple[_native.Work, Outputs | None]:
        """With `late_positions`, the backend reads the rows' positions from there; theirs are the highest allowed.

        Nothing need hold CUDA tensors: PyTorch reuses their memory only for later work in the same stream.
        """
        if not self._takes_cuda or step.device is None or step.device.type != "cuda":
            return self._engine.submit(step, late_positions=late_positions), None
        torch = sys.modules["torch"]
        if step.device.index != self._gpu:
            raise Malformed(f"the tensors are on {step.device}, but the engine was made with gpu={self._gpu}")
        self._engine.check_usable()  # PyTorch would fail less clearly in a forked child
        with torch.cuda.device(self._gpu):  # a default stream is that of the thread's current GPU
            if torch.cuda.is_current_stream_capturing():
                raise EngineError(
                    "a step cannot be captured in a CUDA graph, as the host plans each one: see attnd.ops"
                )
            out, k_rd, v_rd, lse = destinations = [
                result and torch.empty(result[1], dtype=torch_dtype(result[0]), device=step.device)
                for result in step.results()
            ]
            stream = torch.cuda.current_stream(self._gpu).cuda_stream
            work = self._engine.submit(step, destinations, stream, late_positions)
        return work, Outputs(out, k_rd, v_rd, lse, work.free_pages)
