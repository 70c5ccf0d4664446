"""However a run is broken off, --resume ends it with the bytes of an unbroken one."""

import json
import random
import resource
import shutil
import signal
import subprocess
import time
import zlib
from pathlib import Path

import pytest

STORED = Path(__file__).parents[1] / "stored"
# Saving often puts most moments of a run inside some write.
BUSY = {"steps": 150, "dropout": 0.1, "grad_accum": 2, "eval_every": 7, "save_every": 3}
BUSY |= {"eval_tokens": 500, "sample_every": 40, "sample_tokens": 5}
# On CUDA, these sizes take attention through cuDNN.
BUSY |= {"context": 64, "width": 32, "heads": 2, "batch_size": 2}


@pytest.fixture
def unbroken(whelp, new_run):
    run = new_run("unbroken", **BUSY)
    whelp(*run.args())
    return run


@pytest.mark.parametrize("seed", [1, 2])
def test_sigkill_at_random_moments(whelp, start, new_run, unbroken, seed):
    draw = random.Random(seed)
    run = new_run(**BUSY)
    kills = 0
    for step in [0, 0, 1, *sorted(draw.sample(range(2, 150), 8)), 150]:
        process = start(*run.args(resume=True))
        if step > 0:
            run.wait_for_step(step, process)
        time.sleep(draw.uniform(0, 0.005 if step > 0 else 0.1))
        process.kill()
        _, errors = process.communicate()
        assert process.returncode in (0, -signal.SIGKILL), errors
        kills += process.returncode != 0
    assert kills >= 3
    whelp("train", "--out", run.out, "--resume")
    assert run.outcome() == unbroken.outcome()
    assert len(run.checkpoints()) == 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_exits(whelp, start, new_run, number):
    settings = {**BUSY, "steps": 1000, "eval_every": 300, "save_every": 0}
    whole, run = new_run("whole", **settings), new_run(**settings)
    whelp(*whole.args())
    process = start(*run.args(json=True))
    run.wait_for_step(2, process)
    process.send_signal(number)
    output, errors = process.communicate()

    assert process.returncode == 130
    assert b"--resume" in errors
    steps = json.loads(output)["steps"]
    assert [path.name for path in run.checkpoints()] == [f"step-{steps:08}.safetensors"]
    assert f"resuming after step {steps}" in whelp(*run.args(resume=True)).stderr
    assert run.outcome() == whole.outcome()


def test_a_validation_that_was_interrupted_runs_on_resume(whelp, start, new_run, verse, tmp_path):
    long = tmp_path / "long.txt"
    long.write_bytes(verse.read_bytes() * 20)
    settings = {"steps": 2, "val": long, "batch_size": 1}
    whole, run = new_run("whole", **settings), new_run(**settings)
    whelp(*whole.args())
    process = start(*run.args())
    run.wait_for_step(2, process)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    assert run.metrics("val_loss") == []
    whelp(*run.args(resume=True))
    assert run.outcome() == whole.outcome()


def test_an_interrupt_while_reading_exits_at_once(start, new_run):
    run = new_run(data="-")
    process = start(*run.args(), stdin=subprocess.PIPE)
    process.stdin.write(b"more than a pipe holds\n" * 100_000)
    process.stdin.flush()
    process.send_signal(signal.SIGINT)
    assert process.wait(timeout=60) == 130
    assert not run.out.exists()


def test_a_second_interrupt_does_not_wait(start, new_run):
    # The samples fill a pipe that nobody reads, so the run cannot come to its end.
    run = new_run(steps=10**6, sample_every=1, sample_prompt="a " * 500, sample_tokens=1)
    process = start(*run.args(), pipesize=4096)
    run.wait_for_step(4, process)
    time.sleep(0.5)
    for _ in range(2):
        process.send_signal(signal.SIGINT)
        time.sleep(0.3)
    assert process.wait(timeout=60) == 130


def test_a_full_disk_keeps_the_last_checkpoint(whelp, start, new_run):
    settings = {**BUSY, "steps": 1000, "eval_every": 300, "save_every": 100}
    whole, run = new_run("whole", **settings), new_run(**settings)
    whelp(*whole.args())
    process = start(*run.args())
    run.wait_for_step(2, process)
    process.terminate()
    assert process.wait() == 130
    before = {path: path.read_bytes() for path in run.checkpoints()}

    room = min(map(len, before.values())) - 1
    done = whelp(
        *run.args(resume=True), status=1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
    )
    assert "cannot write" in done.stderr
    assert "--resume" in done.stderr
    assert {path: path.read_bytes() for path in (run.out / "checkpoints").iterdir()} == before
    whelp(*run.args(resume=True))
    assert run.outcome() == whole.outcome()


