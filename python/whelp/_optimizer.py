"""What follows a backward pass. Every decision is made on the device, so nothing here waits for it."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, Literal, NamedTuple, overload

from ._core import InputError
from ._tensors import Call, native


@dataclass(frozen=True, kw_only=True)
class AdamWRule:
    """`raw_epsilon` adds epsilon to the root of the second moment before its bias is corrected."""

    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    raw_epsilon: bool = False


@dataclass(frozen=True, kw_only=True)
class SgdRule:
    """`nesterov` needs a momentum, and no dampening."""

    momentum: float = 0
    dampening: float = 0
    nesterov: bool = False


@dataclass(frozen=True, kw_only=True)
class AdagradRule:
    """Divides by the root of the sum of the squared gradients."""

    epsilon: float = 1e-10


@dataclass(frozen=True, kw_only=True)
class LambRule:
    """AdamW's step, scaled to each tensor's norm."""

    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-6


@dataclass(frozen=True, kw_only=True)
class MuonRule:
    """For hidden matrices. Every other tensor gets `adamw`, at `adamw_rate_factor` times the learning rate."""

    momentum: float = 0.95
    nesterov: bool = True
    iterations: int = 5
    adamw: AdamWRule = AdamWRule()
    adamw_rate_factor: float = 1


type UpdateRule = AdamWRule | SgdRule | AdagradRule | LambRule | MuonRule


@dataclass(frozen=True, kw_only=True)
class LossScaling:
    """A scale from 1 to 2^24. An overflow multiplies it by `backoff`, and `growth_interval` good steps double it."""

    initial_scale: float = 65536
    growth_interval: int = 2000
    backoff: float = 0.5


class GradientCheck[Array](NamedTuple):
    """The gradients' norm before clipping, and 1 if they overflowed, else 0. Both have the shape [1]."""

    norm: Array
    found_inf: Array


@overload
def unscale_clip[Array](
    gradients: Sequence[Array], max_norm: float, loss_scale: float | Array = 1
) -> GradientCheck[Array]: ...
@overload
def unscale_clip[Array](gradients: Array, max_norm: float, loss_scale: float | Array = 1) -> GradientCheck[Array]: ...
def unscale_clip(gradients: Any, max_norm: float, loss_scale: Any = 1) -> GradientCheck[Any]:
    """Divides gradients by `loss_scale` and clips their joint norm to `max_norm`, in place. 0 turns clipping off."""
    call = Call("unscale_clip")
    tensors = gradients if isinstance(gradients, Sequence) else [gradients]
    arguments = [call.write(f"gradient {index}", tensor) for index, tensor in enumerate(tensors)]
    scale = (float(loss_scale), None) if isinstance(loss_scale, Real) else (1, call.read("loss_scale", loss_scale))
    return GradientCheck(*call.run(arguments, max_norm, *scale, copy=True))


def update_loss_scale[Array](
    found_inf: Array, scale: Array, tracker: Array, growth_interval: int = 2000, backoff: float = 0.5
) -> None:
    """Moves a dynamic loss scale (one float32) and its count of steps since it last moved (one int32), in place."""
    call = Call("update_loss_scale")
    tensors = call.read("found_inf", found_inf), call.write("scale", scale), call.write("tracker", tracker)
    call.run(*tensors, growth_interval, backoff)


@dataclass(frozen=True, eq=False)
class LearnedTensor[Array]:
    """A float32 weight and its gradient. Each applied step rounds the weight into `copy`, which has 16 bits.

    `hidden` marks a matrix for Muon: PyTorch's linear layers are "outputs_by_inputs". `group` is an index into the
    optimizer's rules. The state is named after `name`, or else after the tensor's index.
    """

    weight: Array
    gradient: Array
    _: KW_ONLY
    name: str = ""
    copy: Array | None = None
    weight_decay: float = 0
    hidden: Literal["inputs_by_outputs", "outputs_by_inputs"] | None = None
    group: int = 0


_LAYOUTS = (None, "inputs_by_outputs", "outputs_by_inputs")


