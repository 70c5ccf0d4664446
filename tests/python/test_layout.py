"""Who may include whom, and who may know the system or the chip.

The rooms, and what each stands on, are read from CMakeLists.txt.
"""

import re
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[2]
INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)
PUBLIC = "include/whelp"

# Outside the tests, all that a port to another system or chip has to change.
SYSTEM_FILES = {
    "app/server/http.cpp",
    "app/system.cpp",
    "src/backends/cpu/simd/chip.cpp",
    "src/core/installation.cpp",
    "src/core/system.cpp",
    "src/distributed/system.cpp",
    "src/io/files.cpp",
}
# The C++ library, whose headers have no extension, and the libraries that are the same everywhere. Signals are not.
PORTABLE_HEADER = re.compile(
    r"(?!csignal|csetjmp)[a-z_]+"
    r"|(CLI|arrow|cub|curl|fmt|hwy|nanobind|nlohmann|oneapi|openssl|parquet|toml\+\+|vulkan|whelp)/.+"
    r"|(cublas\w*|cuda\w*|cudnn\w*|iconv|nvrtc|omp|pcre2|simdjson|utf8proc|webgpu|wgpu|xxhash|zlib|zstd\w*)\.h"
)
# What needs no header of its own: the macros that name a target, and what standard headers let through on POSIX.
SYSTEM_WORD = re.compile(
    r"\b(?:__(?:APPLE|linux|unix|GLIBC|x86_64|i386|aarch64|arm|ARM|SSE|AVX)\w*|_WIN(?:32|64)|_M_(?:X64|ARM64)"
    r"|_mm\d*_\w+|__builtin_(?:cpu|ia32)_\w+|asm|__asm__|ssize_t"
    r"|fileno|fdopen|popen|(?:un)?setenv|mk[ds]temp|realpath|posix_\w+|pthread_\w+|(?:localtime|gmtime|strerror)_r)\b"
    r'|"/(?:proc|sys|dev)/'
)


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
    if here == "src/parquet":
        return there in ROOMS["src/io"]
    if here in ("tests", "bench"):
        return there in ROOMS
    return there in ROOMS.get(here, ())


def sources(*tops):
    paths = (path for top in tops for path in sorted((REPOSITORY / top).rglob("*")))
    return [path for path in paths if path.suffix in (".cpp", ".h", ".cu", ".cuh")]


def includes():
    """Every (source, header) within the repository, as the compiler would find it."""
    for source in sources("app", "bench", "examples", "include", "python", "src", "tests"):
        folders = [source.parent, *(REPOSITORY / folder for folder in ("src", "include", "tests"))]
        for name in INCLUDE.findall(source.read_text(encoding="utf-8")):
            header = next(((folder / name).resolve() for folder in folders if (folder / name).is_file()), None)
            if header:
                yield source.relative_to(REPOSITORY).as_posix(), header.relative_to(REPOSITORY).as_posix()


def with_bodies_inlined(edges):
    """Highway compiles a *-inl.h once for each instruction set, as a part of each source that includes it."""
    headers = defaultdict(list)
    for source, header in edges:
        headers[source].append(header)
    for source in [path for path in headers if not path.endswith("-inl.h")]:
        parts = [source]
        for part in parts:
            parts += [header for header in headers[part] if header.endswith("-inl.h") and header not in parts]
            yield from ((source, header) for header in headers[part] if not header.endswith("-inl.h"))


def cycles(edges):
    """A cycle of includes among the entries of each folder that has one. A header and its source are one entry."""
    folders = defaultdict(lambda: defaultdict(dict))
    for source, header in edges:
        here, there = (re.findall(r"[^/]+/?", path.rsplit(".", 1)[0]) for path in (source, header))
        depth = next((depth for depth, (a, b) in enumerate(zip(here, there, strict=False)) if a != b), None)
        if depth is not None:
            folders["".join(here[:depth])][here[depth]][there[depth]] = f"{source} includes {header}"
    found = []
    for uses in folders.values():
        try:
            TopologicalSorter(uses).prepare()
        except CycleError as error:
            found.append([uses[user][used] for used, user in pairwise(error.args[1])])
    return found


def system_ties(text):
    """The headers and words that tie a source to one system or chip."""
    # A raw string may be the source of a kernel, whose assembly is the GPU's.
    code = re.sub(r'//[^\n]*|\bR"(\w*)\(.*?\)\1"', "", text, flags=re.DOTALL)
    headers = re.findall(r"^\s*#\s*include\s*<([^>]+)>", code, re.MULTILINE)
    return [header for header in headers if not PORTABLE_HEADER.fullmatch(header)] + SYSTEM_WORD.findall(code)


def test_every_folder_of_src_is_a_room_or_holds_modules():
    folders = {f"src/{path.name}" for path in (REPOSITORY / "src").iterdir() if path.is_dir()}
    assert folders == {*ROOMS, "src/backends", "src/parquet"}


def test_every_include_is_allowed():
    found = list(includes())
    assert ("src/device/registry.cpp", "src/core/error.h") in found
    assert [f"{source} includes {header}" for source, header in found if not may_include(source, header)] == []


