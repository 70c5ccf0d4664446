"""`whelp data`, the flags that say how rows are read, and which rows are held out."""

import json
import os
import pty
import shutil
import subprocess

import pytest
import transformers
from tuning import COMMON, END, UNSET, chat, ids_of, write_chats, write_tokenizer

OTHER_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**COMMON, **sizes, max_position_embeddings=4096)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return write_tokenizer(folder)


def write_rows(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def numbered(numbers):
    return [{"messages": chat(f"Question {number}?", f"Answer {number}.")} for number in numbers]


def test_ids_and_labels_need_no_weights(whelp, base, tmp_path):
    model = shutil.copytree(base, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    report = whelp.json("data", write_chats(tmp_path / "chats.jsonl"), "--model", model, "--limit", 2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    first, _ = report["rows"]
    assert first["ids"] == ids_of(tokenizer, chat("Who are you?", "I am Fenn, a wolf."))
    answer = [*tokenizer("I am Fenn, a wolf.").input_ids, END]
    assert first["labels"] == [-100] * (len(first["ids"]) - len(answer)) + answer
    assert report["counts"]["rows"] == 4


def test_it_counts_copies_and_says_what_is_cut_or_skipped(whelp, base, tmp_path):
    odd = [chat("long " * 30, "late"), chat("Hi", "long " * 30), chat("No answer")]
    data = write_rows(tmp_path / "rows.jsonl", [*({"messages": turns} for turns in odd), *numbered([1, 2, 1, 1])])
    args = ("data", data, "--model", base, "--context", 64)
    report = whelp.json(*args)
    expected = {"rows": 7, "examples": 6, "skipped": 2, "cut": 1, "duplicates": 2, "held_out": 0}
    assert report["counts"].items() >= expected.items()
    assert [(len(row["ids"]), max(row["labels"]) > 0) for row in report["rows"][:2]] == [(65, False), (65, True)]
    assert [(bin["most_tokens"], bin["examples"]) for bin in report["lengths"]] == [(64, 4), (128, 0), (256, 2)]

    done = whelp(*args)
    for cause in ("line 3: skipped", "ends before the answer starts", "cut 1 of 6"):
        assert cause in done.stderr
    assert "  masked  | user: Question 1?<|end|>assistant: \n  learned | Answer 1.<|end|>\n" in done.stdout
    assert "\x1b" not in done.stdout


def test_a_terminal_gets_colour_but_none_from_the_rows(whelp, base, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"messages": chat("Hi", "\x1b[2Jgone")}])
    reader, writer = pty.openpty()
    env = {name: value for name, value in os.environ.items() if name != "NO_COLOR"} | {"TERM": "xterm"}
    subprocess.run(whelp.command("data", data, "--model", base), stdout=writer, env=env, check=True)
    assert "\x1b[32m  learned | ␛[2Jgone<|end|>\x1b[0m" in os.read(reader, 4096).decode()
    os.close(reader)
    os.close(writer)


def test_a_text_is_shown_in_windows(whelp, verse):
    report = whelp.json("data", verse, "--tokenizer", "byte", "--context", 8, "--limit", 2)
    text = verse.read_bytes()
    assert [bytes(row["ids"]) for row in report["rows"]] == [text[:9], text[8:17]]
    assert report["counts"]["tokens"] == len(text)


def test_the_three_flags_reach_data_train_and_eval(whelp, new_run, base, tmp_path):
    pairs = [(f"Question {number}?", f"Answer {number}.") for number in range(4)]
    table = write_rows(tmp_path / "faq.jsonl", [{"question": q, "answer": a} for q, a in pairs])
    system = [{"role": "system", "content": "Be brief."}]
    chats = write_rows(tmp_path / "chats.jsonl", [{"messages": system + chat(*pair)} for pair in pairs])
    template = tmp_path / "other.jinja"
    template.write_text("\ufeff" + OTHER_TEMPLATE)
    flags = ("--columns", "prompt=question, completion=answer", "--system", "Be brief.", "--chat-template", template)

    rows = whelp.json("data", table, "--model", base, *flags)["rows"]
    run = new_run(data=table, model=base, **UNSET | {"steps": 2})
    shown = whelp(*run.args(), *flags).stderr
    assert "  masked  | [system]Be brief.<|end|>[user]Question 0?<|end|>[assistant]\n  learned | Answer 0." in shown
    assert whelp.json("data", chats, "--model", run.out)["rows"] == rows
    assert whelp.json("eval", run.out, table, *flags) == whelp.json("eval", run.out, chats)
    template.unlink()
    assert whelp.json("train", "--out", run.out, "--resume", "--steps", 3)["steps"] == 3

    bare = whelp("data", table, "--model", base, *flags[:2], "--chat-template", "none").stdout
    assert "  masked  | Question 0?\n  learned | Answer 0.</s>\n" in bare


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--columns", "question"), "prompt=question"),
        (("--columns", "prompt=a,Prompt=b"), "twice"),
        (("--chat-template", "absent.jinja"), "absent.jinja"),
        (("--chat-template", "tokenizer_config.json"), "is JSON"),
        (("--chat-template", "config.json"), "not a chat template"),
        (("--limit", -1), "0 or more"),
    ],
)
def test_bad_flags_are_refused(whelp, base, tmp_path, flags, cause):
    assert cause in whelp.refusal("data", write_chats(tmp_path / "chats.jsonl"), "--model", base, *flags, cwd=base)


