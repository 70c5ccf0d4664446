"""BitNet's rounded forms against transformers.

A number that lies next to a half may round either way in two programs that are both right, and then all that follows
differs by far more than 1e-4. So the texts are ones in which transformers meets no such number.
"""

import peft
import pytest
import torch
import tuning
import whelp as package
from conftest import Run
from families import (
    DEVICES,
    F32,
    assert_close,
    assert_same_logits,
    edit,
    load,
    logits_of,
    new_model,
    probe,
    randomized,
    with_gradients,
)
from safetensors.torch import load_file, save_file
from transformers.integrations.bitnet import AutoBitLinear, BitLinear, pack_weights

FORMS = {
    "online": {"linear_class": "autobitlinear", "quantization_mode": "online"},
    "packed": {"linear_class": "autobitlinear", "quantization_mode": "offline"},
    "bitlinear": {},
}
# In steps between two codes. Rounding errors of f32 reach a tenth of it.
MARGIN = 1e-3


@pytest.fixture(autouse=True)
def _uncompiled():
    with torch.compiler.set_stance("force_eager"):
        yield


def change_weights(folder, change):
    weights = load_file(folder / "model.safetensors")
    change(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def new_bitnet(form, folder):
    """The forms are all the same model."""

    def pack(weights):
        for name in [name for name in weights if name.endswith("_proj.weight")]:
            scale = weights[name].abs().mean()
            weights[name] = pack_weights((weights[name] / scale).round().clamp(-1, 1))
            weights[f"{name}_scale"] = (scale if form == "packed" else 1 / scale).reshape(1)

    new_model("bitnet", folder)
    if form != "online":
        change_weights(folder, pack)
    edit(folder / "config.json", quantization_config={"quant_method": "bitnet"} | FORMS[form], auto_map={"a": "b"})
    model = load(folder)
    # transformers 5.9 unpacks these codes into uint8, which it then cannot multiply by.
    for layer in model.modules():
        if isinstance(layer, AutoBitLinear) and layer.weight.dtype == torch.uint8:
            layer.weight.data = layer.weight.view(torch.int8).float()
    return model


@torch.no_grad()
def clear_texts(model, count=2, length=12):
    """Of many random ones, those in which every input of a ternary matrix is far from a half."""
    ids = torch.randint(256, (4000, length + 1), generator=torch.Generator().manual_seed(1))
    distances = []

    def measure(_, inputs):
        steps = 127 * inputs[0] / inputs[0].abs().amax(-1, keepdim=True).clamp(min=1e-5)
        distances.append((steps - steps.floor() - 0.5).abs().flatten(1).amin(1))

    layers = [module for module in model.modules() if isinstance(module, AutoBitLinear | BitLinear)]
    hooks = [layer.register_forward_pre_hook(measure) for layer in layers]
    model(ids[:, :-1], logits_to_keep=1, use_cache=False)
    for hook in hooks:
        hook.remove()
    margins, best = torch.stack(distances).amin(0).topk(count)
    assert margins.min() > MARGIN
    return ids[best]


def with_lora(model):
    return randomized(peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=5, target_modules="all-linear")))


def test_gradients_pass_straight_through_to_the_master_weights(whelp, tmp_path):
    model = new_bitnet("online", tmp_path)
    ids = clear_texts(model)
    expected = with_gradients(model, ids)
    for device in DEVICES:
        assert_close(probe(whelp, tmp_path, ids, device), expected)


def test_halves_round_to_even_and_small_numbers_meet_the_epsilons(whelp, tmp_path):
    def change(weights):
        # The mean magnitude is 2^-3, so every other weight is exactly half a step.
        halves = weights["model.layers.0.mlp.up_proj.weight"]
        halves.copy_(halves.sign() * torch.tensor([0.5, 1.5]).repeat(16) / 8)
        weights["model.layers.0.self_attn.v_proj.weight"] *= 3e-5
        weights["model.layers.1.post_attention_layernorm.weight"] *= 2e-6
        for name in ("gate_proj", "up_proj"):
            weights[f"model.layers.1.mlp.{name}.weight"] *= 1e6

    new_bitnet("online", tmp_path)
    change_weights(tmp_path, change)
    model = load(tmp_path)
    ids = clear_texts(model)
    expected = with_gradients(model, ids)
    for device in DEVICES:
        assert_close(probe(whelp, tmp_path, ids, device), expected)


