"""`whelp export --quant` gives each tensor the type that llama-quantize gives it, and loses no more of it."""

import json

import gguf
import numpy as np
import pytest
import torch
from test_gguf import llama_cpp, save_random

WIDE = {"hidden_size": 256, "intermediate_size": 256}
MODELS = {
    # Eight layers have a first and a last eighth.
    "llama": WIDE | {"num_hidden_layers": 8, "num_key_value_heads": 1, "intermediate_size": 32},
    "qwen2": WIDE,
    "gpt2-untied": {"hidden_size": 256},
    "phi4-mini": WIDE | {"partial_rotary_factor": 1.0, "rope_scaling": None},
    "gemma4_text": WIDE | {"hidden_size_per_layer_input": 64, "tie_word_embeddings": True},
    "lfm2": WIDE,
    "qwen3_moe": WIDE | {"num_experts": 8, "head_dim": 64},
    "qwen3_5_text": WIDE | {"linear_num_value_heads": 2, "linear_value_head_dim": 128, "linear_key_head_dim": 128},
}


def export(whelp, model, out, quant):
    """The report, with the notices."""
    done = whelp("export", model, "--format", "gguf", "--quant", quant, "--out", out, "--json")
    return json.loads(done.stdout) | {"notices": done.stderr}


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def types_of(tensors):
    return {name: tensor.tensor_type.name for name, tensor in tensors.items()}


def floats_of(tensor):
    return gguf.quants.dequantize(tensor.data, tensor.tensor_type)


def compare_with_llama_quantize(whelp, folder, mixes):
    """Gives the last mix's report and tensors."""
    export(whelp, folder, folder / "f16.gguf", "f16")
    exact = tensors_of(folder / "f16.gguf")
    for mix in mixes:
        paths = folder / f"{mix}.gguf", folder / f"their {mix}.gguf"
        report = export(whelp, folder, paths[0], mix)
        llama_cpp("llama-quantize", folder / "f16.gguf", paths[1], mix, 1)
        ours, theirs = map(tensors_of, paths)
        assert types_of(ours) == types_of(theirs)
        assert len({gguf.GGUFReader(path).fields["general.file_type"].contents() for path in paths}) == 1
        assert report["bytes"] <= paths[1].stat().st_size
        for name, tensor in exact.items():
            errors = [np.linalg.norm(floats_of(each[name]) - tensor.data) for each in (ours, theirs)]
            # llama-quantize starts from the very f16 that it is compared with.
            assert errors[0] <= 1.02 * errors[1], name
        llama_cpp("llama-simple", "-m", paths[0], "-n", 2, "the wolf")
    return report, ours


@pytest.mark.parametrize("kind", MODELS)
def test_each_tensor_has_the_type_that_llama_quantize_gives_it(whelp, tmp_path, kind):
    save_random(kind, tmp_path, **MODELS[kind])
    mixes = ["q4_0", "q4_k_m", "q5_k_m", "q6_k", "q8_0", "tq2_0"] if kind == "qwen2" else ["q4_k_m"]
    compare_with_llama_quantize(whelp, tmp_path, mixes)


@pytest.mark.parametrize(
    ("width", "mix", "fallback"), [(576, "q4_k_m", "Q5_0"), (896, "q4_k_m", "Q5_0"), (96, "q5_k_m", "Q5_1")]
)
def test_rows_that_256_does_not_divide_fall_back_and_the_report_has_the_true_bits(
    whelp, tmp_path, width, mix, fallback
):
    save_random("llama", tmp_path, hidden_size=width, intermediate_size=256, num_hidden_layers=1)
    report, tensors = compare_with_llama_quantize(whelp, tmp_path, [mix])
    types = types_of(tensors)
    assert [types[f"{name}.weight"] for name in ("token_embd", "blk.0.attn_q", "blk.0.ffn_down")] == [
        "Q8_0",
        fallback,
        "Q6_K",
    ]
    bits = 8 * sum(each.n_bytes for each in tensors.values()) / sum(each.n_elements for each in tensors.values())
    assert report["bits_per_weight"] == pytest.approx(bits)
    assert bits > 5.5
    assert "multiple of 256 long, which leaves 7 tensors in smaller blocks" in report["notices"]


def test_columns_that_gguf_reorders_get_blocks_that_move_whole(whelp, tmp_path):
    heads = {"linear_num_value_heads": 4, "linear_value_head_dim": 64, "linear_key_head_dim": 64}
    save_random("qwen3_5_text", tmp_path, **WIDE | heads)
    for quant in ("f16", "q4_k_m"):
        export(whelp, tmp_path, tmp_path / f"{quant}.gguf", quant)
    exact, rounded = (tensors_of(tmp_path / f"{quant}.gguf")["blk.0.ssm_out.weight"] for quant in ("f16", "q4_k_m"))
    assert rounded.tensor_type.name == "Q5_0"
    assert np.linalg.norm(floats_of(rounded) - exact.data) < 0.05 * np.linalg.norm(exact.data.astype(np.float32))


@pytest.mark.parametrize("kind", ["llama", "gpt2-untied", "qwen3_moe"])
def test_blocks_of_the_wanted_type_are_kept_and_others_are_rounded_with_a_notice(whelp, tmp_path, kind):
    save_random(kind, tmp_path, **MODELS[kind] | {"num_hidden_layers": 2})
    source, copy, finer = (tmp_path / f"{name}.gguf" for name in ("source", "copy", "finer"))
    export(whelp, tmp_path, tmp_path / "f16.gguf", "f16")
    llama_cpp("llama-quantize", tmp_path / "f16.gguf", source, "q4_k_m", 1)
    assert "second time" not in export(whelp, source, copy, "q4_k_m")["notices"]
    assert "second time" in export(whelp, source, finer, "q8_0")["notices"]
    before, kept, rounded = map(tensors_of, (source, copy, finer))
    for name, tensor in before.items():
        np.testing.assert_array_equal(kept[name].data, tensor.data, name)
        np.testing.assert_allclose(floats_of(rounded[name]), floats_of(tensor), atol=0.005, err_msg=name)
    assert "being exported" in whelp.refusal("export", source, "--format", "gguf", "--out", source, "--force")


@torch.no_grad()
def test_tq2_0_keeps_ternary_weights_and_says_what_it_loses_of_others(whelp, tmp_path):
    model = save_random("qwen2", tmp_path, **WIDE)
    assert "expect nonsense" in export(whelp, tmp_path, tmp_path / "lossy.gguf", "tq2_0")["notices"]
    for weight in model.model.layers.parameters():
        weight.copy_((weight * 8).round().clamp(-1, 1) / 8)
    model.save_pretrained(tmp_path)
    assert "nonsense" not in export(whelp, tmp_path, tmp_path / "exact.gguf", "tq2_0")["notices"]
    tensor = tensors_of(tmp_path / "exact.gguf")["blk.1.ffn_up.weight"]
    assert tensor.tensor_type.name == "TQ2_0"
    np.testing.assert_array_equal(floats_of(tensor), model.model.layers[1].mlp.up_proj.weight)
