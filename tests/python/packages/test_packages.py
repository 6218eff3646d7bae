"""The tarball, the .deb and the wheel, unpacked outside the checkout. `./dev clean-root` installs them for real."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import BIN, ROOT, Daemon, python_blocks

import attnd

pytestmark = pytest.mark.skipif(not (BIN.parent / "build.ninja").exists(), reason="needs a build folder")

SYSTEM = re.compile(r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so")


def run(*command, **variables):
    return subprocess.run(
        command, env=os.environ | variables, stdout=subprocess.PIPE, text=True, timeout=300, check=True
    ).stdout


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    run(ROOT / "deploy/packages/build", folder, ATTND_BUILD_DIR=str(BIN.parent))
    [tarball], [deb], [wheel] = (folder.glob(f"*.{suffix}") for suffix in ("tar.gz", "deb", "whl"))
    run("tar", "--extract", "--file", tarball, "--one-top-level=tarball", "--strip-components=1", "-C", folder)
    run("dpkg-deb", "--raw-extract", deb, folder / "deb")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", folder / "wheel", wheel)
    return SimpleNamespace(
        files=(tarball, deb, wheel), tarball=folder / "tarball", deb=folder / "deb", wheel=folder / "wheel"
    )


@pytest.fixture(params=["tarball", "deb"])
def prefix(request, packages):
    return packages.tarball if request.param == "tarball" else packages.deb / "usr"


def loaded(*binaries):
    """The libraries that they load, besides the C and C++ runtimes."""
    found = re.findall(r"(\S+) => (.+?)(?: \(0x|$)", run("ldd", *map(Path.resolve, binaries)), re.MULTILINE)
    return {Path(path).resolve() for name, path in found if not SYSTEM.match(name)}


def test_all_have_one_version(packages):
    assert {re.split("[-_]", file.name)[1] for file in packages.files} == {attnd.__version__}
    assert run(packages.tarball / "bin/attnd", "--version") == f"attnd {attnd.__version__}\n"


def test_the_programs_pass_the_smoke_test(prefix, monkeypatch):
    monkeypatch.setattr("support.BIN", prefix / "bin")
    with Daemon() as daemon:
        assert Path(f"/proc/{daemon.process.pid}/exe").resolve().is_relative_to(prefix)
        run(prefix / "bin/attnctl", "smoke", "--address", daemon.address)


def test_the_programs_bring_their_libraries_and_the_notices(prefix):
    notices = (prefix / "share/doc/attnd/NOTICES").read_text()
    libraries = loaded(prefix / "bin/attnd", prefix / "bin/attnctl")
    assert libraries
    for library in libraries:
        assert library.is_relative_to(prefix)
        assert f"\n{library.name.partition('.so')[0]}" in notices
    for header_only in ("cli11", "nlohmann-json3"):
        assert f"\n{header_only} " in notices
    assert "\ncatch2 " not in notices
    assert ("NVIDIA CUDA runtime" in notices) == (b"libcuda.so" in (prefix / "bin/attnd").read_bytes())


def test_the_man_pages_have_every_flag_and_command(prefix):
    commands = re.findall(r"^  ([a-z]+)  ", run(prefix / "bin/attnctl", "--help"), re.MULTILINE)
    assert "smoke" in commands
    for words in (["attnd"], ["attnctl"], *(["attnctl", command] for command in commands)):
        [page] = (prefix / "share/man/man1").glob("-".join(words) + ".1*")
        text = run("zcat", "--force", page).replace("\\-", "-")
        for flag in re.findall(r"--[a-z-]+", run(prefix / "bin" / words[0], *words[1:], "--help")):
            assert flag in text


def test_the_deb_has_the_unit_and_its_settings(packages):
    [unit] = packages.deb.glob("**/systemd/system/attnd.service")
    assert unit.read_text() == (ROOT / "deploy/systemd/attnd.service").read_text()
    assert (packages.deb / "DEBIAN/conffiles").read_text() == "/etc/default/attnd\n"


def test_the_deb_needs_only_the_c_and_cpp_runtimes(packages):
    depends = run("dpkg-deb", "--field", packages.files[1], "Depends")
    assert {item.split()[0] for item in depends.split(",")} <= {"libc6", "libgcc-s1", "libstdc++6"}


def test_the_wheel_runs_the_readmes_example(packages):
    code, printed = python_blocks("README.md")
    output = run(sys.executable, "-c", f"{code}print(attnd.__file__)", PYTHONPATH=str(packages.wheel))
    assert output == f"{printed}{packages.wheel}/attnd/__init__.py\n"


def test_the_wheel_has_the_entry_point_for_vllm(packages):
    code = (
        "from importlib.metadata import entry_points; print(entry_points(group='vllm.general_plugins')['attnd'].load())"
    )
    assert "function register" in run(sys.executable, "-c", code, PYTHONPATH=str(packages.wheel))


def test_the_wheel_brings_its_libraries_and_the_notices(packages):
    notices = (packages.wheel / "attnd/NOTICES").read_text()
    libraries = loaded(*packages.wheel.glob("attnd/_native.*.so"))
    libraries = [each for each in libraries if not each.name.startswith("libz.so")]  # manylinux promises zlib
    assert libraries
    for library in libraries:
        assert library.is_relative_to(packages.wheel)
        assert f"\n{library.name.partition('-')[0]}.so" in notices
    assert "\nnanobind " in notices
    assert "\ngrpc " in notices


def test_each_has_the_licence(packages):
    licence = (ROOT / "LICENSE").read_text()
    assert (packages.tarball / "share/doc/attnd/LICENSE").read_text() == licence
    assert next(packages.wheel.glob("*.dist-info/licenses/LICENSE")).read_text() == licence
    assert "common-licenses/Apache-2.0" in (packages.deb / "usr/share/doc/attnd/copyright").read_text()
