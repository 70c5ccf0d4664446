"""generate, eval and export with BDH, from the command line."""

import json
import os
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

STORED = Path(__file__).parents[1] / "stored"
FOLDER, PACKED, GPT2 = STORED / "bdh-v1", STORED / "packed-v1.safetensors", STORED / "model-v1"
DEVICE = ("--device", os.environ.get("WHELP_TEST_DEVICE", "cpu"), "--precision", "f32")
TEXT = "the cat sat on é\n" * 9


def score(whelp, model, *args):
    return whelp.json("eval", model, "-", *DEVICE, *args, input=TEXT)


def continuation(whelp, model, *args):
    return whelp("generate", model, "--prompt", "the c", "--temperature", 0, *DEVICE, *args)


def pack(model, out, *args):
    return ("export", model, "--format", "packed", "--out", out, *args)


def copy_with(folder, **settings):
    shutil.copytree(FOLDER, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, **settings}))
    return folder


@pytest.fixture
def floats(tmp_path):
    return copy_with(tmp_path / "floats", quantization=None)


def test_a_trained_model_packs_into_one_file_that_runs_alike(whelp, new_run, verse, tmp_path):
    run = new_run(architecture="bdh", neurons=64, quant="ternary", precision="f32")
    trained = whelp.json(*run.args())
    out = tmp_path / "new folder é" / "small.safetensors"
    assert whelp.json(*pack(run.out, out)) == {"path": str(out), "bytes": out.stat().st_size}
    assert list(out.parent.iterdir()) == [out]

    loss, text = whelp.json("eval", run.out, verse, *DEVICE), continuation(whelp, run.out).stdout
    assert loss["loss"] == pytest.approx(trained["best_val_loss"], abs=0.1)
    shutil.rmtree(run.out)
    assert whelp.json("eval", out, verse, *DEVICE)["loss"] == pytest.approx(loss["loss"], abs=1e-6)
    assert continuation(whelp, out).stdout == text


def test_the_packed_layout_is_as_documented():
    weights, tensors = load_file(FOLDER / "model.safetensors"), load_file(PACKED)
    for name, bits in [("encoder", 2), ("encoder_v", 8), ("decoder", 1)]:
        rows = weights[name] if name == "decoder" else weights[name].transpose(0, 2, 1)
        scale = (abs(rows).max((-2, -1)) / 127 if bits == 8 else abs(rows).mean((-2, -1)))[..., None, None]
        np.testing.assert_allclose(tensors[f"{name}.scales"], scale.ravel(), rtol=1e-6)
        stream = np.unpackbits(tensors[f"{name}.codes"].view(np.uint8), axis=-1, bitorder="little")
        fields = (stream.reshape(*rows.shape[:-1], -1, bits) @ (1 << np.arange(bits)))[..., : rows.shape[-1]]
        steps = np.round(rows / scale)
        np.testing.assert_array_equal(fields, {8: steps % 256, 2: steps.clip(-1, 1) + 1, 1: rows >= 0}[bits])
    for name in ("embed.weight", "lm_head"):
        np.testing.assert_array_equal(tensors[name], weights[name])

    with safe_open(PACKED, "np") as file:
        metadata = file.metadata()
    assert (metadata["format"], metadata["version"]) == ("whelp-packed", "1")
    assert json.loads(metadata["config"]) == json.loads((FOLDER / "config.json").read_text())
    summed = (metadata["config"] + metadata["tokenizer"]).encode()
    summed += b"".join(tensors[name].tobytes() for name in sorted(tensors))
    assert metadata["crc32"] == f"{zlib.crc32(summed):08x}"

    with safe_open(STORED / "packed-v2.safetensors", "numpy") as file:
        metadata = file.metadata()
    summed = (metadata["config"] + metadata["tokenizer"] + metadata["tokenizer_info"]).encode()
    summed += b"".join(tensors[name].tobytes() for name in sorted(tensors))
    assert (metadata["version"], metadata["crc32"]) == ("2", f"{zlib.crc32(summed):08x}")


def test_export_replaces_nothing_unasked(whelp, tmp_path):
    out = tmp_path / "taken"
    out.write_text("precious")
    assert "--force" in whelp.refusal(*pack(FOLDER, out))
    assert out.read_text() == "precious"
    size = whelp.json(*pack(FOLDER, fresh := tmp_path / "fresh"))["bytes"]
    assert f"{size:,}" in whelp(*pack(FOLDER, out, "--force")).stdout
    assert out.read_bytes() == fresh.read_bytes()

    folder = copy_with(tmp_path / "model")
    assert "part of the model" in whelp.refusal(*pack(folder, folder / "model.safetensors", "--force"))
    assert "is a folder" in whelp.refusal(*pack(FOLDER, folder, "--force"))
    assert (folder / "model.safetensors").read_bytes() == (FOLDER / "model.safetensors").read_bytes()


