"""whelp.train: its data, options, callback and progress."""

import datetime
import io
import json
import os
import shutil
import sys
import tracemalloc
import types
from pathlib import Path

import numpy as np
import pytest
import whelp
from conftest import DEVICE, TINY

SETTINGS = {**TINY, "sample_every": 0, "device": DEVICE, "deterministic": True}


def train(data, out="run", **options):
    return whelp.train(data, out=out, **{"progress": False, **SETTINGS, **options})


def texts(count=60):
    return (f"wolf {number % 7} runs" for number in range(count))


def weights(folder):
    return Path(folder, "model.safetensors").read_bytes()


def raise_at(step, exception):
    def callback(event):
        if isinstance(event, whelp.Step) and event.step == step:
            raise exception

    return callback


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def test_it_trains_the_model_of_the_command_line(request, new_run, verse):
    run = new_run("cli", deterministic=True)
    program = request.getfixturevalue("whelp")
    expected = program.json(*run.args())
    events = []
    result = train(verse, callback=events.append, lr=np.float64(0.01), steps=np.int64(20), epochs=None)
    assert weights(result.out) == weights(run.out)
    assert (result.steps, result.best_val_loss, result.interrupted) == (20, expected["best_val_loss"], False)
    assert whelp.__version__ in program("--version").stdout

    steps = [event for event in events if isinstance(event, whelp.Step)]
    assert [event.step for event in steps] == list(range(1, 21))
    assert steps[-1].loss == result.train_loss
    assert events[-1] == whelp.Validation(step=20, loss=result.best_val_loss, best=True)
    assert train(verse, "other", dry_run=True) in events
    assert not Path("other").exists()


def test_the_plan_counts_the_recomputed_blocks(verse):
    plans = [train(verse, dry_run=True, layers=3, recompute=on) for on in (False, True)]
    assert [(plan.recomputed_blocks, plan.offloaded_bytes) for plan in plans] == [(0, 0), (3, 0)]


def test_items_train_as_the_same_rows_in_a_file_do():
    chat = [{"role": "user", "content": "Who runs?"}, {"role": "assistant", "content": "The wolf."}]
    pair = {"prompt": "Q", "completion": " é\r\n"}
    rows = [{"text": "the moon"}, {"messages": chat}, pair] * 10
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    items = ["the moon", chat, {**pair, "seen": datetime.date(2020, 1, 1), "score": float("nan")}] * 10
    options = {"tokenizer": "bpe:280", "context": 64}
    train([Path("rows.jsonl")], "file", val=Path("rows.jsonl"), **options)
    train(iter(items), "items", val=iter(items), **options)
    assert weights("items") == weights("file")


