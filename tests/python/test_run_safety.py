"""What a run does by default about damage, signals, closed streams, dates, and what its folder gives away."""

import json
import os
import random
import re
import shutil
import signal
import time
import tomllib
from pathlib import Path

import pytest

STORED = Path(__file__).parents[1] / "stored"
SMALL = {"width": 4, "heads": 1, "steps": 6, "save_every": 3, "eval_every": 3, "eval_tokens": 32}
ROWS = {"tokenizer": "bpe:257", "context": 64}


def write_chats(path, count):
    turns = ([{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": f"{n}!"}] for n in range(count))
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in turns))
    return path


def flip(path, offset, mask=1):
    data = bytearray(path.read_bytes())
    data[offset] ^= mask
    path.write_bytes(data)


def test_a_flipped_byte_is_found_and_the_run_goes_on_from_the_checkpoint_before(whelp, new_run):
    run = new_run(**SMALL)
    whelp(*run.args())
    expected = run.outcome()
    newest = run.checkpoints()[-1]
    data = newest.read_bytes()
    header_end = 8 + int.from_bytes(data[:8], "little")
    version = data.index(b'"whelp_checkpoint":"') + 20
    places = [(0, 1), (version, 1), (version, 3), (data.index(b'"best_loss":"') + 15, 1), (header_end, 1), (-1, 128)]
    draw = random.Random(0)
    places += [(draw.randrange(end), 1 << draw.randrange(8)) for end in (header_end, len(data)) for _ in range(4)]
    for place in places:
        flip(newest, *place)
        errors = whelp(*run.args(resume=True)).stderr
        assert newest.name in errors, place
        assert "resuming after step 3" in errors
        assert run.outcome() == expected
        assert len(run.checkpoints()) == 2

    for checkpoint in run.checkpoints():
        flip(checkpoint, -10)
    assert "no checkpoint is whole" in whelp.refusal(*run.args(resume=True))
    assert len(run.checkpoints()) == 2


def test_no_file_tells_where_things_are_and_a_moved_run_still_resumes(whelp, new_run, verse, tmp_path):
    base = new_run("base", **SMALL)
    whelp(*base.args())
    run = new_run(model=base.out, val=shutil.copy(verse, tmp_path / "held out.txt"), **SMALL)
    whelp(*run.args())
    for name, data in run.files().items():
        assert str(tmp_path.parent).encode() not in data, name

    (tmp_path / "far" / "away").mkdir(parents=True)
    moved = run.out.rename(tmp_path / "far" / "away" / "run")
    assert whelp.json("train", "--out", moved, "--resume", "--steps", 7)["steps"] == 7
    assert whelp.json("train", "--config", moved / "run.toml", "--out", tmp_path / "again")["steps"] == 7

    elsewhere = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "another cache")}
    assert whelp.json("train", "--out", moved, "--resume", "--steps", 8, env=elsewhere)["steps"] == 8
    moved = moved.rename(run.out)
    elsewhere["XDG_CACHE_HOME"] = str(tmp_path / "an empty cache")
    assert "give it again" in whelp.refusal("train", "--out", moved, "--resume", env=elsewhere)


def test_the_way_through_a_home_folder_is_not_told(whelp, new_run, verse, tmp_path):
    home = tmp_path / "the owner"
    home.mkdir()
    run = new_run(data=shutil.copy(verse, home / "a.txt"), **SMALL)
    env = os.environ | {"HOME": str(home)}
    whelp(*run.args(), env=env)
    assert tomllib.loads((run.out / "run.toml").read_text())["data"] == ["./a.txt"]
    assert whelp.json("train", "--out", run.out, "--resume", "--steps", 7, env=env)["steps"] == 7


def test_with_nothing_held_out_there_is_only_a_training_loss(whelp, new_run, tmp_path):
    run = new_run(data=write_chats(tmp_path / "chats.jsonl", 3), **SMALL, **ROWS)
    result = whelp.json(*run.args())
    assert result["best_val_loss"] is None
    assert result["train_loss"] == pytest.approx(run.metrics()[-1]["loss"])
    assert not [name for name, data in run.files().items() if b"val_loss" in data or b">validation<" in data]

    expected = run.outcome()
    run.checkpoints()[-1].unlink()
    (run.out / "model.safetensors").unlink()
    assert "training loss" in whelp(*run.args(resume=True)).stdout
    assert run.outcome() == expected


