"""The HTTP server behind --metrics-listen."""

import contextlib
import http.client
import re
import socket

import pytest
from support import Daemon


def port_of(daemon):
    return int(re.search(r":(\d+)/metrics", daemon.log)[1])


def get(host, port, path="/metrics"):
    with contextlib.closing(http.client.HTTPConnection(host, port, timeout=30)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()


@pytest.mark.parametrize(("address", "hosts"), [("[::1]:0", ["::1"]), ("[::]:0", ["::1", "127.0.0.1"])])
def test_metrics_are_served_on_ipv6(address, hosts):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this host has no IPv6 loopback")
    with Daemon(metrics_listen=address) as daemon:
        for host in hosts:
            assert "\nattnd_steps_total 0\n" in get(host, port_of(daemon))[1]


def test_only_the_metrics_are_served_and_silent_or_endless_requests_are_dropped():
    with Daemon(metrics_listen="127.0.0.1:0") as daemon, contextlib.ExitStack() as stack:
        address = ("127.0.0.1", port_of(daemon))
        assert [get(*address, path)[0] for path in ["/metrics?a=b", "/", "/metricsx"]] == [200, 404, 404]
        silent, endless, *_ = [stack.enter_context(socket.create_connection(address, 30)) for _ in range(20)]
        endless.sendall(b"GET /metrics HTTP/1.1\r\n" + b"x" * 20_000)
        assert get(*address)[0] == 200
        assert silent.recv(1) == b""
        with contextlib.suppress(ConnectionResetError):
            assert endless.recv(1) == b""
