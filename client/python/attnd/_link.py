"""A connection and a handle, and how to get both back after a call of unknown outcome."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import grpc

from attnd._credentials import Credentials
from attnd._errors import Draining, Lost, Malformed, NoSlots, Refused, StaleHandle, Unreachable, refusal
from attnd._lane import Lane, Parcel
from attnd._wire import REPLIES, REQUESTS, SERVICE

# How often a call is sent to a daemon that answers everything else. One that outlasts its timeout always will.
ATTEMPTS = 5

_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),  # a new channel makes a new connection, with no back-off to sit out
]


def _target(address: str) -> str:
    if address.startswith("unix:") and address != "unix:":
        return "unix:" + quote(address.removeprefix("unix:"))
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise Malformed(f"the address is {address!r}, but must be HOST:PORT or unix:PATH")
    return f"dns:///{address}"


class Link:
    """One thread at a time uses it."""

    def __init__(
        self,
        address: str,
        credentials: Credentials,
        lane_path: str | None,
        name: str,
        lease: int,
        timeout: float,
        reconnect_timeout: float,
    ) -> None:
        self.address = address
        self._target = _target(address)
        self._credentials = credentials
        self._lane_path = lane_path
        self.has_lane = lane_path is not None
        self._lane: Lane | None = None
        self.open_request = REQUESTS["Open"](name=name, lease_seconds=lease)
        self._timeout = timeout
        self._reconnect_timeout = reconnect_timeout
        self._opening = False  # an Open of ours may have fenced `handle`
        self._is_closed = False
        self.handle = 0
        self.is_broken = False  # a call was lost, and may still run
        self.is_gone = False  # the last news of the daemon is that it is stopping, or does not answer
        self._channel, self._stubs = self._connect()

    @contextlib.contextmanager
    def first_contact(self) -> Iterator[None]:
        """For the attempts that `connect` makes, which does not wait for a daemon."""
        try:
            yield
        except Lost as lost:
            raise self.unreachable(lost) from None

    def open(self, timeout: float | None = None) -> bool:
        """Fences the calls made so far. Returns whether the daemon knew the name."""
        self._opening = True
        reply = self.attempt("Open", self.open_request, timeout)
        self.handle, self._opening = reply.handle, False
        return bool(reply.resumed)

    def attempt(self, method: str, request: Any, timeout: float | None = None) -> Any:
        """Sends the call once. Raises `Refused` or `Lost`."""
        if hasattr(request, "handle"):
            request.handle = self.handle
        was_broken, self.is_broken = self.is_broken, True  # Ctrl-C loses a call too
        try:
            reply = self._stubs[method](request, timeout=min(self._timeout, timeout or self._timeout))
        except grpc.RpcError as error:
            failure = self._explain(error)
            self.is_broken = was_broken or isinstance(failure, Lost)
            raise failure from None
        except BaseException:  # Ctrl-C can leave this thread holding gRPC's lock, so no other could close the channel
            self._reconnect()
            raise
        self.is_broken, self.is_gone = was_broken, False
        return reply

    def lane(self) -> Lane:
        """Opens one if there is none. Raises `NoSlots` or `Lost`."""
        if (lane := self._lane) is None:
            assert self._lane_path is not None
            lane = self._lane = Lane(self._lane_path, self._timeout)
        return lane

    def attempt_in_lane(self, request: Any, parcel: Parcel) -> tuple[Any, bytearray]:
        """Like `attempt`, for a step."""
        request.handle = self.handle
        self.is_broken = True
        try:
            lane = self.lane()
            lane.send(request, parcel)
            reply = lane.receive()
        except Refused as refused:
            self.is_broken, self.is_gone = False, isinstance(refused, Draining)
            raise
        self.is_broken = self.is_gone = False
        return reply

    def call(self, method: str, request: Any, undo: list[int] | None = None) -> Any:
        """Sends the call until it is answered. It must be safe to repeat, once the sequences in `undo` are released."""
        for attempt in range(ATTEMPTS):
            self.mend()
            try:
                if attempt > 0 and undo:
                    self._attempt_repair("Release", REQUESTS["Release"](sequences=undo))
                return self.attempt(method, request)
            except Lost as lost:
                cause = lost
        raise self.unreachable(cause)

    def stream(self, requests: Iterator[Any], seconds: float) -> Iterator[Any]:
        """Yields the replies to steps that are all sent within `seconds`. Raises `Refused` or `Lost`."""
        call = self._stubs["StreamAppendAttend"](requests, timeout=seconds + self._timeout)
        try:
            yield from call
        except grpc.RpcError as error:
            raise self._explain(error) from None
        finally:
            call.cancel()

    def mend(self) -> None:
        """Makes sure that no lost call can still run. Raises `StaleHandle`, `Draining` or `Unreachable`."""
        deadline = time.monotonic() + self._reconnect_timeout
        pause = 0.01
        while self.is_broken:
            if self._is_closed:
                raise StaleHandle("the cache is closed")
            self._reconnect()
            try:
                self._reopen(max(deadline - time.monotonic(), 1))
                self.is_broken = False
            except (Lost, NoSlots) as lost:  # a full daemon has not said what became of the lost call
                if time.monotonic() + pause > deadline:
                    raise self.unreachable(lost) from None
                time.sleep(pause)
                pause = min(2 * pause, 0.5)

    def unreachable(self, cause: Lost | NoSlots) -> Unreachable:
        self.is_gone = True
        return Unreachable(f"attnd at {self.address!r} does not answer ({cause})")

    def close(self) -> None:
        self._is_closed, self._lane = True, None
        self._channel.close()

    def _attempt_repair(self, method: str, request: Any) -> None:
        """A `NoSlots` here would pass for the refusal of the call that is being repaired, which may have run."""
        try:
            self.attempt(method, request)
        except NoSlots as refused:
            self.is_broken = True
            raise Lost(str(refused)) from None

    def _explain(self, error: Any) -> Refused | Lost:
        for key, reason in error.trailing_metadata() or ():
            if key == "attnd-refused":
                self.is_gone = reason == Draining.reason
                return refusal(reason, error.details())
        return Lost(f"{error.code().name}: {error.details()}")

    def _connect(self) -> tuple[grpc.Channel, dict[str, Any]]:
        channel = self._credentials.connect(self._target, _OPTIONS)
        stubs: dict[str, Any] = {}
        for method, request in REQUESTS.items():
            make_stub = channel.stream_stream if method == "StreamAppendAttend" else channel.unary_unary
            path = f"/{SERVICE.full_name}/{method}"
            stub = make_stub(path, request.SerializeToString, REPLIES[method].FromString)
            stubs[method] = functools.partial(stub, metadata=self._credentials.metadata)
        return channel, stubs

    def _reconnect(self) -> None:
        old, self._lane = self._channel, None
        self._channel, self._stubs = self._connect()
        old.close()

    def _reopen(self, timeout: float) -> None:
        # Open would take the name back from a client that has taken it over, so first ask if the handle is current.
        if not self._opening:
            self.attempt("Release", REQUESTS["Release"](), timeout)
        old_handle = self.handle
        if not self.open(timeout):
            try:
                self.attempt("Close", REQUESTS["Close"](), timeout)
            finally:
                self.handle = old_handle
            raise StaleHandle("the daemon has restarted or the lease has run out, so the sequences are gone")