def tear_newest_checkpoint(run):
    newest = run.checkpoints()[-1]
    newest.write_bytes(newest.read_bytes()[:-100])


def die_between_model_and_checkpoint(run):
    run.checkpoints()[-1].rename(run.out / "checkpoints" / ".step-00000150.safetensors.0.whelp-partial")
    with (run.out / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"version":1,"step":151,"lo')


def die_before_the_first_checkpoint(run):
    shutil.rmtree(run.out / "checkpoints")


def die_writing_run_toml(run):
    shutil.rmtree(run.out)
    run.out.mkdir()
    (run.out / ".run.toml.0.whelp-partial").write_text("version = ")


def die_after_the_end(run):
    shutil.copy(run.checkpoints()[0], run.out / "checkpoints" / "step-00000001.safetensors")


@pytest.mark.parametrize(
    "mishap",
    [
        tear_newest_checkpoint,
        die_between_model_and_checkpoint,
        die_before_the_first_checkpoint,
        die_writing_run_toml,
        die_after_the_end,
    ],
)
def test_what_a_death_leaves_behind(whelp, unbroken, mishap):
    expected = unbroken.outcome()
    mishap(unbroken)
    whelp(*unbroken.args(resume=True))
    assert unbroken.outcome() == expected
    assert len(unbroken.checkpoints()) == 2


def test_going_back_never_replaces_the_model_with_a_worse_one(start, unbroken):
    best = (unbroken.out / "model.safetensors").read_bytes()
    shutil.rmtree(unbroken.out / "checkpoints")
    (unbroken.out / "metrics.jsonl").unlink()
    process = start(*unbroken.args(resume=True))
    unbroken.wait_for_step(8, process)
    process.kill()
    process.wait()
    assert (unbroken.out / "model.safetensors").read_bytes() == best


def test_another_run_is_refused_by_name(whelp, new_run, verse, tmp_path):
    run = new_run()
    whelp(*run.args())
    before = run.files()
    message = whelp.refusal(*run.args(resume=True, lr=0.5, seed=2))
    assert "lr is 0.01 in the run, not 0.5" in message
    assert "seed is 1 in the run, not 2" in message
    assert "val is" in whelp.refusal(*run.args(resume=True, val=0.2))
    assert "fewer steps" in whelp.refusal(*run.args(resume=True, steps=19))

    # The same ids, with another letter behind one of them.
    run.data = tmp_path / "other.txt"
    run.data.write_text(verse.read_text(encoding="utf-8").replace("é", "è"), encoding="utf-8")
    assert "other data" in whelp.refusal(*run.args(resume=True))
    assert run.files() == before


def test_newer_formats_are_refused_by_name(whelp, new_run):
    run = new_run(save_every=10)
    whelp(*run.args())
    for path, old, new in [
        (run.out / "run.toml", b"version = 2", b"version = 9"),
        (run.checkpoints()[-1], b'"whelp_checkpoint":"2"', b'"whelp_checkpoint":"9"'),
        (run.out / "metrics.jsonl", b'"version":1', b'"version":9'),
    ]:
        original = path.read_bytes()
        newer = original.replace(old, new)
        if path.suffix == ".safetensors":
            newer = newer[:-4] + zlib.crc32(newer[:-4]).to_bytes(4, "little")
        path.write_bytes(newer)
        assert f"{path.name}' has version 9" in whelp.refusal(*run.args(resume=True))
        path.write_bytes(original)


def test_a_run_can_grow_and_its_data_can_move(whelp, new_run, verse, tmp_path):
    whole, run = (
        new_run("whole", schedule="constant", steps=30, eval_every=10),
        new_run(schedule="constant", eval_every=10),
    )
    whelp(*whole.args())
    whelp(*run.args())
    moved = shutil.copy(verse, tmp_path / "moved.txt")
    assert "grows from 20 to 30" in whelp("train", moved, "--out", run.out, "--resume", "--steps", 30).stderr
    assert {**run.outcome(), "run.toml": None} == {**whole.outcome(), "run.toml": None}
    assert whelp.json("train", "--out", run.out, "--resume")["steps"] == 30


def test_a_run_keeps_its_micro_batch_when_there_is_more_memory(whelp, new_run):
    run = new_run(batch_size=64, steps=2)
    budget = whelp.json(*run.args(batch_size=40, dry_run=True))["memory_bytes"]["total"] / 2**30
    whelp(*run.args(max_memory=budget))
    assert whelp.json(*run.args(resume=True, max_memory=0, dry_run=True))["batch_size"] == 32


def test_another_device_takes_over_with_a_notice(whelp, new_run):
    run = new_run(steps=5)
    whelp(*run.args())
    assert "bits will differ" in whelp(*run.args(resume=True, steps=8, device="reference")).stderr
    assert len(run.metrics("loss")) == 8


def test_other_threads_take_over_with_a_notice(whelp, new_run):
    run = new_run(device="cpu", threads=1)
    whelp(*run.args())
    assert "bits will differ" not in whelp(*run.args(resume=True, steps=21)).stderr
    assert "bits will differ" in whelp(*run.args(resume=True, steps=22, threads=2)).stderr


def test_runs_inside_the_data_are_not_read(whelp, new_run, verse, tmp_path):
    shutil.copy(verse, tmp_path)
    first, second = new_run("first", data=tmp_path), new_run("second", data=tmp_path)
    whelp(*first.args())
    assert "read 1 file; skipped 1 training run" in whelp(*second.args()).stderr
    assert second.outcome() == first.outcome()
    assert whelp.json(*first.args(resume=True, steps=21))["steps"] == 21
    assert whelp.json("eval", first.out, tmp_path)["tokens"] == len(verse.read_text(encoding="utf-8")) - 1


def test_standard_input_must_be_given_again(whelp, new_run, verse):
    run, text = new_run(data="-"), verse.read_text(encoding="utf-8")
    whelp(*run.args(), input=text)
    assert "standard input" in whelp.refusal("train", "--out", run.out, "--resume")
    assert whelp.json(*run.args(resume=True, steps=21), input=text)["steps"] == 21


def test_validation_text_from_standard_input_must_be_given_again(whelp, new_run, verse):
    run, text = new_run(val="-"), verse.read_text(encoding="utf-8")
    whelp(*run.args(), input=text)
    assert "--val -" in whelp.refusal("train", "--out", run.out, "--resume")
    assert whelp.json(*run.args(resume=True, steps=21), input=text)["steps"] == 21


def test_more_patience_continues_a_run_that_stopped_early(whelp, new_run, tmp_path):
    unlike = tmp_path / "unlike.txt"
    unlike.write_text("XYZ" * 50)
    settings = {"steps": 500, "eval_every": 10, "val": unlike}
    whole, run = new_run("whole", patience=3, **settings), new_run(patience=1, **settings)
    assert whelp.json(*run.args())["steps"] < whelp.json(*whole.args())["steps"]
    whelp(*run.args(resume=True, patience=3))
    assert run.outcome() == whole.outcome()


def test_a_best_model_that_is_gone_is_missed_aloud(whelp, new_run):
    run = new_run()
    whelp(*run.args())
    (run.out / "model.safetensors").unlink()
    assert "is missing or damaged" in whelp(*run.args(resume=True)).stderr
    assert "is missing or damaged" in whelp(*run.args(resume=True, steps=21)).stderr
    assert "is missing or damaged" not in whelp(*run.args(resume=True, steps=21)).stderr


def test_nothing_to_resume_and_no_data(whelp, tmp_path):
    assert "no run to resume" in whelp.refusal("train", "--out", tmp_path / "run", "--resume")
    assert not (tmp_path / "run").exists()


def test_the_stored_run_of_version_1_resumes(whelp, new_run):
    """It was broken off after step 4 of 8. Its metrics run on to the end, and so say what a resume must give."""
    run = new_run()
    shutil.copytree(STORED / "run-v1", run.out)
    expected = run.metrics()
    done = whelp("train", "--out", run.out, "--resume", "--device", run.settings["device"])
    assert "resuming after step 4" in done.stderr
    assert run.metrics() == [pytest.approx(record, rel=1e-3) for record in expected]
