"""bench/compare and bench/chart. No test here asserts a speed: the ratios that are checked come from stubs."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

REPOSITORY = Path(__file__).resolve().parents[2]
STORED = REPOSITORY / "tests" / "stored" / "comparison-v1.json"
# Stands in for whelp and for the peer's Python. It logs its arguments, and its time depends on them alone.
STUB = """#!{python}
import json, sys
words = sys.argv[1:]
with open(sys.argv[0] + ".log", "a") as log:
    print("whelp" if words[0] == "bench" else "peer", *words[1:], file=log)
if "binary" in words:
    sys.exit("out of memory")
after = dict(zip(words, words[1:]))
figures = {{"precision": after.get("--precision", "bf16"), "peak_gib": 2, "first_step_s": 3}}
if words[0] == "bench":
    figures |= {{"hardware": "GPU <&> | 1", "batch_size": 2, "step_ms": 5 if "fp8" in words else 10}}
else:
    mode = after.get("--mode", "")
    figures |= {{"name": "Peer", "mode": mode, "step_ms": {{"default": 41, "eager": 50, "": 8}}.get(mode, 30)}}
if "finetune" in words[0] + words[1]:
    figures["tokens_per_s"] = 16384 / figures["step_ms"] * (750 if words[0] == "bench" else 1000)
