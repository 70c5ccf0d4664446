"""The engine speaks of flags and files. This turns its words into those of the caller."""

import difflib
import logging
import re
from collections.abc import Collection, Iterable

from . import _core

_SWITCHES = {"resume", "force", "raw", "recompute", "split_special_tokens"}
_OPTIONS = {
    *_core.setting_names(),
    *_SWITCHES,
    *("out", "config", "max_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "stop", "restart"),
    *("row_length", "limit"),
}
_PHRASES = {
    "files, folders, or - for standard input": "a path, or an iterable of paths, texts, chats or rows",
    "the same command": "the same call",
    "DATA": "`data`",
}

# A quoted text is the user's, and one in backticks is a command for the shell.
_QUOTED = r"(?<!\w)'.*?'(?!\w)|`.*?`"
# The words that follow a flag as its value, and not as the rest of the sentence.
_VALUE = (
    r"\d+|RANK|FILE|b?f\d+|int8|ternary|text|tokens|hf|gguf|none|quoted|unquoted|parquet|packed|bpe:N|utf-\w+|windows-1252|adamw|sgd|adagrad|lamb|muon"
    r"|[\w.]+/[\w.-]*\w|(?:gpt2|llama|bdh)-\w+"
)
_PART = re.compile(
    "|".join(map(re.escape, _PHRASES))
    + rf"|{_QUOTED}|(?<![\w-])--(?P<no>no-)?(?P<flag>[a-z0-9-]*\w)(?P<off>=false)?(?: (?P<value>{_VALUE})\b)?"
)
# As _data.py names the files that hold the items of an iterable.
_ITEMS_FILE = re.compile(r"[/'][.](data|val)-[0-9a-f]{16}[.]jsonl'$")
_PLACE = re.compile(rf"({_QUOTED})(?:, line (\d+))?")


def in_python_terms(message: str) -> str:
    return _PART.sub(_reword, _PLACE.sub(_name_item, message))


def _name_item(place: re.Match[str]) -> str:
    if not (file := _ITEMS_FILE.search(place[1])):
        return place[0]
    return f"{file[1]}[{int(place[2]) - 1}]" if place[2] else f"`{file[1]}`"


def _reword(part: re.Match[str]) -> str:
    name = (part["flag"] or "").replace("-", "_")
    if name not in _OPTIONS:
        return _PHRASES.get(part[0], part[0])
    if part["no"] or part["off"]:
        return f"{name}=False"
    if value := part["value"]:
        return f"{name}={value}" if value.isdigit() or value.isupper() else f'{name}="{value}"'
    return f"{name}=True" if name in _SWITCHES else f"`{name}`"


def check_names(given: Iterable[str], known: Collection[str]) -> None:
    """Refuses an option that is not known, with the nearest that is."""
    for name in given:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1)
            hint = f"did you mean {nearest[0]!r}?" if nearest else f"there are {', '.join(sorted(known))}"
            raise _core.InputError(f"there is no option {name!r}; {hint}")


def harmless(text: str) -> str:
    """Spells out the characters that would steer a terminal, but for tabs and line ends."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", lambda it: ascii(it[0])[1:-1], text)


def with_margins(lines: Iterable[tuple[str, bool]], *, colour: bool) -> str:
    """The lines of an example, as `whelp data` shows them."""
    shown = []
    for text, learned in lines:
        line = f"  {'learned' if learned else 'masked':<7} | {harmless(text)}".replace("\n", "↵")
        shown.append(f"\x1b[{32 if learned else 2}m{line}\x1b[0m" if colour else line)
    return "\n".join(shown)


def log_notice(text: str) -> None:
    logging.getLogger("whelp").warning("%s", harmless(text))
