"""Training and fine-tuning."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args, overload

from . import _core
from ._data import Columns, Data, PathLike, Spool, as_pairs, items_kept_in, name_items, rows_folder
from ._definition import DefinitionLike
from ._engine import deferred_termination, engine_call
from ._events import Event, Notice, Plan, perplexity_of
from ._progress import Progress
from ._wording import check_names, list_settings_in_doc, log_notice

type Callback = Callable[[Event], object]
type Setting = bool | float | Data | Columns | None

_EVENTS: dict[str, Callable[..., Event]] = {event.__name__.lower(): event for event in get_args(Event)}
_ARGUMENTS = ("out", "config", "resume", "definition", "dry_run", "callback", "progress")


class StopTraining(Exception):  # noqa: N818 - like StopIteration, it is no error
    """A callback raises this to end the run, which saves a checkpoint and returns."""


@dataclass(frozen=True, kw_only=True)
class TrainResult:
    """How a run ended."""

    out: Path
    """The run's folder, which `load` takes."""
    steps: int
    """How many are done, those before a resume too."""
    train_loss: float
    best_val_loss: float
    """Of the model in `out`; NaN if there is none yet, or if nothing is held out."""
    best_step: int
    tokens_per_s: float
    interrupted: bool
    """The callback, a `Trainer`'s caller or another rank ended the run early."""

    @property
    def best_val_perplexity(self) -> float:
        """The exponential of `best_val_loss`."""
        return perplexity_of(self.best_val_loss)


@overload
def train(
    data: Data | None = None,
    *,
    out: PathLike = "run",
    config: PathLike | None = None,
    resume: bool = False,
    definition: DefinitionLike | None = None,
    dry_run: Literal[False] = False,
    callback: Callback | None = None,
    progress: bool = True,
    **settings: Setting,
) -> TrainResult: ...
@overload
def train(
    data: Data | None = None,
    *,
    out: PathLike = "run",
    config: PathLike | None = None,
    resume: bool = False,
    definition: DefinitionLike | None = None,
    dry_run: Literal[True],
    callback: Callback | None = None,
    progress: bool = True,
    **settings: Setting,
) -> Plan: ...
def train(
    data: Data | None = None,
    *,
    out: PathLike = "run",
    config: PathLike | None = None,
    resume: bool = False,
    definition: DefinitionLike | None = None,
    dry_run: bool = False,
    callback: Callback | None = None,
    progress: bool = True,
    **settings: Setting,
) -> TrainResult | Plan:
    """Trains a model, or fine-tunes one. Ctrl-C saves a checkpoint, and then raises KeyboardInterrupt.

    On the main thread, a SIGTERM or SIGHUP that has no handler saves one too, and then ends the process.

    Args:
        data: A path, or an iterable of `pathlib.Path`s; or an iterable of texts, of chats (lists of messages) or of
            rows (dicts). Inside an iterable, a str is always a text.
        out: A new or empty folder, for the best model and the records of the run.
        config: A TOML file of settings, which those given here override.
        resume: Continues the run in `out`, with its settings and data, or starts it if there is none.
        definition: An architecture of your own, written with `whelp.nn`.
        dry_run: Returns the plan, and trains nothing.
        callback: Gets each event, on this thread. What it raises ends the run and, unless it is `StopTraining`, is
            raised again once a checkpoint is saved.
        progress: Shows the run. Without it, notices go to the logger "whelp".
        **settings: The flags of `whelp train`, as in `model="gpt2-tiny", steps=500, batch_size=16`. None leaves one
            out. `val` takes a share, a path or an iterable of items.
    """
    given, values = engine_options(data, out, config, resume, definition, callback, settings, dry_run=dry_run)
    with deferred_termination() as poll, announcer(callback, progress=progress) as on_event, engine_call():
        if dry_run:
            return Plan(**_core.plan_training(given, values, on_event, poll))
        fields, raised = _core.train(given, values, on_event, poll)

    result = TrainResult(out=Path(out), **fields)
    if raised is None or isinstance(raised, StopTraining):
        return result
    note_where_saved(raised, result)
    raise raised


list_settings_in_doc(train)


def engine_options(
    data: Data | None,
    out: PathLike,
    config: PathLike | None,
    resume: bool,
    definition: DefinitionLike | None,
    callback: Callback | None,
    settings: Mapping[str, Setting],
    *,
    dry_run: bool = False,
) -> tuple[dict[str, object], dict[str, object]]:
    """Checks a run's arguments, and gives its options and its settings as the engine takes them."""
    check_names(settings, [*(setting["name"] for setting in _core.training_settings()), *_ARGUMENTS])
    if not (callback is None or callable(callback)):
        raise _core.InputError(f"`callback` must be a function that takes an event, not {callback!r}")
    if not isinstance(out, str | os.PathLike) or not os.fspath(out):
        raise _core.InputError(f"`out` needs the name of a folder, not {out!r}")
    if not (resume or dry_run):
        _refuse_a_run_in(Path(out))

    spool = Spool(rows_folder(), settings)
    values = plain_settings(settings, spool)
    files = [] if data is None else spool.files(data, "data")
    if resume and config is None:
        files = files or items_kept_in(Path(out), "data")
        for path in items_kept_in(Path(out), "val"):
            values.setdefault("val", os.fspath(path))
    given = {"data": files, "out": out, "config": config or "", "resume": resume, "definition": definition}
    return given | {"validation_awaits_model": callback is not None}, values


def note_where_saved(error: BaseException, result: TrainResult) -> None:
    if result.interrupted and result.steps > 0:
        error.add_note(f"The run in {str(result.out)!r} was saved after step {result.steps}; resume=True continues it.")


def _refuse_a_run_in(out: Path) -> None:
    """The engine would too, but only once a generator has been used up."""
    if os.path.lexists(out / "run.toml"):
        raise _core.InputError(
            f"{str(out)!r} already holds a run: continue it with resume=True, or choose another `out`"
        )


def plain_settings(settings: Mapping[str, Setting], spool: Spool) -> dict[str, object]:
    values = {name: _plain(name, value, spool) for name, value in settings.items()}
    return {name: value for name, value in values.items() if value is not None}


def _plain(name: str, value: Any, spool: Spool) -> object:
    """A setting as the engine takes it: a bool, a number or a text."""
    if getattr(value, "ndim", None) == 0:
        return value.item()
    if name == "lora_modules" and isinstance(value, list | tuple):
        return ",".join(map(str, value))
    if name == "columns":
        return as_pairs(value)
    if name == "val" and not isinstance(value, int | float | None):
        value, *others = spool.files(value, "val")
        if others:
            raise _core.InputError("`val` takes one file or folder, not several")
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _log(event: Event) -> None:
    if isinstance(event, Notice):
        log_notice(event.text)


@contextmanager
def announcer(callback: Callback | None, *, progress: bool) -> Iterator[Callable[[str, Mapping[str, Any]], None]]:
    """Gives the engine's `on_event`, which shows each event and then hands it to the callback."""

    def announce(kind: str, fields: Mapping[str, Any]) -> None:
        event = Notice(text=name_items(fields["text"])) if kind == "notice" else _EVENTS[kind](**fields)
        show(event)
        if callback is not None:
            callback(event)

    with closing(Progress()) if progress else nullcontext(_log) as show:
        yield announce
