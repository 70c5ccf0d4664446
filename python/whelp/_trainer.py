"""A run that its caller steps."""

import os
import threading
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self, Unpack

from . import _core
from ._arrays import Array, NamedArrays
from ._data import Data, PathLike
from ._definition import DefinitionLike
from ._engine import Handle, deferred_termination, engine_call, poll
from ._events import Plan, Step, Validation
from ._prompts import Prompt, Sampling, given, plain, prompt_fields, sampling_fields
from ._training import Callback, Setting, StopTraining, TrainResult, announcer, engine_options, note_where_saved

type Rows = Iterable[Iterable[int]]


class Trainer:
    """A run that you step. It takes what `train` takes, and stepping it to the end writes the same files.

        with whelp.Trainer("shakespeare.txt", model="gpt2-tiny", out="run") as trainer:
            for step in trainer:
                print(step.loss, step.grad_norm)

    However the block is left, the run saves a checkpoint and frees its device. Among ranks, each must make the same
    calls of `step`, `queue_step` and `evaluate`.
    """

    def __init__(
        self,
        data: Data | None = None,
        *,
        out: PathLike = "run",
        config: PathLike | None = None,
        resume: bool = False,
        definition: DefinitionLike | None = None,
        callback: Callback | None = None,
        progress: bool = True,
        **settings: Setting,
    ) -> None:
        if "dry_run" in settings:
            raise _core.InputError("a Trainer takes no `dry_run`: use whelp.train(..., dry_run=True)")
        options, values = engine_options(data, out, config, resume, definition, callback, settings)
        self._out = Path(out)
        self._result: TrainResult | None = None
        self._in_use = threading.Lock()
        self._signals = ExitStack()
        # The engine must not refer to this object, or dropping it would never close the run.
        self._polls = polls = [poll]
        with ExitStack() as display, engine_call():
            on_event = display.enter_context(announcer(callback, progress=progress))
            trainer = _core.Trainer(options, values, on_event, lambda: polls[-1]())  # noqa: PLW0108 - the last changes
            self._display = display.pop_all()
        self._trainer = Handle(trainer, "trainer")
        self.plan = Plan(**trainer.plan())

    @property
    def steps_taken(self) -> int:
        """Those before a resume too."""
        if self._result is not None:
            return self._result.steps
        with self._call() as trainer:
            return trainer.steps_taken()

    @property
    def weights(self) -> NamedArrays:
        """The weights that train, in f32, by the names and in the shapes of Hugging Face's files."""
        return self._named_arrays(_core.Trainer.weight)

    @property
    def gradients(self) -> NamedArrays:
        """Likewise, the gradients of the last step's mean loss, before clipping."""
        return self._named_arrays(_core.Trainer.gradient)

    def step(self, ids: Rows | None = None, labels: Rows | None = None, *, lr: float | None = None) -> Step | None:
        """Updates the weights once, then validates, samples and saves if that is due. None once the run has ended.

        No checkpoint holds a batch or a learning rate of your own, so only a Trainer resumes a run that has had one.

        Args:
            ids: In place of this step's batch: up to batch_size x grad_accum rows, of up to context + 1 tokens each.
            labels: One for each id, unshifted as in transformers, and -100 where masked. By default, the ids.
            lr: In place of the schedule's learning rate.
        """
        options = _step_options(ids, labels, lr)
        with suppress(StopTraining), self._call() as trainer:
            fields = trainer.step(options)
            return None if fields is None else Step(**fields)
        return None

    def queue_step(self, ids: Rows | None = None, labels: Rows | None = None, *, lr: float | None = None) -> bool:
        """As `step`, but it does not wait for the figures, so a GPU never idles. False once the run has ended.

        The callback gets the figures once the next step is queued.
        """
        options = _step_options(ids, labels, lr)
        with suppress(StopTraining), self._call() as trainer:
            return trainer.queue_step(options)
        return False

    def evaluate(self) -> Validation:
        """Scores the data that is held out, and records nothing."""
        with self._call() as trainer:
            return Validation(**trainer.evaluate())

    def generate(self, prompt: Prompt = "", **options: Unpack[Sampling]) -> str:
        """Samples from the weights as they are now, as `Model.generate` does, with a KV cache of up to 1,024 tokens."""
        fields = prompt_fields(prompt) | sampling_fields(options)
        with self._call() as trainer:
            return trainer.generate(fields)

    def tokenize(self, text: str) -> list[int]:
        """The ids of a text, in the run's vocabulary."""
        with self._call() as trainer:
            return trainer.tokenize({"text": text})

    def save(self) -> None:
        """Writes a checkpoint to resume from."""
        with self._call() as trainer:
            trainer.save()

    def save_model(self, folder: PathLike) -> None:
        """Writes the weights as they are now to a new or empty folder, which `load` takes."""
        with self._call() as trainer:
            trainer.save_model(os.fspath(folder))

    def finish(self) -> TrainResult:
        """Ends the run where it is, and saves a checkpoint. Once closed, the trainer still gives the result."""
        while self._result is None:
            # The last step's event may stop a run that is ending anyway.
            with suppress(StopTraining), self._call() as trainer:
                self._result = TrainResult(out=self._out, **trainer.finish())
        return self._result

    def close(self) -> None:
        """Finishes the run, and frees its device and its folder. So does dropping the trainer."""
        if self._trainer.held is None:
            return
        with self._call() as trainer:
            has_failed = trainer.has_failed()
        try:
            if not has_failed:
                self.finish()
        finally:
            with self._in_use, self._display:
                self._trainer.close()
                trainer.close()

    def __iter__(self) -> Iterator[Step]:
        return iter(self.step, None)

    def __enter__(self) -> Self:
        self._polls.append(self._signals.enter_context(deferred_termination()))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._signals:
            self.close()
        if error is not None and self._result is not None:
            note_where_saved(error, self._result)

    @contextmanager
    def _call(self) -> Iterator[_core.Trainer]:
        if not self._in_use.acquire(blocking=False):
            raise _core.InputError("the trainer is busy: it takes one call at a time, and none from its callback")
        try:
            with engine_call():
                yield self._trainer.get()
        finally:
            self._in_use.release()

    def _named_arrays(self, read: Callable[[_core.Trainer, str], Array]) -> NamedArrays:
        def fetch(name: str) -> Array:
            with self._call() as trainer:
                return read(trainer, name)

        with self._call() as trainer:
            return NamedArrays(trainer.weight_names(), fetch)


def _step_options(ids: Rows | None, labels: Rows | None, lr: float | None) -> dict[str, Any]:
    if ids is None and labels is not None:
        raise _core.InputError("`labels` needs the `ids` that they belong to")
    return given(ids=_as_rows(ids, "ids"), labels=_as_rows(labels, "labels"), lr=lr)


def _as_rows(rows: Any, name: str) -> list[list[int]] | None:
    if rows is None:
        return None
    try:
        checked = [array("i", iter(plain(row))).tolist() for row in plain(rows)]
    except (TypeError, OverflowError) as error:
        raise _core.InputError(f"`{name}` must be rows of whole numbers, as in [[1, 2, 3]]: {error}") from None
    if not checked:
        raise _core.InputError(f"`{name}` has no rows")
    return checked
