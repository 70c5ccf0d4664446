"""The manual's links lead somewhere, and the paths, flags and Python names that it mentions exist."""

import re
from functools import reduce
from pathlib import Path

import pytest
import whelp as package

REPOSITORY = Path(__file__).resolve().parents[2]
PAGES = sorted([*REPOSITORY.glob("*.md"), *(REPOSITORY / "docs").rglob("*.md")])
COMMANDS = ("train", "data", "generate", "chat", "serve", "eval", "tokenize", "export", "bench", "devices")
BLOCK = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z0-9_-]*")
# Those of srun and TensorBoard, and the made-up setting of CONTRIBUTING.md.
OTHER_FLAGS = {"--pty", "--logdir", "--restart-every"}

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(REPOSITORY).as_posix())


def read(path):
    return path.read_text(encoding="utf-8")


def prose(page):
    return BLOCK.sub("", read(page))


def anchors(page):
    """As GitHub derives them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each link within the repository."""
    found = re.findall(r"\]\((?!\w+://)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


@pytest.fixture(scope="module")
def flags(whelp):
    return {command: set(FLAG.findall(whelp(command, "--help").stdout)) for command in COMMANDS}


@every_page
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), target


def test_the_readme_or_the_index_links_to_every_page():
    readme, index = REPOSITORY / "README.md", REPOSITORY / "docs" / "README.md"
    linked = {target for target, _ in links(readme) + links(index)}
    assert set((REPOSITORY / "docs").rglob("*.md")) - linked == set()


@every_page
def test_paths_exist(page):
    tops = "app|bench|docs|examples|include|python|recipes|scripts|src|tests"
    paths = re.findall(rf"(?<![\w/.-])(?:{tops})/[\w/.-]*[\w/](?![\w/.-]*[<*])", read(page))
    assert [path for path in paths if not (REPOSITORY / path).exists()] == []


@every_page
def test_commands_take_their_flags(page, flags):
    text = read(page).replace("\\\n", "")
    for command, arguments in re.findall(rf"\bwhelp ({'|'.join(COMMANDS)})\b([^`#|\n]*)", text):
        assert set(FLAG.findall(arguments)) <= flags[command], f"whelp {command}{arguments}"


@every_page
def test_flags_exist(page, flags):
    scripts = [path for path in (REPOSITORY / "bench").iterdir() if path.is_file()]
    known = OTHER_FLAGS.union(*flags.values(), *(FLAG.findall(read(script)) for script in scripts))
    assert set(FLAG.findall(prose(page))) - known == set()


@pytest.mark.parametrize("page", sorted((REPOSITORY / "docs").rglob("*.md")), ids=lambda page: page.name)
def test_python_names_exist(page):
    # These two modules are imported only on request.
    for name in re.findall(r"(?<![\w/.])whelp\.(?!torch|ops)(\w+(?:\.\w+)*)", read(page)):
        assert reduce(lambda holder, part: getattr(holder, part, None), name.split("."), package), name
    for name in re.findall(r"(?<![\w/.])nn\.(?!h\b)(\w+)", read(page)):
        assert hasattr(package.nn, name), name
