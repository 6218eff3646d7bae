"""The interface that a client, a cluster and the embedded engine share."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

from attnd._calls import (
    RawContents,
    RawDescription,
    RawSequence,
    Read,
    Step,
    listed,
    make_description,
    make_path,
    make_rows,
    make_scales,
    make_step,
    whole,
    wholes,
)
from attnd._errors import AttndError, Malformed
from attnd._keys import joined
from attnd._pending import Pending, Waker, Work
from attnd._tensors import Dense, DType, device_of, dtype_of, from_bytes, size_of
from attnd._types import (
    Contents,
    Description,
    DTypeLike,
    File,
    KeptPath,
    Outputs,
    Row,
    SequenceInfo,
    StepOptions,
    Tensor,
)

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class Backend(Protocol):
    """Takes plain arguments. It orders the calls, and Ctrl-C cannot stop one halfway, so `Cache` needs no lock."""

    def step(self, step: Step, /) -> Outputs: ...
    def submit(self, step: Step, /) -> Work: ...
    def read(self, read: Read, /) -> tuple[Any, Any]: ...
    def reserve(self, step: Step | None, /) -> None: ...
    def fork(self, source: int, targets: list[int], length: int | None, /) -> None: ...
    def truncate(self, layer: int, sequences: list[int], lengths: list[int], /) -> int: ...
    def release(self, sequences: list[int], /) -> int: ...
    def discard(self, sequences: list[int], /) -> None: ...
    def keep_paths(self, paths: list[KeptPath], /) -> int: ...
    def publish(self, sequence: int, keys: bytes, /) -> int: ...
    def adopt(self, sequence: int, keys: bytes, /) -> int: ...
    def swap_out(self, sequences: list[int], /) -> int: ...
    def drop_prefixes(self) -> int: ...
    def save(self, path: bytes, /) -> RawContents: ...
    def restore(self, path: bytes, /) -> RawContents: ...
    def list_sequences(self) -> list[RawSequence]: ...
    def describe(self) -> RawDescription: ...
    def close(self, in_haste: bool, /) -> None: ...


class Cache:
    """A paged K/V cache and the attention over it. Any thread may call it, and each call sees every earlier one."""

    def __init__(self, backend: Backend, description: Description, takes_cuda: bool = False) -> None:
        self._backend = backend
        self._shape = description.cache
        self._layers = description.layers
        self._takes_cuda = takes_cuda
        self._waker = Waker()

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
        step = make_step(rows, q, k, v, self._takes_cuda, self._layers, **options)
        return self._submit(step).result() if self._takes_cuda else self._backend.step(step)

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
        return self._submit(make_step(rows, q, k, v, self._takes_cuda, self._layers, **options))

    def reserve(
        self, rows: Iterable[int | Row] | None, *, layer: int = 0, cache_scales: tuple[float, float] | None = None
    ) -> None:
        """Raises the refusal that appending these rows would get, or else keeps their room from other names.

        That lasts until the next step that is accepted, or the next reservation. With None for the rows, it ends.
        """
        if rows is None:
            return self._backend.reserve(None)
        plain, layer, scales = make_rows(rows), whole("layer", layer), make_scales(cache_scales)
        shape, tokens = self._layers[min(layer, len(self._layers) - 1)], sum(row.tokens for row in plain)
        k, v = (Dense(DType.bf16, (tokens, shape.kv_heads, dim or 0), None) for dim in (shape.head_dim, shape.v_dim))
        step = Step(plain, None, k, None if shape.latent else v, None, k.dtype, layer)
        self._backend.reserve(step._replace(cache_scales=scales, skip_read_back=True))

    def fork(self, source: int, targets: Iterable[int], length: int | None = None) -> None:
        """Starts sequences that share the source's pages, or those of its first `length` tokens, until they write."""
        length = None if length is None else whole("length", length)
        self._backend.fork(whole("source", source, 64), wholes("targets", targets, 64), length)

    def truncate(self, lengths: Mapping[int, int], *, layer: int = 0) -> int:
        """Cuts sequences back to these lengths in one layer, and returns the number of free pages."""
        if not isinstance(lengths, Mapping):
            raise Malformed(f"lengths is {lengths!r}, but must be a dict of lengths by sequence")
        sequences = wholes("sequences", lengths.keys(), 64)
        return self._backend.truncate(whole("layer", layer), sequences, wholes("lengths", lengths.values()))

    def keep_paths(self, paths: Iterable[KeptPath]) -> int:
        """Keeps each sequence's accepted tokens of a tree, and drops the rest, in all layers. Returns free pages."""
        return self._backend.keep_paths([make_path(path) for path in listed("paths", paths)])

    def publish(self, sequence: int, keys: Iterable[bytes]) -> int:
        """Offers every client the pages that have keys and are full in all layers. Returns their number of tokens."""
        return self._backend.publish(whole("sequence", sequence, 64), joined(keys))

    def adopt(self, sequence: int, keys: Iterable[bytes]) -> int:
        """Starts a sequence as a fork of the longest published prefix, and returns its tokens. 0 starts nothing."""
        return self._backend.adopt(whole("sequence", sequence, 64), joined(keys))

    def drop_prefixes(self) -> int:
        """Forgets all published pages, whoever published them, and returns their number. Sequences keep theirs."""
        return self._backend.drop_prefixes()

    def swap_out(self, sequences: Iterable[int]) -> int:
        """Sends sequences to the host tier until a call needs them, and returns the number of free pages."""
        return self._backend.swap_out(wholes("sequences", sequences, 64))

    def save(self, path: File) -> Contents:
        """Writes the sequences and the published prefixes to a file, which replaces an older one only once whole."""
        return Contents(*self._backend.save(_path_of(path)))

    def restore(self, path: File) -> Contents:
        """Adds a saved file's sequences and prefixes, or else changes nothing."""
        return Contents(*self._backend.restore(_path_of(path)))

    def release(self, sequences: Iterable[int]) -> int:
        """Forgets the sequences, ignoring unknown ids, and returns the number of free pages."""
        return self._backend.release(wholes("sequences", sequences, 64))

    def discard(self, sequences: Iterable[int]) -> None:
        """Has the sequences released before the next call. It waits for no daemon, so a finalizer may call it."""
        self._backend.discard(wholes("sequences", sequences, 64))

    def read(
        self,
        sequence: int,
        layer: int = 0,
        *,
        position: int = 0,
        tokens: int | None = None,
        cache_scales: tuple[float, float] | None = None,
        output_dtype: DTypeLike = None,
        like: Tensor = None,
    ) -> tuple[Tensor, Tensor]:
        """Returns cached keys and values, [tokens, kv_heads, head_dim], by default from `position` to the end.

        They are float32 NumPy arrays, or have the kind, device and dtype of `like`. A latent layer's values are
        None.
        """
        sequence, layer, position = whole("sequence", sequence, 64), whole("layer", layer), whole("position", position)
        device = None if like is None else device_of("like", like)
        if output_dtype is None:
            dtype = DType.f32 if like is None else dtype_of("like.dtype", like.dtype)
        else:
            dtype = dtype_of("output_dtype", output_dtype)
        tokens = None if tokens is None else whole("tokens", tokens)
        k, v = self._backend.read(Read(sequence, layer, position, tokens, make_scales(cache_scales), dtype))
        heads, head_dim, v_dim, _, _, latent = self._layers[layer]
        count = len(k) // (heads * head_dim * size_of(dtype))
        values = None if latent else from_bytes(v, dtype, (count, heads, v_dim or head_dim), device)
        return from_bytes(k, dtype, (count, heads, head_dim), device), values

    def list_sequences(self) -> list[SequenceInfo]:
        """Returns each sequence's lengths by layer and its number of pages, in rising order of id."""
        return [SequenceInfo(*fields) for fields in self._backend.list_sequences()]

    def describe(self) -> Description:
        """Returns the backend, the cache's shape, its free pages and the limits."""
        return make_description(self._backend.describe())

    def close(self) -> None:
        """Finishes the submitted steps, and releases every sequence. Later calls raise `StaleHandle`."""
        self._backend.close(False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.close()
        else:
            with contextlib.suppress(AttndError):  # the first error is the one to see
                self._backend.close(True)

    def _submit(self, step: Step) -> Pending:
        return Pending(self._backend.submit(step), step, self._waker)


def _path_of(path: File) -> bytes:
    if not isinstance(path, (str, os.PathLike)) or b"\0" in os.fsencode(path):
        raise Malformed(f"path is {path!r}, but must name a file")
    return os.fsencode(path)
