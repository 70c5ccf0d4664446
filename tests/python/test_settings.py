"""A setting's one declaration reaches every front end, and so does each option that a message mentions."""

import inspect
import re
import runpy
from pathlib import Path

import pytest
import whelp as package
from whelp import _core, _prompts

REPOSITORY = Path(__file__).resolve().parents[2]
COMMANDS = ("train", "data", "generate", "chat", "serve", "eval", "tokenize", "export", "bench", "devices")


def mentioned(function):
    """The names that the engine gives to `option` or `command`."""
    sources = [path for path in (REPOSITORY / "src").rglob("*") if path.suffix in (".cpp", ".h", ".cu")]
    call = re.compile(rf'(?<![\w.>:]){function}\(\s*"([^"]*)"')
    return {name for path in sources for name in call.findall(path.read_text(encoding="utf-8"))}


def flags_of(whelp, command):
    return set(re.findall(r"^ +(?:-h, +)?--([a-z0-9-]+)", whelp(command, "--help").stdout, re.MULTILINE))


def test_the_reference_page_is_up_to_date():
    script = runpy.run_path(str(REPOSITORY / "scripts" / "settings_page.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "run `make docs`"


def test_each_setting_is_a_flag_and_a_keyword_and_each_flag_is_on_the_page(whelp):
    flags = flags_of(whelp, "train") - {"help"}
    names = [setting["name"] for setting in _core.training_settings()]
    assert len(names) > 60
    assert {name.replace("_", "-") for name in names} < flags
    assert [name for name in names if f"    {name}: " not in package.train.__doc__] == []
    page = (REPOSITORY / "docs" / "settings.md").read_text(encoding="utf-8")
    assert {flag for flag in flags if f"`--{flag}`" not in page} == set()


def test_messages_mention_only_flags_and_commands_that_exist(whelp):
    flags = set().union(*(flags_of(whelp, command) for command in COMMANDS))
    options = mentioned("option")
    assert len(options) > 30
    assert options - {flag.removeprefix("no-").replace("-", "_") for flag in flags} == set()
    assert mentioned("command") <= set(COMMANDS)


def test_messages_mention_only_keywords_that_exist():
    functions = [package.train, package.data, package.load, package.export, package.bench, package.Model.eval]
    keywords = {name for function in functions for name in inspect.signature(function).parameters}
    keywords |= {setting["name"] for setting in _core.training_settings()}
    keywords |= set(_prompts.Sampling.__annotations__)
    # Python spells "help" as help(), and the other two are mentioned only to one who has set them.
    assert mentioned("option") - keywords == {"help", "dense", "devices"}


def test_each_front_end_spells_a_mention_and_leaves_the_users_text(whelp, tmp_path):
    text = tmp_path / "--lora 16.txt"
    text.write_bytes(b"caf\xe9 " * 100)
    assert re.search(r"--lora 16\.txt.*as in --encoding windows-1252", whelp.refusal("data", text))
    with pytest.raises(package.InputError, match=r'--lora 16\.txt.*as in encoding="windows-1252"'):
        package.data(text)