def test_a_run_pins_the_date_that_its_template_prints(whelp, new_run, tmp_path):
    template = tmp_path / "dated.jinja"
    template.write_text(
        "{{ strftime_now('%d %B') }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    run = new_run(data=write_chats(tmp_path / "chats.jsonl", 3), chat_template=template, **SMALL, **ROWS)
    # These two zones never have the same date.
    whelp(*run.args(), env=os.environ | {"TZ": "WEST+12"})
    assert whelp.json(*run.args(resume=True, steps=7), env=os.environ | {"TZ": "EAST-14"})["steps"] == 7


@pytest.mark.parametrize(("before", "status"), [(signal.SIG_DFL, 130), (signal.SIG_IGN, 0)], ids=["plain", "nohup"])
def test_a_hangup_saves_unless_it_is_ignored(start, new_run, before, status):
    run = new_run(steps=10**6 if status else 500, save_every=0)
    process = start(*run.args(), preexec_fn=lambda: signal.signal(signal.SIGHUP, before))
    run.wait_for_step(2, process)
    process.send_signal(signal.SIGHUP)
    assert process.wait(timeout=120) == status
    assert len(run.checkpoints()) == 1


@pytest.mark.parametrize("closed", [(1,), (2,), (1, 2), (0, 1, 2)])
def test_nothing_lands_in_files_when_streams_are_closed(whelp, new_run, closed):
    usual, run = new_run("usual", **SMALL), new_run(**SMALL)
    whelp(*usual.args())
    whelp(*run.args(), preexec_fn=lambda: [os.close(number) for number in closed])
    assert run.outcome() == usual.outcome()


@pytest.fixture
def former(tmp_path):
    """Four steps on chats with `developer` messages, which were read differently then. No loss beats its best."""
    run = shutil.copytree(STORED / "run-v1-chats", tmp_path / "former")
    for path in run.rglob("*.safetensors"):
        path.write_bytes(re.sub(rb'("(best|val)_loss":")\d', rb"\g<1>0", path.read_bytes()))
    return run


def test_a_run_of_version_1_goes_on_with_the_right_reading(whelp, former):
    before = (former / "metrics.jsonl").read_text()
    done = whelp("train", "--out", former, "--resume", "--steps", 8)
    assert "read or split differently" in done.stderr
    assert "resuming after step 4" in done.stderr
    assert "developer" not in done.stderr
    metrics = (former / "metrics.jsonl").read_text()
    assert metrics.startswith(before)
    records = [json.loads(line) for line in metrics.splitlines()]
    first, fifth = (next(record["loss"] for record in records if record["step"] == step) for step in (1, 5))
    assert fifth < first - 0.3
    assert records[-1]["best"]
    assert "at step 8 of 8" in done.stdout

    # As if it had been killed before its first checkpoint of version 2.
    (former / "checkpoints" / "step-00000008.safetensors").unlink()
    result = whelp.json("train", "--out", former, "--resume")
    assert result["best_val_loss"] == pytest.approx(records[-1]["val_loss"])


def test_a_run_of_version_1_knows_files_that_have_not_changed_since(whelp, former):
    """Its tokens are unlike any that these rows give now."""
    for path in (former / "run.toml", *former.glob("checkpoints/*")):
        path.write_bytes(re.sub(rb"(fingerprint\W+)\w{8}", rb"\g<1>00000000", path.read_bytes()))
    assert "other data" in whelp.refusal("train", "--out", former, "--resume")
    (former / f"events.out.tfevents.{time.time():.3f}.whelp").touch()
    assert "read or split differently" in whelp("train", "--out", former, "--resume", "--dry-run").stderr
    time.sleep(0.02)  # for the file system's clock to tick
    (former / "chats.jsonl").touch()
    assert "other data" in whelp.refusal("train", "--out", former, "--resume")


def test_a_run_of_version_1_may_go_on_with_another_template(whelp, former, tmp_path):
    template = tmp_path / "other.jinja"
    template.write_text((former / "chat_template.jinja").read_text().replace("<|", "<"))
    done = whelp("train", "--out", former, "--resume", "--steps", 5, "--chat-template", template)
    assert "  masked  | <user|>" in done.stderr
    assert whelp.json("train", "--out", former, "--resume", "--steps", 6)["steps"] == 6


@pytest.mark.parametrize(("stored", "data"), [("run-v1-chats", "chats.jsonl"), ("run-v1", "text.txt")])
def test_a_run_of_version_1_knows_its_folder_of_splits(whelp, tmp_path, stored, data):
    """It read all the files, in the order of their names."""
    run = shutil.copytree(STORED / stored, tmp_path / "run")
    lines = (run / data).read_text().splitlines(keepends=True)
    held_out, training = (tmp_path / "splits" / (name + Path(data).suffix) for name in ("test", "train"))
    held_out.parent.mkdir()
    held_out.write_text(lines[0])
    training.write_text("".join(lines[1:]))
    resume = "train", held_out.parent, "--out", run, "--resume", "--steps", 8
    assert "read or split differently" in whelp(*resume, "--dry-run").stderr
    held_out.write_text(lines[0] * 2)
    assert "other data" in whelp.refusal(*resume)
    held_out.write_text(lines[0])
    assert "resuming after step 4" in whelp(*resume).stderr


def test_a_run_of_version_1_still_refuses_other_rows(whelp, former):
    chats = former / "chats.jsonl"
    chats.write_text(chats.read_text().replace("7", "9"))
    assert "other data" in whelp.refusal("train", "--out", former, "--resume")


def test_a_run_of_version_1_keeps_its_split_of_rows_that_read_the_same(whelp, tmp_path):
    """It was broken off after step 4 of 8, and its metrics run on to the end. The context leaves out its third row."""
    run = shutil.copytree(STORED / "run-v1-rows", tmp_path / "run")

    def losses():
        records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        return [record.get("loss", record.get("val_loss")) for record in records]

    expected = losses()
    # The second time, run.toml is of version 2.
    for _ in range(2):
        done = whelp("train", "--out", run, "--resume")
        assert "resuming after step 4" in done.stderr
        assert "differently" not in done.stderr
        assert losses() == pytest.approx(expected, rel=1e-4)
        (run / "checkpoints" / "step-00000008.safetensors").unlink()


def test_the_stored_run_of_version_2_resumes(whelp, tmp_path):
    run = shutil.copytree(STORED / "run-v2", tmp_path / "run")
    done = whelp("train", "--out", run, "--resume", "--steps", 8)
    assert "resuming after step 4" in done.stderr
    assert "differently" not in done.stderr
    assert "of 8" in done.stdout
