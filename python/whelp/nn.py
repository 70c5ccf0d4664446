"""Layers and primitives, from which you define a model that trains on every device.

For example:

    class Bigram(nn.Definition):
        expansion: int = 4

        def logits(self, root: nn.Scope, sizes: nn.Sizes) -> nn.Logits:
            words = nn.table(root / "words", sizes.vocabulary, sizes.width)
            hidden = nn.relu(nn.linear(root / "up", nn.token_embedding(words), self.expansion * sizes.width))
            return nn.output_head(nn.linear(root / "down", hidden, sizes.width), words)

    whelp.train("text.txt", definition=Bigram(expansion=2), out="run")
    model = whelp.load("run", definition=Bigram)

These functions compute nothing: they record the model, which then runs without Python. A value has a row of numbers
for each token, and takes + - * / ** < and >, with a number or another value. Layers with the same scope share their
parameters. The functions of each element, such as `exp`, `where`, `relu2` and `gelu`, come from the engine's own list:
`dir(nn)` names them, and `help` describes each.
"""

import inspect
from collections.abc import Callable

from . import _core
from ._core import (
    Logits,
    Scope,
    Sizes,
    Table,
    Value,
    activation,
    causal_attention,
    causal_convolution,
    checkpoint,
    concat,
    dropout,
    gated_activation,
    gated_delta_rule,
    gated_rms_norm,
    layer_norm,
    linear,
    mixture_of_experts,
    named,
    output_head,
    parameter,
    position_embedding,
    reshape,
    rms_norm,
    row_max,
    row_mean,
    row_sum,
    slice,
    softmax,
    split,
    stacked_linear,
    table,
    token_embedding,
)
from ._definition import Definition

__all__ = [
    "Definition",
    "Logits",
    "Scope",
    "Sizes",
    "Table",
    "Value",
    "activation",
    "causal_attention",
    "causal_convolution",
    "checkpoint",
    "concat",
    "dropout",
    "gated_activation",
    "gated_delta_rule",
    "gated_rms_norm",
    "layer_norm",
    "linear",
    "mixture_of_experts",
    "named",
    "output_head",
    "parameter",
    "position_embedding",
    "reshape",
    "rms_norm",
    "row_max",
    "row_mean",
    "row_sum",
    "slice",
    "softmax",
    "split",
    "stacked_linear",
    "table",
    "token_embedding",
]


def _bind(name: str, description: str, operands: list[str], last_default: float | None) -> Callable[..., Value]:
    parameters = [inspect.Parameter(operand, inspect.Parameter.POSITIONAL_OR_KEYWORD) for operand in operands]
    if last_default is not None:
        parameters[-1] = parameters[-1].replace(default=last_default)
    signature = inspect.Signature(parameters, return_annotation=Value)

    def function(*args: Value | float, **kwargs: Value | float) -> Value:
        given = signature.bind(*args, **kwargs)
        given.apply_defaults()
        return _core.elementwise(name, given.args)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = description
    vars(function)["__signature__"] = signature
    return function


_ELEMENTWISE = {row[0]: _bind(*row) for row in _core.elementwise_functions()}


def __getattr__(name: str) -> Callable[..., Value]:
    if name not in _ELEMENTWISE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _ELEMENTWISE[name]


def __dir__() -> list[str]:
    return [*__all__, *_ELEMENTWISE]
