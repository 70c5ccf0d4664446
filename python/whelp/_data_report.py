"""Shows data as a model will see it."""

import math
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import _core
from ._data import Data, Spool
from ._engine import engine_call, poll
from ._training import Setting, plain_settings
from ._wording import check_names, log_notice, with_margins

_MASKED = -100
_LONGEST_BAR = 40


@dataclass(frozen=True, kw_only=True)
class Example:
    """A row as the model sees it."""

    ids: list[int]
    labels: list[int]
    """For each token, its id if the model learns to predict it, and else -100."""
    lines: tuple[tuple[str, bool], ...]
    """Its text, in lines or parts of lines, and whether each is learned."""
    cut_tokens: int
    """Those that follow `ids`, and that the context has no room for."""

    def __str__(self) -> str:
        cut = f", {self.cut_tokens:,} more cut off" if self.cut_tokens else ""
        learned = len(self.labels) - self.labels.count(_MASKED)
        return f"{len(self.ids):,} tokens, {learned:,} learned{cut}\n{with_margins(self.lines, colour=False)}"


@dataclass(frozen=True, kw_only=True)
class DataReport:
    """What a run would make of some data. Print it to read it."""

    rows: list[Example]
    """The first ones; of a text, its first windows."""
    counts: dict[str, int]
    """As in `whelp data --json`."""
    context: int
    lengths: list[tuple[int, int, int]]
    """A histogram: the least tokens, the most, and how many examples have so many."""

    def __str__(self) -> str:
        figures = self.counts | {"context": self.context}
        counts = "\n".join(f"{name.replace('_', ' '):<12}{count:>13,}" for name, count in figures.items())
        tallest = max((examples for _, _, examples in self.lengths), default=1)
        bars = "\n".join(
            f"{least:>7,} to {most:<7,}{examples:>11,}  {'#' * math.ceil(_LONGEST_BAR * examples / tallest)}"
            for least, most, examples in self.lengths
        )
        return "\n\n".join([*map(str, self.rows), counts, bars]).rstrip()


def data(data: Data, *, limit: int = 3, **settings: Setting) -> DataReport:
    """Reads data as `train` does, with no weights and no device. Notices go to the logger "whelp".

    Args:
        data: As for `train`.
        limit: How many rows are shown.
        **settings: The flags of `whelp data`, as in `model="run", columns={"prompt": "question"}`.
    """
    check_names(settings, [*_core.data_setting_names(), "limit"])
    with tempfile.TemporaryDirectory(prefix="whelp-") as folder:
        spool = Spool(Path(folder), settings)
        values = plain_settings(settings, spool)
        given = {"data": spool.files(data, "data"), "limit": limit}
        with engine_call(needs_device=False):
            fields = _core.report_data(given, values, _log, poll)
    return DataReport(rows=[Example(**row) for row in fields.pop("rows")], **fields)


def _log(kind: str, fields: Mapping[str, Any]) -> None:
    if kind == "notice":
        log_notice(fields["text"])
