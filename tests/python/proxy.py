"""A gRPC proxy on a Unix socket that loses the calls it is told to."""

import contextlib
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import grpc

REQUEST, REPLY = "request", "reply"


def _until_cancelled(requests):
    with contextlib.suppress(grpc.RpcError):
        yield from requests


class Proxy(grpc.GenericRpcHandler):
    """`loses(method, stage)` is asked before each request is passed on, and before each reply is."""

    def __init__(self, upstream):
        self.loses = lambda method, stage: False
        self.losses = 0
        self.is_full = lambda method: False  # then the call is refused as no-slots
        self._folder = tempfile.TemporaryDirectory(dir="/tmp")
        self.address = f"unix:{self._folder.name}/socket"
        self._channel = grpc.insecure_channel(upstream)
        self._server = grpc.server(ThreadPoolExecutor(8), [self])
        self._server.add_insecure_port(self.address)
        self._server.start()

    def lose(self, *script):
        """Loses each (method, stage) once, in that order."""
        script = list(script)
        self.loses = lambda *event: bool(script) and script[0] == event and bool(script.pop(0))

    def service(self, details):
        method = details.method.rpartition("/")[2]

        def unary(request, context):
            self._pass(method, REQUEST, context)
            try:
                reply = self._channel.unary_unary(details.method)(request)
            except grpc.RpcError as error:
                self._pass_error(method, error, context)
            self._pass(method, REPLY, context)
            return reply

        def stream(requests, context):
            self._pass(method, REQUEST, context)
            try:
                for reply in self._channel.stream_stream(details.method)(_until_cancelled(requests)):
                    self._pass(method, REPLY, context)
                    yield reply
            except grpc.RpcError as error:
                self._pass_error(method, error, context)

        if method == "StreamAppendAttend":
            return grpc.stream_stream_rpc_method_handler(stream)
        return grpc.unary_unary_rpc_method_handler(unary)

    def _pass(self, method, stage, context):
        if stage == REQUEST and self.is_full(method):
            context.set_trailing_metadata([("attnd-refused", "no-slots")])
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "the proxy is full")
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
