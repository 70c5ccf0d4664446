"""What a model is asked to go on from, and how."""

import json
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypedDict

from ._core import InputError
from ._data import Message
from ._wording import check_names

type Prompt = str | Sequence[Message] | Sequence[int]


class Sampling(TypedDict, total=False):
    """The options of `Model.generate`."""

    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    seed: int | None
    stop: str | Sequence[str]
    ignore_end: bool
    split_special_tokens: bool
    restart: bool
    cache_salt: str
    tools: Sequence[Mapping[str, Any]] | None
    chat_template_kwargs: Mapping[str, Any] | None


def plain(value: Any) -> Any:
    """Python's own lists and numbers for those of NumPy or PyTorch."""
    return value.tolist() if hasattr(value, "tolist") else value


def given(**options: object) -> dict[str, Any]:
    """Without those that are None."""
    return {name: plain(value) for name, value in options.items() if value is not None}


def as_ids(ids: Iterable[int]) -> list[int]:
    checked = [plain(token) for token in plain(ids)]
    for token in checked:
        if not isinstance(token, int) or not 0 <= token < 2**31:
            raise InputError(f"{reprlib.repr(token)} is not the id of a token")
    return checked


def split_prompts(prompts: Any) -> list[Any] | None:
    """None if this is one prompt: a text, or a list of messages or of ids."""
    prompts = plain(prompts)
    if not isinstance(prompts, list | tuple):
        return None
    return list(prompts) if not prompts or isinstance(plain(prompts[0]), str | list | tuple) else None


def for_each[T](prompts: Iterable[Any], call: Callable[[Any], T]) -> list[T]:
    """A refusal says which prompt it is about."""
    results = []
    for index, prompt in enumerate(prompts):
        try:
            results.append(call(prompt))
        except InputError as error:
            error.add_note(f"This is about prompt[{index}].")
            raise
    return results


def prompt_fields(prompt: Any) -> dict[str, Any]:
    prompt = plain(prompt)
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if not isinstance(prompt, list | tuple) or not prompt:
        raise InputError(f"a prompt is a text, a list of messages or a list of ids, not {reprlib.repr(prompt)}")
    if not isinstance(prompt[0], Mapping):
        return {"ids": as_ids(prompt)}
    return {"messages": [_message_json(message, index) for index, message in enumerate(prompt)]}


def _as_json(value: object, name: str) -> str:
    def convert(other: Any) -> Any:
        if isinstance(other, Mapping):
            return dict(other)
        if hasattr(other, "tolist"):
            return other.tolist()
        raise TypeError(f"it holds a {type(other).__name__}")

    try:
        return json.dumps(value, default=convert, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be plain data, as in JSON: {error}") from None


def _message_json(message: object, index: int) -> str:
    if not isinstance(message, Mapping) or message.keys() <= {"role"}:
        raise InputError(f'message {index} needs a "role" and a "content", but is {reprlib.repr(message)}')
    return _as_json(message, f"message {index}")


def sampling_fields(options: Sampling) -> dict[str, Any]:
    check_names(options, Sampling.__optional_keys__)
    fields = given(**options)
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    variables = {**fields.pop("chat_template_kwargs", {}), **given(tools=fields.pop("tools", None) or None)}
    if variables:
        fields["template_variables"] = _as_json(variables, "tools and chat_template_kwargs")
    return fields