def test_an_iterable_is_not_held_whole():
    tracemalloc.start()
    plan = train(("wolf " * 2000 for _ in range(1000)), dry_run=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert plan.train_tokens > 8_000_000
    assert peak < 1_000_000


@pytest.mark.parametrize("again", [texts, lambda: None])
def test_a_stopped_run_resumes_with_its_items_or_without(again):
    train(texts(), "whole", val=texts(9))
    result = train(texts(), "first", val=texts(9), callback=raise_at(7, whelp.StopTraining))
    assert result.interrupted
    assert result.steps in (7, 8)
    Path("first").rename("moved")

    before = sorted(Path("moved").iterdir())
    with pytest.raises(whelp.InputError, match="cannot resume with other data"):
        train(texts(50), "moved", resume=True)
    assert sorted(Path("moved").iterdir()) == before

    assert whelp.train(again(), out="moved", resume=True, progress=False).steps == 20
    assert weights("moved") == weights("whole")


def test_items_wait_in_a_private_cache_for_a_month(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    train(["wolf é", {"prompt": "b", "completion": "c", "id": 7, "day": datetime.date(2020, 1, 1)}], steps=1)
    (items,) = Path(tmp_path, "cache/whelp/rows").iterdir()
    lines = '{"text":"wolf é"}\n{"prompt":"b","completion":"c","id":7,"day":{"object":"date"}}\n'
    assert items.read_bytes() == lines.encode()
    assert items.parent.stat().st_mode & 0o077 == 0

    os.utime(items, (0, 0))
    train(texts(), "other", steps=1)
    with pytest.raises(whelp.InputError, match="give it again as `data`"):
        train(None, resume=True)


def test_a_moved_run_of_version_1_finds_the_items_in_its_folder():
    run = shutil.copytree(Path(__file__).parents[1] / "stored" / "run-v1-chats", Path("run"))
    items = (run / "chats.jsonl").rename(run / ".data-0123456789abcdef.jsonl")
    (run / "run.toml").write_text((run / "run.toml").read_text().replace("chats.jsonl", f"/gone/{items.name}"))
    assert whelp.train(out=run, resume=True, steps=5, progress=False).steps == 5


def test_a_callbacks_exception_comes_after_the_checkpoint(verse):
    with pytest.raises(ZeroDivisionError, match="resume=True continues it"):
        train(verse, callback=raise_at(5, ZeroDivisionError()))
    assert [path.stem for path in Path("run/checkpoints").iterdir()] in (["step-00000005"], ["step-00000006"])


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (["a.txt", "b.jsonl"], {}, "look like names of files"),
        ("one line\nand another", {}, "put it in a list"),
        ([Path("a"), "b"], {}, r"^data\[1\]: 'b' is not a pathlib.Path"),
        (["a b", Path("b")], {}, r"^data\[1\]: .* is not a text"),
        ({"train": ["a"]}, {}, "one of its splits"),
        (b"bytes", {}, "must be a path or an iterable"),
        ([], {}, "has no items"),
        (["a b", "\ud800"], {}, r"^data\[1\]: '\\ud800' is half"),
        (["a b", "c d", {"body": "e"}], {}, r"^data\[2\]: the row has 'body'"),
        (["a b"] * 20, {"val": ["c d", {"text": 5}]}, r"^val\[1\]: 'text' must be a string"),
        (["a b"], {"raw": True}, "`raw` is for files"),
        (["a b"], {"batchsize": 3}, "did you mean 'batch_size'"),
        (["a b"], {"steps": 2.5}, "^steps must be a whole number"),
        (["a b"], {"steps": [2]}, r"^steps cannot be \[2\]"),
        (["a b"] * 20, {"min_lr": 1}, "lower `min_lr` too"),
        ("--out", {}, "'--out'"),
    ],
)
def test_a_refusal_names_the_cause_and_leaves_nothing(data, options, message):
    with pytest.raises(whelp.InputError, match=message) as refusal:
        train(data, "it's new/run", **options)
    assert isinstance(refusal.value, ValueError)
    assert isinstance(refusal.value, whelp.Error)
    assert list(Path().iterdir()) == []


def test_a_generators_own_error_passes_and_leaves_nothing():
    with pytest.raises(FileNotFoundError):
        train(Path(name).read_text() for name in (__file__, "missing"))
    assert list(Path().iterdir()) == []


def test_a_folder_in_use_is_refused_before_a_generator_is_read():
    train(texts())
    unread = texts()
    with pytest.raises(whelp.InputError, match="resume=True"):
        train(unread)
    assert len(list(unread)) == 60


def test_without_progress_notices_go_to_the_logger(caplog, capfd):
    train([*texts(), ""])
    assert any(message.startswith("data[60]: skipped") for message in caplog.messages)
    assert "no `model` was named" in caplog.text
    assert capfd.readouterr() == ("", "")


def show_a_run():
    """Its sample holds an escape sequence and markup."""
    rows = [f"\x1b[2J<b> wolf {number}" for number in range(30)]
    train(rows, progress=True, steps=100, sample_every=100, sample_prompt="\x1b[2J<b>")


def test_a_pipe_gets_a_few_plain_lines(capsys):
    show_a_run()
    out, err = capsys.readouterr()
    assert out == ""
    assert "\r" not in err
    assert "\x1b" not in err
    assert "\n    \\x1b[2J<b>" in err
    assert "step 100/100  validation loss" in err
    assert 2 <= err.count("tokens/s") < 50


def test_a_terminal_gets_a_bar_that_is_cleared_at_the_end(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", Terminal())
    show_a_run()
    written = sys.stderr.getvalue()
    assert f"\r{'=' * 20}  step 100/100  loss " in written
    assert "\x1b[2J" not in written
    assert not any("tokens/s" in line.rpartition("\r")[2] for line in written.split("\n"))


def test_a_notebook_gets_one_bar_that_updates_in_place(monkeypatch, capsys):
    outputs = []

    def display(forms, *, raw, display_id):
        outputs.append(versions := [forms])
        return types.SimpleNamespace(update=lambda newer, *, raw: raw and versions.append(newer))

    shell = types.SimpleNamespace(kernel=object())
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setitem(sys.modules, "IPython.display", types.SimpleNamespace(display=display))
    show_a_run()
    (versions,) = outputs
    assert 2 <= len(versions) < 100
    assert versions[-1]["text/html"].startswith('<progress value="1.0000"></progress> <code>step 100/100  loss ')
    out, err = capsys.readouterr()
    assert "\\x1b[2J<b>" in out
    assert err == ""
