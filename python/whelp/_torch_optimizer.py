"""What the optimizers of whelp.torch share.

A step is a program that is compiled for its tensors' addresses. The state is in PyTorch's own tensors, so that any
number of programs can share it: one for each set of options, and for each place where the gradients turn up.
"""

from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, ClassVar, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ._core import InputError
from ._optimizer import GradientCheck, LearnedTensor, LossScaling, Update, UpdateRule

type Group = dict[str, Any]
type Addresses = tuple[int, ...]

_ABSENT, _UNUSABLE = 0, -1  # in place of a gradient's address
_MOST_PROGRAMS = 16
_CUDA_ALIGNMENT = 16
# Options of torch.optim that a group may bring along, and that would change the result.
_LACKING = ("amsgrad", "maximize", "lr_decay", "initial_accumulator_value", "differentiable", "adjust_lr_fn")


@dataclass
class Recipe:
    """How a group is updated."""

    rule: UpdateRule
    # For each tensor of a parameter's state: its name in PyTorch, and the start of its name in whelp.
    moments: dict[str, str]
    # The name of the step count in whelp, if the rule has one.
    count: str | None = None
    hidden: bool = False


@dataclass
class _Program:
    update: Update
    # The parameter group of each of its learning rates.
    groups: list[int]
    views: list[Tensor]


@dataclass
class _Cache:
    """It holds while the parameters and their state stay where they are."""

    memory: list[int] = field(default_factory=list)
    programs: OrderedDict[object, _Program] = field(default_factory=OrderedDict)
    compiled: Counter[object] = field(default_factory=Counter)
    misses: deque[Addresses] = field(default_factory=lambda: deque(maxlen=8))
    buffers: dict[Tensor, Tensor] = field(default_factory=dict)

    def is_worth_compiling(self, kind: object, addresses: Addresses) -> bool:
        """An allocator settles within a few steps. If it does not, copying costs less than compiling every time."""
        self.misses.append(addresses)
        return self.compiled[kind] < 4 or self.misses.count(addresses) >= 3


def _gradient_address(parameter: Tensor) -> int:
    gradient = parameter.grad
    if gradient is None:
        return _ABSENT
    if not gradient.is_contiguous() or gradient.dtype is not torch.float32:
        return _UNUSABLE
    return gradient.data_ptr() or (_UNUSABLE if gradient.numel() else _ABSENT)


def _frozen(option: object) -> object:
    """A list or a tensor could change in place."""
    if isinstance(option, list | tuple):
        return tuple(map(float, option))
    return option.item() if isinstance(option, Tensor) else option


def _in_memory_order(tensor: Tensor, parameter: Tensor) -> Tensor:
    """A contiguous view of a tensor with the layout of a parameter such as a channels_last one."""
    if parameter.is_contiguous():
        return tensor.detach()
    return tensor.detach().permute(sorted(range(parameter.dim()), key=parameter.stride, reverse=True))


