"""`whelp bench finetune` and `whelp.bench`. No test here asserts a speed."""

import dataclasses
import json
import runpy
from pathlib import Path

import pytest
import whelp as api

VOCABULARY, LAYERS, WIDTH, HIDDEN, HEADS, KV_HEADS, HEAD_SIZE = 256, 3, 32, 64, 4, 2, 16
CONFIG = {
    "model_type": "qwen3",
    "vocab_size": VOCABULARY,
    "num_hidden_layers": LAYERS,
    "hidden_size": WIDTH,
    "intermediate_size": HIDDEN,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_SIZE,
    "max_position_embeddings": 4096,
}
CPU = ("--device", "cpu", "--precision", "f32")


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(CONFIG))
    return path


@pytest.fixture
def finetune(whelp, config):
    return lambda *flags: whelp.json("bench", "finetune", "--model", config, *CPU, *flags)


def calls(figures, name):
    return sum(row["calls"] for row in figures["profile"] if row["operation"].split()[0] == name)


@pytest.mark.parametrize("rank", [0, 4])
def test_padding_counts_for_neither_tokens_nor_flops(finetune, rank):
    figures = finetune("--lora", rank, "--context", 64, "--batch-size", 2, "--row-length", 20)
    rows = 2 * 3
    assert figures["padding"] == pytest.approx(4 / 64, abs=0.01)
    assert figures["tokens_per_s"] * figures["step_ms"] / 1e3 == pytest.approx(rows * 20, rel=0.01)

    queries, keys = HEADS * HEAD_SIZE, KV_HEADS * HEAD_SIZE
    matrices = [(WIDTH, size) for size in (queries, keys, keys, queries, HIDDEN, HIDDEN, HIDDEN)]
    per_weight = 4 if rank else 6
    block = 20 * sum(per_weight * m * n + 6 * rank * (m + n) for m, n in matrices) + 12 * queries * sum(range(21))
    flops = rows * (LAYERS * block + 14 * per_weight * VOCABULARY * WIDTH)
    assert figures["model_tflops_per_s"] * figures["step_ms"] * 1e9 == pytest.approx(flops, rel=0.01)


def test_uneven_rows_are_packed_tightly(finetune):
    figures = finetune("--lora", 4, "--batch-size", 1)
    assert figures["context"] == 2048
    assert 0 < figures["padding"] < 0.05


def test_the_profile_counts_each_micro_batch_and_what_is_recomputed(finetune):
    flags = ("--lora", 4, "--context", 256, "--batch-size", 4, "--profile")
    free = finetune(*flags)
    assert (free["batch_size"], free["grad_accum"], free["recomputed_blocks"]) == (4, 1, 0)
    assert calls(free, "attention") == calls(free, "attention_grad") == LAYERS

    fitted = finetune(*flags, "--max-memory", 0.6 * free["peak_gib"])
    assert fitted["peak_gib"] <= 0.6 * free["peak_gib"]
    assert fitted["batch_size"] * fitted["grad_accum"] == 4
    assert calls(fitted, "attention_grad") == fitted["grad_accum"] * LAYERS
    assert calls(fitted, "adamw") == 1

    recomputed = finetune(*flags, "--recompute")
    assert recomputed["recomputed_blocks"] == LAYERS
    assert calls(recomputed, "attention") > LAYERS


def test_the_profile_has_the_output_head_of_the_labelled_tokens(finetune):
    figures = finetune("--lora", 4, "--context", 320, "--batch-size", 1, "--row-length", 320, "--profile")
    losses = [row for row in figures["profile"] if row["operation"].startswith("cross_entropy")]
    chunks = {int(row["operation"].partition("[")[2].partition(",")[0]): row["calls"] for row in losses}
    assert chunks == {128: 1, 64: 1, 32: 1}


def test_qlora_reads_blocks(finetune):
    flags = ("--lora", 4, "--context", 64, "--batch-size", 2, "--profile")
    floats, blocks = finetune(*flags), finetune(*flags, "--quant", "q4_k_m")
    assert calls(floats, "dequantize_blocks") == 0 < calls(blocks, "dequantize_blocks")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--model", "qwen9"), "qwen3-0.6b"),
        (("--context", 8192), "4096"),
        (("--context", -1), "context"),
        (("--context", 64, "--row-length", 65), "--row-length"),
        (("--lora", -1), "lora"),
        (("--quant", "int8"), "--precision fp8"),
        (("--quant", "q4_k_m"), "--lora"),
        (("--max-memory", 1e-5), "--max-memory"),
    ],
)
def test_refusals_name_their_cause(whelp, config, flags, message):
    model = () if "--model" in flags else ("--model", config.parent)
    assert message in whelp.refusal("bench", "finetune", *model, *CPU, *flags)


def test_other_workloads_and_unknown_families_are_refused(whelp, config):
    assert "finetune" in whelp.refusal("bench", "gpt2-tiny", "--lora", 4)
    config.write_text(json.dumps({"model_type": "wolf"}))
    assert "wolf" in whelp.refusal("bench", "finetune", "--model", config)


def test_the_peer_has_the_same_shapes(whelp, config):
    """A refusal for lack of memory gives the size of all that a step needs."""
    peer = runpy.run_path(Path(__file__).resolve().parents[2] / "bench" / "finetune_peer.py")
    flags = (*CPU, "--context", 16, "--batch-size", 1, "--max-memory", 1e-5)
    for shape in peer["SHAPES"]:
        config.write_text(json.dumps(peer["config_of"](shape)))
        ours, theirs = (whelp.refusal("bench", "finetune", "--model", model, *flags) for model in (shape, config))
        assert "weights" in ours
        assert ours == theirs


def test_python_gives_the_commands_figures(finetune, config):
    result = api.bench(
        "finetune", model=config, lora=4, context=64, batch_size=2, device="cpu", precision="f32", profile=True
    )
    figures = finetune("--lora", 4, "--context", 64, "--batch-size", 2, "--profile")
    fields = dataclasses.asdict(result)
    assert fields.keys() == figures.keys()
    for key in ("peak_gib", "batch_size", "context", "grad_accum", "loss_chunk"):
        assert fields[key] == figures[key]
    assert calls(fields, "attention") == LAYERS
    assert api.bench("gpt2-tiny", device="cpu", batch_size=1).padding is None
    with pytest.raises(api.InputError, match="`row_length`"):
        api.bench("finetune", model=config, context=64, row_length=65)