def test_a_float_model_is_rounded_only_when_asked(whelp, floats, tmp_path):
    out = tmp_path / "rounded"
    assert "--quant" in whelp.refusal(*pack(floats, out))
    assert not out.exists()
    assert "after training" in whelp(*pack(floats, out, "--quant", "int8")).stderr
    original, rounded = (whelp.json("eval", model, "-", *DEVICE, input=TEXT[:17])["loss"] for model in (floats, out))
    assert 0 < abs(rounded - original) < 0.01


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("export", FOLDER, "--out", "x"), "--format packed"),
        (("export", FOLDER, "--format", "packed"), "--out"),
        (("export", FOLDER, "--format", "gguf", "--out", "x"), "BDH"),
        (("export", FOLDER, "--format", "onnx", "--out", "x"), "'onnx'"),
        (pack(FOLDER, "--force"), "looks like a flag"),
        (pack(FOLDER, "x", "--quant", "int4"), "'int4'"),
        (pack(PACKED, "x"), "packed already"),
        (pack(GPT2, "x"), "has no such form"),
        (("generate", FOLDER / "model.safetensors"), "not a packed model"),
        (("generate", GPT2, "--state", "int8"), "--state is for a recurrent model"),
        (("generate", GPT2, "--dense"), "--dense is for a recurrent model"),
        (("generate", GPT2, "--no-restart"), "--no-restart is for a recurrent model"),
        (("eval", GPT2, "-", "--state", "f32"), "--state is for a recurrent model"),
        (("eval", GPT2, "-", "--chunk", 4), "--chunk is for a recurrent model"),
        (("eval", PACKED, "-", "--state", "f16"), "'f16'"),
        (("eval", PACKED, "-", "--chunk", 4), "--chunk needs --state"),
        (("eval", PACKED, "-", "--state", "f32", "--chunk", 17), "context of 16"),
        (("eval", PACKED, "-", "--context", 17), "with --state f32"),
        (("eval", PACKED, "-", "--state", "f32", "--context", 2**40), "--context"),
    ],
)
def test_refusals(whelp, tmp_path, args, message):
    folder = tmp_path / "empty"
    folder.mkdir()
    assert message in whelp.refusal(*args, cwd=folder, input=TEXT)
    assert list(folder.iterdir()) == []


def test_eval_carries_a_state_and_reports_its_size(whelp, floats, tmp_path):
    parallel = score(whelp, floats)
    exact, packed = (score(whelp, floats, "--state", state, "--chunk", 5) for state in ("f32", "int8"))
    assert "state_bytes" not in parallel
    assert exact["loss"] == pytest.approx(parallel["loss"], rel=1e-4)
    assert 0 < abs(packed["loss"] - exact["loss"]) < 0.01 * exact["loss"]
    # Each of 2 layers has 2 heads of 10 neurons, 6 wide: 120 values in 4 blocks.
    assert (exact["state_bytes"], packed["state_bytes"]) == (2 * 120 * 4, 2 * (120 + 4 * 4))
    assert "state bytes    960" in whelp("eval", floats, "-", "--state", "f32", *DEVICE, input=TEXT).stdout

    longer = score(whelp, copy_with(tmp_path / "longer", quantization=None, n_positions=70))
    assert score(whelp, floats, "--state", "f32", "--context", 70)["loss"] == pytest.approx(longer["loss"], rel=1e-4)


def test_every_form_of_decoding_gives_the_same_text(whelp):
    done = continuation(whelp, PACKED, "--max-tokens", 10)
    assert done.stdout.startswith("the cat ")
    assert "restart" not in done.stderr
    for args in [("--dense",), ("--state", "int8"), ("--no-restart",)]:
        assert continuation(whelp, PACKED, "--max-tokens", 10, *args).stdout == done.stdout


def test_the_state_restarts_unless_told_not_to(whelp, tmp_path):
    restarted = continuation(whelp, PACKED, "--max-tokens", 100)
    kept = continuation(whelp, PACKED, "--max-tokens", 100, "--no-restart")
    assert restarted.stderr.count("the state restarts from the latest 4 tokens") == 1
    assert "restart" not in kept.stderr
    assert kept.stdout != restarted.stdout
    assert kept.stdout == continuation(whelp, copy_with(tmp_path / "long", n_positions=200), "--max-tokens", 100).stdout


def test_a_model_with_a_learned_vocabulary_loads_and_packs(whelp, verse, tmp_path):
    run, packed = tmp_path / "run", tmp_path / "packed.safetensors"
    sizes = ("--model", "bdh-tiny", "--neurons", 16, "--context", 16, "--quant", "ternary", "--steps", 2)
    whelp("train", verse, *sizes, "--tokenizer", "bpe:270", "--device", "cpu", "--out", run)
    whelp("export", run, "--format", "packed", "--out", packed)
    of_folder, of_file = (whelp.json("eval", model, verse, "--device", "cpu") for model in (run, packed))
    assert of_file == of_folder
    assert of_file["tokens"] < len(verse.read_bytes()) - 1
