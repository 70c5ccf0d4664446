"""Train and run small language models.

For example:

    whelp.train("shakespeare.txt", steps=500, out="run")
    print(whelp.load("run").generate("ROMEO:"))
"""

from . import nn
from ._arrays import NamedArrays
from ._bench import BenchResult, OperationTime, bench
from ._core import Error, InputError, __version__
from ._data_report import DataReport, Example, data
from ._events import Download, Event, Notice, Plan, Sample, Step, Validation
from ._export import Exported, export
from ._machine import Device, devices, rank
from ._model import Divergence, Evaluation, Model, ModelInfo, Stream, Tokenizer, load
from ._trainer import Trainer
from ._training import StopTraining, TrainResult, train

__all__ = [
    "BenchResult",
    "DataReport",
    "Device",
    "Divergence",
    "Download",
    "Error",
    "Evaluation",
    "Event",
    "Example",
    "Exported",
    "InputError",
    "Model",
    "ModelInfo",
    "NamedArrays",
    "Notice",
    "OperationTime",
    "Plan",
    "Sample",
    "Step",
    "StopTraining",
    "Stream",
    "Tokenizer",
    "TrainResult",
    "Trainer",
    "Validation",
    "__version__",
    "bench",
    "data",
    "devices",
    "export",
    "load",
    "nn",
    "rank",
    "train",
]
