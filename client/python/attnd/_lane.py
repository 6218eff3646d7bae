"""Steps through a shared-memory lane."""

from __future__ import annotations

import math
import time
from typing import Any, NamedTuple

from attnd import _native, _wire
from attnd._cache import SIGNAL_INTERVAL
from attnd._calls import Step
from attnd._errors import Lost, refusal
from attnd._tensors import size_of

_DONE, _REFUSED = 0, 1  # of lane::Outcome
_ALIGNMENT = 128


class Parcel(NamedTuple):
    """A step's tensors, beside a request that has only their extents."""

    inputs: list[bytes]
    result_bytes: int


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def pack(step: Step, request: Any, space_bytes: int) -> Parcel | None:
    """Gives the request its tensors' extents, unless the step is too large for the lane."""
    result_bytes = 0
    for dtype, shape in filter(None, step.results()):
        result_bytes += _aligned(math.prod(shape) * size_of(dtype))
    inputs, offset = [], 0
    for tensor, dense in _wire.tensors(step, request):
        tensor.in_lane.offset, tensor.in_lane.bytes = offset, dense.data.nbytes
        inputs.append(dense.data)
        offset += _aligned(dense.data.nbytes)
    # The handle and the rewinds are still to be set.
    if _aligned(request.ByteSize() + 9 + 3 * len(step.rows)) + offset + result_bytes > space_bytes:
        return None
    return Parcel([array.tobytes() for array in inputs], result_bytes)


class Lane:
    """For one thread at a time. Its calls raise `Refused` or `Lost`, and after the second it is of no more use."""

    def __init__(self, path: str, timeout: float) -> None:
        self._timeout = timeout
        self._link = _native.Lane(path, timeout)
        self.space_bytes = self._link.space_bytes

    def send(self, request: Any, parcel: Parcel) -> bool:
        """False if there is no room until a reply has been received."""
        return self._link.send(request.SerializeToString(), *parcel)

    def receive(self) -> tuple[Any, bytearray]:
        """The oldest step's reply and its results. A refusal also disposes of the steps behind it, which do not run."""
        outcome, reason, note, results = self._next()
        if outcome == _DONE:
            return _wire.REPLIES["AppendAttend"].FromString(note), results
        if outcome != _REFUSED:
            raise Lost(note.decode(errors="replace"))
        while self._link.in_flight:
            self._next()
        self._link.resume()
        raise refusal(reason, note.decode(errors="replace"))

    def _next(self) -> tuple[int, str, bytes, bytearray]:
        deadline = time.monotonic() + self._timeout
        while (reply := self._link.receive(SIGNAL_INTERVAL)) is None:
            if time.monotonic() > deadline:
                raise Lost("the lane made no progress within the timeout")
        return reply
