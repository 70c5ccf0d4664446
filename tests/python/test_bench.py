"""The shape of what `bench` and `devices` report. No test here asserts a speed."""

import pytest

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
    for precision in ("f32", "bf16"):
        huge = ("gpt2-124m", "--device", "cpu", "--batch-size", "60000", "--precision", precision)
        assert "GiB" in whelp.refusal("bench", *huge)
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


def test_bench_prefill_holds_the_blocks_that_it_is_asked_for(whelp):
    four, eight = (
        whelp.json("bench", "prefill", "--model", "llama-tiny", "--quant", quant, "--device", "cpu", "--threads", 1)
        for quant in ("q4_0", "q8_0")
    )
    assert four["tokens_per_s"] == pytest.approx(1e3 / four["step_ms"])
    assert four["peak_gib"] < eight["peak_gib"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("decode", "--model", "gpt3"), "gpt2-char"),
        (("decode", "--model", "gpt2-tiny", "--batch-size", 65), "64"),
        (("decode", "--model", "gpt2-tiny", "--quant", "ternary"), "ternary"),
        (("decode", "--recompute"), "--recompute"),
        (("decode", "--model", "absent.gguf"), "absent.gguf"),
        (("prefill", "--profile"), "--profile"),
        (("gpt2-tiny", "--model", "gpt2-char"), "--model"),
    ],
)
def test_bench_decode_refuses_by_name(whelp, args, message):
    assert message in whelp.refusal("bench", *args, "--device", "cpu")


def test_bench_optimizer_updates_all_of_gpt2_124m(whelp):
    figures = whelp.json("bench", "optimizer", "--device", "cpu", "--precision", "f32", "--profile")
    assert list(figures) == ["device", "hardware", "precision", "step_ms", "peak_gib", "first_step_s", "profile"]
    assert figures["peak_gib"] * 2**30 == pytest.approx(16 * 124.4e6, rel=0.002)
    calls = {row["operation"]: row["calls"] for row in figures["profile"]}
    assert calls == {"gradient_clip": 1, "adamw": 1, "update_loss_scale": 1}
