"""The embedded engine: the runtime in this process."""

from __future__ import annotations

import asyncio
import math
import sys
import threading
import time
from collections import deque
from collections.abc import Generator
from typing import Any

from attnd import _native
from attnd._cache import SIGNAL_INTERVAL, Cache, Pending
from attnd._calls import Read, Step, real, whole
from attnd._errors import EngineError, Malformed, Refused
from attnd._lengths import Lengths, place_rows
from attnd._tensors import DType, from_bytes, torch_dtype
from attnd._types import CacheInfo, Description, Limits, Outputs, SequenceInfo, Tensor

_BACKENDS = ("auto", "cuda", "cpu")  # in the order of BackendChoice
_DAY = 86400


def _wait(work: _native.Work, timeout: float | None = None) -> None:
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    while not work.wait_for(min(max(deadline - time.monotonic(), 0), SIGNAL_INTERVAL)):
        if time.monotonic() >= deadline:
            raise TimeoutError(f"the step is not over after {timeout} s")


class Job(Pending):
    """A step of the engine's. Once over, it lets go of the engine."""

    def __init__(self, work: _native.Work, step: Step, outputs: Outputs | None) -> None:
        self._work: _native.Work | None = work
        self._results, self._device = step.results() if outputs is None else (), step.device
        self._outputs = outputs  # CUDA tensors exist from the start: their stream makes whatever uses them wait
        self._lock = threading.Lock()
        self.stray_row: int | None = None

    def done(self) -> bool:
        work = self._work
        return work is None or work.wait_for(0)

    def result(self, timeout: float | None = None) -> Outputs:
        if self._outputs is None:
            self.finish(timeout)
        assert self._outputs is not None
        return self._outputs

    def __await__(self) -> Generator[Any, None, Outputs]:
        if self._outputs is None and not self.done():
            yield from asyncio.to_thread(self.finish).__await__()
        return self.result()

    def finish(self, timeout: float | None = None) -> None:
        if (work := self._work) is None:
            return
        _wait(work, timeout)
        with self._lock:
            self.stray_row = work.stray_row()
            if self._outputs is None:
                out, k_rd, v_rd, lse = (
                    result and from_bytes(data, *result, self._device)
                    for data, result in zip(work.results(), self._results, strict=True)
                )
                self._outputs = Outputs(out, k_rd, v_rd, lse, work.free_pages)
            self._work = None


