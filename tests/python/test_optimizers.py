"""Fed the same Gaussian gradients for fifty steps, the library's Optimizer does what torch.optim does.

What PyTorch lacks (LAMB, raw_epsilon) is checked against its formula in f64.
"""

import functools
import itertools
import json
import math
import os
import subprocess

import pytest
import torch

STEPS = 50
RATES = [0.02 * (1 - step / 100) for step in range(STEPS)]
# With the precision of Muon's products.
DEVICES = ["reference f32", "reference bf16", "cpu f32", "cpu bf16", "webgpu f32"]
if os.environ.get("WHELP_TEST_DEVICE") == "cuda":
    DEVICES += ["cuda f32", "cuda bf16"]

# name: (shape, how Muon sees it, the deviation of the first weights)
TENSORS = {
    "tall": ((48, 16), "outputs_by_inputs", 0.2),
    "tall again": ((48, 16), "outputs_by_inputs", 0.2),
    "tall, stored the other way": ((48, 16), "inputs_by_outputs", 0.2),
    "wide": ((13, 37), "outputs_by_inputs", 0.2),
    "wide, stored the other way": ((13, 37), "inputs_by_outputs", 0.2),
    "square": ((24, 24), "outputs_by_inputs", 0.2),
    "stack": ((2, 48, 16), "outputs_by_inputs", 0.2),
    "embedding": ((67, 65), "no", 0.2),
    "zeros": ((7,), "no", 0.0),  # LAMB's trust ratio starts at 1
    "large": ((1,), "no", 100.0),  # and here it meets its limit
}
SIZES = [math.prod(shape) for shape, _, _ in TENSORS.values()]

SGD_MIXES = [
    {"momentum": momentum, "dampening": dampening, "nesterov": nesterov, "weight_decay": decay}
    for momentum, dampening, nesterov, decay in itertools.product((0, 0.9), (0, 0.3), (False, True), (0, 0.1))
    if not nesterov or (momentum and not dampening)
]
RUNS = [
    {"rule": "adamw"},
    {"rule": "adamw", "beta1": 0.8, "beta2": 0.95, "epsilon": 0.1, "weight_decay": 0.1},
    {"rule": "adamw", "epsilon": 0.01, "max_norm": 1, "loss_scale": 8, "weight_decay": 0.1},
    {"rule": "adamw", "raw_epsilon": True, "epsilon": 0.1, "weight_decay": 0.1},
    *({"rule": "sgd", **mix} for mix in SGD_MIXES),
    {"rule": "sgd", "momentum": 0.9, "max_norm": 100, "loss_scale": 1},  # the norm is now above it and now below
    {"rule": "adagrad"},
    {"rule": "adagrad", "epsilon": 0.1, "weight_decay": 0.1, "loss_scale": 8},
    {"rule": "lamb"},
    {"rule": "lamb", "beta1": 0.8, "beta2": 0.95, "epsilon": 0.01, "weight_decay": 0.01, "max_norm": 1},
    {"rule": "muon", "weight_decay": 0.1},
    {"rule": "muon", "momentum": 0.8, "nesterov": False, "adamw_rate_factor": 0.1, "max_norm": 1},
]


def by_name(flat):
    """Cuts the last dimension into the tensors."""
    parts = zip(TENSORS.items(), flat.split(SIZES, -1), strict=True)
    return {name: part.unflatten(-1, shape) for (name, (shape, _, _)), part in parts}


DRAW = torch.Generator().manual_seed(0)
FIRST = torch.cat([d * torch.randn(n, generator=DRAW) for n, (_, _, d) in zip(SIZES, TENSORS.values(), strict=True)])
GRADIENTS = torch.randn(STEPS, sum(SIZES), generator=DRAW)
GRADIENTS *= 100 / math.sqrt(sum(SIZES))


def moments_of(run, epsilon):
    return {"betas": (run.get("beta1", 0.9), run.get("beta2", 0.999)), "eps": run.get("epsilon", epsilon)}


class Formula(torch.optim.Optimizer):
    """LAMB, or AdamW with raw_epsilon, for one tensor."""

    def __init__(self, weight, run):
        super().__init__([weight], {"lr": 0})
        self.weight, self.run, self.t, self.m, self.v = weight, run, 0, 0, 0

    def step(self):
        p, g, lr, decay = self.weight, self.weight.grad, self.param_groups[0]["lr"], self.run.get("weight_decay", 0)
        (beta1, beta2), epsilon = moments_of(self.run, 1e-6).values()
        self.t += 1
        self.m = beta1 * self.m + (1 - beta1) * g
        self.v = beta2 * self.v + (1 - beta2) * g * g
        first, second = 1 - beta1**self.t, 1 - beta2**self.t
        if self.run["rule"] == "lamb":
            u = self.m / first / ((self.v / second).sqrt() + epsilon) + decay * p
            p -= lr * (min(p.norm() / u.norm(), 10) if p.norm() > 0 and u.norm() > 0 else 1) * u
        else:
            p.copy_(p * (1 - lr * decay) - lr * math.sqrt(second) / first * self.m / (self.v.sqrt() + epsilon))


