"""Turns what a caller gives as data into files, which are all that the engine reads."""

import hashlib
import itertools
import json
import math
import os
import re
import reprlib
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ._core import InputError

type PathLike = str | os.PathLike[str]
type Message = Mapping[str, Any]
type Item = str | Sequence[Message] | Mapping[str, Any]
type Columns = str | Mapping[str, str]
type Data = PathLike | Iterable[os.PathLike[str]] | Iterable[Item]

# The keys of every shape of row. Other columns may hold anything, such as images.
_ROW_KEYS = {
    *("text", "prompt", "completion", "messages", "conversations", "system", "tools"),
    *("instruction", "input", "output", "history"),
}
_FILE_OPTIONS = ("format", "encoding", "raw")
_DATA_FILE = re.compile(r"\S+\.(txt|md|jsonl?|ndjson|[ct]sv|bin|gz|zst|parquet)|hf://\S+", re.IGNORECASE)
_LONGEST_PATH = 4096
_SPOOLED = re.compile(r"\.(data|val)-[0-9a-f]{16,32}\.jsonl")
# A quoted path that ends in such a name. A quote before a letter is an apostrophe.
_PLACE_IN_SPOOL = re.compile(r"(?<!\w)'(?:[^']|'\w)*?\.(data|val)-[0-9a-f]{16}\.jsonl'(?:, line (\d+))?")
_KEPT_S = 30 * 24 * 3600


def as_pairs(columns: Columns | None) -> str | None:
    """As the engine takes them: "prompt=question,completion=answer"."""
    if isinstance(columns, Mapping):
        return ",".join(f"{key}={column}" for key, column in columns.items()) or None
    return columns


def rows_folder() -> Path:
    """Where the items of runs wait for a resume. A run's own folder may get uploaded."""
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache, "whelp", "rows")


def items_kept_in(out: Path, name: str) -> list[PathLike]:
    """A run.toml of version 1 names its items, which are beside it, by a path that a move has broken."""
    try:
        paths = list(out.glob(f".{name}-*.jsonl"))
        return [path for path in paths if path.name in (out / "run.toml").read_text("utf-8", "replace")]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise InputError(f"cannot read {error.filename!r}: {error.strerror}") from None


def name_items(message: str) -> str:
    """The engine names a line of a spool's file, which the caller knows as an item: `data[41]`."""
    return _PLACE_IN_SPOOL.sub(lambda it: f"{it[1]}[{int(it[2]) - 1}]" if it[2] else f"`{it[1]}`", message)


class Spool:
    """Writes iterables to files in a private folder, an item to a line.

    A file is named for its contents, so the same items give the same file, whose tokens may be in the cache, and
    runs and ranks can share it.
    """

    def __init__(self, folder: Path, options: Mapping[str, object]) -> None:
        self._folder = folder.absolute()
        self._options = options

    def files(self, data: Data, name: str) -> list[PathLike]:
        """`name` is the argument's: "data" or "val"."""
        if isinstance(data, str | os.PathLike):
            if isinstance(data, str) and ("\n" in data or len(data) > _LONGEST_PATH):
                raise InputError(f"a str as `{name}` is a path; to give the text itself, put it in a list")
            return [data]

        items = _iterate(data, name)
        head = list(itertools.islice(items, 1))
        if not head:
            raise InputError(f"`{name}` has no items; a generator gives its own only once")
        items = itertools.chain(head, items)
        if isinstance(head[0], os.PathLike):
            return [_as_path(item, f"{name}[{index}]") for index, item in enumerate(items)]
        for option in _FILE_OPTIONS:
            if self._options.get(option) not in (None, False, "auto"):
                raise InputError(f"`{option}` is for files, and `{name}` holds the items themselves: leave it out")
        try:
            return [self._write(items, name)]
        except OSError as error:
            if _is_within(error.filename, self._folder):
                raise InputError(
                    f"cannot write `{name}` to {str(self._folder)!r}: {error.strerror}; XDG_CACHE_HOME moves it"
                ) from None
            raise

    def _sweep(self) -> None:
        """Removes the files that have not been given for a month."""
        for path in self._folder.glob(".*.jsonl"):
            with suppress(OSError):  # another process is sweeping too
                if _SPOOLED.fullmatch(path.name) and path.stat().st_mtime < time.time() - _KEPT_S:
                    path.unlink()

    def _write(self, items: Iterable[object], name: str) -> Path:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = self._folder / f".{name}-{uuid.uuid4().hex}.jsonl"
        try:
            path = draft.with_name(f".{name}-{_write_lines(draft, items, name)}.jsonl")
            # The engine's cache of tokens knows a file by its times, so one that is in use stays as it is.
            if not path.exists() or path.stat().st_mtime < time.time() - _KEPT_S / 2:
                draft.replace(path)
                self._sweep()
            return path
        finally:
            draft.unlink(missing_ok=True)


