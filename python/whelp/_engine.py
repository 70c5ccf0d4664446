"""Keeps calls into the engine safe across forks, signals and the interpreter's exit."""

import atexit
import os
import signal
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from . import _core
from ._data import name_items

# Long enough to save a large checkpoint.
_EXIT_PATIENCE_S = 60
_LAST_STANDARD_STREAM = 2


class Handle[T]:
    """Owns an object of the engine. Once it is closed, the object goes as the last call that uses it returns."""

    def __init__(self, held: T, name: str) -> None:
        self.held: T | None = held
        self._name = name
        _process.handles.add(self)

    def get(self) -> T:
        if (held := self.held) is None:
            raise _core.InputError(f"the {self._name} is closed")
        return held

    def close(self) -> None:
        self.held = None


class _Process:
    """No lock guards this: a fork could copy one that is held, and each change is atomic."""

    def __init__(self) -> None:
        self.handles: weakref.WeakSet[Handle[Any]] = weakref.WeakSet()
        self.calls: dict[object, threading.Thread] = {}
        self.has_used_devices = False
        self.has_lost_devices = False
        self.has_lost_locks = False
        self.is_exiting = False

    def after_fork(self) -> None:
        """The child has none of the engine's threads, so a call or a destructor would wait for them for ever."""
        self.has_lost_devices = self.has_used_devices
        self.has_lost_locks |= bool(self.calls)
        self.calls.clear()
        for handle in list(self.handles):
            _core.never_free(handle.held)

    def before_exit(self) -> None:
        """A daemon thread that is still in the engine would crash as Python and the drivers are torn down."""
        self.is_exiting = True
        deadline = time.monotonic() + _EXIT_PATIENCE_S
        while {*self.calls.copy().values()} - {threading.current_thread()} and time.monotonic() < deadline:
            time.sleep(0.01)
        for handle in list(self.handles):
            handle.close()


_process = _Process()
os.register_at_fork(after_in_child=_process.after_fork)
atexit.register(_process.before_exit)


def poll() -> None:
    """Ends a call when the interpreter exits. The engine calls it often, which also lets Ctrl-C through."""
    if _process.is_exiting:
        raise SystemExit


@contextmanager
def deferred_termination() -> Iterator[Callable[[], None]]:
    """Puts off what SIGTERM and SIGHUP do by default until the block ends. Gives a `poll` that ends a call for them."""
    if threading.current_thread() is not threading.main_thread():
        yield poll
        return

    owner = os.getpid()
    come: list[int] = []

    def note(number: int, _: object) -> None:
        come.append(number)
        if os.getpid() != owner:  # a callback has forked
            _terminate(number)

    def poll_for_them() -> None:
        if come:
            raise SystemExit
        poll()

    deferred = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    for number in deferred:
        signal.signal(number, note)
    try:
        yield poll_for_them
    except Exception:
        if come:  # the caller will never see it, and it may say why nothing was saved
            traceback.print_exc()
        raise
    finally:
        for number in deferred:
            if signal.getsignal(number) is note:
                signal.signal(number, signal.SIG_DFL)
        if come:
            _terminate(come[0])


def _terminate(number: int) -> None:
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    # A container's first process outlives that.
    raise SystemExit(128 + number)


def _fill_closed_streams() -> None:
    """Otherwise a file of the engine's would take a closed stream's number, and what is printed would land in it."""
    while (number := os.open(os.devnull, os.O_RDWR)) <= _LAST_STANDARD_STREAM:
        os.set_inheritable(number, True)
    os.close(number)


@contextmanager
def engine_call(*, needs_device: bool = True) -> Iterator[None]:
    """Surrounds each call into the engine, and names the caller's items in its errors."""
    if _process.has_lost_locks or (needs_device and _process.has_lost_devices):
        raise _core.Error(
            "this process was forked after whelp had used a device, whose threads do not survive a fork: "
            'start it with multiprocessing.get_context("spawn"), or use threads'
        )
    if needs_device:
        _process.has_used_devices = True
    _fill_closed_streams()
    call = object()
    try:
        _process.calls[call] = threading.current_thread()
        poll()
        yield
    except _core.Error as error:
        error.args = (name_items(str(error)),)
        raise
    finally:
        _process.calls.pop(call, None)