def is_formula(run):
    return run["rule"] == "lamb" or run.get("raw_epsilon")


def is_muons(run, name):
    return run["rule"] == "muon" and TENSORS[name][1] != "no"


def oracle(run, name, weight):
    options = {key: run[key] for key in ("momentum", "dampening", "nesterov") if key in run}
    decay = run.get("weight_decay", 0)
    if is_formula(run):
        return Formula(weight, run)
    if is_muons(run, name):
        return torch.optim.Muon([weight], weight_decay=decay, **options)
    if run["rule"] == "sgd":
        return torch.optim.SGD([weight], weight_decay=decay, **options)
    if run["rule"] == "adagrad":
        return torch.optim.Adagrad([weight], weight_decay=decay, eps=run.get("epsilon", 1e-10))
    return torch.optim.AdamW([weight], weight_decay=decay, **moments_of(run, 1e-8))


def as_pytorch_holds(run, name, tensor):
    """Views of a tensor: for Muon, each of its matrices as outputs by inputs."""
    if not is_muons(run, name):
        return [tensor]
    matrices = tensor.view(-1, *tensor.shape[-2:])
    return list(matrices.mT if TENSORS[name][1] == "inputs_by_outputs" else matrices)


@functools.cache
def expected_weights(index):
    """[steps, all elements]"""
    run = RUNS[index]
    weights = FIRST.to(torch.float64 if is_formula(run) else torch.float32, copy=True)
    weights.grad = torch.zeros_like(weights)
    optimizers = []
    for (name, weight), gradient in zip(by_name(weights).items(), by_name(weights.grad).values(), strict=True):
        for view, its_gradient in zip(*(as_pytorch_holds(run, name, x) for x in (weight, gradient)), strict=True):
            view.grad = its_gradient
            optimizers.append((oracle(run, name, view), 1 if is_muons(run, name) else run.get("adamw_rate_factor", 1)))
    history = []
    for rate, gradients in zip(RATES, GRADIENTS, strict=True):
        weights.grad.copy_(gradients / run.get("loss_scale", 1))
        if "max_norm" in run:
            torch.nn.utils.clip_grad_norm_(weights, run["max_norm"])
        for optimizer, lr_factor in optimizers:
            optimizer.param_groups[0]["lr"] = rate * lr_factor
            optimizer.step()
        history.append(weights.clone())
    return torch.stack(history)


@pytest.fixture(scope="module", params=DEVICES)
def actual_weights(request, whelp, tmp_path_factory):
    """[runs, steps, all elements], from one process."""
    job, data, result = (tmp_path_factory.mktemp("optimizers") / name for name in ("job", "data", "result"))
    tensors = [{"name": name, "shape": shape, "hidden": hidden} for name, (shape, hidden, _) in TENSORS.items()]
    job.write_text(json.dumps({"tensors": tensors, "rates": RATES, "runs": RUNS}))
    data.write_bytes(torch.cat([FIRST, GRADIENTS.flatten()]).numpy().tobytes())
    probe = whelp.program.with_name("whelp_optimizer_probe")
    subprocess.run([probe, job, data, result, *request.param.split()], check=True, timeout=600)
    return torch.frombuffer(bytearray(result.read_bytes()), dtype=torch.float32).view(len(RUNS), STEPS, -1)


def weight_error(actual, expected):
    """The relative L2 error of the worst step."""
    return ((actual - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)).max().item()


def update_error(actual, expected, first):
    """The relative L2 error of all the steps' updates together.

    PyTorch's Muon works in bf16, whose rounding alone puts one step of a small matrix up to 2.5% from one in
    f32, and 4% from another in bf16.
    """
    ours, theirs = (history.diff(dim=0, prepend=first[None]) for history in (actual, expected))
    return ((ours - theirs).norm() / theirs.norm()).item()


@pytest.mark.parametrize("index", range(len(RUNS)), ids=lambda i: " ".join(f"{k}={v}" for k, v in RUNS[i].items()))
def test_fifty_steps_match(actual_weights, index):
    actual, expected, first = (by_name(x.double()) for x in (actual_weights[index], expected_weights(index), FIRST))
    hidden = [name for name in TENSORS if is_muons(RUNS[index], name)]
    update_errors = {name: update_error(actual[name], expected[name], first[name]) for name in hidden}
    weight_errors = {name: weight_error(actual[name], expected[name]) for name in TENSORS if name not in hidden}
    for kind, errors, tolerance in (("weights", weight_errors, 1e-5), ("Muon's updates", update_errors, 0.03)):
        if errors:
            print(f"the largest error in {kind} is {max(errors.values()):.1e}")
        assert {name: error for name, error in errors.items() if not error <= tolerance} == {}
