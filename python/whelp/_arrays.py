"""The arrays that models and trainers give out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

type Array = NDArray[np.float32]


class NamedArrays(Mapping[str, Array]):
    """Arrays by name. Each is fetched when it is asked for, and is the caller's own: changing it changes no model."""

    def __init__(self, names: Iterable[str], fetch: Callable[[str], Array]) -> None:
        self._names = dict.fromkeys(names)
        self._fetch = fetch

    def __getitem__(self, name: str) -> Array:
        if name not in self._names:
            raise KeyError(name)
        return self._fetch(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<whelp.NamedArrays {list(self._names)}>"
