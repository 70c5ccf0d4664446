"""The shape of what `bench`, `devices` and bench/compare report. No test here asserts a speed."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

COMPARE = Path(__file__).resolve().parents[2] / "bench" / "compare"
SMALL = ("gpt2-tiny", "--device", "cpu", "--batch-size", "1")


def test_devices_lists_the_cpu_and_explains_the_rest(whelp):
    found = whelp.json("devices")
    backends = {device["id"].partition(":")[0] for device in found["devices"]}
    assert {"cpu", "reference", "webgpu"} <= backends
    assert ("cuda" in backends) != bool(found["unavailable"].get("cuda"))
    assert found["devices"][0]["id"] != "reference"
    assert "software" not in found["devices"][0]["features"]
    assert whelp("devices").stdout.startswith(found["devices"][0]["id"])


def test_bench_figures_agree_and_the_profile_covers_the_step(whelp):
    figures = whelp.json("bench", *SMALL, "--profile")
    assert figures["tokens_per_s"] == pytest.approx(64 / figures["step_ms"] * 1e3)
    assert figures["peak_gib"] * 2**30 > 16 * 800_000
    calls = {row["operation"].split()[0]: row["calls"] for row in figures["profile"]}
    assert (calls["attention"], calls["attention_grad"], calls["adamw"]) == (4, 4, 1)
    assert all(row["floor_ms"] > 0 for row in figures["profile"])


def test_bench_refuses_by_name(whelp):
    assert "gpt2-char" in whelp.refusal("bench", "gpt3")
    assert "GiB" in whelp.refusal("bench", "gpt2-124m", "--device", "cpu", "--batch-size", "60000")
    assert "tpu" in whelp.refusal("bench", "gpt2-tiny", "--device", "tpu")
    assert "--batch-size" in whelp.refusal("bench", "optimizer", "--batch-size", "2")
    assert "lamb" in whelp.refusal("bench", *SMALL, "--optimizer", "lion")


def test_bench_takes_another_optimizer(whelp):
    operations = {
        row["operation"] for row in whelp.json("bench", *SMALL, "--optimizer", "lamb", "--profile")["profile"]
    }
    assert {"lamb", "adamw"} & operations == {"lamb"}


def test_bench_times_bdh_in_floats_and_low_bits(whelp):
    def calls(*flags):
        profile = whelp.json("bench", "bdh-tiny", *SMALL[1:], "--profile", *flags)["profile"]
        return sum(row["calls"] for row in profile if "integer" in row["operation"])

    assert (calls(), calls("--quant", "ternary")) == (0, 3 * 4)
    assert "for BDH" in whelp.refusal("bench", *SMALL, "--quant", "ternary")
    assert "fp8" in whelp.refusal("bench", "bdh-tiny", "--quant", "ternary", "--precision", "fp8")


@pytest.mark.parametrize("model", ["gpt2-tiny", "bdh-tiny"])
def test_bench_decode_counts_every_sequence_and_profiles_a_step(whelp, model):
    one, three = (
        whelp.json("bench", "decode", "--model", model, "--device", "cpu", "--profile", *flags)
        for flags in ((), ("--batch-size", 3, "--quant", "int8"))
    )
    for figures, sequences in ((one, 1), (three, 3)):
        assert figures["batch_size"] == sequences
        assert figures["tokens_per_s"] == pytest.approx(sequences / figures["step_ms"] * 1e3)
        assert figures["peak_gib"] > 0
        assert any(row["operation"].startswith("sample") for row in figures["profile"])
        assert all(row["floor_ms"] > 0 for row in figures["profile"])


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("decode", "--model", "gpt3"), "gpt2-char"),
        (("decode", "--model", "gpt2-tiny", "--batch-size", 65), "64"),
        (("decode", "--model", "gpt2-tiny", "--quant", "ternary"), "ternary"),
        (("decode", "--recompute"), "--recompute"),
        (("gpt2-tiny", "--model", "gpt2-char"), "--model"),
    ],
)
def test_bench_decode_refuses_by_name(whelp, args, message):
    assert message in whelp.refusal("bench", *args, "--device", "cpu")


def test_compare_reports_decoding_in_tokens_a_second():
    ours = {"step_ms": 2, "step_ms_range": [1, 4], "batch_size": 2, "precision": "bf16", "quant": "int8"}
    peer = {"step_ms": 5, "step_ms_range": [5, 5], "name": "llama.cpp 1", "precision": "q8_0"}
    result = {"workload": "decode", "model": "m", "ratio": 2.5, "whelp": ours | {"hardware": "CPU"}, "peer": peer}
    assert [" ".join(line.split()) for line in runpy.run_path(str(COMPARE))["report"](result).splitlines()] == [
        "decode m (batch 2, CPU): 2.50x",
        "whelp, int8 1000.0 tokens/s (500.0 to 2000.0)",
        "llama.cpp 1, q8_0 400.0 tokens/s (400.0 to 400.0)",
    ]


def test_compare_plays_each_variant_against_one_measurement_of_the_peer(whelp):
    options = ["--rounds", "1", "--whelp", whelp.program, "--python", sys.executable, "--json", "--modes", "eager"]
    command = [sys.executable, COMPARE, "bdh-tiny", *SMALL[1:], *options, "--variants", "ternary", "recompute"]
    (result,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["results"]
    assert list(result["variants"]) == ["ternary", "recompute"]
    for variant in result["variants"].values():
        assert variant["ratio"] == pytest.approx(result["peer"]["step_ms"] / variant["whelp"]["step_ms"])
    assert result["variants"]["recompute"]["whelp"]["peak_gib"] < result["whelp"]["peak_gib"]
    assert "whelp --quant ternary: " in runpy.run_path(str(COMPARE))["report"](result)


def test_compare_divides_the_peers_time_by_ours(whelp):
    options = ["--rounds", "1", "--whelp", whelp.program, "--python", sys.executable, "--json"]
    done = subprocess.run([sys.executable, COMPARE, *SMALL, *options], capture_output=True, check=True)
    (result,) = json.loads(done.stdout)["results"]
    assert result["ratio"] == pytest.approx(result["peer"]["step_ms"] / result["whelp"]["step_ms"])


def test_compare_plays_a_llama_against_transformers(whelp):
    options = ["--rounds", "1", "--whelp", whelp.program, "--python", sys.executable, "--json"]
    done = subprocess.run(
        [sys.executable, COMPARE, "llama-tiny", *SMALL[1:], *options], capture_output=True, check=True
    )
    (result,) = json.loads(done.stdout)["results"]
    assert result["peer"]["mode"] == "eager"
    assert result["whelp"]["peak_gib"] * 2**30 > 16 * 860_000


def test_bench_optimizer_updates_all_of_gpt2_124m(whelp):
    figures = whelp.json("bench", "optimizer", "--device", "cpu", "--precision", "f32", "--profile")
    assert list(figures) == ["device", "hardware", "precision", "step_ms", "peak_gib", "first_step_s", "profile"]
    assert figures["peak_gib"] * 2**30 == pytest.approx(16 * 124.4e6, rel=0.002)
    calls = {row["operation"]: row["calls"] for row in figures["profile"]}
    assert calls == {"gradient_clip": 1, "adamw": 1, "update_loss_scale": 1}


def test_compare_says_when_the_precisions_differ():
    report = runpy.run_path(str(COMPARE))["report"]
    side = {"step_ms": 1, "step_ms_range": [1, 1], "peak_gib": 1, "first_step_s": 1}
    peer = side | {"version": "2", "mode": "eager", "credit": 1, "precision": "bf16"}

    def text(workload, precision):
        ours = side | {"hardware": "GPU", "precision": precision}
        return report({"workload": workload, "ratio": 1, "whelp": ours, "peer": peer})

    assert "whelp runs in fp8, and PyTorch in bf16" in text("gpt2-char", "fp8")
    assert "PyTorch in" not in text("gpt2-char", "bf16")
    assert "16-bit copy" in text("optimizer", "bf16")
