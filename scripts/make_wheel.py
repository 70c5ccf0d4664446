"""Packs what build/ holds as a wheel. It is also the project's build back end, which first makes build/.

scikit-build-core writes the metadata and the archive. It does not run CMake, since the compiler is not pip's to find,
and the platform tag is known only once the libraries are bundled.
"""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from bundle import ENVIRONMENT, ROOT, bundle, symbols
from scikit_build_core import build as packer
from scikit_build_core.build import build_sdist

__all__ = ["build_sdist", "build_wheel"]

# The first manylinux_2_* that promises each recent version of libgcc.
LIBGCC_SINCE = {"GCC_12.0.0": 35, "GCC_13.0.0": 39, "GCC_14.0.0": 39}

type Settings = dict[str, str | list[str]]


def run(*command: str | Path, **variables: str) -> None:
    # pip's path to its build requirements would hide the environment's packages from the environment's Python.
    inherited = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONHOME")}
    subprocess.run(command, cwd=ROOT, env={**inherited, **variables}, check=True)


def platform_tag(binaries: list[Path]) -> str:
    """The oldest manylinux whose glibc and libgcc have all that the binaries ask for."""
    names = {version for file in binaries for _, version, _ in symbols(file)}
    minors = [int(name.split(".")[1]) for name in names if name.startswith("GLIBC_2.")]
    minors += [minor for name, minor in LIBGCC_SINCE.items() if name in names]
    return f"manylinux_2_{max(minors)}_{platform.machine()}"


def pack(folder: Path, settings: Settings) -> str:
    with tempfile.TemporaryDirectory() as stage, chdir(ROOT):
        package = Path(stage, "whelp").resolve()
        for component in ("runtime", "python"):
            run(ENVIRONMENT / "bin" / "cmake", "--install", "build", "--component", component, "--prefix", package)
        tag = f"cp312-abi3-{platform_tag(bundle(package, wheel=True))}"
        return packer.build_wheel(str(folder), {**settings, "wheel.packages": str(package), "wheel.tags": tag})


def build_wheel(
    wheel_directory: str, config_settings: Settings | None = None, metadata_directory: str | None = None
) -> str:
    if sys.platform != "linux":
        sys.exit("The wheel can be built only on Linux: elsewhere run `make build`, and put build/python on the path")
    # A checkout with no environment of its own is likely a temporary clone, so ccache is told to overlook where it is.
    is_set_up = (ROOT / ".tools" / "environment.yml.stamp").exists()
    variables = {} if is_set_up else {"WHELP_BUILD_ONLY": "1", "CCACHE_BASEDIR": str(ROOT)}
    run(ROOT / "scripts" / "configure", "build", **variables)
    run(ENVIRONMENT / "bin" / "cmake", "--build", "build", "--target", "whelp", "whelp_python", **variables)
    return pack(Path(wheel_directory).resolve(), config_settings or {})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=ROOT / "dist")
    destination = parser.parse_args().folder.resolve()
    print(destination / pack(destination, {}))