@pytest.mark.parametrize("form", FORMS)
def test_decoding_from_the_codes_gives_transformers_logits(tmp_path, form):
    model = new_bitnet(form, tmp_path)
    ids = clear_texts(model, 1)
    expected = logits_of(model, ids)[:, :259]
    for device in DEVICES:
        with package.load(tmp_path, device=device, precision="f32") as ours:
            for length in (5, 12):  # a few tokens read the codes as they are packed
                actual = torch.tensor(ours.logits(ids[0, :length].tolist()))[:, :259]
                assert_close({"logits": actual}, {"logits": expected[:length]})


@pytest.mark.parametrize("form", ["online", "packed"])
def test_an_adapter_from_peft_has_its_gradients_and_is_not_merged(whelp, tmp_path, form):
    model = with_lora(new_bitnet(form, tmp_path / "base"))
    model.save_pretrained(tmp_path / "adapter")
    ids = clear_texts(model)
    expected = with_gradients(model, ids)
    for device in DEVICES:
        assert_close(probe(whelp, tmp_path / "adapter", ids, device), expected)
    assert "cannot be merged" in whelp.refusal(
        "export", tmp_path / "adapter", "--format", "hf", "--out", tmp_path / "a"
    )


def test_a_packed_model_takes_lora_and_peft_loads_it(whelp, tmp_path):
    base = new_bitnet("packed", tmp_path / "base")
    settings = {"model": tmp_path / "base", "val": 0, "steps": 20, "lr": 0.01, "precision": "f32"}
    run = Run(tuning.write_chats(tmp_path / "chats.jsonl"), tmp_path / "run", tuning.UNSET | settings)
    assert "--lora" in whelp.refusal(*run.args())
    whelp(*run.args(lora=4))
    assert tuning.figures(run)[-1] < tuning.figures(run)[0] - 0.5
    model = peft.PeftModel.from_pretrained(base, run.out).eval()
    assert_same_logits(whelp, run.out, model, clear_texts(model))
    assert whelp.json("generate", run.out, "--prompt", "user: Hungry?", "--max-tokens", 3, *F32)["ids"]


def test_a_model_from_scratch_is_ternary_in_transformers_too(whelp, new_run):
    run = new_run(architecture="bitnet", tokenizer="byte", steps=2, precision="f32")
    assert "integers" in whelp.refusal(*run.args(precision="fp8"))
    whelp(*run.args())
    model = load(run.out)
    assert_same_logits(whelp, run.out, model, clear_texts(model))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"attention_bias": True}, "attention_bias"),
        ({"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ({"quantization_config": {"quant_method": "bitnet", "use_rms_norm": True}}, "use_rms_norm"),
        ({"quantization_config": {"quant_method": "bitnet", "modules_to_not_convert": ["q_proj"]}}, "q_proj"),
        ({"quantization_config": {"quant_method": "bitnet", "group_size": 8}}, "group_size"),
        ({"quantization_config": {"quant_method": "bitnet"}}, "q_proj.weight"),
    ],
)
def test_what_whelp_would_compute_otherwise_is_refused_by_name(whelp, tmp_path, changes, cause):
    new_model("bitnet", tmp_path)
    edit(tmp_path / "config.json", **changes)
    assert cause in whelp.refusal("generate", tmp_path)


@pytest.mark.parametrize(("name", "value", "cause"), [("weight", 255, "not ternary"), ("weight_scale", 0, "scale 0")])
def test_damaged_codes_are_refused(whelp, tmp_path, name, value, cause):
    new_bitnet("bitlinear", tmp_path)
    change_weights(tmp_path, lambda weights: weights[f"model.layers.1.mlp.up_proj.{name}"].fill_(value))
    assert cause in whelp.refusal("generate", tmp_path, *F32)
