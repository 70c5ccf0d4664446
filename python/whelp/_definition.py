"""Models of the user's own."""

import dataclasses
import numbers
import re
import reprlib
from typing import Any, ClassVar, dataclass_transform

from ._core import InputError, Logits, Scope, Sizes

type Hyperparameter = bool | int | float | str | None

_INT64 = range(-(2**63), 2**63)


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Definition:
    """An architecture of your own, which `train`, `Trainer`, `load`, `export` and `bench` take as `definition`.

    A subclass is a frozen dataclass whose fields are its hyperparameters: numbers, texts, bools or None, each with a
    default. config.json keeps them. Given the class, `load` and `export` take them from there; an instance must have
    the same.
    """

    model_type: ClassVar[str]
    """Its name in config.json; by default the class's own, in lower case."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "model_type" not in vars(cls):
            cls.model_type = re.sub(r"[^a-z0-9_]", "_", cls.__name__.lower())
        # A dataclass takes no notice of a new value that has no annotation, and keeps its base's default.
        for field in dataclasses.fields(dataclasses.dataclass(cls, frozen=True, kw_only=True)):  # type: ignore[arg-type]
            if field.default is not dataclasses.MISSING and getattr(cls, field.name) is not field.default:
                raise InputError(f"{cls.__name__}.{field.name} needs a type annotation to change its default")

    def logits(self, root: Scope, sizes: Sizes) -> Logits:
        """Describes the way from a token to the logits of the next one, with the functions of `whelp.nn`.

        It runs before any work begins, and never during a step, so it cannot look at any numbers.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method logits(self, root, sizes)")


type DefinitionLike = Definition | type[Definition]


class Recorder:
    """A definition as the engine calls it."""

    def __init__(self, given: object) -> None:
        self._class = given if isinstance(given, type) and issubclass(given, Definition) else None
        definition = self._class() if self._class else given
        if not isinstance(definition, Definition) or not dataclasses.is_dataclass(definition):
            shown = reprlib.repr(given)
            raise InputError(f"`definition` must be a subclass of whelp.nn.Definition or an instance, not {shown}")
        self._definition: Definition = definition
        self.model_type = str(definition.model_type)
        names = [field.name for field in dataclasses.fields(definition) if field.init]
        self.hyperparameters = {name: _plain(name, getattr(definition, name)) for name in names}

    def logits(self, root: Scope, sizes: Sizes) -> Logits:
        result: object = self._definition.logits(root, sizes)
        if not isinstance(result, Logits):
            owner = type(self._definition).__name__
            raise InputError(f"{owner}.logits must return what nn.output_head does, not {reprlib.repr(result)}")
        return result

    def restored(self, stored: dict[str, Hyperparameter]) -> "Recorder | None":
        return Recorder(self._class(**stored)) if self._class else None


def _plain(name: str, value: object) -> Hyperparameter:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, numbers.Integral):
        if int(value) in _INT64:
            return int(value)
    elif isinstance(value, numbers.Real):
        return float(value)
    shown = reprlib.repr(value)
    raise InputError(f"the hyperparameter `{name}` must be a 64-bit number, a text, a bool or None, not {shown}")
