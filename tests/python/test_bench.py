"""The shape of what `bench`, `devices` and bench/compare report. No test here asserts a speed."""

import json
import subprocess
import sys
from pathlib import Path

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
    assert "GiB" in whelp.refusal("bench", "gpt2-124m", "--device", "cpu", "--batch-size", "60000")
    assert "tpu" in whelp.refusal("bench", "gpt2-tiny", "--device", "tpu")


def test_compare_divides_the_peers_time_by_ours(whelp):
    script = Path(__file__).resolve().parents[2] / "bench" / "compare"
    options = ["--rounds", "1", "--whelp", whelp.program, "--python", sys.executable, "--json"]
    done = subprocess.run([sys.executable, script, *SMALL, *options], capture_output=True, check=True)
    (result,) = json.loads(done.stdout)["results"]
    assert result["ratio"] == pytest.approx(result["peer"]["step_ms"] / result["whelp"]["step_ms"])
