"""`whelp train` in f16 and fp8: on CUDA if WHELP_TEST_DEVICE names it, and else on the reference device."""

import os

import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

DEVICE = "cuda" if os.environ.get("WHELP_TEST_DEVICE") == "cuda" else "reference"
SMALL = {"device": DEVICE, "width": 16, "heads": 1, "context": 8, "batch_size": 2, "eval_tokens": 32}


def redo_from_the_checkpoint_before(whelp, run):
    run.checkpoints()[-1].unlink()
    (run.out / "model.safetensors").unlink()
    return whelp("train", "--out", run.out, "--resume").stderr


def test_overflows_halve_the_scale_and_calm_steps_double_it(whelp, new_run):
    run = new_run(**SMALL, precision="f16", loss_scale=2**24, loss_scale_interval=3, steps=100)
    notices = whelp(*run.args()).stderr
    steps = run.metrics("loss")

    scale, calm, doublings = 2**24, 0, 0
    for step in steps:
        assert step["loss_scale"] == scale
        assert (step["grad_norm"] is None) == step["skipped"]
        calm = 0 if step["skipped"] else calm + 1
        if step["skipped"]:
            scale /= 2
        elif calm == 3:
            scale, calm, doublings = 2 * scale, 0, doublings + 1
    skipped = [step["skipped"] for step in steps]
    assert doublings >= 3
    assert skipped[0]
    assert any(skipped[skipped.index(False) :])
    assert steps[-1]["loss"] < steps[0]["loss"] - 0.3
    assert notices.count("skipped") == 1
    assert f"skipped {sum(skipped)} of 100 steps" in notices


def test_an_overflow_changes_nothing_but_the_scale_and_is_no_illness(whelp, new_run):
    run = new_run(**SMALL, precision="f16", loss_scale=2**24, steps=2, save_every=1)
    whelp(*run.args())
    first, second = (load_file(path) for path in run.checkpoints())
    changed = {name for name in first if first[name].tobytes() != second[name].tobytes()}
    assert changed == {"scaling.loss_scale", "~crc32"}
    assert second["scaling.loss_scale"] == [2**22]
    assert second["adamw.count"] == [0]
    with safe_open(run.checkpoints()[-1], "numpy") as checkpoint:
        assert checkpoint.metadata()["skipped_in_a_row"] == "0"


def test_resume_keeps_the_scale_and_its_tracker(whelp, new_run):
    run = new_run(**SMALL, precision="f16", loss_scale=2**24, loss_scale_interval=7, steps=27, save_every=14)
    whelp(*run.args())
    saved = load_file(run.checkpoints()[0])
    assert saved["scaling.loss_scale"][0] < 2**24
    assert saved["scaling.steps_without_overflow"][0] > 0

    expected = run.outcome()
    notices = redo_from_the_checkpoint_before(whelp, run)
    assert run.outcome() == expected
    assert f"skipped {sum(step['skipped'] for step in run.metrics('loss'))} of 27 steps" in notices


def test_resume_says_that_another_first_scale_comes_too_late(whelp, new_run):
    run = new_run(**SMALL, precision="f16", loss_scale=64, steps=1)
    assert "first scale" not in whelp(*run.args()).stderr
    assert "first scale" not in whelp(*run.args(steps=2, resume=True)).stderr
    assert "first scale" in whelp(*run.args(steps=3, loss_scale=8, resume=True)).stderr
    assert [step["loss_scale"] for step in run.metrics("loss")] == [64, 64, 64]


def test_fp8_resumes_byte_for_byte(whelp, new_run):
    run = new_run(**SMALL, precision="fp8", steps=9, save_every=5)
    whelp(*run.args())
    assert run.metrics("loss_scale") == []
    expected = run.outcome()
    assert "resuming after step 5" in redo_from_the_checkpoint_before(whelp, run)
    assert run.outcome() == expected


def test_a_run_can_change_its_precision(whelp, new_run):
    settings = {**SMALL, "schedule": "constant", "loss_scale": 1024}
    plain, run = new_run("plain", **settings), new_run(**settings)
    precisions = ["f16", "fp8", "f32", "fp8", "bf16", "f16"]
    assert "do nothing in f32" in whelp(*plain.args(precision="f32", steps=2 * len(precisions))).stderr
    for index, precision in enumerate(precisions):
        notices = whelp(*run.args(precision=precision, steps=2 * index + 2, resume=True)).stderr
        assert ("bits will differ" in notices) == (index > 0)
    assert [step["step"] for step in run.metrics("loss_scale")] == [1, 2, 11, 12]
    assert [s["loss"] for s in run.metrics("loss")] == pytest.approx([s["loss"] for s in plain.metrics("loss")], 0.02)


def test_a_loss_that_is_not_finite_is_divergence(whelp, new_run):
    run = new_run(**SMALL, precision="f16", loss_scale=64, lr=1e6, warmup=0, steps=100)
    message = whelp(*run.args(), status=1).stderr
    assert "diverged" in message
    assert "--precision bf16" in message
    assert len(run.metrics("loss")) <= 22


@pytest.mark.parametrize("precision", ["f16", "fp8"])
def test_a_cpu_refuses_by_name(whelp, new_run, precision):
    run = new_run(device="cpu", precision=precision)
    assert f"has no precision '{precision}'" in whelp.refusal(*run.args())
    assert not run.out.exists()
