"""The interface that a client, a cluster and the embedded engine share."""

from __future__ import annotations

import contextlib
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Generator, Iterable
from typing import TYPE_CHECKING, Any

from attnd._calls import Read, Step, make_scales, make_step, whole, wholes
from attnd._errors import AttndError, Malformed, Refused, StaleHandle
from attnd._lengths import Lengths
from attnd._tensors import DType, device_of, dtype_of, from_bytes
from attnd._types import CacheInfo, Description, DTypeLike, Outputs, Row, SequenceInfo, StepOptions, Tensor

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

SIGNAL_INTERVAL = 0.05  # seconds; Python runs its signal handlers only between native waits


class Pending(ABC):
    """A step that has its place in the order. Await it, or call `result`. It runs whether or not anyone does."""

    @abstractmethod
    def done(self) -> bool:
        """Whether the step is over."""

    @abstractmethod
    def result(self, timeout: float | None = None) -> Outputs:
        """Returns the step's results or raises its refusal. Raises TimeoutError if `timeout` seconds pass first."""

    @abstractmethod
    def __await__(self) -> Generator[Any, None, Outputs]: ...


class Cache(ABC):
    """A paged K/V cache and the attention over it. Any thread may call it, and each call sees every earlier one."""

    def __init__(self, shape: CacheInfo, lengths: Lengths, takes_cuda: bool) -> None:
        self._shape = shape
        self._lengths = lengths
        self._takes_cuda = takes_cuda
        self._lock = threading.Lock()  # orders the calls
        self._discarded: deque[list[int]] = deque()
        self._closed = False
        self._last_stepper: int | None = None

    def append_attend(
        self,
        rows: Iterable[int | Row],
        q: Tensor = None,
        k: Tensor = None,
        v: Tensor = None,
        **options: Unpack[StepOptions],
    ) -> Outputs:
        """Runs one layer's step: appends k and v, then attends. Omit q to append only, or k and v to attend only.

        A row is a `Row`, or a sequence's id for one token at its current length. q is [tokens, q_heads, head_dim], and
        k and v are [tokens, kv_heads, head_dim], with the rows' tokens packed in order. Results are of the same kind.
        """
        return self._start(make_step(rows, q, k, v, self._takes_cuda, **options), caller_waits=True).result()

    def submit(
        self,
        rows: Iterable[int | Row],
        q: Tensor = None,
        k: Tensor = None,
        v: Tensor = None,
        **options: Unpack[StepOptions],
    ) -> Pending:
        """Like `append_attend`, but does not wait. The tensors are free for reuse when it returns.

        A refusal is raised here if it is known already, and otherwise by the result.
        """
        return self._start(make_step(rows, q, k, v, self._takes_cuda, **options), caller_waits=False)

    def fork(self, source: int, targets: Iterable[int], length: int | None = None) -> None:
        """Starts sequences that share the source's pages, or those of its first `length` tokens, until they write."""
        source, targets = whole("source", source, 64), wholes("targets", targets, 64)
        length = None if length is None else whole("length", length)
        with self._lock:
            self._begin()
            self._settle()
            unused = [target for target in targets if target not in self._lengths]
            self._discarded.append(unused)  # so that the next call undoes a fork that is cut short
            try:
                self._fork(source, targets, length, unused)
                self._lengths.fork(source, targets, length)
            except Refused:
                unused.clear()
                raise
            unused.clear()

    def release(self, sequences: Iterable[int]) -> int:
        """Forgets the sequences, ignoring unknown ids, and returns the number of free pages."""
        sequences = wholes("sequences", sequences, 64)
        with self._lock:
            self._begin()
            self._discarded.append(sequences)  # so that the next call finishes the job if this one is cut short
            free_pages = self._release(sequences)
            self._lengths.release(sequences)
            sequences.clear()
            return free_pages

    def discard(self, sequences: Iterable[int]) -> None:
        """Has the next call release the sequences first. It takes no lock, so a finalizer may call it."""
        self._discarded.append(wholes("sequences", sequences, 64))

    def read(
        self,
        sequence: int,
        *,
        layer: int = 0,
        position: int = 0,
        tokens: int | None = None,
        cache_scales: tuple[float, float] | None = None,
        output_dtype: DTypeLike = None,
        like: Tensor = None,
    ) -> tuple[Tensor, Tensor]:
        """Returns cached keys and values, [tokens, kv_heads, head_dim], by default from `position` to the end.

        They are float32 NumPy arrays, or have the kind, device and dtype of `like`.
        """
        sequence, layer, position = whole("sequence", sequence, 64), whole("layer", layer), whole("position", position)
        device = None if like is None else device_of("like", like)
        if output_dtype is None:
            dtype = DType.f32 if like is None else dtype_of("like.dtype", like.dtype)
        else:
            dtype = dtype_of("output_dtype", output_dtype)
        with self._lock:
            self._begin()
            if tokens is None:
                self._settle()
                if (length := self._lengths.of(sequence, layer)) is None:
                    raise Malformed("tokens is missing, but a sequence in the scheduler's pages has no length")
                tokens = max(length - position, 0)
            read = Read(sequence, layer, position, whole("tokens", tokens), make_scales(cache_scales), dtype)
            k, v = self._read(read)
        shape = (read.tokens, self._shape.kv_heads, self._shape.head_dim)
        return from_bytes(k, dtype, shape, device), from_bytes(v, dtype, shape, device)

    def list_sequences(self) -> list[SequenceInfo]:
        """Returns each sequence's lengths by layer and its number of pages, in rising order of id."""
        with self._lock:
            self._begin()
            return self._list_sequences()

    def describe(self) -> Description:
        """Returns the backend, the cache's shape, its free pages and the limits."""
        with self._lock:
            self._begin()
            return self._describe()

    def close(self) -> None:
        """Finishes the submitted steps, and releases every sequence. Later calls raise `StaleHandle`."""
        self._end(in_haste=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.close()
        else:
            with contextlib.suppress(AttndError):  # the first error is the one to see
                self._end(in_haste=True)

    def _start(self, step: Step, caller_waits: bool) -> Pending:
        with self._lock:
            self._begin()
            # A call that blocks holds the lock until its reply. Threads that take turns are better off pipelined.
            thread = threading.get_ident()
            is_only_stepper, self._last_stepper = self._last_stepper in (None, thread), thread
            return self._submit(step, may_block=caller_waits and is_only_stepper)

    def _begin(self) -> None:
        if self._closed:
            raise StaleHandle("the cache is closed")
        while self._discarded:
            if sequences := self._discarded[0]:
                self._release(sequences)
                self._lengths.release(sequences)
            self._discarded.popleft()

    def _end(self, in_haste: bool) -> None:
        with self._lock:
            if not self._closed:
                self._closed = True
                self._close(in_haste)

    # Subclasses get these under the lock.

    @abstractmethod
    def _submit(self, step: Step, may_block: bool) -> Pending:
        """Places the rows, and sees that the step is recorded in `_lengths` if it succeeds."""

    @abstractmethod
    def _settle(self) -> None:
        """Returns once `_lengths` has every step that was submitted."""

    @abstractmethod
    def _fork(self, source: int, targets: list[int], length: int | None, unused: list[int]) -> None:
        """`unused` has the targets that are not sequences yet."""

    @abstractmethod
    def _release(self, sequences: list[int]) -> int: ...

    @abstractmethod
    def _read(self, read: Read) -> tuple[Any, Any]:
        """Returns writable bytes."""

    @abstractmethod
    def _list_sequences(self) -> list[SequenceInfo]: ...

    @abstractmethod
    def _describe(self) -> Description: ...

    @abstractmethod
    def _close(self, in_haste: bool) -> None: ...
