"""Every example runs, with no arguments: those in Python on build/python/, those in C++ on a fresh installation."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[2]
TOOLS = REPOSITORY / ".env" / "bin"
SCRIPTS = sorted(REPOSITORY.glob("examples/python/*.py"))
PROJECTS = sorted(path.parent for path in REPOSITORY.glob("examples/cpp/**/CMakeLists.txt"))

pytestmark = pytest.mark.skipif("WHELP" in os.environ, reason="these test build/, and WHELP names another program")


def run(*command, cwd=None, status=0, **variables):
    env = os.environ | {"HF_HUB_OFFLINE": "1"} | variables
    done = subprocess.run(
        command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=600, check=False
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """An installation that has been moved since."""
    folder = tmp_path_factory.mktemp("installed")
    run(TOOLS / "cmake", "--install", REPOSITORY / "build", "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved here")


def configure(project, build, prefix, status=0):
    tools = [f"-DCMAKE_MAKE_PROGRAM={TOOLS / 'ninja'}", f"-DCMAKE_CXX_COMPILER={TOOLS / 'c++'}"]
    places = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DCMAKE_RUNTIME_OUTPUT_DIRECTORY={build / 'bin'}"]
    return run(TOOLS / "cmake", "-GNinja", "-S", project, "-B", build, *tools, *places, status=status)


def test_there_are_examples():
    assert SCRIPTS
    assert PROJECTS


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_python_example(script, tmp_path):
    assert run(sys.executable, script, cwd=tmp_path, PYTHONPATH=str(REPOSITORY / "build" / "python"))


@pytest.mark.parametrize("project", PROJECTS, ids=lambda path: path.name)
def test_cpp_example(project, prefix, tmp_path):
    configure(project, tmp_path / "build", prefix)
    run(TOOLS / "cmake", "--build", tmp_path / "build")
    programs = sorted((tmp_path / "build" / "bin").iterdir())
    assert programs
    for program in programs:
        assert run(program, cwd=tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="libraries are bundled only on Linux")
def test_the_installed_program_loads_nothing_from_the_checkout(prefix, new_run):
    trained = new_run(device="cpu")
    log = run(prefix / "bin" / "whelp", *map(str, trained.args()), LD_DEBUG="libs")
    loaded = [Path(line.split("calling init: ")[1]).resolve() for line in log.splitlines() if "calling init: " in line]
    assert prefix / "lib" / "whelp" / "cpu.so" in loaded
    assert [
        path for path in loaded if path.is_relative_to(REPOSITORY) or path.is_relative_to(TOOLS.parent.resolve())
    ] == []
    assert (trained.out / "model.safetensors").exists()


def test_the_package_refuses_a_request_for_a_later_version(prefix, tmp_path):
    lines = ["cmake_minimum_required(VERSION 3.28)", "project(later NONE)", "find_package(whelp 99 REQUIRED)"]
    (tmp_path / "CMakeLists.txt").write_text("\n".join(lines))
    assert "whelp-config.cmake, version: " in configure(tmp_path, tmp_path / "build", prefix, status=1)