def _fields(call: Call, index: int, tensor: LearnedTensor[Any]) -> tuple[Any, ...]:
    name = tensor.name or str(index)
    if tensor.hidden not in _LAYOUTS:
        raise InputError(f"Optimizer: hidden must be one of {_LAYOUTS}, not {tensor.hidden!r}")
    return (
        name,
        call.write(f"the weight of {name!r}", tensor.weight),
        call.read(f"the gradient of {name!r}", tensor.gradient),
        None if tensor.copy is None else call.write(f"the copy of {name!r}", tensor.copy),
        tensor.weight_decay,
        _LAYOUTS.index(tensor.hidden),
        tensor.group,
    )


class Update:
    """A compiled step. It does not keep its gradients alive, so the caller must know that they are still there."""

    def __init__(
        self,
        tensors: Sequence[LearnedTensor[Any]],
        rule: UpdateRule | Sequence[UpdateRule],
        max_norm: float,
        loss_scale: Any,
        state: Mapping[str, Any],
    ) -> None:
        call = self.call = Call("Optimizer")
        fields = [_fields(call, index, tensor) for index, tensor in enumerate(tensors)]
        rules = list(rule) if isinstance(rule, Sequence) else rule
        if rules == []:
            raise InputError("Optimizer needs at least one rule")
        self.groups = len(rules) if isinstance(rules, list) else 1
        scaling = loss_scale if isinstance(loss_scale, LossScaling) else None
        scale = None if scaling else call.read_optional("loss_scale", loss_scale)
        states = [(name, call.write(f"the state {name!r}", tensor)) for name, tensor in state.items()]
        self._native = call.on_stream(native.Optimizer, call.device(), fields, rules, max_norm, scale, scaling, states)

    def step(self, learning_rates: Sequence[float]) -> None:
        self.call.on_stream(native.Optimizer.step, self._native, learning_rates)
        self.call.mark_written()

    def check(self) -> GradientCheck[Any]:
        """Of the last step."""
        return GradientCheck(*map(self.call.copy, self.call.on_stream(native.Optimizer.check, self._native)))

    def state(self) -> dict[str, Any]:
        names, tensors = self.call.on_stream(native.Optimizer.state, self._native)
        return dict(zip(names, map(self.call.adopt, tensors), strict=True))


class Optimizer[Array]:
    """Unscales, clips and applies gradients in one fused update. It keeps its tensors, and only reads the gradients.

    `rule` may be a sequence, with one for each group of tensors. `max_norm` is over all groups, and 0 turns clipping
    off. `loss_scale` is what the gradients were multiplied by: one float32 that you set, or a LossScaling.
    """

    def __init__(
        self,
        tensors: Sequence[LearnedTensor[Array]],
        rule: UpdateRule | Sequence[UpdateRule] = AdamWRule(),  # noqa: B008 (it is frozen)
        *,
        max_norm: float = 0,
        loss_scale: Array | LossScaling | None = None,
    ) -> None:
        self._update = Update(tensors, rule, max_norm, loss_scale, {})
        self._state: dict[str, Array] = self._update.state()
        self._loss_scale = self._state["loss_scale"] if isinstance(loss_scale, LossScaling) else loss_scale
        # These hold the memory itself, even if a tensor is given other memory later.
        parts = [part for tensor in tensors for part in (tensor.weight, tensor.gradient, tensor.copy)]
        self._held = [self._update.call.read_optional("a tensor", part) for part in (*parts, self._loss_scale)]

    def step(self, rate: float | Sequence[float]) -> GradientCheck[Array]:
        """Takes a learning rate, or one for each group. After an overflow it changes only a dynamic loss scale."""
        self._update.step(rate if isinstance(rate, Sequence) else [rate] * self._update.groups)
        return self._update.check()

    @property
    def loss_scale(self) -> Array | None:
        """What to multiply the next loss by."""
        return self._loss_scale

    @property
    def state(self) -> Mapping[str, Array]:
        """The live state, such as "adamw.m.NAME" and "adamw.count". To resume, write into these tensors."""
        return self._state
