"""deploy/systemd/attnd.service, and what the daemon tells systemd."""

import os
import re
import shlex
import shutil
import socket
import subprocess

import pytest
from support import BIN, ROOT, Daemon

import attnd

UNIT = ROOT / "deploy/systemd/attnd.service"
SHIPPED_FLAGS = re.search('^ATTND_FLAGS="(.*)"', (ROOT / "deploy/debian/attnd.default").read_text(), re.MULTILINE)[1]
H100 = "pci:v000010DEd00002330sv000010DEsd000016C1bc03sc02i00"
NVIDIA_BRIDGE = "pci:v000010DEd000022B2sv00000000sd00000000bc06sc04i00"
OTHER_DISPLAY = "pci:v00001A03d00002000sv00001A03sd00002000bc03sc00i00"


def analyze(*arguments):
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd-analyze is not on PATH; ./dev test installs it")
    return subprocess.run(["systemd-analyze", *arguments], capture_output=True, text=True, timeout=60, check=False)


def setting(name):
    return " ".join(re.findall(f"^{name}=(.*)", UNIT.read_text().replace("\\\n", " "), re.MULTILINE))


@pytest.fixture
def systemd(monkeypatch):
    """The socket at which daemons that the test starts will notify."""
    name = f"attnd-test-{os.getpid()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(f"\0{name}")
        listener.settimeout(30)
        monkeypatch.setenv("NOTIFY_SOCKET", f"@{name}")
        yield listener


def test_systemd_accepts_every_line():
    verified = analyze("verify", "--recursive-errors=no", UNIT)  # without that flag, an unknown key exits with 0
    assert verified.returncode == 0, verified.stderr


def test_the_exposure_is_at_most_2_of_10():
    rated = analyze("security", "--offline=true", "--threshold=20", UNIT)
    assert rated.returncode == 0, rated.stdout + rated.stderr


def test_it_starts_after_the_fabric_manager_and_never_stops_restarting():
    assert "nvidia-fabricmanager.service" in setting("After").split()
    assert (setting("Restart"), setting("StartLimitIntervalSec")) == ("on-failure", "0")


@pytest.mark.parametrize(
    ("devices", "flags", "takes_the_cpu"),
    [
        ([OTHER_DISPLAY, H100], SHIPPED_FLAGS, False),
        ([H100], "--backend cpu", True),
        ([OTHER_DISPLAY, NVIDIA_BRIDGE], SHIPPED_FLAGS, True),
        ([], SHIPPED_FLAGS, True),
    ],
)
def test_a_host_whose_gpu_does_not_work_takes_the_cpu_only_if_told_to(tmp_path, devices, flags, takes_the_cpu):
    for slot, device in enumerate(devices):
        (tmp_path / str(slot)).mkdir()
        (tmp_path / str(slot) / "modalias").write_text(device)
    line = setting("ExecStart").replace("$$", "$").replace("$ATTND_FLAGS", f"{flags} --listen=127.0.0.1:0 --pages=8")
    line = line.replace("/sys/bus/pci/devices", f'"{tmp_path}"').replace("/usr/bin/attnd", f'"{BIN}/attnd"')
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(shlex.split(line), env=environment, stderr=subprocess.PIPE, text=True) as daemon:
        took_the_cpu = any(" on cpu " in each for each in daemon.stderr)
        if took_the_cpu:
            daemon.terminate()
    assert (took_the_cpu, daemon.returncode) == ((True, 0) if takes_the_cpu else (False, 1))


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


def test_it_asks_for_time_to_save_and_to_restore(systemd, tmp_path):
    assert setting("StateDirectory") == "attnd"
    with Daemon(cache_file=tmp_path / "cache") as daemon:
        daemon.process.terminate()
        daemon.process.communicate(timeout=60)
        assert [systemd.recv(100).partition(b"=")[0] for _ in range(3)] == [
            b"READY",
            b"STOPPING",
            b"EXTEND_TIMEOUT_USEC",
        ]
        daemon.start()
        assert systemd.recv(100).startswith(b"EXTEND_TIMEOUT_USEC=")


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
