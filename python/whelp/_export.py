"""Writing a model for other programs."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Literal

from . import _core
from ._data import Data, PathLike, Spool
from ._definition import DefinitionLike
from ._model import Divergence, _Calls
from ._prompts import given


class Exported(Path):
    """The path that `export` wrote, with its report."""

    bytes: int = 0
    bits_per_weight: float | None = None
    """Of all the tensors in a GGUF file."""
    base: Path | None = None
    """The GGUF file that an adapter for llama.cpp is for."""
    modelfile: Path | None = None
    """For Ollama, beside a GGUF file."""
    divergence: Divergence | None = None
    """Of a calibrated file from its source."""
    held_out: bool = False
    """Whether that was measured on other data than the calibration's."""

    def with_segments(self, *segments: PathLike) -> Path:  # type: ignore[override]
        """A path that is derived from it has no report."""
        return Path(*segments)


def export(
    model: PathLike,
    out: PathLike,
    *,
    format: Literal["hf", "gguf", "gguf-lora", "packed"],
    quant: str | None = None,
    calibrate: Data | None = None,
    force: bool = False,
    device: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
    deterministic: bool = False,
    portable: bool = False,
    definition: DefinitionLike | None = None,
) -> Exported:
    """Writes a model, named as for `load`, in another format, whole or not at all, as `whelp export` does.

    `calibrate` is data as for `train`, or "none". Only calibration uses the device.
    """
    options = given(device=device, precision=precision, threads=threads, deterministic=deterministic, portable=portable)
    options |= given(out=Path(out), format=format, quant=quant, force=force, definition=definition)
    calls = _Calls()
    with tempfile.TemporaryDirectory(prefix="whelp-") as folder, calls.call():
        if calibrate is not None:
            options["calibrate"] = Spool(Path(folder), {}).files(calibrate, "data")
        report = _core.export(model, options, calls.notices, calls.poll)
    exported = Exported(report.pop("path"))
    if divergence := report.pop("divergence", None):
        exported.divergence = Divergence(**divergence)
    vars(exported).update(report)
    return exported
