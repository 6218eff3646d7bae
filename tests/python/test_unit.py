"""deploy/attnd.service, and what the daemon tells systemd."""

import os
import re
import shutil
import socket
import subprocess

import pytest
from support import BIN, ROOT, Daemon

import attnd

UNIT = ROOT / "deploy/attnd.service"


def analyze(*arguments):
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd-analyze is not on PATH; ./dev test installs it")
    return subprocess.run(["systemd-analyze", *arguments], capture_output=True, text=True, timeout=60, check=False)


def setting(name):
    return re.search(f"^{name}=(.*)", UNIT.read_text(), re.MULTILINE)[1]


@pytest.fixture
def systemd(monkeypatch):
    """The socket at which daemons that the test starts will notify."""
    name = f"attnd-test-{os.getpid()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(f"\0{name}")
        listener.settimeout(30)
        monkeypatch.setenv("NOTIFY_SOCKET", f"@{name}")
        yield listener


def test_systemd_accepts_every_line(tmp_path):
    (unit := tmp_path / UNIT.name).write_text(UNIT.read_text().replace("=/usr/bin/attnd ", f'="{BIN}/attnd" '))
    verified = analyze("verify", "--recursive-errors=no", unit)  # without that flag, an unknown key exits with 0
    assert verified.returncode == 0, verified.stderr


def test_the_exposure_is_at_most_2_of_10():
    rated = analyze("security", "--offline=true", "--threshold=20", UNIT)
    assert rated.returncode == 0, rated.stdout + rated.stderr


def test_the_daemon_says_when_it_is_ready_and_when_it_stops(systemd):
    assert setting("Type") == "notify"
    with Daemon() as daemon:
        assert systemd.recv(100) == b"READY=1"
        attnd.connect(daemon.address, name="me").close()
        systemd.settimeout(0.1)
        with pytest.raises(TimeoutError):
            systemd.recv(100)
        daemon.process.terminate()
        daemon.process.communicate(timeout=int(setting("TimeoutStopSec")))
        assert daemon.process.returncode == 0
        assert systemd.recv(100) == b"STOPPING=1"


@pytest.mark.parametrize(
    ("flag", "is_restarted"), [("--no-such-flag", False), ("--token-file=absent", False), ("--pages=4000000000", True)]
)
def test_a_failed_start_is_never_ready_and_is_retried_unless_a_flag_is_bad(systemd, flag, is_restarted):
    command = [BIN / "attnd", "--backend=cpu", "--listen=127.0.0.1:0", flag]
    code = subprocess.run(command, capture_output=True, timeout=60, check=False).returncode
    assert code > 0
    assert (code != int(setting("RestartPreventExitStatus"))) == is_restarted
    systemd.setblocking(False)
    with pytest.raises(BlockingIOError):
        systemd.recv(100)
