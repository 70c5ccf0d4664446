"""A trained model, and all that can be asked of it."""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self, Unpack, overload

from . import _core
from ._arrays import Array, NamedArrays
from ._data import Columns, Data, PathLike, Spool, as_pairs
from ._definition import DefinitionLike
from ._engine import Handle, engine_call, poll
from ._prompts import Prompt, Sampling, as_ids, for_each, given, prompt_fields, sampling_fields, split_prompts
from ._wording import log_notice


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """What a model is, and where it runs."""

    architecture: str
    parameters: int
    vocabulary: int
    context: int
    path: Path
    device: str
    precision: str


@dataclass(frozen=True, kw_only=True)
class Divergence:
    """How far a model's predictions are from those of a reference, over the tokens that have a label."""

    kl_divergence: float
    """The mean of KL(reference ‖ model), in nats a token."""
    kl_stderr: float
    top_agreement: float
    """The share of the tokens at which both have the same top token."""
    loss: float
    reference_loss: float
    tokens: int


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """How well a model predicts some data."""

    loss: float
    """In nats a token."""
    perplexity: float
    tokens: int
    """How many were scored: all of a text but the first, or the answers of rows."""
    bits_per_byte: float
    divergence: Divergence | None = None
    """From the model that `against` names."""


class _Calls:
    """The calls of one model, whose notices go to the logger."""

    def __init__(self) -> None:
        self.notices = _core.Notices()

    def poll(self) -> None:
        self._log_notices()
        poll()

    @contextmanager
    def call(self, *, needs_device: bool = True) -> Iterator[None]:
        with engine_call(needs_device=needs_device):
            try:
                yield
            finally:
                if needs_device:
                    self._log_notices()

    def _log_notices(self) -> None:
        for notice in self.notices.take():
            log_notice(notice)


class Stream:
    """The text of one generation, piece by piece. Closing or dropping it frees its place in the model's batch."""

    def __init__(self, stream: Handle[_core.Stream], calls: _Calls) -> None:
        self._stream = stream
        self._calls = calls
        self._reading = threading.Lock()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        while self._stream.held is not None:
            # The engine gives an empty piece after a tenth of a second, so that Ctrl-C and close() are noticed.
            if piece := self._read():
                return piece
        raise StopIteration

    def close(self) -> None:
        """Ends the generation. Any thread may call it."""
        self._stream.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _read(self) -> str | None:
        piece = stream = None
        try:
            with self._calls.call(), self._reading:
                if (stream := self._stream.held) is not None:
                    piece = stream.next()
                return piece
        finally:
            # A traceback keeps this frame, and a notebook keeps the last traceback.
            del stream
            if piece is None:
                self.close()


class Tokenizer:
    """A model's way from text to ids, and back."""

    def __init__(self, model: Handle[_core.Model], calls: _Calls, size: int) -> None:
        self._model = model
        self._calls = calls
        self._size = size

    @property
    def size(self) -> int:
        """Ids run from 0 to size - 1."""
        return self._size

    def encode(self, text: str, *, bare: bool = False, split_special_tokens: bool = False) -> list[int]:
        """`bare` leaves out the tokens that the tokenizer puts around a text, such as Llama's first one."""
        with self._calls.call(needs_device=False):
            return self._model.get().tokenize(
                {"text": text, "bare": bare, "split_special_tokens": split_special_tokens}
            )

    def decode(self, ids: Iterable[int]) -> str:
        """Special tokens come out as they are spelled, and a part of a character as U+FFFD."""
        with self._calls.call(needs_device=False):
            return self._model.get().detokenize(as_ids(ids))


