"""Who may include whom. The rooms, and what each stands on, are read from CMakeLists.txt."""

import re
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[2]
INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)
PUBLIC = "include/whelp"


def read_rooms():
    """Each room's folder, with the folders of the rooms that it is linked to, directly or not, and its own."""
    rooms = {}
    build = (REPOSITORY / "CMakeLists.txt").read_text(encoding="utf-8")
    for name, links in re.findall(r"^whelp_room\((\w+)([^)]*)\)", build, re.MULTILINE):
        # A KeyError here means that a room is linked to one below it.
        rooms[f"src/{name}"] = {f"src/{name}"}.union(*(rooms[f"src/{x}"] for x in re.findall(r"whelp_(\w+)", links)))
    return rooms


ROOMS = read_rooms()


def home(path):
    """The folder whose rules a file lives by."""
    parts = path.split("/")
    depth = 3 if parts[:2] == ["src", "backends"] else 2 if parts[0] in ("src", "include") else 1
    return "/".join(parts[:depth])


def may_include(source, header):
    here, there = home(source), home(header)
    if there in (here, PUBLIC):
        return True
    if here.startswith("src/backends/"):
        return there in ROOMS["src/device"]
    if here in ("tests", "bench"):
        return there in ROOMS
    return there in ROOMS.get(here, ())


def includes():
    """Every (source, header) within the repository, as the compiler would find it."""
    for top in ("app", "bench", "include", "src", "tests"):
        for source in sorted((REPOSITORY / top).rglob("*")):
            if source.suffix not in (".cpp", ".h", ".cu", ".cuh"):
                continue
            folders = [source.parent, *(REPOSITORY / folder for folder in ("src", "include", "tests"))]
            for name in INCLUDE.findall(source.read_text(encoding="utf-8")):
                header = next(((folder / name).resolve() for folder in folders if (folder / name).is_file()), None)
                if header:
                    yield source.relative_to(REPOSITORY).as_posix(), header.relative_to(REPOSITORY).as_posix()


def test_every_folder_of_src_is_a_room_or_holds_the_back_ends():
    assert {f"src/{path.name}" for path in (REPOSITORY / "src").iterdir() if path.is_dir()} == {*ROOMS, "src/backends"}


def test_every_include_is_allowed():
    found = list(includes())
    assert ("src/device/registry.cpp", "src/core/error.h") in found
    assert [f"{source} includes {header}" for source, header in found if not may_include(source, header)] == []


@pytest.mark.parametrize(
    ("source", "header"),
    [
        ("src/core/a.cpp", "src/graph/b.h"),
        ("src/graph/ops/a.cpp", "src/device/b.h"),
        ("src/formats/a.cpp", "src/graph/b.h"),
        ("src/api/a.cpp", "src/backends/cpu/b.h"),
        ("src/api/a.cpp", "app/b.h"),
        ("src/backends/cpu/a.cpp", "src/backends/reference/b.h"),
        ("src/backends/cuda/a.cu", "src/models/b.h"),
        ("tests/backends/a.cpp", "src/backends/cpu/b.h"),
        ("app/a.cpp", "src/core/b.h"),
        ("include/whelp/a.h", "src/core/b.h"),
    ],
)
def test_the_rules_forbid(source, header):
    assert not may_include(source, header)
