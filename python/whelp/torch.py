"""whelp's fused optimizers for a model in PyTorch, with clipping and loss scaling built in.

For example:

    optimizer = whelp.torch.AdamW(model.parameters(), lr=6e-4, max_norm=1.0)
"""

from torch.optim.optimizer import ParamsT

from ._core import InputError
from ._optimizer import AdagradRule, AdamWRule, LambRule, LossScaling, MuonRule, SgdRule
from ._torch_optimizer import Group, Optimizer, Recipe

__all__ = ["SGD", "Adagrad", "AdamW", "Lamb", "LossScaling", "Muon", "Optimizer"]

_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)


def _adamw(group: Group) -> Recipe:
    beta1, beta2 = map(float, group["betas"])
    rule = AdamWRule(beta1=beta1, beta2=beta2, epsilon=group["eps"])
    return Recipe(rule, {"exp_avg": "adamw.m", "exp_avg_sq": "adamw.v"}, "adamw.count")


class AdamW(Optimizer):
    """As torch.optim.AdamW. See Optimizer for `max_norm` and `loss_scale`."""

    _options = ("betas", "eps", "weight_decay")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        max_norm: float = 0,
        loss_scale: float | LossScaling | None = None,
    ) -> None:
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}, max_norm, loss_scale
        )

    def _recipe(self, group: Group) -> Recipe:
        if group["weight_decay"] and not group.get("decoupled_weight_decay", True):
            raise InputError("whelp.torch.AdamW has no option decoupled_weight_decay=False")
        return _adamw(group)


class SGD(Optimizer):
    """As torch.optim.SGD. See Optimizer for `max_norm` and `loss_scale`."""

    _options = ("momentum", "dampening", "weight_decay", "nesterov")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        max_norm: float = 0,
        loss_scale: float | LossScaling | None = None,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"nesterov": nesterov}, max_norm, loss_scale)

    def _recipe(self, group: Group) -> Recipe:
        rule = SgdRule(momentum=group["momentum"], dampening=group["dampening"], nesterov=group["nesterov"])
        return Recipe(rule, {"momentum_buffer": "sgd.m"} if rule.momentum else {}, "sgd.count")


class Adagrad(Optimizer):
    """As torch.optim.Adagrad. See Optimizer for `max_norm` and `loss_scale`."""

    _options = ("weight_decay", "eps")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        *,
        weight_decay: float = 0,
        eps: float = 1e-10,
        max_norm: float = 0,
        loss_scale: float | LossScaling | None = None,
    ) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "eps": eps}, max_norm, loss_scale)

    def _recipe(self, group: Group) -> Recipe:
        return Recipe(AdagradRule(epsilon=group["eps"]), {"sum": "adagrad.v"})


class Lamb(Optimizer):
    """AdamW's step, scaled to each tensor's norm. See Optimizer for `max_norm` and `loss_scale`."""

    _options = ("betas", "eps", "weight_decay")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 1e-2,
        *,
        max_norm: float = 0,
        loss_scale: float | LossScaling | None = None,
    ) -> None:
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}, max_norm, loss_scale
        )

    def _recipe(self, group: Group) -> Recipe:
        beta1, beta2 = map(float, group["betas"])
        rule = LambRule(beta1=beta1, beta2=beta2, epsilon=group["eps"])
        return Recipe(rule, {"exp_avg": "lamb.m", "exp_avg_sq": "lamb.v"}, "lamb.count")


def _check_matrices(group: Group) -> None:
    for parameter in group["params"]:
        if parameter.dim() != 2:
            raise InputError(
                f"Muon takes matrices (2D parameters), not one of shape {list(parameter.shape)}: "
                'put it in a group with "hidden": False, which gets AdamW'
            )


class Muon(Optimizer):
    """As torch.optim.Muon, for 2-D weights only. See Optimizer for `max_norm` and `loss_scale`.

    A group with `"hidden": False` gets AdamW, with `betas` and `eps`. It is for embeddings, the LM head, vectors and
    convolutions.
    """

    _options = ("hidden", "weight_decay", "momentum", "nesterov", "ns_steps", "betas", "eps")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        *,
        ns_steps: int = 5,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        max_norm: float = 0,
        loss_scale: float | LossScaling | None = None,
    ) -> None:
        defaults = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov}
        others = {"ns_steps": ns_steps, "hidden": True, "betas": betas, "eps": eps}
        super().__init__(params, defaults | others, max_norm, loss_scale)

    def add_param_group(self, param_group: Group) -> None:
        """Adds parameters, with options of their own."""
        super().add_param_group(param_group)
        if param_group["hidden"]:
            try:
                _check_matrices(param_group)
            except InputError:
                self.param_groups.pop()
                raise

    def _recipe(self, group: Group) -> Recipe:
        if not group["hidden"]:
            return _adamw(group)
        _check_matrices(group)
        if tuple(group.get("ns_coefficients", _NEWTON_SCHULZ)) != _NEWTON_SCHULZ:
            raise InputError("whelp.torch.Muon has no option ns_coefficients")
        rule = MuonRule(momentum=group["momentum"], nesterov=group["nesterov"], iterations=group["ns_steps"])
        return Recipe(rule, {"momentum_buffer": "muon.m"}, hidden=True)
