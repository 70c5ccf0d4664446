"""What a mixture of experts has beyond families.py: its files, its adapters and its balancing loss."""

import json
import shutil

import peft
import pytest
import torch
import tuning
import whelp as package
from conftest import DEVICE, TINY, Run
from families import (
    assert_close,
    assert_same_logits,
    edit,
    generate,
    load,
    logits_of,
    new_model,
    randomized,
    some_ids,
)
from launching import Launcher
from safetensors.torch import load_file, save_file
from whelp import nn

GATE_UP, DOWN, ROUTER = "mlp.experts.gate_up_proj", "mlp.experts.down_proj", "mlp.gate.weight"
ONE_STEP = {"steps": 1, "warmup": 0, "eval_tokens": 64, "sample_every": 0, "device": DEVICE, "precision": "f32"}
ROWS = [row[:length].tolist() for row, length in zip(some_ids(4, 32), (33, 7, 20, 12), strict=True)]


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    new_model("qwen3_moe", folder)
    return folder


@pytest.fixture
def base(published, tmp_path):
    return shutil.copytree(published, tmp_path / "base")


@pytest.fixture
def run(base, new_run):
    return new_run(**tuning.UNSET | ONE_STEP | {"model": base, "context": 16, "batch_size": 4})


def replace(path, tensors):
    """They may be mapped from the file that is there."""
    save_file(tensors, path.with_name("new"))
    path.with_name("new").replace(path)


def test_fused_experts_are_read_and_those_of_published_checkpoints_are_written(whelp, base, tmp_path):
    model, split = load(base), load_file(base / "model.safetensors")
    assert "model.layers.1.mlp.experts.5.up_proj.weight" in split
    replace(base / "model.safetensors", model.state_dict())
    edit(base / "config.json", num_experts=6, num_local_experts=...)
    assert_same_logits(whelp, base, model)
    whelp("export", base, "--format", "hf", "--out", tmp_path / "copy")
    torch.testing.assert_close(load_file(tmp_path / "copy" / "model.safetensors"), split, rtol=0, atol=0)


def test_a_missing_expert_is_named(whelp, base):
    weights, key = load_file(base / "model.safetensors"), "model.layers.1.mlp.experts.4.down_proj.weight"
    del weights[key]
    replace(base / "model.safetensors", weights)
    assert key in whelp.refusal("generate", base)


