"""Every command works through WebGPU, and gives what the CPU gives. Without a GPU, lavapipe stands in."""

import itertools
import json
import os
import shutil

import pytest

# The preset's sizes, on a batch that a GPU in software finishes in seconds.
GPT2_TINY = {"model": "gpt2-tiny", "dropout": 0.2, "steps": 20, "precision": "f32", "eval_tokens": 128}
GPT2_TINY |= {"layers": None, "heads": None, "width": None, "context": None, "lr": None, "batch_size": 1}
SMALL = {"precision": "f32", "dropout": 0.1, "steps": 6, "save_every": 3, "eval_tokens": 200}


def losses(run):
    return [record["loss"] for record in run.metrics("loss")]


def test_twenty_steps_with_dropout_follow_the_cpu_and_repeat_exactly(whelp, new_run):
    cpu = new_run("cpu", **GPT2_TINY, device="cpu")
    first, second = (new_run(name, **GPT2_TINY, device="webgpu", deterministic=True) for name in ("first", "second"))
    for run in (cpu, first, second):
        whelp(*run.args())
    assert len(losses(first)) == 20
    assert losses(first) == pytest.approx(losses(cpu), abs=1e-3)
    assert first.outcome() == second.outcome()


def test_f16_trains_like_f32_where_the_adapter_has_it(whelp, new_run):
    adapter = next(device for device in whelp.json("devices")["devices"] if device["id"] == "webgpu:0")
    if "f16" not in adapter["precisions"]:
        pytest.skip("this adapter has no f16")
    full, half = (new_run(name, **SMALL | {"precision": name}, device="webgpu") for name in ("f32", "f16"))
    for run in (full, half):
        whelp(*run.args())
    assert losses(half) == pytest.approx(losses(full), rel=1e-3)
    assert losses(half) != losses(full)


def test_a_checkpoint_of_any_back_end_resumes_on_any_other(whelp, new_run):
    devices = sorted({device["id"].partition(":")[0] for device in whelp.json("devices")["devices"]})
    runs = {device: new_run(device, **SMALL, device=device, deterministic=True) for device in devices}
    for run in runs.values():
        whelp(*run.args())
    for source, target in itertools.permutations(devices, 2):
        moved = new_run(f"{source}-{target}")
        shutil.copytree(runs[source].out, moved.out)
        moved.checkpoints()[-1].unlink()
        assert "resuming after step 3" in whelp("train", "--out", moved.out, "--resume", "--device", target).stderr
        assert losses(moved) == pytest.approx(losses(runs[source]), abs=1e-4), (source, target)


@pytest.mark.parametrize("limits", [[], ["--portable"]])
def test_generate_and_eval_match_the_cpu(whelp, new_run, verse, limits):
    run = new_run(device="cpu", precision="f32", steps=200)
    whelp(*run.args())
    cpu, gpu = ["--device", "cpu", "--precision", "f32"], ["--device", "webgpu", *limits]
    greedy = ["generate", run.out, "--prompt", "the wolf ", "--temperature", "0", "--max-tokens", "30"]
    assert whelp.json(*greedy, *gpu)["ids"] == whelp.json(*greedy, *cpu)["ids"]
    text = verse.read_text(encoding="utf-8")[:500]
    on_gpu, on_cpu = (whelp.json("eval", run.out, "-", *device, input=text)["loss"] for device in (gpu, cpu))
    assert on_gpu == pytest.approx(on_cpu, rel=1e-5)


@pytest.mark.parametrize("quant", [None, "ternary"])
def test_bdh_trains_evaluates_and_generates_as_on_the_cpu(whelp, new_run, verse, quant):
    sizes = {"architecture": "bdh", "neurons": 64, "layers": 2, "quant": quant}
    on_cpu = new_run("cpu", **SMALL, **sizes, device="cpu")
    on_gpu = new_run("gpu", **SMALL, **sizes, device="webgpu", portable=True)
    for run in (on_cpu, on_gpu):
        whelp(*run.args())
    # Rounding flips some codes, and the steps after that part ways.
    assert losses(on_gpu) == pytest.approx(losses(on_cpu), rel=1e-2 if quant else 1e-4)

    cpu, gpu = ["--device", "cpu", "--precision", "f32"], ["--device", "webgpu", "--portable"]
    for state in ("f32", "int8"):
        greedy = ["generate", on_cpu.out, "--prompt", "the wolf ", "--temperature", "0", "--max-tokens", "30"]
        greedy += ["--state", state]
        assert whelp.json(*greedy, *gpu)["ids"] == whelp.json(*greedy, *cpu)["ids"]
    text = verse.read_text(encoding="utf-8")[:500]
    found, wanted = (whelp.json("eval", on_cpu.out, "-", *device, input=text)["loss"] for device in (gpu, cpu))
    assert found == pytest.approx(wanted, rel=1e-3 if quant else 1e-5)


def test_a_precision_that_it_lacks_is_refused_by_name(whelp):
    assert "bf16" in whelp.refusal("bench", "gpt2-tiny", "--device", "webgpu", "--precision", "bf16")
    assert "f16" in whelp.refusal("bench", "gpt2-tiny", "--device", "webgpu", "--portable", "--precision", "f16")


def test_a_lost_device_is_an_error_and_the_run_resumes(whelp, new_run):
    whole, run = (new_run(name, **SMALL | {"steps": 12}, device="webgpu") for name in ("whole", "run"))
    whelp(*whole.args())
    sabotage = {
        "LD_PRELOAD": str(whelp.program.with_name("whelp_lose_device.so")),
        "ASAN_OPTIONS": "verify_asan_link_order=0:detect_leaks=0",
        "WHELP_TEST_LOSE_WHEN": str(run.out / "checkpoints" / "step-00000003.safetensors"),
    }
    assert "was lost while" in whelp(*run.args(), status=1, env=os.environ | sabotage).stderr
    whelp(*run.args(resume=True))
    assert run.outcome() == whole.outcome()


def test_a_batch_whose_sequences_a_binding_would_cut_shrinks(whelp, new_run):
    run = new_run(device="webgpu", portable=True, width=2048, heads=16, context=1023, batch_size=8)
    done = whelp(*run.args(dry_run=True, json=True))
    assert "multiple of 64" in done.stderr
    plan = json.loads(done.stdout)
    assert (plan["batch_size"], plan["grad_accum"]) == (4, 2)
