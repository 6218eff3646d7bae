"""A cluster's saved file: a header, a manifest in JSON, the CRC-32 of those two, and then each shard's own file."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import glob
import itertools
import json
import os
import shutil
import struct
import tempfile
import threading
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from attnd._errors import Malformed

_MAGIC, _VERSION = b"attndcls", 1
_HEADER = struct.Struct("<8sII")  # the magic, the version and the manifest's size
_CHECKSUM = struct.Struct("<I")
_PIECE_BYTES = 1 << 20


class Part(NamedTuple):
    """One shard's file."""

    place: str
    size: int
    checksum: int


class SavedGroup(NamedTuple):
    label: str
    sequences: list[int]
    parts: list[Part]


class Manifest(NamedTuple):
    shape: str
    groups: list[SavedGroup]


def _pieces(file: BinaryIO, offset: int, size: int) -> Iterator[bytes]:
    """Several threads may read one file."""
    end = offset + size
    while offset < end and (piece := os.pread(file.fileno(), min(end - offset, _PIECE_BYTES), offset)):
        offset += len(piece)
        yield piece


def _checksum(file: BinaryIO, offset: int, size: int) -> int:
    checksum = 0
    for piece in _pieces(file, offset, size):
        checksum = zlib.crc32(piece, checksum)
    return checksum


def measure(place: str, path: Path) -> Part:
    with path.open("rb") as file:
        size = path.stat().st_size
        return Part(place, size, _checksum(file, 0, size))


@contextlib.contextmanager
def _opened(folder: str | Path) -> Iterator[int]:
    number = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        yield number
    finally:
        os.close(number)


@contextlib.contextmanager
def workspace(path: Path) -> Iterator[Path]:
    """A private folder beside the file. It is locked, so that the next save can tell whether its writer has died."""
    if path.exists() and not path.is_file():
        raise OSError(errno.EINVAL, f"{path} is not a regular file")
    prefix = f"{path.name}.attnd-partial-"
    for left in path.parent.glob(f"{glob.escape(prefix)}*"):
        with contextlib.suppress(OSError), _opened(left) as number:
            fcntl.flock(number, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(left)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=path.parent) as folder, _opened(folder) as number:
        fcntl.flock(number, fcntl.LOCK_EX)
        yield Path(folder)


def write(path: Path, manifest: Manifest, parts: list[Path]) -> int:
    """Joins the parts in their workspace, deleting each in turn, and then replaces `path`. Returns its size."""
    text = json.dumps(manifest).encode()
    head = _HEADER.pack(_MAGIC, _VERSION, len(text)) + text
    number, whole = tempfile.mkstemp(dir=parts[0].parent)  # only its owner can read it
    with os.fdopen(number, "wb") as file:
        file.write(head + _CHECKSUM.pack(zlib.crc32(head)))
        for part in parts:
            with part.open("rb") as source:
                shutil.copyfileobj(source, file, _PIECE_BYTES)
            part.unlink()
        file.flush()
        os.fsync(number)
        size = file.tell()
    Path(whole).replace(path)
    with _opened(path.parent) as folder:
        os.fsync(folder)
    return size


def read(file: BinaryIO) -> tuple[Manifest, int]:
    """Checks all but the parts' own bytes. Returns also where the first part starts."""
    size, header = os.fstat(file.fileno()).st_size, file.read(_HEADER.size)
    if not _MAGIC.startswith(header[: len(_MAGIC)]):
        raise Malformed("the file is not a saved cache of a cluster: a cluster restores only what a cluster has saved")
    if len(header) < _HEADER.size:
        raise Malformed("the file is cut short")
    _, version, text_bytes = _HEADER.unpack(header)
    if version != _VERSION:
        raise Malformed(f"the file's version is {version}, but this client reads only {_VERSION}")
    if (start := _HEADER.size + text_bytes + _CHECKSUM.size) > size:
        raise Malformed("the file is cut short")
    if os.pread(file.fileno(), _CHECKSUM.size, start - _CHECKSUM.size) != _CHECKSUM.pack(
        _checksum(file, 0, start - _CHECKSUM.size)
    ):
        raise Malformed("the file is damaged: its manifest fails its checksum")
    manifest = _parse(file.read(text_bytes))
    end = start + sum(part.size for group in manifest.groups for part in group.parts)
    if end != size:
        raise Malformed("the file is cut short" if end > size else "the file is damaged: there is more after its end")
    return manifest, start


def _parse(text: bytes) -> Manifest:
    try:
        shape, groups = json.loads(text)
        return Manifest(
            str(shape),
            [
                SavedGroup(str(label), [*map(int, ids)], [Part(str(a), abs(int(b)), int(c)) for a, b, c in parts])
                for label, ids, parts in groups
            ],
        )
    except (ValueError, TypeError, OverflowError, RecursionError):
        raise Malformed("the file is damaged: its manifest cannot be read") from None


def check(file: BinaryIO, offset: int, part: Part) -> None:
    if _checksum(file, offset, part.size) != part.checksum:
        raise Malformed("the file is damaged: a shard's part fails its checksum")


@contextlib.contextmanager
def as_own_file(file: BinaryIO, offset: int, size: int, is_wanted: Callable[[], bool]) -> Iterator[bytes]:
    """The path of a pipe that gives those bytes while they are wanted, so that they need no room on a disk."""
    reading, writing = os.pipe()

    def feed() -> None:
        with contextlib.suppress(BrokenPipeError), os.fdopen(writing, "wb") as pipe:  # a refusal ends it early
            pipe.writelines(itertools.takewhile(lambda _: is_wanted(), _pieces(file, offset, size)))

    with contextlib.suppress(OSError):
        fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, _PIECE_BYTES)
    feeder = threading.Thread(target=feed, name="attnd-restore", daemon=True)
    feeder.start()
    try:
        yield b"/proc/self/fd/%d" % reading
    finally:
        os.close(reading)
        feeder.join()