class Engine(Cache):
    """A cache in this process. The settings are the daemon's flags, but for two defaults that suit a model beside it.

    The pool has 1 GiB unless `pages` or `cache_size`, in bytes, says otherwise. The kernel stays on the GPU for
    `park_after` seconds after a step, which holds up the process's other kernels for that long; at 0, a step is an
    ordinary launch in the current stream.
    """

    def __init__(
        self,
        *,
        layers: int = 1,
        kv_heads: int = 8,
        head_dim: int = 128,
        kv_dtype: str = "bf16",
        page_size: int = 16,
        pages: int | None = None,
        cache_size: int | None = None,
        scheduler_pages: int = 0,
        backend: str = "auto",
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

        def given(name: str, value: int | None, bits: int = 32) -> int | None:
            return None if value is None else whole(name, value, bits)

        self._engine = _native.Engine(
            backend=_BACKENDS.index(backend),
            layers=whole("layers", layers),
            kv_heads=whole("kv_heads", kv_heads),
            head_dim=whole("head_dim", head_dim),
            dtype=DType[kv_dtype],
            page_size=whole("page_size", page_size),
            pages=given("pages", pages) or 0,
            bytes=given("cache_size", cache_size, 64) or (0 if pages else 1 << 30),
            scheduler_pages=whole("scheduler_pages", scheduler_pages),
            batch_invariant=bool(batch_invariant),
            park_after=float(park_after),
            look_ahead=bool(look_ahead),
            cpu_threads=whole("cpu_threads", cpu_threads),
            max_rows=given("max_rows", max_rows),
            max_tokens=given("max_tokens", max_tokens),
            max_q_heads=given("max_q_heads", max_q_heads),
            max_context=given("max_context", max_context),
            max_sequences=given("max_sequences", max_sequences),
            max_table_entries=given("max_table_entries", max_table_entries, 64),
            max_message_bytes=given("max_message_bytes", max_message_bytes, 64),
        )
        self._jobs: deque[Job] = deque()  # not known to be over: dropping one would wait for it
        description = self._describe()
        super().__init__(description.cache, Lengths(layers), takes_cuda=description.backend == "cuda")

    def _submit(self, step: Step, may_block: bool) -> Job:
        place_rows(step, self._lengths.of)
        try:
            job = self._launch(step)
            self._lengths.record(step)
        except Refused:
            raise
        except BaseException:  # Ctrl-C may have come after the engine took the step
            self._lengths = Lengths(self._shape.layers, self._list_sequences())
            raise
        return job

    def _submit_late(self, step: Step, positions: Tensor) -> Job:
        """For attnd.paged. The backend reads the rows' positions from the tensor; theirs are the highest allowed."""
        with self._lock:
            self._begin()
            return self._launch(step, positions)

    def _launch(self, step: Step, late_positions: Tensor = None) -> Job:
        while self._jobs and self._jobs[0].done():
            self._jobs.popleft().finish()
        if step.on_gpu:
            job = self._launch_in_stream(step, late_positions)
        else:
            job = Job(self._engine.submit(step, step.q, step.k, step.v, None, None, late_positions), step, None)
        self._jobs.append(job)
        return job

    def _launch_in_stream(self, step: Step, late_positions: Tensor) -> Job:
        """Nothing need hold the tensors: PyTorch reuses their memory only for later work in the same stream."""
        torch = sys.modules["torch"]
        assert step.device is not None
        if step.device.index != 0:
            raise Malformed(f"the tensors are on {step.device}, but the engine is on cuda:0: set CUDA_VISIBLE_DEVICES")
        if torch.cuda.is_current_stream_capturing():
            raise EngineError("a step cannot be captured in a CUDA graph: the host plans each one")
        export = torch.utils.dlpack.to_dlpack
        q, k, v = (dense and (dense.dtype, export(dense.data)) for dense in (step.q, step.k, step.v))
        out, k_rd, v_rd, lse = tensors = [
            result and torch.empty(result[1], dtype=torch_dtype(result[0]), device=step.device)
            for result in step.results()
        ]
        destinations = [None if tensor is None else export(tensor) for tensor in tensors]
        positions = None if late_positions is None else export(late_positions)
        work = self._engine.submit(step, q, k, v, destinations, torch.cuda.current_stream(0).cuda_stream, positions)
        return Job(work, step, Outputs(out, k_rd, v_rd, lse, work.free_pages))

    def _settle(self) -> None:
        pass

    def _fork(self, source: int, targets: list[int], length: int | None, unused: list[int]) -> None:
        self._engine.fork(source, targets, length)

    def _release(self, sequences: list[int]) -> int:
        return self._engine.release(sequences)

    def _read(self, read: Read) -> tuple[Any, Any]:
        work = self._engine.read(*read)
        _wait(work)
        _, k, v, _ = work.results()
        return k, v

    def _list_sequences(self) -> list[SequenceInfo]:
        return [SequenceInfo(*fields) for fields in self._engine.list_sequences()]

    def _describe(self) -> Description:
        version, backend, device, cache, limits, batch_invariant = self._engine.describe()
        return Description(version, backend, device, CacheInfo(*cache), Limits(*limits), batch_invariant)

    def _close(self, in_haste: bool) -> None:
        try:
            while self._jobs:
                self._jobs[0].finish()
                self._jobs.popleft()
        finally:
            del self._engine