@pytest.mark.parametrize(
    ("source", "header"),
    [
        ("src/core/a.cpp", "src/graph/b.h"),
        ("src/graph/rules/a.cpp", "src/device/b.h"),
        ("src/io/a.cpp", "src/graph/b.h"),
        ("src/api/a.cpp", "src/backends/cpu/b.h"),
        ("src/api/a.cpp", "app/b.h"),
        ("src/backends/cpu/a.cpp", "src/backends/reference/b.h"),
        ("src/backends/cuda/a.cu", "src/models/b.h"),
        ("tests/backends/a.cpp", "src/backends/cpu/b.h"),
        ("app/a.cpp", "src/core/b.h"),
        ("python/src/a.cpp", "src/api/b.h"),
        ("examples/cpp/a/main.cpp", "src/core/b.h"),
        ("include/whelp/a.h", "src/core/b.h"),
    ],
)
def test_the_rules_forbid(source, header):
    assert not may_include(source, header)


def test_no_folders_and_no_files_form_a_cycle():
    assert cycles(with_bodies_inlined(includes())) == []


@pytest.mark.parametrize(
    ("edges", "length"),
    [
        ([("r/a.cpp", "r/b.h"), ("r/b.cpp", "r/c.h"), ("r/c.cu", "r/a.h")], 3),
        ([("r/x/a.cpp", "r/y/b.h"), ("r/y/c.cpp", "r/x/d.h")], 2),
        ([("r/a.cpp", "r/x/b.h"), ("r/x/c.cpp", "r/a.h")], 2),
        ([("r/a.cpp", "r/a.h"), ("r/a.cpp", "r/a/b.h"), ("r/a/b.h", "r/c.h")], 0),
    ],
)
def test_cycles_are_seen(edges, length):
    assert sum(map(len, cycles(edges))) == length


def test_only_the_system_files_know_the_system_or_the_chip():
    # Kernels are left out: their assembly is the GPU's.
    tops = ("app", "bench", "examples", "include", "python", "src")
    host = [path for path in sources(*tops) if path.suffix in (".cpp", ".h")]
    ties = {path.relative_to(REPOSITORY).as_posix(): system_ties(path.read_text(encoding="utf-8")) for path in host}
    assert {name: found for name, found in ties.items() if found and name not in SYSTEM_FILES} == {}
    assert all(ties[name] for name in SYSTEM_FILES)


@pytest.mark.parametrize(
    ("line", "ties"),
    [
        ("#include <unistd.h>", ["unistd.h"]),
        ("#include <sys/mman.h>", ["sys/mman.h"]),
        ("#include <immintrin.h>", ["immintrin.h"]),
        ("#include <csignal>", ["csignal"]),
        ("#if defined(_WIN32) || defined(__aarch64__)", ["_WIN32", "__aarch64__"]),
        ("popen(command, mode);", ["popen"]),
        ('read_file("/proc/cpuinfo");', ['"/proc/']),
        ("#include <vector>  // not popen", []),
        ('R"cuda(\nasm("ret;");)cuda"; popen(command, mode);', ["popen"]),
    ],
)
def test_ties_to_a_system_are_seen(line, ties):
    assert system_ties(line) == ties


def test_the_engine_spells_nothing_of_the_command_line():
    """It mentions options and commands with core/mentions.h, and each front end spells them."""
    other_programs = re.compile(r"zstd -d|soffice |srun ")
    spelling = re.compile(r"(?<![\w-])--[a-z]|`whelp |\bDATA\b")
    found = [
        f"{path.relative_to(REPOSITORY)}: {text}"
        for path in sources("src")
        for text in re.findall(r'//.*|("(?:[^"\\\n]|\\.)*")', path.read_text(encoding="utf-8"))
        if spelling.search(text) and not other_programs.search(text)
    ]
    assert found == []


def test_only_a_familys_own_file_knows_it():
    # Tokenizers have patterns that bear these names, and the benchmarks list published shapes.
    may_name = ("src/models/families/", "src/text/", "src/weights/gguf_tokenizer.cpp", "src/api/bench/shapes.cpp")
    names = "|".join(path.stem for path in (REPOSITORY / "src/models/families").glob("*.cpp"))
    naming = re.compile(rf"""(["'])(?:{names})\1|\bis_(?:{names})\b|#include "models/families/""", re.IGNORECASE)
    casting = re.compile(r"dynamic_(?:pointer_)?cast<[^>]*(?:Architecture|Definition|Family|Model)")
    found = {}
    for top in ("app", "include", "python", "src"):
        for path in (REPOSITORY / top).rglob("*"):
            name = path.relative_to(REPOSITORY).as_posix()
            if path.suffix not in (".cpp", ".cu", ".h", ".inc", ".js", ".py") or name.startswith(may_name):
                continue
            code = re.sub(r"^\s*//.*", "", path.read_text(encoding="utf-8"), flags=re.MULTILINE)
            if match := naming.search(code) or casting.search(code):
                found[name] = match[0]
    assert found == {}
