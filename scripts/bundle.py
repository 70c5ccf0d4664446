"""Frees an installed tree from .env/: copies in the libraries that it needs from there, with their licences."""

import argparse
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ENVIRONMENT = ROOT / ".env"

NVIDIA = re.compile(r"lib(cublas|cuda|cudnn|nccl|nvrtc)")
# Left to the machine: the one unwinder of the process, and what must match its driver or its network.
LEFT_OUT = re.compile(rf"libgcc_s\.|libmpi\.|{NVIDIA.pattern}")
# Where NVIDIA's wheels put their libraries, in site-packages.
NVIDIA_WHEELS = ("nvidia/cu13/lib", "nvidia/cudnn/lib", "nvidia/nccl/lib")
# In the environment this name leads to LLVM's OpenMP, which aborts if the process has another copy of it.
SOURCES = {"libgomp.so.1": "libgomp.so.1.0.0"}
# Packages whose code is compiled into whelp's own files.
COMPILED_IN = ("cli11", "cpp-httplib", "nlohmann_json", "tomlplusplus", "xxhash")


def run(tool: str, *arguments: str | Path) -> str:
    return subprocess.run(
        [ENVIRONMENT / "bin" / tool, *arguments], stdout=subprocess.PIPE, check=True, text=True
    ).stdout


def needs(file: Path) -> list[str]:
    return run("patchelf", "--print-needed", file).split()


def own_files(prefix: Path) -> list[Path]:
    patterns = ("bin/whelp", "lib/libwhelp.so.*", "lib/whelp/*.so", "_core.*.so")
    return [file for pattern in patterns for file in sorted(prefix.glob(pattern))]


def find_libraries(files: list[Path]) -> dict[str, Path]:
    """What the files need of the environment, directly or not, by the name that they ask for."""
    found: dict[str, Path] = {}
    pending = list(files)
    while pending:
        for name in needs(pending.pop()):
            source = ENVIRONMENT / "lib" / SOURCES.get(name, name)
            if name not in found and source.exists() and not LEFT_OUT.match(name):
                found[name] = source.resolve()
                pending.append(source)
    return found


def private_name(name: str, source: Path) -> str:
    digest = hashlib.sha256(source.read_bytes()).hexdigest()[:8]
    return name.replace(".so", f"-whelp-{digest}.so", 1)


def symbols(file: Path) -> list[tuple[str, str, str]]:
    """The name, the version (which may be empty) and nm's letter for each dynamic symbol, defined or needed."""
    return re.findall(r"^([^@ ]+)@*(\S*) (\w)", run("nm", "--dynamic", "--portability", file), re.MULTILINE)


def isolate(files: list[Path], libraries: list[Path]) -> None:
    """Renames the libraries' versioned and unique symbols, to keep them apart from other copies in the process.

    A private file name, which is all that auditwheel gives, is not enough. PyTorch makes its libstdc++ and libgomp
    global, so they would answer for ours, and two copies of libstdc++ would share their unique symbols, which corrupts
    both their locales.
    """
    names = {
        name
        for library in libraries
        for name, version, letter in symbols(library)
        if letter == "u" or (version and letter not in "Uwv")
    }
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as renaming:
        renaming.writelines(f"{name} {name}.whelp\n" for name in sorted(names))
        renaming.flush()
        run("patchelf", "--rename-dynamic-symbols", renaming.name, *files, *libraries)


def blank_source_folders(file: Path) -> None:
    """CUDA's line tables and cuDNN's messages name source files. Their folder becomes `.///`, at the same length."""

    def blank(match: re.Match[bytes]) -> bytes:
        return b".".ljust(len(match[1]), b"/") + match[2] if Path(os.fsdecode(match[0])).exists() else match[0]

    folders = b"|".join(re.escape(os.fsencode(folder)) for folder in (ENVIRONMENT.resolve(), ROOT))
    file.write_bytes(re.sub(b"(" + folders + rb")(/[\w./+-]*)(?=\0)", blank, file.read_bytes()))