def _write_lines(path: Path, items: Iterable[object], name: str) -> str:
    """Gives a hash of what it wrote."""
    digest = hashlib.sha256()
    only_file_names = True
    with path.open("wb") as file:
        for index, item in enumerate(items):
            line = _as_line(item, f"{name}[{index}]")
            file.write(line)
            digest.update(line)
            only_file_names = only_file_names and _is_file_name(item)
    if only_file_names:
        raise InputError(
            f"each str in `{name}` is a text, but these all look like names of files: "
            'give pathlib.Path(name) to read a file, or {"text": name} to learn the name itself'
        )
    return digest.hexdigest()[:16]


def _is_within(file: object, folder: Path) -> bool:
    """Tells the spool's own failures from those of the caller's generator."""
    return isinstance(file, str) and (Path(file).parent == folder or folder.is_relative_to(file))


def _iterate(data: Iterable[object], name: str) -> Iterator[object]:
    # Each of these can be iterated, but gives keys, numbers or the names of columns.
    if isinstance(data, Mapping):
        raise InputError(f"`{name}` is a mapping: give one of its splits, or put a single row in a list")
    if hasattr(data, "iloc") and hasattr(data, "columns"):
        raise InputError(f'`{name}` is a data frame: give one of its columns, or {name}.to_dict("records")')
    if isinstance(data, bytes | bytearray) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise InputError(f"`{name}` must be a path or an iterable, not {reprlib.repr(data)}")
    return iter(data)


def _as_path(item: object, place: str) -> PathLike:
    if not isinstance(item, os.PathLike):
        raise InputError(f"{place}: {reprlib.repr(item)} is not a pathlib.Path, as the items before it are")
    return item


def _is_file_name(item: object) -> bool:
    if not isinstance(item, str) or "\n" in item or len(item) > _LONGEST_PATH:
        return False
    return _DATA_FILE.fullmatch(item) is not None or os.path.lexists(item)


def _as_row(item: object) -> Mapping[str, object]:
    if isinstance(item, str):
        return {"text": item}
    if isinstance(item, list | tuple):
        return {"messages": item}
    if isinstance(item, Mapping):
        return {str(key): value for key, value in item.items()}
    raise TypeError(f"{reprlib.repr(item)} is not a text, a list of messages or a dict")


def _as_plain(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"{reprlib.repr(value)} is not a text, a number, a list or a dict")


_JSON = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_as_plain)


def _as_json(row: Mapping[str, object]) -> str:
    try:
        return _JSON.encode(row)
    except (TypeError, ValueError):
        return _JSON.encode({key: _as_cell(key, value) for key, value in row.items()})


def _as_cell(key: str, value: object) -> object:
    """What JSON cannot hold becomes a stand-in: the engine names its column, or refuses it if the column is read."""
    if key.strip().lower() in _ROW_KEYS:
        return value
    if isinstance(value, float) and math.isnan(value):  # a data frame's empty cell
        return None
    try:
        _JSON.encode(value)
    except (TypeError, ValueError):
        return {"object": type(value).__name__}
    return value


def _as_line(item: object, place: str) -> bytes:
    try:
        return _as_json(_as_row(item)).encode() + b"\n"
    except UnicodeEncodeError as error:
        raise InputError(f"{place}: {error.object[error.start]!a} is half of a surrogate pair; remove it") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{place}: {error}") from None
