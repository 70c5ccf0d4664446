"""The rows that bench/compare measures and bench/chart draws, and the JSON file that holds them."""

import json
import math
import statistics
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

VERSION = 1


@dataclass(frozen=True)
class Side:
    """One engine's figures. The memory and the first step are its first process's, since only that one starts cold."""

    name: str
    mode: str
    device: str
    precision: str
    step_ms: list[float]  # of each process
    peak_gib: float | None
    first_step_s: float | None
    allowance: float = 1.0  # divides the time, for a faster mode that was not run

    def __post_init__(self) -> None:
        if not self.step_ms or not all(0 < number < math.inf for number in (*self.step_ms, self.allowance)):
            raise ValueError(f"the times of {self.name} must be positive")

    @property
    def median_ms(self) -> float:
        return statistics.median(self.step_ms)

    @property
    def counted_ms(self) -> float:
        return self.median_ms / self.allowance

    @property
    def title(self) -> str:
        return ", ".join(filter(None, (self.name, self.mode, self.precision)))


@dataclass(frozen=True)
class Row:
    workload: str
    model: str | None  # of the workloads `finetune`, `decode` and `prefill`
    options: list[str]  # whelp's flags, other than those that have a field
    batch_size: int | None  # for `finetune`, in tokens
    hardware: str
    threads: int | None  # on a CPU
    whelp: Side
    peer: Side

    @property
    def ratio(self) -> float:
        return self.peer.counted_ms / self.whelp.counted_ms

    @property
    def ratio_range(self) -> tuple[float, float]:
        """From whelp's slowest process against the peer's fastest, to the reverse."""
        ours, theirs = self.whelp.step_ms, [ms / self.peer.allowance for ms in self.peer.step_ms]
        return min(theirs) / max(ours), max(theirs) / min(ours)

    @property
    def name(self) -> str:
        return " ".join(filter(None, (self.workload, self.model, *self.options)))

    @property
    def setting(self) -> str:
        if self.workload == "finetune":
            return f"{self.whelp.precision}, {self.batch_size:,} tokens"
        return self.whelp.precision + (f", batch {self.batch_size}" if self.batch_size else "")

    @property
    def machine(self) -> str:
        backend = {"cuda": "CUDA", "webgpu": "WebGPU", "cpu": "CPU"}[self.whelp.device]
        threads = f", {self.threads} thread{'s' * (self.threads > 1)}" if self.threads else ""
        return f"{backend} on {self.hardware}{threads}"

    @property
    def opponent(self) -> str:
        return self.peer.title + (", on CUDA" if self.peer.device != self.whelp.device else "")

    def speed(self, side: Side) -> str:
        """In `unit`: the median, and the range if there was more than one process."""
        if self.model:
            rates = [1e3 * (self.batch_size or 1) / ms for ms in (side.median_ms, max(side.step_ms), min(side.step_ms))]
            middle, low, high = (f"{rate:,.0f}" if rates[0] >= 100 else f"{rate:.1f}" for rate in rates)
        else:
            times = (side.median_ms, min(side.step_ms), max(side.step_ms))
            middle, low, high = (f"{ms:.1f}" if times[0] >= 100 else f"{ms:.2f}" for ms in times)
        return f"{middle} ({low}–{high})" if len(side.step_ms) > 1 else middle

    @property
    def kind(self) -> str:
        """Rows of one kind share a table."""
        return self.workload if self.model else "training"

    @property
    def unit(self) -> str:
        return "tokens/s" if self.model else "ms"


def as_json(rows: list[Row]) -> str:
    return json.dumps({"version": VERSION, "rows": [asdict(row) | {"ratio": row.ratio} for row in rows]}, indent=1)


def save(rows: list[Row], path: Path) -> None:
    """A process that is killed here leaves the earlier file whole."""
    partial = path.with_name(path.name + ".partial")
    partial.write_text(as_json(rows) + "\n")
    partial.replace(path)


def row_from(fields: dict[str, Any]) -> Row:
    plain = {key: value for key, value in fields.items() if key not in ("whelp", "peer", "ratio")}
    return Row(**plain, whelp=Side(**fields["whelp"]), peer=Side(**fields["peer"]))


def load(path: Path) -> list[Row]:
    """Raises ValueError, with the file's name, for anything but what `save` wrote."""
    try:
        document = json.loads(path.read_bytes())
        if document["version"] > VERSION:
            raise ValueError(f"it has version {document['version']}, and this script reads up to {VERSION}")
        return [row_from(fields) for fields in document["rows"]]
    except KeyError as error:
        raise ValueError(f"cannot read {path} as bench/compare's results: it lacks the key {error}") from error
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"cannot read {path} as bench/compare's results: {error}") from error
