"""Runs clang-tidy, on all cores, on the sources of build/ and of examples/ that it has not passed as they are now.

A pass is an empty file in the user's cache, named by a hash of what the verdict depends on. The checkout's path is
left out of the hash, so a fresh clone gains from it too.
"""

import argparse
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ENVIRONMENT = ROOT / ".env"
CLANG_TIDY = ENVIRONMENT / "bin" / "clang-tidy"
PASSES = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "whelp" / "tidy"
INCLUDE = re.compile(rb'^\s*#\s*include\s*"([^"]+)"', re.MULTILINE)


@dataclass(frozen=True)
class Unit:
    source: Path
    flags: tuple[str, ...]

    def files(self) -> list[Path]:
        """The source and the project's headers that it reaches, whatever the conditions around their includes."""
        folders = [Path(flag.removeprefix("-I")) for flag in self.flags if flag.startswith("-I")]
        files = [self.source]
        for file in files:
            for name in map(os.fsdecode, INCLUDE.findall(file.read_bytes())):
                paths = (folder / name for folder in (file.parent, *folders))
                header = next((path.resolve() for path in paths if path.is_file()), None)
                if header and header not in files:
                    files.append(header)
        return files

    def key(self, tool: bytes) -> str:
        words = [*self.flags, str(self.source)]
        command = "\0".join(words).replace(str(ROOT), "").replace(str(ENVIRONMENT.resolve()), "/.env")
        parts = [tool, command.encode(), *(file.read_bytes() for file in self.files())]
        return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, capture_output=True, check=True, text=True).stdout.strip()


def common_flags() -> list[str]:
    """Has Clang read the same standard library as the environment's GCC."""
    target = output_of(ENVIRONMENT / "bin" / "c++", "-dumpmachine")
    return [
        f"--target={target}",
        f"--sysroot={ENVIRONMENT / target / 'sysroot'}",
        f"--gcc-toolchain={ENVIRONMENT}",
        f"-isystem{ENVIRONMENT / 'include'}",
        # Most of the time goes into libraries' templates. This parses only those that a file uses.
        "-fdelayed-template-parsing",
        "-w",
    ]


def clang_flags(command: str) -> list[str]:
    """The flags of a GCC or nvcc command that bear on what its source means."""
    words = shlex.split(command.replace(" -isystem ", " -isystem"))
    flags = [word for word in words if word.startswith(("-D", "-I", "-isystem", "-idirafter", "-std=", "-fopenmp"))]
    if "cu" in words:
        folders = [Path(flag.removeprefix("-isystem")) for flag in flags]
        headers = next(folder for folder in folders if (folder / "cuda.h").is_file())
        toolkit = next(folder for folder in headers.parents if (folder / "bin" / "nvcc").is_file())
        flags += ["-xcuda", "--cuda-host-only", "-nocudalib", f"--cuda-path={toolkit}"]
    return flags


def read_units() -> list[Unit]:
    entries = json.loads((ROOT / "build" / "compile_commands.json").read_text(encoding="utf-8"))
    common = common_flags()
    units = [Unit(Path(entry["file"]).resolve(), (*clang_flags(entry["command"]), *common)) for entry in entries]
    # The examples are projects of their own, and nanobind's sources and generated ones are not ours.
    flags = (f"-I{ROOT / 'include'}", "-std=c++20", *common)
    examples = [Unit(source, flags) for source in sorted(ROOT.glob("examples/**/*.cpp"))]
    foreign = (ENVIRONMENT.resolve(), (ROOT / "build").resolve())
    return [unit for unit in units if not any(map(unit.source.is_relative_to, foreign))] + examples


def check(unit: Unit, tool: bytes) -> bool:
    key = unit.key(tool)
    command = [str(CLANG_TIDY), "--quiet", str(unit.source), "--", *unit.flags]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    if done.returncode != 0:
        print(f"{unit.source.relative_to(ROOT)}:\n{done.stdout}", flush=True)
    elif unit.key(tool) == key:  # not edited meanwhile
        (PASSES / key).touch()
    return done.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, default=[ROOT], help="only these files and folders")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()

    # The rest of the version text names the processor.
    version = re.findall(r"version \S+", output_of(CLANG_TIDY, "--version"))
    tool = str(version).encode() + (ROOT / ".clang-tidy").read_bytes()
    units = [unit for unit in read_units() if any(unit.source.is_relative_to(path.resolve()) for path in options.paths)]
    pending = [unit for unit in units if not (PASSES / unit.key(tool)).exists()]
    print(f"clang-tidy: {len(pending)} files to read, {len(units) - len(pending)} unchanged", flush=True)

    PASSES.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(options.jobs) as pool:
        failures = list(pool.map(lambda unit: check(unit, tool), pending)).count(False)
    print(f"clang-tidy: {len(units) - failures} passed, {failures} failed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
