"""A daemon under a low limit on files, threads or address space: at its start, and when load reaches the limit."""

import contextlib
import fcntl
import os
import queue
import re
import resource
import signal
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from support import BIN

MIB = 1 << 20
LIMITS = {"-n": resource.RLIMIT_NOFILE, "-u": resource.RLIMIT_NPROC, "-v": resource.RLIMIT_AS}
SERVICE = "/attnd.v1.AttentionService"
UNUSED_USER = 54320


class Limited(contextlib.AbstractContextManager):
    """A daemon under `ulimit OPTION LIMIT`. Its `address` is None if it did not start."""

    def __init__(self, option, limit, *flags, while_starting=lambda _: None):
        if option == "-u" and os.geteuid() != 0:
            pytest.skip("needs root, to run as a user who has no other threads")
        with (BIN / "attnd").open("rb") as program:  # by descriptor, since that user may not see the folder
            self.process = subprocess.Popen(
                ["attnd", "--backend=cpu", "--listen=127.0.0.1:0", "--pages=8", "--cpu-threads=2", *flags],
                executable=f"/proc/self/fd/{program.fileno()}",
                pass_fds=[program.fileno()],
                stderr=subprocess.PIPE,
                text=True,
                user=UNUSED_USER if option == "-u" else None,
                preexec_fn=lambda: resource.setrlimit(LIMITS[option], (limit, limit)),
            )
        self.log = ""
        while_starting(self)
        self.address = (found := self.wait_for("listening on (.+)")) and found[1]

    def wait_for(self, pattern):
        while not (found := re.search(pattern, self.log)) and (line := self.process.stderr.readline()):
            self.log += line
        return found

    def channel(self):
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        return grpc.insecure_channel(self.address, options)

    def call(self, method, request=b""):
        """Gives the error's text, or else "ok"."""
        with self.channel() as channel:
            error = channel.unary_unary(f"{SERVICE}/{method}").future(request, timeout=30).exception()
        return error.details() if error else "ok"

    def serves(self):
        return self.channel().unary_unary(f"{SERVICE}/Describe")(b"", timeout=30, wait_for_ready=True) != b""

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()


@pytest.mark.parametrize(
    ("option", "limits"),
    [("-n", range(5, 80, 3)), ("-u", range(1, 100, 3)), ("-v", range(128 * MIB, 1024 * MIB, 32 * MIB))],
)
def test_a_daemon_names_the_limit_or_else_serves(option, limits):
    failures = 0
    for limit in limits:
        with Limited(option, limit, "--metrics-listen=127.0.0.1:0") as daemon:
            if daemon.address:
                assert daemon.serves()
                break
            assert daemon.process.wait(30) == 1, daemon.log
            assert f"(ulimit {option})" in daemon.log
            failures += 1
    assert 0 < failures < len(limits)


@pytest.mark.parametrize(("option", "limit"), [("-n", 1024), ("-u", 1024), ("-v", 4096 * MIB)])
def test_an_ordinary_limit_leaves_room_for_hundreds_of_calls_and_all_lanes(option, limit):
    with Limited(option, limit, f"--lane=/tmp/attnd-lane-{os.getpid()}") as daemon:
        assert daemon.serves()
        lowered = dict(re.findall(r"(--\S+) is lowered to (\d+)", daemon.log))
        assert "--max-lanes" not in lowered
        assert min(map(int, lowered.values())) >= 350
        daemon.process.terminate()
        assert daemon.process.wait(30) == 0


def test_worker_threads_that_do_not_fit_name_the_limit():
    with Limited("-u", 100, "--cpu-threads=200") as daemon:
        assert daemon.process.wait(30) == 1
        assert "200 worker threads under the limit of 100 threads" in daemon.log


def test_a_start_that_runs_out_of_threads_after_its_restore_leaves_the_cache_file():
    def take_threads(daemon):
        """The lease keeps the daemon from opening the file until this is over."""
        assert daemon.wait_for("restoring")
        pid = daemon.process.pid
        limit = len([*Path(f"/proc/{pid}/task").iterdir()]) + spare
        subprocess.run(["prlimit", f"--pid={pid}", f"--nproc={limit}"], user=UNUSED_USER, check=True)
        leased.close()

    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        path = Path(folder, "cache")
        path.parent.chmod(0o777)
        flags = f"--cache-file={path}", "--metrics-listen=127.0.0.1:0"
        with Limited("-u", 1024, *flags) as daemon:
            daemon.process.terminate()
            assert daemon.process.wait(30) == 0
        saved = path.read_bytes()
        for spare in range(100):  # noqa: B007
            with path.open("rb") as leased:
                fcntl.fcntl(leased, fcntl.F_SETSIG, signal.SIGURG)  # which is ignored
                fcntl.fcntl(leased, fcntl.F_SETLEASE, fcntl.F_WRLCK)
                with Limited("-u", 1024, *flags, while_starting=take_threads) as daemon:
                    if daemon.address:
                        break
            assert path.read_bytes() == saved
        assert (spare > 0, path.exists(), path.with_suffix(".old").read_bytes()) == (True, False, saved)


def test_connections_past_the_limit_on_files_are_closed_at_once():
    with Limited("-n", 64) as daemon:
        host, port = daemon.address.split(":")
        with contextlib.ExitStack() as stack:
            sockets = [stack.enter_context(socket.create_connection((host, port), 10)) for _ in range(80)]
            assert sockets[-1].recv(1) == b""
            assert daemon.wait_for(r"closing new connections.*\(ulimit -n\)")
        assert daemon.serves()


@pytest.mark.parametrize(("option", "limit"), [("-u", 128), ("-v", 512 * MIB)])
def test_streams_past_the_limit_on_threads_are_refused_by_its_name(option, limit):
    with Limited(option, limit) as daemon, daemon.channel() as channel:
        ends, streams = queue.Queue(), []
        while (outcome := daemon.call("Describe")) == "ok" and len(streams) < 128:
            streams.append(channel.stream_stream(f"{SERVICE}/StreamAppendAttend")(iter(ends.get, None)))
        for _ in streams:
            ends.put(None)
        assert f"(ulimit {option})" in outcome
        assert streams[0].code() == grpc.StatusCode.OK
        assert all(stream.code() for stream in streams)
        assert daemon.serves()


def test_a_shortage_of_threads_that_others_cause_is_logged_and_passes():
    with Limited("-u", 64) as daemon, daemon.channel() as channel, contextlib.ExitStack() as others:
        for _ in range(64):
            other = others.enter_context(subprocess.Popen(["sleep", "60"], user=UNUSED_USER))
            others.callback(other.kill)
        for _ in range(200):  # more than gRPC may have threads
            error = channel.unary_unary(f"{SERVICE}/Describe").future(b"", timeout=30).exception()
            assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert daemon.wait_for(r"no thread.*\(ulimit -u\)")
        others.close()
        assert daemon.serves()


def test_uploads_past_the_limit_on_address_space_are_cancelled_by_its_name():
    with Limited("-v", 512 * MIB) as daemon, ThreadPoolExecutor(4) as threads:
        outcomes = threads.map(daemon.call, ["AppendAttend"] * 4, [bytes(160 * MIB)] * 4)
        assert any("(ulimit -v)" in outcome for outcome in list(outcomes))
        assert daemon.serves()
