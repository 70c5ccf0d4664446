"""The devices of this machine, and the place of this process among several."""

from dataclasses import dataclass

from . import _core
from ._engine import engine_call


@dataclass(frozen=True, kw_only=True)
class Device:
    """A processor that can train and run a model."""

    id: str
    """As the option `device` takes it."""
    name: str
    memory_bytes: int
    precisions: list[str]
    """The first is what "auto" means."""
    features: list[str]


def devices() -> list[Device]:
    """The first is what "auto" means. For a back end that has none, the command `whelp devices` says why."""
    with engine_call():
        return [Device(**fields) for fields in _core.devices()]


def rank() -> int:
    """The number of this process among those that mpirun or srun has started, or else 0. It does not start MPI."""
    return _core.rank()
