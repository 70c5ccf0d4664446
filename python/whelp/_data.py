"""Turns what a caller gives as data into files, which are all that the engine reads."""

import hashlib
import itertools
import json
import os
import re
import reprlib
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ._core import InputError, rank

type PathLike = str | os.PathLike[str]
type Message = Mapping[str, Any]
type Item = str | Sequence[Message] | Mapping[str, Any]
type Data = PathLike | Iterable[os.PathLike[str]] | Iterable[Item]

# The keys of every shape of row. Other columns may hold anything, such as images, and are not written.
_ROW_KEYS = {
    *("text", "prompt", "completion", "messages", "conversations", "system", "tools"),
    *("instruction", "input", "output", "history"),
}
_FILE_OPTIONS = ("format", "encoding", "raw")
_DATA_FILE = re.compile(r"\S+\.(txt|md|jsonl?|ndjson|[ct]sv|bin|gz|parquet)", re.IGNORECASE)
_LONGEST_PATH = 4096
_SPOOLED = re.compile(r"\.(data|val)-[0-9a-f]{16,32}\.jsonl")


class Spool:
    """Writes iterables to hidden files in a folder, an item to a line.

    A file is named for its contents, so the same items give the same file, whose tokens may be in the cache. Ranks
    share it: each removes its own draft, and rank 0 alone removes anything else.
    """

    def __init__(self, folder: Path, options: Mapping[str, object]) -> None:
        self._folder = folder.absolute()
        self._options = options
        self._new_files: list[Path] = []
        self._new_folders: list[Path] = []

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
                raise InputError(f"cannot write `{name}` to {str(self._folder)!r}: {error.strerror}") from None
            raise

    def kept(self, name: str) -> list[PathLike]:
        """The items that the run in the folder was given, if any, even if the folder has moved."""
        try:
            return [path for path in self._folder.glob(f".{name}-*.jsonl") if path.name in self._run_settings()]
        except OSError as error:
            raise InputError(f"cannot read {error.filename!r}: {error.strerror}") from None

    def sweep(self) -> None:
        """Removes what a killed process left, and earlier forms of the same rows.

        It is for rank 0 as a run begins, when the folder is locked and no rank is writing for this run or the next.
        """
        self._remove_unused(path for path in self._folder.glob(".*.jsonl") if _SPOOLED.fullmatch(path.name))

    def tidy(self) -> None:
        """Removes what it wrote, unless the run in the folder has begun with it."""
        if rank() != 0:
            return
        self._remove_unused(self._new_files)
        for folder in self._new_folders:
            with suppress(OSError):  # it is not empty
                folder.rmdir()

    def _remove_unused(self, paths: Iterable[Path]) -> None:
        # If the settings cannot be read, any of these may be the run's only copy of its data.
        with suppress(OSError):
            settings = self._run_settings()
            for path in paths:
                if path.name not in settings:
                    path.unlink(missing_ok=True)

    def _run_settings(self) -> str:
        try:
            return (self._folder / "run.toml").read_text(encoding="utf-8", errors="replace")
        except FileNotFoundError:
            return ""

    def _write(self, items: Iterable[object], name: str) -> Path:
        draft = self._folder / f".{name}-{uuid.uuid4().hex}.jsonl"
        self._create(draft)
        try:
            path = draft.with_name(f".{name}-{_write_lines(draft, items, name)}.jsonl")
            # Ranks that race here put the same bytes in place, and none reads them until all have.
            if not path.exists():
                self._new_files.append(path)
                draft.replace(path)
            return path
        finally:
            draft.unlink(missing_ok=True)

    def _create(self, draft: Path) -> None:
        self._new_folders += [folder for folder in (self._folder, *self._folder.parents) if not folder.exists()]
        # Rank 0 may still be tidying after the call before, and remove each new folder once.
        for tries_left in reversed(range(len(draft.parents))):
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                draft.touch(exist_ok=False)
                return
            except FileNotFoundError:
                if tries_left == 0:
                    raise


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
        # The other keys stay, for the engine to name if the row has no shape that it knows.
        return {str(key): value if str(key).strip().lower() in _ROW_KEYS else 0 for key, value in item.items()}
    raise TypeError(f"{reprlib.repr(item)} is not a text, a list of messages or a dict")


def _as_plain(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"{reprlib.repr(value)} is not a text, a number, a list or a dict")


_JSON = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_as_plain)


def _as_line(item: object, place: str) -> bytes:
    try:
        return _JSON.encode(_as_row(item)).encode() + b"\n"
    except UnicodeEncodeError as error:
        raise InputError(f"{place}: {error.object[error.start]!a} is half of a surrogate pair; remove it") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{place}: {error}") from None
