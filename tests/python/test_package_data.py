"""whelp.data, and what whelp.train keeps where."""

import datetime
import math
import signal
import subprocess
import sys

import pytest
import whelp
from conftest import DEVICE, TINY

ROWS = [{"question": f"What follows {number}?", "answer": f"Zebra {number + 1}."} for number in range(40)]
READING = {"tokenizer": "bpe:257", "context": 64, "columns": {"prompt": "question", "completion": "answer"}}
SETTINGS = TINY | READING | {"steps": 6, "eval_every": 3, "sample_every": 0, "device": DEVICE, "progress": False}


def test_data_shows_items_as_train_does(tmp_path):
    report = whelp.data([*ROWS, ROWS[0]], limit=1, **READING)
    (row,) = report.rows
    assert row.lines == (("What follows 0?", False), ("Zebra 1.<|endoftext|>", True))
    assert row.labels == [-100] * 15 + row.ids[15:]
    assert (report.counts["rows"], report.counts["duplicates"]) == (41, 1)
    assert "  learned | Zebra 1." in str(report)
    assert whelp.train(ROWS, out=tmp_path / "run", dry_run=True, **SETTINGS).first_row == row.lines
    with pytest.raises(whelp.InputError, match="no option 'steps'"):
        whelp.data(ROWS, steps=1)


def test_a_value_that_json_cannot_hold_is_never_learned_as_another():
    day = datetime.date(2020, 2, 2)
    assert whelp.data([row | {"label": day} for row in ROWS], **READING).counts["examples"] == len(ROWS)
    with pytest.raises(whelp.InputError, match=r"'completion' must be a string.*date"):
        whelp.data([row | {"answer": day} for row in ROWS], **READING)


def test_the_folder_holds_no_rows_and_resumes_without_them(tmp_path):
    out = whelp.train(ROWS[:30], val=ROWS[30:], out=tmp_path / "run", **SETTINGS).out
    for path in filter(lambda path: path.is_file(), out.rglob("*")):
        assert b"Zebra" not in path.read_bytes(), path
        assert str(tmp_path.parent).encode() not in path.read_bytes(), path
    moved = out.rename(tmp_path.with_name(tmp_path.name + " moved"))
    assert whelp.train(out=moved, resume=True, steps=8, progress=False).steps == 8


def test_a_validations_callback_can_read_the_model(tmp_path):
    losses = []

    def score(event):
        if isinstance(event, whelp.Validation):
            with whelp.load(tmp_path / "run", device=DEVICE) as model:
                losses.append((model.eval(ROWS[30:], columns=READING["columns"]).loss, event.loss))

    whelp.train(ROWS[:30], val=ROWS[30:], out=tmp_path / "run", keep="last", callback=score, **SETTINGS)
    assert len(losses) == 2
    for scored, reported in losses:
        assert scored == pytest.approx(reported, rel=1e-2)


def test_with_nothing_held_out_nothing_is_called_a_validation(tmp_path):
    events = []
    result = whelp.train(ROWS[:3], out=tmp_path / "run", callback=events.append, **SETTINGS)
    assert not [event for event in events if isinstance(event, whelp.Validation)]
    assert math.isnan(result.best_val_loss)
    assert (result.best_step, result.train_loss) == (6, events[-1].loss)


def test_a_hangup_saves_and_closed_streams_catch_nothing(new_run):
    run = new_run()
    endless = TINY | {"steps": 10**6, "save_every": 0}
    script = f"""
import os, signal, whelp
def disturb(event):
    if isinstance(event, whelp.Step):
        os.write(1, b"stray")
        os.write(2, b"stray")
        signal.raise_signal(signal.SIGHUP)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
os.closerange(0, 3)
whelp.train({str(run.data)!r}, out={str(run.out)!r}, callback=disturb, progress=False, **{endless})
"""
    search = f"import sys; sys.path = {sys.path!r}"
    assert (
        subprocess.run([sys.executable, "-c", search + script], check=False, timeout=120).returncode == -signal.SIGHUP
    )
    assert len(run.checkpoints()) == 1
    assert not any(b"stray" in data for data in run.files().values())
