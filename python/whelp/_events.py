"""What a run tells its callback."""

import math
import sys
from dataclasses import dataclass


def perplexity_of(loss: float) -> float:
    return math.inf if loss > math.log(sys.float_info.max) else math.exp(loss)


@dataclass(frozen=True, kw_only=True)
class Notice:
    """Something that whelp chose, changed or left out on your behalf."""

    text: str


@dataclass(frozen=True, kw_only=True)
class Download:
    """How much of a model's file has come from the hub."""

    file: str
    bytes: int
    total_bytes: int | None


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What a run is going to do. It comes just before the first step."""

    model: str
    device: str
    precision: str
    parameters: int
    trainable_parameters: int
    vocabulary: int
    train_tokens: int
    val_tokens: int
    """0 if there are too few rows to hold any out; the run then has no `Validation`."""
    steps: int
    epochs: float
    context: int
    batch_size: int
    grad_accum: int
    ranks: int
    """How many processes share the run. `batch_size` and `grad_accum` are for each."""
    memory_bytes: int
    recomputed_blocks: int
    """Gradient checkpointing: so many of the model's blocks are computed again in the backward pass."""
    offloaded_bytes: int
    """Activations that wait in the host's memory. They are not in `memory_bytes`."""
    first_row: tuple[tuple[str, bool], ...] = ()
    """For rows, the start and the end of each stretch of the first: lines of text, and whether each is learned."""


@dataclass(frozen=True, kw_only=True)
class Step:
    """One update of the weights. Steps count from 1."""

    step: int
    loss: float
    """In nats a token. It may be NaN."""
    lr: float
    """This step's learning rate."""
    grad_norm: float
    """Before clipping."""
    tokens: int
    """This step's, without padding."""
    skipped: bool
    """The gradients were not finite, so no weight has changed."""
    tokens_per_s: float
    seconds_left: float


@dataclass(frozen=True, kw_only=True)
class Validation:
    """The loss on the data that is held out."""

    step: int
    loss: float
    best: bool
    """No earlier loss was as low."""

    @property
    def perplexity(self) -> float:
        """The exponential of the loss."""
        return perplexity_of(self.loss)


@dataclass(frozen=True, kw_only=True)
class Sample:
    """The sample's prompt, and what the model made of it."""

    step: int
    text: str


Event = Notice | Download | Plan | Step | Validation | Sample
