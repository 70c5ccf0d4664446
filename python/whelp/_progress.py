"""Shows a run on a terminal, in a pipe or in a notebook."""

import html
import math
import os
import statistics
import sys
import textwrap
import time
from collections import deque
from typing import Any, Protocol

from ._events import Download, Event, Notice, Plan, Sample, Step, Validation
from ._wording import harmless, with_margins

_LOSSES_IN_MEAN = 10
# A smaller file arrives at once.
_LEAST_SHOWN_BYTES = 1 << 20


class _Screen(Protocol):
    """Lines that stay, and one status that each new one replaces, at most once in `pause_s`."""

    pause_s: float
    has_colour: bool

    def print(self, text: str) -> None: ...
    def show(self, status: str, share: float) -> None: ...
    def close(self) -> None: ...


def _write(text: str) -> None:
    if sys.stderr is not None:
        sys.stderr.write(text)
        sys.stderr.flush()


class _Pipe:
    pause_s = 10.0
    has_colour = False

    def print(self, text: str) -> None:
        _write(f"{text}\n")

    def show(self, status: str, share: float) -> None:
        self.print(status)

    def close(self) -> None:
        pass


class _Terminal:
    pause_s = 0.1
    _CELLS = 20
    _CLEAR = "\r\x1b[K"

    def __init__(self) -> None:
        self.has_colour = not os.environ.get("NO_COLOR")
        self._line = ""

    def print(self, text: str) -> None:
        _write(f"{self._CLEAR}{text}\n{self._line}")

    def show(self, status: str, share: float) -> None:
        # The last column stays free: writing to it wraps the line on some terminals.
        room = self._columns() - 1
        if len(status) + self._CELLS + 2 <= room:
            done, rest = "━─" if (sys.stderr.encoding or "").lower().startswith("utf") else "=-"
            status = f"{(done * int(share * self._CELLS)).ljust(self._CELLS, rest)}  {status}"
        self._line = status[:room]
        _write(f"\r{self._line}\x1b[K")

    def close(self) -> None:
        _write(self._CLEAR)

    @staticmethod
    def _columns() -> int:
        try:
            return os.get_terminal_size(sys.stderr.fileno()).columns or 80
        except OSError:
            return 80


class _Notebook:
    pause_s = 0.25
    has_colour = True

    def __init__(self, display: Any) -> None:
        self._display = display
        self._output: Any = None

    def print(self, text: str) -> None:
        # A notebook paints standard error red.
        print(text, flush=True)

    def show(self, status: str, share: float) -> None:
        bar = f'<progress value="{share:.4f}"></progress> <code>{html.escape(status)}</code>'
        forms = {"text/plain": status, "text/html": bar}
        if self._output is None:
            self._output = self._display(forms, raw=True, display_id=True)
        else:
            self._output.update(forms, raw=True)

    def close(self) -> None:
        pass


def _find_screen() -> _Screen:
    # Whoever runs in IPython has imported it.
    ipython = sys.modules.get("IPython")
    if ipython is not None and hasattr(ipython.get_ipython(), "kernel"):
        return _Notebook(sys.modules["IPython.display"].display)
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    return _Terminal() if is_terminal and os.environ.get("TERM") != "dumb" else _Pipe()


class Progress:
    """Takes a run's events, and must be closed."""

    def __init__(self) -> None:
        self._screen = _find_screen()
        self._steps = 0
        self._losses: deque[float] = deque(maxlen=_LOSSES_IN_MEAN)
        self._next_update = -math.inf
        self._unshown: tuple[str, float] | None = None

    def __call__(self, event: Event) -> None:
        match event:
            case Notice(text=text):
                self._print(f"note: {text}")
            case Download(file=file, bytes=done, total_bytes=total) if max(done, total or 0) >= _LEAST_SHOWN_BYTES:
                status = f"downloading {harmless(file)}, {done >> 20}{f' of {total >> 20}' if total else ''} MiB"
                self._show(status, done / total if total else 0, at_once=done == total)
            case Plan():
                self._start(event)
            case Step():
                self._losses.append(event.loss)
                self._show(self._describe(event), event.step / self._steps, at_once=event.step == self._steps)
            case Validation(step=step, loss=loss, best=best):
                figures = f"validation loss {loss:#.5g}  perplexity {event.perplexity:#.5g}"
                self._print(f"{self._label(step)}  {figures}{'  best' if best else ''}")
            case Sample(step=step, text=text):
                # Indented, so that a sample cannot pass for one of whelp's own lines.
                self._print(f"{self._label(step)}  sample\n\n{textwrap.indent(harmless(text), '    ')}\n")

    def close(self) -> None:
        if self._unshown:
            self._screen.show(*self._unshown)
        self._screen.close()

    def _start(self, plan: Plan) -> None:
        self._steps = plan.steps
        self._next_update = -math.inf
        trained = f", {plan.trainable_parameters:,} of them trained" * (plan.trainable_parameters < plan.parameters)
        self._print(
            f"model   {plan.model}, {plan.parameters:,} parameters{trained}\n"
            f"data    {plan.train_tokens:,} tokens to train on, {plan.val_tokens:,} to validate\n"
            f"steps   {plan.steps:,} of {plan.grad_accum * plan.batch_size} x {plan.context} tokens\n"
            f"memory  {math.ceil(plan.memory_bytes / 2**20):,} MiB on {plan.device}, in {plan.precision}"
        )
        if plan.first_row:
            self._screen.print("the first row, as the model sees it (whelp.data shows more):")
            self._screen.print(with_margins(plan.first_row, colour=self._screen.has_colour))

    def _label(self, step: int) -> str:
        return f"step {step:{len(str(self._steps))}}/{self._steps}"

    def _describe(self, step: Step) -> str:
        minutes, seconds = divmod(round(step.seconds_left), 60)
        left = f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"
        loss = statistics.fmean(self._losses)
        return f"{self._label(step.step)}  loss {loss:#.5g}  {step.tokens_per_s:,.0f} tokens/s  {left} left"

    def _print(self, text: str) -> None:
        self._screen.print(harmless(text))

    def _show(self, status: str, share: float, *, at_once: bool) -> None:
        self._unshown = (status, share)
        now = time.monotonic()
        if at_once or now >= self._next_update:
            self._screen.show(status, share)
            self._unshown = None
            self._next_update = now + self._screen.pause_s