class Optimizer(torch.optim.Optimizer):
    """The base of whelp's optimizers, which unscale, clip and apply gradients in one step and leave them unchanged.

    `max_norm` bounds the norm of all groups' gradients together; 0 turns clipping off. `loss_scale` is a number or a
    LossScaling, and then the loss must go through `scale`. A step whose gradients are not finite is skipped.
    """

    _options: ClassVar[tuple[str, ...]]

    def __init__(
        self, params: ParamsT, defaults: Group, max_norm: float, loss_scale: float | LossScaling | None
    ) -> None:
        if not isinstance(loss_scale, LossScaling | None) and not 2.0**-126 <= loss_scale <= 2.0**126:
            raise InputError(f"loss_scale must be above 0 and within float32's range, not {loss_scale}")
        self.max_norm = max_norm
        self._loss_scale = loss_scale
        self._scaling: dict[str, Tensor] = {}
        if loss_scale is not None:
            first = loss_scale.initial_scale if isinstance(loss_scale, LossScaling) else loss_scale
            self._scaling["loss_scale"] = torch.tensor([first], dtype=torch.float32)
        if isinstance(loss_scale, LossScaling):
            self._scaling["steps_without_overflow"] = torch.zeros(1, dtype=torch.int32)
        self._cache = _Cache()
        self._last: Update | None = None
        super().__init__(params, defaults)

    def _recipe(self, group: Group) -> Recipe:
        raise NotImplementedError

    def scale(self, loss: Tensor) -> Tensor:
        """The loss times the loss scale, to call backward on."""
        return loss * self._scaling_state()["loss_scale"].to(loss.device, copy=True)[0] if self._scaling else loss

    @property
    def last_check(self) -> GradientCheck[Tensor] | None:
        """The gradients' norm before clipping in the last step, and whether it was skipped. None if it had none."""
        return self._last.check() if self._last else None

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step[Loss](self, closure: Callable[[], Loss]) -> Loss: ...
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the parameters that have a gradient, after calling `closure`, whose result it gives."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        groups = self.param_groups
        parameters = [parameter for group in groups for parameter in group["params"]]
        addresses = tuple(map(_gradient_address, parameters))
        if not any(addresses):
            self._last = None
            return loss
        if (memory := self._memory(parameters)) != self._cache.memory:
            self._cache = _Cache(memory)
        options = (float(self.max_norm), *[self._options_of(group) for group in groups])
        program = self._recall((options, addresses)) or self._prepare(parameters, options, addresses)
        program.update.step([float(groups[index]["lr"]) for index in program.groups])
        self._last = program.update
        return loss

    def _options_of(self, group: Group) -> object:
        """All but the learning rate."""
        return len(group["params"]), *map(_frozen, map(group.get, self._options)), *map(group.get, _LACKING)

    def _memory(self, parameters: list[Tensor]) -> list[int]:
        values = [*parameters, *chain.from_iterable(map(dict.values, self.state.values()))]
        try:
            return list(map(Tensor.data_ptr, values))
        except TypeError:  # A state may hold other values, but seldom does, and a test for each is slow.
            return [value.data_ptr() for value in values if isinstance(value, Tensor)]

    def _recall(self, key: object) -> _Program | None:
        if program := self._cache.programs.get(key):
            self._cache.programs.move_to_end(key)
        return program

    def _prepare(self, parameters: list[Tensor], options: object, addresses: Addresses) -> _Program:
        """For gradients that no program knows: compiles one, or copies them to where one reads."""
        gradients = {p: p.grad for p, at in zip(parameters, addresses, strict=True) if at and p.grad is not None}
        if any(gradient.layout != torch.strided for gradient in gradients.values()):
            name = next(name for _, name, p in self._named() if p in gradients and gradients[p].layout != torch.strided)
            raise InputError(f"the gradient of {name} is sparse, and must be dense")
        kind = (options, tuple(map(bool, addresses)))
        is_aligned = not parameters[0].is_cuda or not any(address % _CUDA_ALIGNMENT for address in addresses)
        can_read = is_aligned and _UNUSABLE not in addresses and all(map(Tensor.is_contiguous, gradients))
        if can_read and self._cache.is_worth_compiling(kind, addresses):
            program = self._compile((options, addresses), parameters, gradients)
            self._cache.compiled[kind] += 1
            return program

        buffers = self._cache.buffers
        buffers.update({p: torch.empty_like(p) for p in gradients if p not in buffers})
        with torch.no_grad():
            torch._foreach_copy_([buffers[p] for p in gradients], list(gradients.values()))
        key = ("copied", kind)
        return self._recall(key) or self._compile(key, parameters, {p: buffers[p] for p in gradients})

    def _named(self) -> Iterator[tuple[int, str, Tensor]]:
        """Each parameter once, with its group and its name in messages."""
        seen = set()
        for index, group in enumerate(self.param_groups):
            names = group.get("param_names")
            for place, parameter in enumerate(group["params"]):
                if parameter not in seen:
                    seen.add(parameter)
                    yield index, f"{names[place] if names else f'parameter {place}'} of group {index}", parameter

    def _compile(self, key: object, parameters: list[Tensor], gradients: dict[Tensor, Tensor]) -> _Program:
        for group in self.param_groups:
            self._check_group(group)
        recipes = [self._recipe(group) for group in self.param_groups]
        active = [(index, name, p) for index, name, p in self._named() if p in gradients]
        for index, name, parameter in active:
            if parameter.dtype != torch.float32:
                raise InputError(f"{name} is {parameter.dtype}: keep parameters in float32, and use torch.autocast")
            self._prepare_state(parameter, recipes[index])
        self._share_counts([(index, p) for index, _, p in active if recipes[index].count], parameters)

        # A group of whelp's has one count, so parameters that have missed steps make a group of their own.
        cohorts: dict[tuple[int, int], int] = {}
        tensors, state = [], {}
        for index, name, parameter in active:
            recipe, own = recipes[index], self.state[parameter]
            cohort = cohorts.setdefault((index, id(own["step"]) if recipe.count else 0), len(cohorts))
            if recipe.count:
                state[f"{recipe.count}.{cohort}"] = own["step"].view(1)
            state |= {f"{ours}.{name}": _in_memory_order(own[its], parameter) for its, ours in recipe.moments.items()}
            if recipe.hidden and not parameter.is_contiguous():
                raise InputError(f"{name} is not contiguous, as a hidden matrix must be")
            tensors.append(
                LearnedTensor(
                    _in_memory_order(parameter, parameter),
                    _in_memory_order(gradients[parameter], parameter),
                    name=name,
                    weight_decay=float(self.param_groups[index]["weight_decay"]),
                    hidden="outputs_by_inputs" if recipe.hidden else None,
                    group=cohort,
                )
            )
        scaling = self._scaling_state()
        is_dynamic = isinstance(self._loss_scale, LossScaling)
        groups = [index for index, _ in cohorts]
        update = Update(
            tensors,
            [recipes[index].rule for index in groups],
            self.max_norm,
            self._loss_scale if is_dynamic else scaling.get("loss_scale"),
            state | scaling if is_dynamic else state,
        )
        # The views keep their memory alive. Of their version counters, autograd needs only the parameters'.
        views, update.call.written = update.call.written, [parameter for _, _, parameter in active]

        cache = self._cache
        if (memory := self._memory(parameters)) != cache.memory:
            cache.memory = memory
            cache.programs.clear()
        if len(cache.programs) == _MOST_PROGRAMS:
            cache.programs.popitem(last=False)
        if len(cache.compiled) > 64 * _MOST_PROGRAMS:
            cache.compiled.clear()
        program = cache.programs[key] = _Program(update, groups, views)
        return program

    def _prepare_state(self, parameter: Tensor, recipe: Recipe) -> None:
        """Starts it, or brings a loaded one into the parameter's type, place and layout."""
        own = self.state[parameter]
        for name in recipe.moments:
            moment = own.get(name)
            if moment is None:
                own[name] = torch.zeros_like(parameter)
                if recipe.count:
                    own["step"] = 0
            elif moment.shape != parameter.shape:
                raise InputError(f"{name} is {list(moment.shape)}, but its parameter is {list(parameter.shape)}")
            elif (moment.dtype, moment.device, moment.stride()) != (
                torch.float32,
                parameter.device,
                parameter.stride(),
            ):
                own[name] = torch.empty_like(parameter).copy_(moment)
        if recipe.count:
            # torch.optim.SGD saves no count, and has a buffer from its first step on.
            own.setdefault("step", len(recipe.moments))

    def _share_counts(self, active: list[tuple[int, Tensor]], parameters: list[Tensor]) -> None:
        """Gives the parameters of a group that have had the same steps, and now get one, one int32 count."""
        holders = Counter(id(self.state[p].get("step")) for p in set(parameters) if p in self.state)
        alike: dict[tuple[int, bool, int], list[Tensor]] = {}
        for index, parameter in active:
            count = self.state[parameter]["step"]
            is_ours = isinstance(count, Tensor) and count.dtype == torch.int32 and count.device == parameter.device
            alike.setdefault((index, is_ours, id(count) if is_ours else int(count)), []).append(parameter)
        for (_, is_ours, value), members in alike.items():
            if is_ours and holders[value] == len(members):
                continue
            first = members[0]
            count = self.state[first]["step"].clone() if is_ours else first.new_full((), value, dtype=torch.int32)
            for parameter in members:
                self.state[parameter]["step"] = count

    def _scaling_state(self) -> dict[str, Tensor]:
        device = next(p.device for group in self.param_groups for p in group["params"])
        if self._scaling and self._scaling["loss_scale"].device != device:
            self._scaling = {name: tensor.to(device) for name, tensor in self._scaling.items()}
            self._cache = _Cache()
        return self._scaling

    def _check_group(self, group: Group) -> None:
        for name in ("max_norm", "loss_scale"):
            if name in group:
                raise InputError(f"{name} is for all groups together: give it to the optimizer")
        for name in _LACKING:
            if group.get(name):
                raise InputError(f"whelp.torch.{type(self).__name__} has no option {name}")

    def add_param_group(self, param_group: Group) -> None:
        """Adds parameters, with options of their own."""
        self._check_group(param_group)
        super().add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """Has the layout of torch.optim's, and "loss_scaling" if the scale is dynamic."""
        saved = super().state_dict()
        saved["state"] = {
            key: own | {"step": torch.tensor(float(own["step"]))} if "step" in own else own
            for key, own in saved["state"].items()
        }
        if isinstance(self._loss_scale, LossScaling):
            saved["loss_scaling"] = {name: tensor.item() for name, tensor in self._scaling.items()}
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes what state_dict gave, here or in the same optimizer of torch.optim."""
        for group in state_dict["param_groups"]:
            self._check_group(group)
        super().load_state_dict(state_dict)
        if isinstance(self._loss_scale, LossScaling):
            for name, value in state_dict.get("loss_scaling", {}).items():
                self._scaling[name].fill_(value)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: getattr(self, name) for name in ("max_norm", "_loss_scale", "_scaling")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._cache, self._last = _Cache(), None
        for group in self.param_groups:
            group.update(self.defaults | group)
