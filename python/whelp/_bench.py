"""Times the engine on random weights and tokens."""

import os
from dataclasses import dataclass

from . import _core
from ._data import PathLike
from ._definition import DefinitionLike
from ._engine import engine_call, poll
from ._prompts import given
from ._wording import log_notice


@dataclass(frozen=True, kw_only=True)
class OperationTime:
    """The calls of one operation at one size, summed over a step."""

    operation: str
    calls: int
    ms: float
    floor_ms: float
    """What its matmuls or its traffic would take at the device's best measured rate, whichever is longer."""


@dataclass(frozen=True, kw_only=True)
class BenchResult:
    """The figures of `whelp bench --json`. Those that may be None are of the workload "finetune"."""

    device: str
    hardware: str
    precision: str
    batch_size: int
    step_ms: float
    tokens_per_s: float
    """Without padding."""
    peak_gib: float
    first_step_s: float
    profile: list[OperationTime]
    """If asked for; the slowest first."""
    model_tflops_per_s: float | None = None
    padding: float | None = None
    context: int | None = None
    grad_accum: int | None = None
    loss_chunk: int | None = None
    recomputed_blocks: int | None = None
    offloaded_gib: float | None = None


def bench(
    workload: str,
    *,
    model: PathLike | None = None,
    definition: DefinitionLike | None = None,
    lora: int = 0,
    lora_modules: str | None = None,
    context: int | None = None,
    row_length: int | None = None,
    max_memory: float | None = None,
    batch_size: int | None = None,
    optimizer: str | None = None,
    quant: str | None = None,
    recompute: bool = False,
    profile: bool = False,
    device: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
    deterministic: bool = False,
    portable: bool = False,
) -> BenchResult:
    """Times "finetune", a preset's training step, "optimizer", "decode" or "prefill", as `whelp bench` does.

    With a preset, `definition` is timed at its sizes.
    """
    options = given(workload=workload, model=os.fspath(model) if isinstance(model, os.PathLike) else model)
    options |= given(lora=lora, lora_modules=lora_modules)
    options |= given(context=context, row_length=row_length, max_memory=max_memory, batch_size=batch_size)
    options |= given(optimizer=optimizer, quant=quant, recompute=recompute, profile=profile)
    options |= given(device=device, precision=precision, threads=threads)
    options |= given(deterministic=deterministic, portable=portable)
    with engine_call():
        fields = _core.bench(options | {"definition": definition}, log_notice, poll)
    fields["profile"] = [OperationTime(**row) for row in fields["profile"]]
    return BenchResult(**fields)
