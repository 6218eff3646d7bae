"""pip builds the package from the last commit, in a new environment, with no CUDA or optimiser, to save minutes."""

import os
import subprocess
import sys

import pytest
from support import ROOT, python_blocks

pytestmark = [pytest.mark.install, pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def python(*arguments):
        command = [folder / "bin/python", *arguments]
        return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=1200)

    return python


def install(run, *definitions):
    settings = [f"--config-settings=cmake.define.{definition}" for definition in ("ATTND_CUDA=OFF", *definitions)]
    settings.append("--config-settings=cmake.build-type=None")
    return run("-m", "pip", "install", "--no-cache-dir", *settings, f"git+{ROOT.as_uri()}")


def test_a_missing_system_package_is_named(run):
    failed = install(run, "CMAKE_DISABLE_FIND_PACKAGE_hwy=ON")
    assert failed.returncode != 0
    assert "sudo apt install libhwy-dev" in failed.stdout + failed.stderr


def test_the_readmes_example_runs_without_pytorch_or_the_daemons_libraries(run):
    installed = install(run, "CMAKE_DISABLE_FIND_PACKAGE_CLI11=ON", "CMAKE_DISABLE_FIND_PACKAGE_prometheus-cpp=ON")
    assert installed.returncode == 0, installed.stdout + installed.stderr
    code, printed = python_blocks("README.md")
    ran = run("-c", code)
    assert ran.stdout == printed, ran.stderr
    assert "No module named 'torch'" in run("-c", "import attnd.paged").stderr
