"""A run's event file, as TensorBoard itself reads it."""

import math
import time

import pytest

pytest.importorskip("tensorboard")
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def scalars_of(run):
    """Every event that the files hold: nothing is sampled, and no repeated step is dropped."""
    reader = EventAccumulator(str(run.out), size_guidance={"scalars": 0}, purge_orphaned_data=False).Reload()
    return {tag: reader.Scalars(tag) for tag in reader.Tags()["scalars"]}


def check_against_metrics(run):
    scalars = scalars_of(run)
    assert [event.step for event in scalars.pop("tokens_per_s")] == [line["step"] for line in run.metrics("loss")]
    assert set(scalars) == {key for line in run.metrics() for key in line} - {"version", "step", "best"}
    for tag, events in scalars.items():
        lines = run.metrics(tag)
        assert [event.step for event in events] == [line["step"] for line in lines]
        expected = [math.nan if line[tag] is None else float(line[tag]) for line in lines]
        assert [event.value for event in events] == pytest.approx(expected, rel=1e-7, nan_ok=True)


def test_every_figure_is_there(whelp, new_run):
    run = new_run(device="reference", precision="f16", loss_scale=2**24, width=8, eval_tokens=32, eval_every=8)
    before = time.time()
    whelp(*run.args())
    scalars = scalars_of(run)
    assert set(scalars) == {"loss", "val_loss", "lr", "grad_norm", "tokens_per_s", "loss_scale", "skipped"}
    assert all(before <= event.wall_time <= time.time() for event in scalars["loss"])
    check_against_metrics(run)
    whelp(*run.args(resume=True, steps=21))
    check_against_metrics(run)


def test_each_step_shows_once_after_a_kill(whelp, start, new_run):
    run = new_run(steps=1200, eval_every=70, save_every=100, eval_tokens=64)
    process = start(*run.args())
    run.wait_for_step(150, process)
    process.kill()
    process.wait()
    (events,) = run.out.glob("*tfevents*")
    events.write_bytes(events.read_bytes()[:-7])

    whelp(*run.args(resume=True))
    assert [event.step for event in scalars_of(run)["loss"]] == list(range(1, 1201))
    check_against_metrics(run)


def test_a_tensorboard_that_is_running_follows_each_resume(whelp, new_run):
    run = new_run(steps=10, save_every=4)
    whelp(*run.args())
    reader = plugin_event_accumulator.EventAccumulator(str(run.out)).Reload()
    for steps in (13, 14, 19):
        run.checkpoints()[-1].unlink()
        whelp(*run.args(resume=True, steps=steps))
        assert [event.step for event in reader.Reload().Tensors("loss")] == list(range(1, steps + 1))
    assert len(list(run.out.glob("*tfevents*"))) == 2


def test_the_event_files_of_other_programs_stay(whelp, new_run):
    run = new_run(steps=2)
    whelp(*run.args())
    other = run.out / "events.out.tfevents.1700000000.host"
    other.write_bytes(b"")
    whelp(*run.args(resume=True, steps=3))
    assert other.exists()