@pytest.mark.parametrize(
    "changes",
    [
        {"num_experts": 5, "num_local_experts": 6},
        {"num_experts_per_tok": 7},
        {"hidden_act": "gelu"},
        {"decoder_sparse_step": 0},
        {"mlp_only_layers": 1},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_config_that_whelp_cannot_compute_is_refused_by_name(whelp, base, changes):
    edit(base / "config.json", **changes)
    assert next(iter(changes)) in whelp.refusal("generate", base)


def test_int8_rounds_the_experts_and_not_the_router(whelp, base):
    with package.load(base, quant="int8", device=DEVICE, precision="f32") as model:
        logits = torch.tensor(model.logits(ROWS[0]))
    sampled = generate(whelp, base, "a wolf", "--quant", "int8")["ids"]

    weights = load_file(base / "model.safetensors")
    for name, weight in weights.items():
        if name.endswith(("proj.weight", "head.weight")):
            scale = weight.abs().amax(-1, keepdim=True) / 127
            weights[name] = (weight / scale).round() * scale
    replace(base / "model.safetensors", weights)
    assert_close({"logits": logits}, {"logits": load(base)(torch.tensor(ROWS[:1])).logits[0, :, : logits.shape[1]]})
    assert sampled == generate(whelp, base, "a wolf")["ids"]


# LoRA.


@pytest.mark.parametrize("targets", [[GATE_UP, DOWN, ROUTER], [GATE_UP], [DOWN]], ids=["all", "gate_up", "down"])
def test_an_adapter_from_peft_is_applied_and_merged(whelp, base, tmp_path, targets):
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=["v_proj"], target_parameters=targets)
    model = randomized(peft.get_peft_model(load(base), config))
    model.save_pretrained(tmp_path / "adapter")
    assert_same_logits(whelp, tmp_path / "adapter", model)
    whelp("export", tmp_path / "adapter", "--format", "hf", "--out", tmp_path / "merged")
    assert_close({"logits": logits_of(load(tmp_path / "merged"), some_ids())}, {"logits": logits_of(model, some_ids())})


@torch.no_grad()
def with_experts_adapted(model, factors, scale):
    """As peft computes from 0.19.1 on."""
    for index, layer in enumerate(model.model.layers):
        experts = layer.mlp.experts
        for wrapper, weight in [("experts.base_layer", experts.gate_up_proj), ("experts", experts.down_proj)]:
            a, b = (factors[f"base_model.model.model.layers.{index}.mlp.{wrapper}.lora_{x}.weight"] for x in "AB")
            count = len(weight)
            weight.add_(scale * torch.einsum("ore,eri->eoi", b.unflatten(1, (-1, count)), a.unflatten(0, (count, -1))))
    return model


def test_an_adapter_is_for_todays_peft_by_default(whelp, base, run):
    notices = whelp(*run.args(lora=3, lora_modules="gate_up_proj,down_proj", lr=0.05, steps=3)).stderr
    assert "--lora-layout peft-0.18" in notices
    model = with_experts_adapted(load(base), load_file(run.out / "adapter_model.safetensors"), scale=2)
    assert (logits_of(model, some_ids()) - logits_of(load(base), some_ids())).abs().max() > 0.1
    assert_same_logits(whelp, run.out, model)


def test_only_the_version_tells_the_layout_for_square_matrices(whelp, new_run):
    base, run = new_run("base", architecture="qwen3_moe", expert_hidden=32, steps=1, warmup=0), new_run(**tuning.UNSET)
    whelp(*base.args())
    settings = {"model": base.out, "lora": 2, "lora_modules": "down_proj", "lora_layout": "peft-0.18", "lr": 0.05}
    whelp(*run.args(**ONE_STEP | settings))

    def logits(version):
        edit(run.out / "adapter_config.json", peft_version=version)
        with package.load(run.out, device=DEVICE, precision="f32") as model:
            return model.logits([1, 2, 3]).tolist()

    assert logits(...) == logits("0.18.1") == logits("0.19.0") != logits("0.19.1") == logits("0.22.0")


def test_gate_up_may_have_the_doubled_rank_that_peft_gives_it(whelp, base, run):
    whelp(*run.args(lora=3, lora_modules="gate_up_proj,down_proj"))
    path = run.out / "adapter_model.safetensors"
    factors = load_file(path)
    for key, factor in factors.items():
        factors[key] = 0.2 * torch.randn_like(torch.cat([factor] * (1 + ("base_layer" in key)), int("lora_B" in key)))
    replace(path, factors)
    fused = r".*\.gate_up_proj"
    edit(run.out / "adapter_config.json", rank_pattern={fused: 6}, alpha_pattern={fused: 12})
    assert_same_logits(whelp, run.out, with_experts_adapted(load(base), factors, scale=2))
    edit(run.out / "adapter_config.json", alpha_pattern={})
    assert "alpha_pattern" in whelp.refusal("generate", run.out)


def test_the_defaults_adapt_attention_and_experts_and_no_router(whelp, run):
    def targets(**settings):
        shutil.rmtree(run.out, ignore_errors=True)
        whelp(*run.args(lora=2, **settings))
        config = json.loads((run.out / "adapter_config.json").read_text())
        return config["target_modules"], {name.split(".", 3)[3] for name in config.get("target_parameters", [])}

    attention = ["k_proj", "o_proj", "q_proj", "v_proj"]
    assert targets() == (attention, {GATE_UP, DOWN})
    assert targets(lora_modules=",".join(attention)) == (attention, set())
    assert targets(lora_modules="gate") == ([], {ROUTER})


def test_an_adapter_of_single_experts_or_of_other_parameters_is_refused_by_name(whelp, run):
    whelp(*run.args(lora=2, lora_modules="q_proj"))
    edit(run.out / "adapter_config.json", target_parameters=["q_proj.weight"])
    assert "target_parameters has" in whelp.refusal("generate", run.out)

    module = "model.layers.0.mlp.experts.3.up_proj"
    factors = {"lora_A": torch.ones(2, 32), "lora_B": torch.ones(24, 2)}
    tensors = {f"base_model.model.{module}.{name}.weight": factor for name, factor in factors.items()}
    save_file(tensors, run.out / "adapter_model.safetensors")
    edit(run.out / "adapter_config.json", target_modules=["up_proj"], target_parameters=None)
    assert module in whelp.refusal("generate", run.out)


# The balancing loss.


def step_of_transformers(model, micro_batches, coefficient):
    """The cross-entropy and the balancing loss, and the gradients of their sum."""
    tokens = sum(len(row) - 1 for rows in micro_batches for row in rows)
    loss = balancing = 0
    for rows in micro_batches:
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, -100)
        is_text = ids[:, 1:] >= 0
        result = model(ids[:, :-1].clamp(min=0), attention_mask=is_text.long(), output_router_logits=True)
        loss += torch.nn.functional.cross_entropy(result.logits[is_text], ids[:, 1:][is_text], reduction="sum") / tokens
        balancing += result.aux_loss * is_text.sum() / tokens
    (loss + coefficient * balancing).backward()
    return loss.item(), balancing.item(), {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize(
    ("has_chunks", "settings", "tolerance"),
    [
        (False, {}, 1e-4),
        (True, {"recompute": True}, 1e-4),
        (True, {"batch_size": 2, "grad_accum": 2}, 1e-4),
        (True, {"precision": "f16", "loss_scale": 64, "device": "reference"}, 0.1),
    ],
    ids=["text", "checkpointing", "micro-batches", "f16"],
)
def test_the_balancing_loss_is_that_of_transformers(base, verse, tmp_path, has_chunks, settings, tolerance):
    edit(base / "config.json", output_router_logits=True, router_aux_loss_coef=10.0)
    settings = ONE_STEP | {"model": base, "context": 64, "batch_size": 4, "progress": False, "steps": 2} | settings
    data = tuning.write_chats(tmp_path / "chats.jsonl") if has_chunks else verse
    with package.Trainer(data, out=tmp_path / "run", **settings) as trainer:
        trainer.step(ROWS, lr=0)
        gradients = {name: torch.tensor(gradient) for name, gradient in trainer.gradients.items()}
    size = settings["batch_size"]
    loss, balancing, expected = step_of_transformers(load(base), [ROWS[i : i + size] for i in range(0, 4, size)], 10)
    (record,) = Run(None, tmp_path / "run", {}).metrics("loss")
    assert (record["loss"], record["aux_loss"]) == pytest.approx((loss, balancing), rel=tolerance / 10)
    errors = {name: ((gradients[name] - tensor).norm() / tensor.norm()).item() for name, tensor in expected.items()}
    assert {name: error for name, error in errors.items() if not error <= tolerance} == {}


def test_ranks_balance_as_micro_batches_do(whelp, new_run):
    settings = {"architecture": "qwen3_moe", "router_aux_loss_coef": 1, "steps": 3, "batch_size": 2, "grad_accum": 2}
    alone, shared = (new_run(name, precision="f32", **settings) for name in ("alone", "shared"))
    whelp(*alone.args())
    Launcher(whelp, 2)(*shared.args(device="cpu"))
    for key in ("loss", "aux_loss", "grad_norm"):
        assert tuning.figures(shared, key) == pytest.approx(tuning.figures(alone, key), rel=1e-3)


def test_the_balancing_loss_is_on_from_scratch_and_else_only_reported(whelp, run, new_run):
    def norm(run, **settings):
        shutil.rmtree(run.out, ignore_errors=True)
        whelp(*run.args(**settings))
        assert tuning.figures(run, "aux_loss")[0] > 1
        return tuning.figures(run, "grad_norm")

    assert norm(run) == norm(run, router_aux_loss_coef=0) != norm(run, router_aux_loss_coef=0.001)
    scratch = new_run("scratch", architecture="qwen3_moe", steps=2, precision="f32")
    assert norm(scratch) == norm(scratch, router_aux_loss_coef=0.001) != norm(scratch, router_aux_loss_coef=0)
    assert "has none" in whelp.refusal(*new_run("dense").args(router_aux_loss_coef=0.001))


# Training.


def test_muon_orthogonalizes_each_experts_matrix(whelp, base, run):
    whelp(*run.args(optimizer="muon", lr=0.01))
    key = "model.layers.0.mlp.experts.down_proj"
    steps = (load(run.out).state_dict()[key] - load(base).state_dict()[key]) / 0.01
    largest = torch.linalg.matrix_norm(steps, 2) / (32 / 24) ** 0.5
    # Taken as one matrix, they would share singular values of about 1.
    assert ((largest > 0.9) & (largest < 1.3)).all()


def test_fp8_keeps_frozen_experts_in_a_byte(whelp, run):
    whelp(*run.args(lora=2))
    exact = tuning.figures(run)
    shutil.rmtree(run.out)
    whelp(*run.args(lora=2, precision="fp8", device="reference"))
    assert tuning.figures(run) == pytest.approx(exact, rel=0.05)


def test_a_model_that_is_defined_with_experts_trains_and_loads(verse, tmp_path):
    class Sparse(nn.Definition):
        def logits(self, root, sizes):
            words = nn.table(root / "words", sizes.vocabulary, sizes.width, std=0.5)
            x = nn.token_embedding(words)
            for experts in (3, 5):
                x = x + nn.mixture_of_experts(root / experts, x, experts=experts, top_k=2, intermediate_size=9)
            return nn.output_head(x, words)

    options = {"device": DEVICE, "precision": "f32"}
    package.train(verse, definition=Sparse(), out=tmp_path, **TINY, **options, sample_every=0, progress=False)
    losses = tuning.figures(Run(None, tmp_path, {}))
    assert losses[-1] < losses[0] - 1
    with package.load(tmp_path, definition=Sparse, **options) as model:
        assert model.activations([1, 2, 3], ["5.gate"])["5.gate"].shape == (3, 5)