def forget_environment(library: Path) -> None:
    """OpenSSL and its like would look for settings and plug-ins in the environment. Nothing can lie below /dev/null."""
    folder = os.fsencode(ENVIRONMENT.resolve())
    library.write_bytes(library.read_bytes().replace(folder, b"/dev/null".ljust(len(folder), b"/")[: len(folder)]))


def toolkit_folders(file: Path) -> list[str]:
    """Where the build found NVIDIA's libraries."""
    names = [name for name in needs(file) if NVIDIA.match(name)]
    folders = run("patchelf", "--print-rpath", file).strip().split(":")
    return [folder for folder in folders if any(Path(folder, name).exists() for name in names)]


def relink(file: Path, names: dict[str, str], folders: list[str]) -> None:
    changes = [word for old in needs(file) if old in names for word in ("--replace-needed", old, names[old])]
    if changes:
        run("patchelf", *changes, file)
    # Removing it first erases the old text. Unlike a RUNPATH, an RPATH also serves what NVIDIA's libraries load.
    run("patchelf", "--set-rpath", "", file)
    run("patchelf", "--force-rpath", "--set-rpath", ":".join(folders), file)


def copy_licences(libraries: list[Path], packages: tuple[str, ...], folder: Path) -> None:
    """Those of the named packages, and of the packages that own the libraries."""
    files = {library.relative_to(ENVIRONMENT.resolve()).as_posix() for library in libraries}
    index = []
    for record in sorted(ENVIRONMENT.glob("conda-meta/*.json")):
        package = json.loads(record.read_bytes())
        if package["name"] not in packages and files.isdisjoint(package["files"]):
            continue
        index.append(f"{package['name']} {package['version']}: {package['license']}\n")
        target = folder / package["name"]
        target.mkdir(parents=True, exist_ok=True)
        if (texts := Path(package.get("extracted_package_dir", ""), "info", "licenses")).is_dir():
            shutil.copytree(texts, target, dirs_exist_ok=True)
        for name in package["files"]:
            if name.startswith("share/licenses/"):
                shutil.copyfile(ENVIRONMENT / name, target / Path(name).name)
        if not any(target.iterdir()):
            print(f"The licence of {package['name']} is only named: its text left conda's cache", file=sys.stderr)
    (folder / "INDEX.txt").write_text("".join(index), encoding="utf-8")


def bundle(prefix: Path, *, wheel: bool) -> list[Path]:
    """Returns every binary of the tree. In a wheel, the prefix is the package's folder."""

    def from_origin(file: Path, folder: Path) -> str:
        return f"$ORIGIN/{os.path.relpath(folder, file.parent)}"

    files = own_files(prefix)
    sources = find_libraries(files)
    # A C++ program hands libwhelp its strings and catches its exceptions, so the two must share one libstdc++.
    names = {
        name: private_name(name, source) if wheel or not name.startswith("libstdc++") else name
        for name, source in sources.items()
    }
    folder = prefix / "lib" / "whelp" / "bundled"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    libraries = [Path(shutil.copy(source, folder / names[name])) for name, source in sources.items()]

    run("strip", "--strip-unneeded", *files, *libraries)
    if wheel:
        isolate(files, libraries)
    for library in libraries:
        run("patchelf", "--set-soname", library.name, library)
        relink(library, names, ["$ORIGIN"])
        forget_environment(library)
    for file in files:
        folders = [from_origin(file, prefix / "lib"), from_origin(file, folder)]
        if file.name == "cuda.so":
            wheels = [from_origin(file, prefix.parent / name) for name in NVIDIA_WHEELS]
            folders += wheels if wheel else toolkit_folders(file)
        blank_source_folders(file)
        relink(file, names, folders)

    licences = prefix / ("licenses" if wheel else "share/whelp/licenses")
    copy_licences(list(sources.values()), (*COMPILED_IN, "nanobind") if wheel else COMPILED_IN, licences)
    if (prefix / "lib" / "whelp" / "cuda.so").exists():
        for texts in ENVIRONMENT.glob("lib/python3*/site-packages/nvidia_cudnn_frontend-*.dist-info/licenses"):
            shutil.copytree(texts, licences / "cudnn-frontend", dirs_exist_ok=True)
    return files + libraries


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path)
    bundle(parser.parse_args().prefix.resolve(), wheel=False)