def test_rows_are_held_out_by_content_and_not_by_place(whelp, new_run, base, tmp_path):
    def held_out_tokens(rows):
        run = new_run(data=write_rows(tmp_path / "rows.jsonl", rows), model=base, **UNSET, val=0.1, dry_run=True)
        return whelp.json(*run.args())["val_tokens"]

    rows = [{"messages": chat("x" * number, "y")} for number in range(1, 101)]
    once = held_out_tokens(rows)
    assert once > 0
    assert held_out_tokens(rows[::-1]) == once
    assert held_out_tokens([*rows, *rows[3:], *rows[:3]]) == 2 * once


def test_a_data_sets_own_split_wins_unless_val_is_given(whelp, new_run, base, tmp_path):
    write_rows(tmp_path / "set" / "train.jsonl", numbered(range(10, 50)))
    own = write_rows(tmp_path / "set" / "validation.jsonl", numbered([60, 61]))
    run = new_run(data=own.parent, model=base, **UNSET | {"steps": 2, "keep": "last"})
    assert whelp.json(*run.args(val=0, dry_run=True))["val_tokens"] == 0
    whelp(*run.args())
    loss = whelp.json("train", "--out", run.out, "--resume", "--steps", 3)["best_val_loss"]
    assert loss == pytest.approx(whelp.json("eval", run.out, own)["loss"], rel=1e-4)


def test_the_default_context_holds_99_rows_in_100_if_the_memory_does(whelp, new_run, base, tmp_path):
    lengths = [*range(100, 190), *range(2900, 2909), 3900]
    data = write_rows(tmp_path / "rows.jsonl", [{"messages": chat("x" * length, "y")} for length in lengths])
    run = new_run(data=data, model=base, **UNSET, dry_run=True, device="cpu")
    assert whelp.json(*run.args())["context"] == whelp.json("data", data, "--model", base)["context"] == 2944

    least = whelp.json(*run.args(context=2600, batch_size=1, grad_accum=2, recompute=True))["memory_bytes"]["total"]
    done = whelp(*run.args(max_memory=least / 2**30, json=True))
    assert "the rows want a context of 2944" in done.stderr
    assert 2048 < json.loads(done.stdout)["context"] < 2944


def test_a_run_of_version_1_gets_the_context_that_its_rows_now_need(whelp, new_run, base, tmp_path):
    """That version trained prompts bare, and fitted the context to them."""
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Who is it?", "completion": "Fenn."}])
    run = new_run(data=data, model=base, **UNSET | {"steps": 2})
    whelp(*run.args(chat_template="none"))
    settings = run.out / "run.toml"
    assert "context = 16" in settings.read_text()
    settings.write_text(
        settings.read_text().replace("version = 2", "version = 1").replace('chat_template = "none"', "")
    )
    done = whelp(*run.args(resume=True, steps=3))
    assert "context grows from 16 to 48" in done.stderr
    assert "  learned | Fenn.<|end|>" in done.stderr
    assert "differently" not in whelp(*run.args(resume=True, steps=4)).stderr
