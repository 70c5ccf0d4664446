"""What Gemma 4 needs beyond the tests that every family gets. Nothing is downloaded."""

import json
import shutil

import peft
import pytest
import torch
import transformers
import tuning
from conftest import Run
from families import (
    DEVICES,
    FAMILIES,
    GEMMA4_ROPES,
    PROPORTIONAL,
    assert_close,
    assert_same_logits,
    edit,
    generate,
    greedy,
    load,
    new_model,
    probe,
    randomized,
    save_tokenizer,
    some_ids,
    with_gradients,
)
from safetensors.torch import load_file, save_file

KIND = "gemma4_text"
TABLE = "model.embed_tokens_per_layer.weight"
FULL_HEADS = {"1": {"head_dim": 16}, "3": {"head_dim": 16}}


def new_run(tmp_path, name="run", **settings):
    chats = tuning.write_chats(tmp_path / "chats.jsonl")
    usual = {"model": tmp_path / "base", "steps": 3, "lr": 0.02, "warmup": 0, "precision": "f32"}
    return Run(chats, tmp_path / name, tuning.UNSET | usual | settings)


@pytest.mark.parametrize("lora", [None, 4], ids=["full", "lora"])
def test_shared_keys_and_values_get_their_gradients_under_gradient_checkpointing(whelp, tmp_path, lora):
    """From the second step on, LoRA's B is not zero."""
    new_model(KIND, tmp_path / "base")
    kept, recomputed = (new_run(tmp_path, name, lora=lora) for name in ("kept", "recomputed"))
    whelp(*kept.args())
    whelp(*recomputed.args(recompute=True))
    assert tuning.figures(kept, "grad_norm") == tuning.figures(recomputed, "grad_norm")
    weights = (load_file(next(run.out.glob("*model.safetensors"))) for run in (kept, recomputed))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_heads_of_the_published_sizes_with_biases(whelp, tmp_path):
    torch.manual_seed(0)
    sizes = {"head_dim": 256, "global_head_dim": 512, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = FAMILIES[KIND].config(**sizes, attention_bias=True)
    model = randomized(transformers.Gemma4ForCausalLM(config))
    for layer in model.model.layers:
        layer.self_attn.q_norm.weight.data *= 0.1  # the scores are not scaled
    model.save_pretrained(tmp_path)
    ids = save_tokenizer(tmp_path).encode("Once upon a time").ids
    assert_close(probe(whelp, tmp_path, some_ids()), with_gradients(model, some_ids()))
    assert generate(whelp, tmp_path, "Once upon a time")["ids"] == greedy(model, ids).tolist()


@pytest.mark.parametrize(
    ("kind", "listed"),
    [(KIND, FULL_HEADS), (f"{KIND}-large", {"00": {"head_dim": 8}, "01": {"head_dim": 16, "num_key_value_heads": 1}})],
)
def test_heads_that_are_listed_by_layer_are_read_and_saved_as_every_version_reads_them(whelp, tmp_path, kind, listed):
    base, copy = tmp_path / "base", tmp_path / "copy"
    model = new_model(kind, base)
    edit(base / "config.json", global_head_dim=..., num_global_key_value_heads=..., per_layer_config=listed)
    assert_same_logits(whelp, base, model)
    whelp("export", base, "--format", "hf", "--out", copy)
    assert "per_layer_config" not in json.loads((copy / "config.json").read_text())
    assert_same_logits(whelp, base, load(copy))


@pytest.mark.parametrize("device", DEVICES)
def test_per_layer_embeddings_that_stay_in_bf16_change_nothing(whelp, tmp_path, device):
    base = new_model(KIND, tmp_path / "base", torch.bfloat16)
    model = randomized(peft.get_peft_model(base, peft.LoraConfig(r=3, target_modules="all-linear")))
    model.save_pretrained(tmp_path / "adapter")
    assert_close(probe(whelp, tmp_path / "adapter", some_ids(), device), with_gradients(model, some_ids()))
    assert generate(whelp, tmp_path / "adapter", "")["ids"] == greedy(model, [model.config.bos_token_id]).tolist()


def test_per_layer_embeddings_in_bf16_take_half_the_memory_under_lora(whelp, tmp_path):
    def weight_bytes(dtype):
        weights = load_file(tmp_path / "base" / "model.safetensors")
        save_file(weights | {TABLE: weights[TABLE].to(dtype)}, tmp_path / "base" / "model.safetensors")
        return whelp.json(*new_run(tmp_path, lora=4).args(), "--dry-run")["memory_bytes"]["weights"]

    table = new_model(KIND, tmp_path / "base").state_dict()[TABLE]
    assert weight_bytes(torch.float32) - weight_bytes(torch.bfloat16) == pytest.approx(2 * table.numel(), abs=512)


def test_layer_scalars_and_spare_tensors_outlast_a_resume_without_the_base(whelp, tmp_path):
    base = tmp_path / "base"
    new_model(KIND, base, torch.bfloat16)
    weights = {name: w.clone() for name, w in load_file(base / "model.safetensors").items()}
    own = {name: w for name, w in weights.items() if name.startswith("model.layers.0.self_attn.") and "o_" not in name}
    spare = {name.replace(".0.", ".2."): w.clone() for name, w in own.items() if ".q_" not in name}
    assert len(spare) == 3
    save_file(weights | spare, base / "model.safetensors")
    settings = {"schedule": "constant", "keep": "last", "weight_decay": 0.1}
    whole, parts = (new_run(tmp_path, name, **settings) for name in ("whole", "parts"))
    whelp(*whole.args())
    whelp(*parts.args(steps=1))
    shutil.rmtree(base)
    whelp("train", "--out", parts.out, "--resume", "--steps", 3)

    saved = load_file(parts.out / "model.safetensors")
    torch.testing.assert_close(saved, load_file(whole.out / "model.safetensors"))
    constant = spare | {name: w.float() for name, w in weights.items() if name.endswith("layer_scalar")}
    torch.testing.assert_close({name: saved[name] for name in constant}, constant, rtol=0, atol=0)
    assert not torch.equal(saved[TABLE], weights[TABLE].float())
    load(parts.out)


def test_what_would_be_computed_otherwise_is_refused_by_name(whelp, tmp_path):
    new_model(KIND, tmp_path)
    assert "Gemma 4 overflow in f16" in whelp.refusal(
        "generate", tmp_path, "--device", "reference", "--precision", "f16"
    )
    config = json.loads((tmp_path / "config.json").read_text())
    cases = [
        ("enable_moe_block", True),
        ("use_bidirectional_attention", "all"),
        ("global_head_dim", 15),
        ("global_head_dim", 1024),
        ("num_global_key_value_heads", 3),
        ("num_kv_shared_layers", 3),
        ("num_kv_shared_layers", 9),
        ("hidden_size_per_layer_input", 1 << 20),
        ("vocab_size_per_layer_input", 100),
        ("per_layer_config", {"1": {"head_dim": 16}}),
        ("per_layer_config", FULL_HEADS | {"0": {"head_dim": 16}}),
        ("per_layer_config", FULL_HEADS | {"0": {"sliding_window": 3}}),
        ("per_layer_config", FULL_HEADS | {"4": {}}),
        ("per_layer_config", FULL_HEADS | {"last": {}}),
        ("per_layer_config", FULL_HEADS | {"0": 1}),
        ("rope_scaling", {"rope_type": "linear", "factor": 2.0}),
        ("rope_parameters", GEMMA4_ROPES | {"sliding_attention": PROPORTIONAL}),
        ("rope_parameters", GEMMA4_ROPES | {"full_attention": PROPORTIONAL | {"rope_type": "yarn"}}),
    ]
    for key, value in cases:
        (tmp_path / "config.json").write_text(json.dumps(config | {"attention_k_eq_v": True, key: value}))
        assert key in whelp.refusal("generate", tmp_path)


def test_gguf_refuses_an_order_of_layers_in_which_llama_cpp_would_share_others(whelp, tmp_path):
    types = ["full_attention", "sliding_attention", "sliding_attention", "full_attention"]
    new_model(KIND, tmp_path)
    transformers.Gemma4ForCausalLM(FAMILIES[KIND].config(layer_types=types)).save_pretrained(tmp_path)
    assert "layer_types" in whelp.refusal("export", tmp_path, "--format", "gguf", "--out", tmp_path / "a.gguf")
