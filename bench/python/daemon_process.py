"""An attnd that a benchmark starts, and its memory."""

import collections
import re
import subprocess
import threading
from pathlib import Path


class Daemon:
    """It listens once it is made, and stops with the `with` block."""

    def __init__(self, bin_dir: Path, *flags: str) -> None:
        self.bin_dir = bin_dir
        command = [str(bin_dir / "attnd"), "--listen=127.0.0.1:0", *flags]
        self._process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        line = "attnd said nothing"
        for line in self._process.stderr or ():
            if "listening on " in line:
                break
        else:
            raise SystemExit(line.strip())
        self.address = line.split("listening on ")[1].strip()
        threading.Thread(target=collections.deque, args=(self._process.stderr, 0), daemon=True).start()

    def __enter__(self) -> "Daemon":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()

    def mebibytes(self) -> float:
        """Resident memory: the peak, or the present size on a kernel that keeps none."""
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return max(int(size) for size in re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", status)) / 1024
