"""The conventions of the command line: streams, statuses, terminals and pipes."""

import fcntl
import json
import math
import os
import pty
import re
import struct
import termios
from pathlib import Path

import pytest


@pytest.fixture
def model(whelp, new_run):
    run = new_run("model", steps=40)
    whelp(*run.args())
    return run.out


def on_terminal(start, *args, columns=80):
    """All that a command writes to a terminal of this width."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    process = start(*args, stdout=theirs, stderr=theirs, env={**os.environ, "TERM": "xterm", "LC_ALL": "C.UTF-8"})
    os.close(theirs)
    output = b""
    try:
        while chunk := os.read(ours, 65536):
            output += chunk
    except OSError:  # how Linux says that the other end has closed
        pass
    os.close(ours)
    assert process.wait() == 0, output
    return output.decode()


def test_version_and_help(whelp):
    assert re.fullmatch(r"whelp \d+\.\d+\.\d+\n", whelp("--version").stdout)
    flags = {
        "train": "--grad-accum",
        "generate": "--top-p",
        "chat": "--system",
        "eval": "--context",
        "export": "--format",
    }
    for command, flag in flags.items():
        assert command in whelp("--help").stdout
        assert flag in whelp(command, "--help").stdout


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((), "generate"),
        (("trian",), "trian"),
        (("train",), "name the text"),
        (("train", "text", "--steps"), "--steps"),
        (("train", "text", "--resume=maybe"), "--resume"),
        (("train", "text", "--out", "--resume"), "looks like a flag"),
        (("train", "text", "--config", ""), '--config takes a path, but "" is empty'),
        (("tokenize", "model", "text", "--out", ""), '--out takes a path, but "" is empty'),
        (("generate",), "MODEL"),
        (("generate", "no such folder"), "no such folder"),
        (("generate", "model", "--seed", "-1"), "--seed"),
        (("generate", "model", "--top-k", "many"), "--top-k"),
        (("generate", "model", "--threads", 2**32), "--threads"),
        (("eval", "model"), "DATA"),
        (("export",), "MODEL"),
    ],
)
def test_bad_usage(whelp, args, message):
    assert message in whelp.refusal(*args)


def test_a_switch_can_turn_off_what_a_config_turned_on(whelp, new_run, tmp_path):
    (tmp_path / "config.toml").write_text("recompute = true\ndecay_vectors = true\n")
    run = new_run(config=tmp_path / "config.toml", steps=1)
    whelp(*run.args(), "--decay_vectors=false")
    assert {"recompute = true", "decay_vectors = false"} < set((run.out / "run.toml").read_text().splitlines())


def test_generate_prints_the_prompt_and_json_the_continuation(whelp, model):
    args = ("generate", model, "--prompt", "the wolf", "--max_tokens=40", "--seed", 3)
    result = whelp.json(*args)
    assert list(result) == ["text", "ids", "tokens_per_s", "seed"]
    assert len(result["text"]) == len(result["ids"]) == 40
    done = whelp(*args)
    assert done.stdout == "the wolf" + result["text"] + "\n"
    assert "window" in done.stderr
    assert whelp.json(*args, "--stop", "#", "--stop", " ")["text"] == result["text"].split(" ")[0]
    assert whelp.json(*args, "--seed", 4)["text"] != result["text"]
    assert "'ß'" in whelp.refusal("generate", model, "--prompt", "aß")


def test_eval(whelp, model, verse):
    result = whelp.json("eval", model, verse)
    assert list(result) == ["loss", "perplexity", "tokens", "bits_per_byte"]
    assert result["perplexity"] == pytest.approx(math.exp(result["loss"]))
    assert result["tokens"] == len(verse.read_text(encoding="utf-8")) - 1
    bits = result["loss"] * result["tokens"] / math.log(2)
    assert result["bits_per_byte"] == pytest.approx(bits / verse.stat().st_size, rel=1e-3)
    assert f"{result['loss']:.4f}" in whelp("eval", model, "-", input=verse.read_text(encoding="utf-8")).stdout


def test_a_path_in_brackets_is_no_list(whelp, model, tmp_path):
    (tmp_path / "[a,b]").write_text("the wolf")
    assert whelp.json("eval", model, "[a,b]", cwd=tmp_path)["tokens"] == 7


def test_any_bytes_stay_harmless(whelp, start, new_run, tmp_path):
    data = tmp_path / os.fsdecode(b"\xff.txt")
    data.write_bytes(b"\x1b[2J\x07\xc2\x9b\xff\r" * 200)
    run = new_run(data=data, tokenizer="byte", steps=60, sample_every=60, sample_prompt="\x1b[2J")
    shown = whelp(*run.args()).stderr
    assert "␛[2J␇" in shown
    assert not re.search("[\x1b\x07\x9b\r]", shown)

    args = ("generate", run.out, "--prompt", "\x1b[2J", "--temperature", 0, "--max-tokens", 9)
    assert whelp.json(*args)["text"] == "\x07\x9b\ufffd\r\x1b[2J"
    assert "␛[2J␇\ufffd\ufffd␍␛[2J" in on_terminal(start, *args)
    for prompt in ("--top_k", "[a,b]", "-x"):
        assert whelp("generate", run.out, "--prompt", prompt, "--max-tokens", 1).stdout.startswith(prompt)
    assert len(whelp.json("generate", run.out, "--prompt=", "--max-tokens", 1)["ids"]) == 1


def test_progress_is_plain_off_a_terminal(whelp, new_run):
    errors = whelp(*new_run().args(), encoding=None, errors=None).stderr.decode()
    assert re.search(r"^step  1/20  loss [\d.]+  [\d.kM]+ tokens/s  [\d:]+ left$", errors, re.MULTILINE)
    assert not re.search("[\x1b\r]", errors)


@pytest.mark.parametrize("columns", [8, 30, 80, 200])
def test_the_bar_fits_its_terminal(start, new_run, columns):
    output = on_terminal(start, *new_run().args(), columns=columns)
    bars = [re.sub("\x1b\\[[\\d;]*m", "", bar) for bar in re.findall("\r(step[^\r\n]*)\x1b\\[K", output)]
    assert bars
    assert all(len(bar) < columns for bar in bars)
    assert all(("─" in bar or "━" in bar) and "tokens/s" in bar for bar in bars) == (columns >= 80)


def test_generate_streams_and_stops_at_a_closed_pipe(start, model):
    process = start("generate", model, "--max-tokens", 10**9)
    assert len(process.stdout.read(100)) == 100
    process.stdout.close()
    assert process.wait(timeout=60) == 0
    assert b"error" not in process.stderr.read()


def test_training_outlives_the_reader_of_its_progress(start, new_run):
    process = start(*new_run().args(json=True))
    process.stderr.close()
    assert json.loads(process.stdout.read())["steps"] == 20
    assert process.wait() == 0


def test_a_result_that_cannot_be_written_is_an_error(start, model):
    with Path("/dev/full").open("wb") as full:
        process = start("generate", model, "--max-tokens", 1, stdout=full)
    assert b"standard output" in process.stderr.read()
    assert process.wait() == 1
