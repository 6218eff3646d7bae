"""Daemons, data, and a float64 reference that shares no code with the package."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import ml_dtypes
import numpy as np

ROOT = Path(__file__).resolve().parents[2]
BACKEND = os.environ.get("ATTND_BACKEND", "cpu")
BIN = ROOT / os.environ.get("ATTND_BIN", "build/bin")
SHAPE = {"layers": 2, "kv_heads": 2, "head_dim": 64, "pages": 256, "scheduler_pages": 16}
FREE_PAGES = 240
PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"


def with_shape(settings):
    """The usual settings under these. With a tuple of `layers`, there are no others, and no scheduler's pages."""
    return ({"pages": SHAPE["pages"]} if isinstance(settings.get("layers"), tuple) else SHAPE) | settings


def flags_for(name, value):
    if name == "layers" and isinstance(value, tuple):
        fields = ([(key, size) for key, size in layer._asdict().items() if size] for layer in value)
        return ["--layer=" + ",".join(key if size is True else f"{key}={size}" for key, size in own) for own in fields]
    value = {True: "on", False: "off"}.get(value, value) if name == "pack" else value
    return [f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")]


class Daemon:
    def __init__(self, listen=None, **settings):
        self._folder = tempfile.TemporaryDirectory(dir="/tmp")  # TMPDIR may be too long for a socket's path
        self.address = listen or f"unix:{self._folder.name}/socket"
        self.lane = f"{self._folder.name}/lane"
        look_ahead = os.environ.get("ATTND_TEST_LOOK_AHEAD", "on")
        flags = with_shape({"lane": self.lane, "lane_size": "1MiB", "look_ahead": look_ahead} | settings)
        self._flags = [flag for each in flags.items() for flag in flags_for(*each)]
        self.start()

    def start(self):
        command = [BIN / "attnd", "--listen", self.address, "--backend", BACKEND, "--park-after=1ms", *self._flags]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        self.log = ""  # until it listens
        for line in self.process.stderr:
            self.log += line
            if found := re.search("listening on (.+)", line):
                self.address = found[1]
                return
        raise RuntimeError(f"attnd did not start: {self.log}")

    def kill(self):
        self.process.kill()
        self.process.communicate()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.returncode is None:
            self.kill()
        self._folder.cleanup()


def freeze(process):
    """Its threads run on for a moment after the signal, so this waits until all have stopped."""
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)


def draw(seed, tokens, q_heads=4, kv_heads=2, head_dim=64):
    """float32 q, k and v that bf16 holds exactly, for a peaked softmax."""
    rng = np.random.default_rng(seed)
    shapes = [(3, q_heads), (0.5, kv_heads), (0.5, kv_heads)]
    tensors = (scale * rng.normal(size=(tokens, heads, head_dim)) for scale, heads in shapes)
    return tuple(tensor.astype(ml_dtypes.bfloat16).astype(np.float32) for tensor in tensors)


def level(*values, count=1, kv_heads=2):
    """q, k and v, with `count` tokens of each value. All scores are equal, so an output is a mean of the values."""
    v = np.float32(values).repeat(count).reshape(-1, 1, 1) * np.ones((kv_heads, SHAPE["head_dim"]), np.float32)
    return 0 * v, 0 * v, v


def levels(cache, sequence, **options):
    """The values that `level` gave a sequence's tokens, which every head must have."""
    v = cache.read(sequence, **options)[1]
    assert (v == v[:, :1, :1]).all()
    return v[:, 0, 0].tolist()


def eventually(condition):
    deadline = time.monotonic() + 30
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(0.005)
    return holds


def run_program(source, *arguments):
    """Runs it with this module's names, and `attnd`, and fails if it does."""
    prelude = f"import attnd, pytest, sys\nsys.path.insert(0, {str(Path(__file__).parent)!r})\nfrom support import *\n"
    command = [sys.executable, "-c", prelude + textwrap.dedent(source), *arguments]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert finished.returncode == 0, finished.stderr


def as_float64(tensor):
    return tensor.astype(np.float64) if isinstance(tensor, np.ndarray) else tensor.double().cpu().numpy()


def mask_of(old, new, window=0, chunk=0, parents=None):
    """Which of all the tokens each new one sees."""
    seen, positions = np.tri(new, old + new, old, dtype=bool), np.arange(old + new)
    for token, parent in enumerate(parents or []):
        seen[token, old:] = seen[parent, old:] if parent >= 0 else False
        seen[token, old + token] = True
        positions[old + token] = seen[token].sum() - 1
    own = positions[old:, None]
    return seen & (own - positions < (window or np.inf)) & (own // (chunk or np.inf) == positions // (chunk or np.inf))


def attend(q, k, v, scale=None, window=0, softcap=0, sinks=None, chunk=0, parents=None):
    """out and lse for the last len(q) of the tokens."""
    q, k, v = map(as_float64, (q, k, v))
    k, v = (np.repeat(tensor, q.shape[1] // k.shape[1], axis=1) for tensor in (k, v))
    scores = np.einsum("thd,shd->ths", q, k) * (scale or q.shape[2] ** -0.5)
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    weights = np.exp(scores) * mask_of(len(k) - len(q), len(q), window, chunk, parents)[:, None]
    total = weights.sum(axis=2) + (0 if sinks is None else np.exp(sinks))
    return np.einsum("ths,shd->thd", weights, v) / total[..., None], np.log(total)


def assert_close(got, want, tolerance=0.01):
    """Each vector along the last axis is within that relative error."""
    got, want = as_float64(got), as_float64(want)
    assert got.shape == want.shape
    assert (np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)).max() < tolerance


def assert_equal(got, want):
    np.testing.assert_array_equal(as_float64(got), as_float64(want), strict=True)


def lengths(cache):
    return {info.id: info.lengths for info in cache.list_sequences()}


def names_on(daemon):
    listed = json.loads(subprocess.check_output([BIN / "attnctl", "names", "--json", "-a", daemon.address]))
    return {each["name"]: each for each in listed["names"]}


def holdings(daemon):
    """The number of sequences that each name has, and the free pages."""
    status = json.loads(subprocess.check_output([BIN / "attnctl", "status", "--json", "-a", daemon.address]))
    return {name: each["sequences"] for name, each in names_on(daemon).items()}, status["cache"]["free_pages"]


def python_blocks(page):
    """The page's Python blocks that have a text block after them, as one program, and what it should print."""
    pairs = re.findall(r"```python\n((?:(?!```).)+)```\n\n```text\n(.+?)```", (ROOT / page).read_text(), re.DOTALL)
    code, printed = zip(*pairs, strict=True)
    return "".join(code), "".join(printed)
