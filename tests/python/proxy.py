"""Proxies, for gRPC on a Unix socket and for a lane, that lose the calls they are told to."""

import contextlib
import mmap
import os
import select
import socket
import struct
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc

REQUEST, REPLY = "request", "reply"


STEP = "StreamAppendAttend"
_ANY_SIZE = [("grpc.max_receive_message_length", -1)]


class Proxy(grpc.GenericRpcHandler):
    """`loses(method, stage)` is asked before each request is passed on, and before each reply is."""

    def __init__(self, upstream):
        self.loses = lambda method, stage: False
        self.losses = 0
        self.is_full = lambda method: False  # then the call is refused as no-slots
        self._folder = tempfile.TemporaryDirectory(dir="/tmp")
        self.address = f"unix:{self._folder.name}/socket"
        self._channel = grpc.insecure_channel(upstream, _ANY_SIZE)
        self._server = grpc.server(ThreadPoolExecutor(32), [self], options=_ANY_SIZE)
        self._server.add_insecure_port(self.address)
        self._server.start()

    def lose(self, *script):
        """Loses each (method, stage) once, in that order."""
        script = list(script)
        self.loses = lambda *event: bool(script) and script[0] == event and bool(script.pop(0))

    def service(self, details):
        method = details.method.rpartition("/")[2]

        def unary(request, context):
            self._refuse_if_full(method, context)
            self._pass(method, REQUEST, context)
            try:
                reply = self._channel.unary_unary(details.method)(request)
            except grpc.RpcError as error:
                self._pass_error(method, error, context)
            self._pass(method, REPLY, context)
            return reply

        def stream(requests, context):
            def passed_on():
                with contextlib.suppress(grpc.RpcError):
                    for request in requests:
                        if self.loses(method, REQUEST):
                            self.losses += 1
                            return  # the stream then ends with no reply to it
                        yield request

            self._refuse_if_full(method, context)
            try:
                for reply in self._channel.stream_stream(details.method)(passed_on()):
                    self._pass(method, REPLY, context)
                    yield reply
            except grpc.RpcError as error:
                self._pass_error(method, error, context)

        if method == STEP:
            return grpc.stream_stream_rpc_method_handler(stream)
        return grpc.unary_unary_rpc_method_handler(unary)

    def _refuse_if_full(self, method, context):
        if self.is_full(method):
            context.set_trailing_metadata([("attnd-refused", "no-slots")])
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "the proxy is full")

    def _pass(self, method, stage, context):
        if self.loses(method, stage):
            self.losses += 1
            time.sleep(0.01)  # the steps behind it get to run
            context.abort(grpc.StatusCode.UNAVAILABLE, "lost by the proxy")

    def _pass_error(self, method, error, context):
        self._pass(method, REPLY, context)
        context.set_trailing_metadata(error.trailing_metadata() or ())
        context.abort(error.code(), error.details())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.stop(None).wait()
        self._channel.close()
        self._folder.cleanup()


class LaneProxy:
    """Gives each client memory of its own, and copies steps to and from the daemon's. It asks `proxy.loses`."""

    # Offsets in proto/lane/layout.h.
    REQUESTED, ANSWERED, REQUESTS, ANSWERS, SPACE = 0, 256, 512, 2560, 18944

    def __init__(self, proxy, upstream):
        self.path = proxy.address.removeprefix("unix:") + "-lane"
        self._proxy, self._upstream = proxy, upstream
        self._listener = socket.create_server(self.path, family=socket.AF_UNIX)
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, client):
        with client, socket.socket(socket.AF_UNIX) as daemon, contextlib.suppress(OSError):
            daemon.connect(self._upstream)
            welcome, (theirs,), *_ = socket.recv_fds(daemon, 16, 1)
            ours = os.memfd_create("lane")
            os.ftruncate(ours, os.fstat(theirs).st_size)
            with mmap.mmap(ours, 0) as near, mmap.mmap(theirs, 0) as far:
                near[self.SPACE : self.SPACE + 8] = far[self.SPACE : self.SPACE + 8]
                socket.send_fds(client, [welcome], [ours])
                os.close(ours)
                os.close(theirs)
                self._relay(client, near, daemon, far)

    def _relay(self, client, near, daemon, far):
        def copy(source, sink, start, size):
            sink[start : start + size] = source[start : start + size]

        def has_rung(memory, bell, peer):
            while struct.unpack_from("Q", memory, bell)[0] <= step:
                if select.select([peer], [], [], 0.0005)[0] and not peer.recv(256):
                    return False
            return True

        def ring(memory, bell, peer):
            memory[bell] = step + 1
            peer.send(b"!")

        def is_lost(stage):
            self._proxy.losses += (lost := bool(self._proxy.loses(STEP, stage)))
            return lost

        for step in range(255):
            if not has_rung(near, self.REQUESTED, client) or is_lost(REQUEST):
                return
            request = self.REQUESTS + step % 32 * 64
            message, _, _, _, results, result_bytes = struct.unpack_from("6Q", near, request)
            copy(near, far, request, 64)
            copy(near, far, self.SPACE + message, results - message)
            ring(far, self.REQUESTED, daemon)
            if not has_rung(far, self.ANSWERED, daemon) or is_lost(REPLY):
                return
            copy(far, near, self.ANSWERS + step % 32 * 512, 512)
            copy(far, near, self.SPACE + results, result_bytes)
            ring(near, self.ANSWERED, client)
