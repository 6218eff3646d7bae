"""Other projects build against what `cmake --install` leaves, after it has been moved."""

import re
import subprocess

import pytest
from support import BIN, ROOT

pytestmark = pytest.mark.skipif(not (BIN.parent / "build.ninja").exists(), reason="needs a build folder")

NO_GRPC = ("-DCMAKE_DISABLE_FIND_PACKAGE_gRPC=ON", "-DCMAKE_DISABLE_FIND_PACKAGE_Protobuf=ON")


def run(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=300, check=True).stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    run("cmake", "--install", BIN.parent, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


@pytest.fixture
def configure(prefix, tmp_path):
    search = [f"-DCMAKE_PREFIX_PATH={prefix}"]
    if (grpc := BIN.parent / "grpc").exists():  # of ATTND_GRPC=current, whose libstdc++ the client needs too
        search = [
            f"-DCMAKE_PREFIX_PATH={prefix};{grpc}",
            "-DCMAKE_FIND_PACKAGE_PREFER_CONFIG=ON",
            f"-DCMAKE_EXE_LINKER_FLAGS=-L{grpc}/lib -Wl,-rpath,{grpc}/lib",
        ]

    def cmake(source, *options):
        command = ["cmake", "-GNinja", "-S", source, "-B", tmp_path / "build", *search, *options]
        return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=120)

    return cmake


def write_project(folder, body):
    (folder / "CMakeLists.txt").write_text(f"cmake_minimum_required(VERSION 3.25)\nproject(other CXX)\n{body}")
    return folder


def test_the_docs_project_needs_no_grpc(configure, tmp_path):
    blocks = re.findall(r"```(\w+)\n(.+?)```", (ROOT / "docs/library.md").read_text(), re.DOTALL)
    first = dict(reversed(blocks))
    (tmp_path / "main.cc").write_text(first["cpp"])
    configured = configure(write_project(tmp_path, first["cmake"]), *NO_GRPC)
    assert configured.returncode == 0, configured.stdout
    run("cmake", "--build", tmp_path / "build")
    assert run(tmp_path / "build/my_scheduler").endswith(first["text"])


def test_one_program_links_the_client_and_the_runtime(configure, tmp_path, daemon):
    configured = configure(ROOT / "tests/consumer")
    assert configured.returncode == 0, configured.stdout
    run("cmake", "--build", tmp_path / "build")
    printed = run(tmp_path / "build/consumer", daemon.address)
    assert "daemon: 3.0\n" in printed
    assert "engine: open\n" in printed


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("REQUIRED COMPONENTS client", "attnd::client needs Protobuf"),
        ("REQUIRED COMPONENTS server", "attnd::server is not in this installation"),
        ("99 REQUIRED", 'requested version "99"'),
    ],
)
def test_what_cannot_be_had_is_named(configure, tmp_path, arguments, complaint):
    configured = configure(write_project(tmp_path, f"find_package(attnd {arguments})"), *NO_GRPC)
    assert configured.returncode != 0
    assert complaint in " ".join(configured.stdout.split())


def test_an_optional_client_may_be_missing(configure, tmp_path):
    body = """find_package(attnd REQUIRED COMPONENTS runtime OPTIONAL_COMPONENTS client)
              message("found: ${attnd_runtime_FOUND} ${attnd_client_FOUND}")"""
    assert "found: TRUE FALSE" in configure(write_project(tmp_path, body), *NO_GRPC).stdout


def test_only_public_headers_are_installed(prefix):
    include = prefix / "include"
    public = ["attnd/client/client.h", "attnd/runtime/engine.h", "attnd/runtime/launch/attention.h"]
    for header in public:
        included = re.findall(r'#include "(attnd/.+)"', (include / header).read_text())
        public += [name for name in included if name not in public]
    assert {str(path.relative_to(include)) for path in include.rglob("*.h")} == set(public)


def test_nothing_refers_to_the_checkout(prefix):
    package = "".join(path.read_text() for path in prefix.rglob("*.cmake"))
    assert "attnd::runtime" in package
    assert str(ROOT) not in package
