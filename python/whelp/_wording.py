"""What the package itself shows and says: hints, docs, examples and notices."""

import difflib
import inspect
import itertools
import logging
import re
from collections.abc import Callable, Collection, Iterable

from . import _core
from ._data import name_items


def check_names(given: Iterable[str], known: Collection[str]) -> None:
    """Refuses an option that is not known, with the nearest that is."""
    for name in given:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1)
            hint = f"did you mean {nearest[0]!r}?" if nearest else f"there are {', '.join(sorted(known))}"
            raise _core.InputError(f"there is no option {name!r}; {hint}")


def list_settings_in_doc(function: Callable[..., object]) -> None:
    """Ends its docstring with a line for each setting."""
    sections = []
    for group, settings in itertools.groupby(_core.training_settings(), lambda setting: setting["group"]):
        sections.append(f"{group}:\n" + "".join(f"    {it['name']}: {it['help']}\n" for it in settings))
    function.__doc__ = "\n".join([inspect.cleandoc(function.__doc__ or "") + "\n", *sections])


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
    logging.getLogger("whelp").warning("%s", harmless(name_items(text)))