class Model:
    """What `load` gives. Any number of threads may call it, and their generations run as one batch."""

    def __init__(self, model: Handle[_core.Model], calls: _Calls) -> None:
        self._model = model
        self._calls = calls
        self.info = ModelInfo(**model.get().info())
        self.tokenizer = Tokenizer(model, calls, self.info.vocabulary)

    def __repr__(self) -> str:
        info = self.info
        return f"<whelp.Model {str(info.path)!r}: {info.architecture}, {info.parameters:,} parameters, {info.device}>"

    @overload
    def generate(self, prompt: Prompt = "", *, stream: Literal[True], **options: Unpack[Sampling]) -> Stream: ...
    @overload
    def generate(  # type: ignore[overload-overlap]  # a str is a sequence of strs
        self, prompt: Prompt = "", *, stream: Literal[False] = False, **options: Unpack[Sampling]
    ) -> str: ...
    @overload
    def generate(
        self, prompt: Sequence[Prompt], *, stream: Literal[False] = False, **options: Unpack[Sampling]
    ) -> list[str]: ...
    def generate(
        self, prompt: Prompt | Sequence[Prompt] = "", *, stream: bool = False, **options: Unpack[Sampling]
    ) -> str | list[str] | Stream:
        """Continues a text or a list of ids, or answers a list of messages. The result leaves the prompt out.

        If the last message is the assistant's, it is continued.

        Args:
            prompt: One prompt, or a list of them, which run as a batch and give a list.
            stream: Returns at once, with an iterator over the pieces of one prompt's text.
            **options: `max_tokens` (500); `temperature` (0 is greedy), `top_k`, `top_p`, `min_p` and
                `repetition_penalty`, which default to the model's generation_config.json, or else to 0.8 and off;
                `seed` (a new one for each prompt), `stop` (a text or several), `ignore_end`, `split_special_tokens`,
                `cache_salt` (only calls with the same one share the KV cache), a chat's `tools` and
                `chat_template_kwargs`, and BDH's `restart`.
        """
        prompts = split_prompts(prompt)
        if prompts is None:
            if stream:
                return self._start(prompt, options)
            with self._start(prompt, options) as pieces:
                return "".join(pieces)
        if stream:
            raise _core.InputError("stream=True takes one prompt; streams that are open at once run as one batch")
        with ExitStack() as open_streams:
            streams = for_each(prompts, lambda each: open_streams.enter_context(self._start(each, options)))
            return ["".join(pieces) for pieces in streams]

    def logits(self, prompt: Prompt) -> Array:
        """An array [tokens, vocabulary], whose row i scores the token that follows the prompt's token i."""
        with self._calls.call():
            return self._model.get().logits(self._encode(prompt), self._calls.poll)

    @overload
    def logprobs(self, prompt: Prompt) -> Array: ...  # type: ignore[overload-overlap]  # a str is a sequence of strs
    @overload
    def logprobs(self, prompt: Sequence[Prompt]) -> list[Array]: ...
    def logprobs(self, prompt: Prompt | Sequence[Prompt]) -> Array | list[Array]:
        """An array [tokens - 1], whose entry i is the log-probability of the prompt's token i + 1.

        A list of prompts runs in batches, and gives a list.
        """
        prompts = split_prompts(prompt)
        if prompts is None:
            with self._calls.call():
                return self._model.get().logprobs([self._encode(prompt)], self._calls.poll)[0]
        with self._calls.call():
            return self._model.get().logprobs(for_each(prompts, self._encode), self._calls.poll)

    @property
    def weights(self) -> NamedArrays:
        """By Hugging Face's names, as the model's files have them. An adapter's lora_A and lora_B are not merged."""
        with self._calls.call(needs_device=False):
            return NamedArrays(self._model.get().weight_names(), self._weight)

    @property
    def activation_names(self) -> list[str]:
        """In the model's order. Each is that of the Hugging Face module whose output it is."""
        with self._calls.call(needs_device=False):
            return self._model.get().activation_names()

    def activations(self, prompt: Prompt, names: str | Iterable[str] | None = None) -> dict[str, Array]:
        """An array [tokens, width] for each of some `activation_names`, or for all, from one forward pass."""
        wanted = self.activation_names if names is None else [names] if isinstance(names, str) else list(names)
        with self._calls.call():
            return self._model.get().activations(self._encode(prompt), {"names": wanted}, self._calls.poll)

    def eval(
        self,
        data: Data,
        *,
        context: int | None = None,
        batch_size: int | None = None,
        format: str | None = None,
        encoding: str | None = None,
        raw: bool = False,
        split_special_tokens: bool = False,
        state: str | None = None,
        chunk: int | None = None,
        columns: Columns | None = None,
        system: str | None = None,
        chat_template: PathLike | None = None,
        against: PathLike | None = None,
    ) -> Evaluation:
        """Scores data, given as for `train`, with the options of `whelp eval`."""
        options = given(context=context, batch_size=batch_size, state=state, chunk=chunk, against=against)
        options |= given(format=format, encoding=encoding, raw=raw, split_special_tokens=split_special_tokens)
        options |= given(columns=as_pairs(columns), system=system, chat_template=chat_template and str(chat_template))
        with tempfile.TemporaryDirectory(prefix="whelp-") as folder:
            options["data"] = Spool(Path(folder), options).files(data, "data")
            with self._calls.call():
                report = self._model.get().eval(options, self._calls.poll)
        divergence = report.pop("divergence", None)
        return Evaluation(**report, divergence=divergence and Divergence(**divergence))

    def close(self) -> None:
        """Frees the device's memory, once the calls and streams under way have ended. So does dropping the model."""
        self._model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _weight(self, name: str) -> Array:
        with self._calls.call(needs_device=False):
            return self._model.get().weight(name)

    def _encode(self, prompt: object) -> list[int]:
        return self._model.get().encode(prompt_fields(prompt))

    def _start(self, prompt: object, options: Sampling) -> Stream:
        fields = prompt_fields(prompt) | sampling_fields(options)
        with self._calls.call():
            return Stream(Handle(self._model.get().stream(fields), "stream"), self._calls)


def load(
    model: PathLike,
    *,
    device: str = "auto",
    precision: str = "auto",
    quant: str | None = None,
    batch_size: int = 8,
    context: int | None = None,
    state: str | None = None,
    threads: int | None = None,
    deterministic: bool = False,
    portable: bool = False,
    definition: DefinitionLike | None = None,
) -> Model:
    """Opens a model's or an adapter's folder, a GGUF or packed file, or a name on the hub, downloading if need be.

    `batch_size` generations run at once, and others wait for a place. A model that was trained with a `definition`
    needs it again. The rest is as for `whelp generate`.
    """
    options = given(device=device, precision=precision, threads=threads, deterministic=deterministic, portable=portable)
    options |= given(quant=quant, batch_size=batch_size, context=context, state=state, definition=definition)
    calls = _Calls()
    with calls.call():
        return Model(Handle(_core.load(model, options, calls.notices, calls.poll), "model"), calls)