print(json.dumps(figures))
"""


def script(name, *args, status=0):
    command = [sys.executable, REPOSITORY / "bench" / name, *map(str, args)]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", check=False)
    assert done.returncode == status, done.stderr
    return done


class Stubs:
    def __init__(self, folder):
        self.program, self.out = folder / "stub", folder / "results.json"
        self.program.write_text(STUB.format(python=sys.executable))
        self.program.chmod(0o755)

    def compare(self, *args, status=0):
        programs = ["--whelp", self.program, "--python", self.program]
        return script("compare", "--device", "cuda", "--rounds", 1, *programs, "--out", self.out, *args, status=status)

    def calls(self):
        return self.program.with_suffix(".log").read_text().splitlines()

    def rows(self):
        return json.loads(self.out.read_text())["rows"]


@pytest.fixture
def stubs(tmp_path):
    return Stubs(tmp_path)


@pytest.mark.parametrize("workload", ["gpt2-tiny", "llama-tiny", "bdh-tiny:eager"])
def test_compare_divides_pytorchs_time_by_ours(whelp, workload):
    options = ["--device", "cpu", "--batch-size", 1, "--rounds", 1, "--variants", "recompute", "--json"]
    done = script("compare", workload, *options, "--whelp", whelp.program, "--python", sys.executable)
    plain, recomputed = json.loads(done.stdout)["rows"]
    assert plain["peer"] == recomputed["peer"]
    assert plain["peer"]["mode"] == "eager"
    assert recomputed["whelp"]["peak_gib"] < plain["whelp"]["peak_gib"]
    for row in (plain, recomputed):
        assert row["ratio"] == pytest.approx(row["peer"]["step_ms"][0] / row["whelp"]["step_ms"][0])


@pytest.mark.parametrize("lora", [0, 4])
def test_compare_fine_tunes_beside_transformers(whelp, tmp_path, lora):
    sizes = {"vocab_size": 64, "num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 32}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "num_attention_heads": 1, **sizes}))
    options = ["--device", "cpu", "--model", tmp_path, "--lora", lora, "--rounds", 1, "--json"]
    done = script("compare", "finetune", *options, "--whelp", whelp.program, "--python", sys.executable)
    [row] = json.loads(done.stdout)["rows"]
    assert (row["options"], row["batch_size"]) == (["--lora", "4"] if lora else [], 2048)
    assert row["peer"]["name"].endswith("with peft") == bool(lora)
    assert row["ratio"] == pytest.approx(row["peer"]["step_ms"][0] / row["whelp"]["step_ms"][0])


def test_fine_tuning_counts_real_tokens_alone(stubs):
    stubs.compare("finetune", "decode")
    rows = [(row["model"], *row["options"], row["whelp"]["precision"], row["ratio"]) for row in stubs.rows()[:-1]]
    assert rows == [
        ("qwen3-0.6b", "--lora", "16", "bf16", pytest.approx(2.25)),
        ("qwen3-0.6b", "bf16", pytest.approx(2.25)),
        ("llama3.2-1b", "--lora", "16", "bf16", pytest.approx(2.25)),
        ("qwen3-4b", "--lora", "16", "bf16", pytest.approx(2.25)),
        ("qwen3-4b", "--lora", "16", "fp8", pytest.approx(4.5)),
    ]
    _, tuning, decoding = script("chart", stubs.out, "--tables").stdout.split("\n\n")
    assert "| `finetune qwen3-0.6b --lora 16`, bf16, 16,384 tokens | 1,228,800 | 546,133 |" in tuning
    assert "`decode gpt2-124m`" in decoding


def test_both_sides_read_the_same_gguf_file(stubs):
    stubs.compare("decode", "prefill", "--device", "cpu", "--model", "/models/m.gguf", "--llama-bench", "timer")
    assert [(row["workload"], row["model"]) for row in stubs.rows()] == [("decode", "m.gguf"), ("prefill", "m.gguf")]
    *_, ours, theirs = stubs.calls()
    assert ours.startswith("whelp prefill")
    assert "--model /models/m.gguf" in ours
    assert theirs.startswith("peer /models/m.gguf llama.cpp --workload prefill --threads")


def test_rows_share_the_peers_processes(stubs):
    text = stubs.compare("gpt2-124m", "--rounds", 3, "--peer-rounds", 1).stdout
    assert [call.split()[0] for call in stubs.calls()] == ["whelp"] * 2 + ["peer"] + ["whelp"] * 4
    bf16, fp8 = stubs.rows()
    assert (bf16["whelp"]["step_ms"], fp8["whelp"]["step_ms"]) == ([10] * 3, [5] * 3)
    assert (fp8["whelp"]["precision"], fp8["peer"]["precision"], fp8["peer"]["step_ms"]) == ("fp8", "bf16", [41])
    assert (bf16["ratio"], fp8["ratio"]) == pytest.approx((4, 8))
    assert text.count("divides PyTorch's time by 1.025") == 2


def test_each_workload_has_its_own_modes_and_the_fastest_counts(stubs):
    stubs.compare("gpt2-124m:default,max-autotune", "gpt2-char:eager", "--variants")
    assert [call.split()[-1] for call in stubs.calls() if "--mode" in call] == ["default", "max-autotune", "eager"]
    assert [(row["peer"]["mode"], row["peer"]["allowance"], row["ratio"]) for row in stubs.rows()] == [
        ("max-autotune", 1, 3),
        ("eager", 1, 5),
    ]


def test_a_failure_costs_only_its_own_row(stubs):
    done = stubs.compare("bdh-25m", "--rounds", 2, "--variants", "binary", "ternary+recompute", status=1)
    assert done.stderr.count("out of memory") == 1
    assert [row["options"] for row in stubs.rows()] == [[], ["--quant", "ternary", "--recompute"]]


def test_compare_refuses_before_it_measures(stubs):
    assert "reduce-overhead" in stubs.compare("gpt2-char:fast", status=2).stderr
    assert "liger" in stubs.compare("finetune:default", status=2).stderr
    assert "smollm2-135m" in stubs.compare("decode", "--model", "qwen3-4b", status=2).stderr
    assert "ternary" in stubs.compare("--variants", "fp8+tiny", status=2).stderr
    assert "--llama-bench" in stubs.compare("decode", "--device", "cpu", status=2).stderr
    stubs.out.write_text("earlier")
    assert "exists" in stubs.compare(status=2).stderr
    assert stubs.out.read_text() == "earlier"


def test_bars_start_at_one_and_text_stays_text(stubs):
    stubs.compare("gpt2-124m", "decode")
    svg = ElementTree.fromstring(script("chart", stubs.out).stdout)
    words = [element.text for element in svg.findall("{*}text")]
    assert {"CUDA on GPU <&> | 1", "4.00×", "8.00×", "0.80×", "against Peer, default, bf16, time ÷ 1.025"} <= set(words)
    ticks = {element.text: float(element.get("x")) for element in svg.findall("{*}text[@class='note tick']")}
    boxes = [(float(bar.get("x")), float(bar.get("width"))) for bar in svg.findall("{*}rect[@x]")]
    bars = [(left, left + width) for left, width in boxes]
    assert bars[0] == pytest.approx((ticks["1×"], ticks["4×"]), abs=0.2)
    assert bars[1] == pytest.approx((ticks["1×"], ticks["8×"]), abs=0.2)
    assert bars[2][0] < bars[2][1] == pytest.approx(ticks["1×"], abs=0.2)
    assert "0.80×" not in script("chart", stubs.out, "--without", "decode").stdout


def test_tables_take_a_row_from_the_last_file_that_has_it(stubs, tmp_path):
    stubs.compare("gpt2-char", "decode")
    again = stubs.rows()[0]
    again["whelp"]["step_ms"] = [16, 12, 15]
    (tmp_path / "again.json").write_text(json.dumps({"version": 1, "rows": [again]}))
    lines = script("chart", stubs.out, tmp_path / "again.json", "--tables").stdout.splitlines()
    assert lines[0] == r"### CUDA on GPU \<\&\> \| 1"
    training, decoding = (line.strip("| ").split(" | ") for line in lines if line.startswith("| `"))
    assert training[:3] == ["`gpt2-char`, bf16, batch 2", "15.00 (12.00–16.00)", "30.00"]
    assert training[3:6] == ["Peer, reduce-overhead, bf16", "**2.00×**", "3 and 1"]
    assert training[6:] == ["3.0 against 3.0", "2.00 against 2.00"]
    assert decoding[:5] == ["`decode gpt2-124m`, bf16, batch 2", "200", "250", "Peer, bf16", "**0.80×**"]


def test_chart_reads_version_1_and_refuses_other_files(tmp_path):
    stored = json.loads(STORED.read_text())
    assert f"{stored['rows'][0]['ratio']:.2f}×" in script("chart", STORED).stdout
    path = tmp_path / "other.json"
    for document, cause in ((stored | {"version": 2}, "version 2"), ({"version": 1}, "rows"), ([], "list")):
        path.write_text(json.dumps(document))
        message = script("chart", path, status=2).stderr
        assert str(path) in message
        assert cause in message
