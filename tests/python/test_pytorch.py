"""From the same weights and batches in f32, whelp computes what PyTorch does."""

import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, GPT2LMHeadModel

SIZES = {
    "gpt2-tiny": {"layers": 4, "heads": 4, "width": 128, "context": 64},
    "odd": {"layers": 2, "heads": 3, "width": 39, "context": 21},
}


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def pytorch_results(model, batches):
    """What tests/probe/main.cpp writes."""
    parameters = dict(model.named_parameters())
    groups = [
        {"params": [p for p in parameters.values() if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in parameters.values() if p.dim() == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.99))
    results = {}
    for ids in batches:
        optimizer.zero_grad()
        logits = model(ids[:, :-1]).logits.flatten(0, 1)
        torch.nn.functional.cross_entropy(logits, ids[:, 1:].flatten()).backward()
        if not results:
            results = {"logits": logits.detach(), **{f"gradient.{n}": p.grad.clone() for n, p in parameters.items()}}
        torch.nn.utils.clip_grad_norm_(parameters.values(), 1.0)
        optimizer.step()
    return results | {f"weight.{name}": p.detach() for name, p in parameters.items()}


@pytest.mark.parametrize("sizes", SIZES)
def test_logits_gradients_and_ten_steps_match(whelp, new_run, verse, tmp_path, sizes):
    run = new_run(**SIZES[sizes], steps=3, lr=1e-3, dropout=0)
    whelp(*run.args())
    ids = torch.tensor(AutoTokenizer.from_pretrained(run.out)(verse.read_text(encoding="utf-8")).input_ids)
    window = SIZES[sizes]["context"] + 1
    batches = ids[: 10 * 6 * window].view(10, 6, window)
    save_file({"ids": batches.int()}, tmp_path / "batches")

    probe = whelp.program.with_name("whelp_probe")
    subprocess.run([probe, run.out, tmp_path / "batches", tmp_path / "results", run.settings["device"]], check=True)
    actual = load_file(tmp_path / "results")
    model = GPT2LMHeadModel.from_pretrained(run.out)
    actual["logits"] = actual["logits"][:, : model.config.vocab_size]
    expected = pytorch_results(model, batches)

    assert actual.keys() == expected.keys()
    for kind, tolerance in {"logits": 1e-4, "gradient": 1e-4, "weight": 1e-3}.items():
        errors = {name: relative_error(actual[name], expected[name]) for name in expected if name.startswith(kind)}
        print(f"{sizes}: the largest error in a {kind} tensor is {max(errors.values()):.1e}")
        assert {name: error for name, error in errors.items() if not error <= tolerance} == {}
