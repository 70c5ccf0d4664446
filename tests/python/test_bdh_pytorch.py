"""From the same weights and batch, whelp's BDH computes what PyTorch's does, with float and with ternary weights."""

import json
import runpy
import subprocess

import pytest
import torch
from conftest import DEVICE, REPOSITORY
from safetensors.torch import load_file, save_file
from torch.nn import functional

PEER = runpy.run_path(str(REPOSITORY / "bench" / "torch_peer.py"))
SIZES = {
    "narrow": PEER["Workload"](256, context=32, layers=2, heads=2, width=32, dropout=0, batch_size=3, neurons=32),
    "odd": PEER["Workload"](67, context=21, layers=3, heads=3, width=39, dropout=0, batch_size=3, neurons=50),
    "bdh-tiny": PEER["WORKLOADS"]["bdh-tiny"],
}
DEVICES = dict.fromkeys(["reference", "cpu", "webgpu", DEVICE])
# Rounding flips codes, so ternary models agree less closely.
TOLERANCES = {
    "float": {"loss": 1e-4, "logits": 1e-4, "gradient": 1e-4},
    "ternary": {"loss": 1e-3, "logits": 0.02, "gradient": 0.05},
}


def straight_through(x, rounded):
    return x + (rounded - x).detach()


def ternary_scales(x, weight):
    """One abs-max scale for each row of int8 activations, and one abs-mean scale for each matrix."""
    return x.abs().amax(-1, keepdim=True).clamp_min(1e-8) / 127, weight.abs().mean((-2, -1), keepdim=True).clamp_min(
        1e-8
    )


def rounded_floats(x, weight):
    """The usual way in PyTorch: a float product of codes times scales."""
    step, scale = ternary_scales(x, weight)
    rounded_weight = (weight / scale).round().clamp(-1, 1) * scale
    return straight_through(x, (x / step).round() * step) @ straight_through(weight, rounded_weight)


def exact_sums(x, weight):
    """The same with the scales applied last, so that a sum of 0 is 0.

    In rounded_floats it is noise of either sign, which decides whether ReLU lets the gradient through. That alone
    moves gradients by 3% to 4%, and by more in a narrow model.
    """
    step, scale = ternary_scales(x, weight)
    sums = (x / step).round() @ (weight / scale).round().clamp(-1, 1)
    product = rounded_floats(x, weight)
    return (sums * step * scale).detach() + (product - product.detach())


PRODUCTS = {"float": torch.matmul, "rounded_floats": rounded_floats, "exact_sums": exact_sums}
CASES = [
    *(("narrow", kind, device) for kind in ("float", "exact_sums") for device in DEVICES),
    *(("odd", kind, device) for kind in PRODUCTS for device in DEVICES),
    *(("bdh-tiny", kind, DEVICE) for kind in PRODUCTS),
]


def logits_of(model, ids, product):
    """The peer's forward pass, with `product` for its three matrices."""
    norm = PEER["norm"]
    x = norm(functional.embedding(ids, model.embed))[:, None]
    for _ in range(model.layers):
        fired = product(x, model.encoder).relu()
        keys = model.rotate(fired)
        recalled = norm((keys @ keys.mT).tril(-1) @ x)
        gated = fired * product(recalled, model.encoder_v).relu()
        x = norm(x + norm(product(gated.transpose(1, 2).flatten(2), model.decoder)[:, None]))
    return (x[:, 0] @ model.lm_head).flatten(0, 1)


@torch.no_grad()
def is_clear_of_kinks(model, sequence):
    """Whether no ReLU's input is within rounding of 0, where its gradient could go either way.

    A batch of bdh-tiny has 16 million of them. Left to chance, one or two flip, and move a gradient by 3e-4.
    """
    near_zero = []

    def watched(x, weight):
        product = x @ weight
        if weight is not model.decoder:
            near_zero.append(((product != 0) & (product.abs() < 2e-7)).any())
        return product

    logits_of(model, sequence[None, :-1], watched)
    return not any(near_zero)


def draw_batch(model, sizes, weights):
    sequences = (torch.randint(sizes.vocabulary, (sizes.context + 1,)) for _ in range(1000))
    usable = (sequence for sequence in sequences if weights != "float" or is_clear_of_kinks(model, sequence))
    return torch.stack([next(usable) for _ in range(sizes.batch_size)])


def named_tensors(model):
    return {"embed.weight" if name == "embed" else name: tensor for name, tensor in model.named_parameters()}


def pytorch_results(model, ids, kind):
    inputs, targets = ids[:, :-1], ids[:, 1:]
    logits = logits_of(model, inputs, PRODUCTS[kind])
    loss = model(inputs, targets) if kind == "float" else functional.cross_entropy(logits, targets.flatten())
    loss.backward()
    gradients = {f"gradient.{name}": tensor.grad for name, tensor in named_tensors(model).items()}
    return {"loss": loss.detach(), "logits": logits.detach(), **gradients}


def write_folder(folder, model, sizes, weights):
    config = {"model_type": "bdh", "format_version": 1, "vocab_size": sizes.vocabulary, "n_positions": sizes.context}
    config |= {"n_layer": sizes.layers, "n_head": sizes.heads, "n_embd": sizes.width, "n_neuron": sizes.neurons}
    config["quantization"] = {matrix: {"weights": weights} for matrix in ("encoder", "encoder_v", "decoder")}
    vocabulary = {chr(code): code for code in range(sizes.vocabulary)}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"type": "BPE", "vocab": vocabulary, "merges": []}}))
    save_file({name: tensor.detach() for name, tensor in named_tensors(model).items()}, folder / "model.safetensors")


def whelp_results(whelp, folder, ids, device):
    save_file({"ids": ids[None].int()}, folder / "batches")
    command = [whelp.program.with_name("whelp_probe"), folder, folder / "batches", folder / "results", device]
    loss = float(subprocess.run(command, check=True, stdout=subprocess.PIPE, timeout=600).stdout)
    return {"loss": torch.tensor(loss), **load_file(folder / "results")}


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


@pytest.mark.parametrize(("name", "kind", "device"), CASES)
def test_loss_logits_and_gradients_match(whelp, tmp_path, name, kind, device):
    sizes, weights = SIZES[name], "float" if kind == "float" else "ternary"
    torch.manual_seed(0)
    model = PEER["Bdh"](sizes).eval()
    ids = draw_batch(model, sizes, weights)
    write_folder(tmp_path, model, sizes, weights)
    expected = pytorch_results(model, ids, kind)
    actual = whelp_results(whelp, tmp_path, ids, device)
    actual["logits"] = actual["logits"][:, : sizes.vocabulary]

    errors = {key: relative_error(actual[key], expected[key]) for key in expected}
    worst = {part: max(errors[key] for key in errors if key.startswith(part)) for part in TOLERANCES[weights]}
    print(f"{name}, {kind}, {device}:", ", ".join(f"{part} {error:.1e}" for part, error in worst.items()))
    assert {key: error for key, error in errors.items() if not error <= TOLERANCES[weights][key.split(".")[0]]} == {}
