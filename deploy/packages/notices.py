"""Usage: notices.py BUILD BINARY...

Prints the notices of the third-party code in binaries that Ninja built in BUILD: the headers that they include, the
archives that they link, and the libraries that they load. It fails if it cannot tell whose a file is.
Run it with the Python that the build uses.
"""

import importlib.metadata
import json
import os
import re
import shlex
import subprocess
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# Debian's source packages of the C and C++ runtimes, which the packages take from the machine that runs them.
SYSTEM = re.compile(r"(glibc|gcc-\d+|linux|libxcrypt)=.*")
PREFACE = """\
attnd is under the Apache License 2.0. This package also contains the software below, each under its own terms.
Shared libraries are separate files, which you may replace.
"""
CUDA_TERMS = """\
Copyright NVIDIA Corporation. Distributed as part of attnd under the NVIDIA CUDA Toolkit's End User License Agreement,
https://docs.nvidia.com/cuda/eula/. It is not open source.
"""


@dataclass(frozen=True, order=True)
class Notice:
    title: str
    text: str


Claims = Iterator[tuple[Path, Notice | None]]  # None: the file needs no notice


def run(*command: str | Path, check: bool = True) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=check).stdout


def ingredients(build: Path, binaries: list[Path]) -> set[Path]:
    ninja = ("ninja", "-C", str(build), "-t")
    inputs = shlex.split(run(*ninja, "inputs", *(os.path.relpath(binary, build) for binary in binaries)))
    archives = [name for name in inputs if name.endswith(".a")]
    headers = re.findall(r"^ +(.+)", run(*ninja, "deps", *(name for name in inputs if name.endswith(".o"))), re.M)
    libraries = re.findall(r"=> (.+) \(0x", run("ldd", *binaries))
    return {(build / name).resolve() for name in {*archives, *headers, *libraries}}


def under(folder: Path, files: set[Path]) -> list[Path]:
    folder = folder.resolve()
    return [file for file in files if file.is_relative_to(folder)]


def of_nanobind(nanobind: importlib.metadata.Distribution, files: set[Path]) -> Claims:
    folder = Path(str(nanobind.locate_file("nanobind")))
    for file in under(folder, files):
        if "robin_map" in file.parts:
            licence = (folder / "ext/robin_map/include/tsl/robin_map.h").read_text().partition("*/")[0]
            yield file, Notice("tsl::robin_map, from nanobind", re.sub(r"^[ /]\*+ ?", "", licence, flags=re.M))
        else:
            licence = (folder.parent / f"nanobind-{nanobind.version}.dist-info/licenses/LICENSE").read_text()
            yield file, Notice(f"nanobind {nanobind.version}", licence)


def of_conda(prefix: Path, files: set[Path]) -> Claims:
    for record in prefix.glob("conda-meta/*.json"):
        package = json.loads(record.read_text())
        if used := files & {prefix / name for name in package["files"]}:
            licences = sorted(Path(package["extracted_package_dir"], "info/licenses").rglob("*"))
            text = "\n".join([package["license"], *(file.read_text() for file in licences if file.is_file())])
            notice = Notice(f"{package['name']} {package['version']}, from conda-forge", text)
            yield from ((file, notice) for file in used)


def of_debian(files: set[Path]) -> Claims:
    # dpkg knows some files of /usr/lib by their names in /lib.
    names = {name: file for file in files for name in (str(file), str(file).removeprefix("/usr"))}
    owned = defaultdict(list)
    for package, name in re.findall(r"^([^\s,]+)[^/]*: (/.+)", run("dpkg-query", "-S", *names, check=False), re.M):
        owned[package].append(names[name])
    for package, used in owned.items():
        source = run("dpkg-query", "--show", "--showformat=${source:Package}=${source:Version}", package)
        notice = None
        if not SYSTEM.fullmatch(source):
            text = Path("/usr/share/doc", package.partition(":")[0], "copyright").read_text()
            notice = Notice(f"{source.replace('=', ' ')} (source: apt-get source {source})", text)
        yield from ((file, notice) for file in used)


def of_cuda(files: set[Path]) -> Claims:
    for toolkit in (file.parents[1] for file in files if file.name == "libcudart_static.a"):
        version = int(re.findall(r"CUDART_VERSION +(\d+)", (toolkit / "include/cuda_runtime_api.h").read_text())[0])
        notice = Notice(f"NVIDIA CUDA runtime {version // 1000}.{version % 1000 // 10}", CUDA_TERMS)
        yield from ((file, notice) for file in under(toolkit, files))


def claims(build: Path, files: set[Path]) -> Claims:
    """The first claim to a file counts: the environments of pip and conda may lie in the project's own folders."""
    for nanobind in importlib.metadata.distributions(name="nanobind"):
        yield from of_nanobind(nanobind, files)
    yield from of_conda(build / "grpc", files)
    for folder in (ROOT, build, Path(sysconfig.get_path("include"))):
        yield from ((file, None) for file in under(folder, files))
    yield from of_cuda(files)
    yield from of_debian(files)


def section(title: str, text: str) -> str:
    return f"\n{'=' * 120}\n{title}\n{'=' * 120}\n\n{text.strip()}\n"


def main() -> None:
    build, *binaries = (Path(argument).resolve() for argument in sys.argv[1:])
    files = ingredients(build, binaries)
    owners: dict[Path, Notice | None] = {}
    for file, notice in claims(build, files):
        owners.setdefault(file, notice)
    if strays := files - owners.keys():
        sys.exit(f"dev: no licence is known for {', '.join(sorted(map(str, strays)))}")

    text = PREFACE
    for notice in sorted(set(filter(None, owners.values()))):
        libraries = sorted(file.name for file in files if owners[file] == notice and ".so" in file.suffixes)
        text += section("\n".join([notice.title, *libraries]), notice.text)
    # Debian's notices cite these, which the machine that has the package may lack.
    for licence in sorted(Path("/usr/share/common-licenses").iterdir()):
        if re.search(rf"{re.escape(str(licence))}(?![\w-]|\.\d)", text):
            text += section(str(licence), licence.read_text())
    print(text, end="")


if __name__ == "__main__":
    main()
