"""Data sets through the command line, and their ids and losses against transformers'."""

import csv
import gzip
import io
import json
import os
import struct

import pytest
import torch
from downloading import TOKENIZER, downloaded
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

PAIRS = [(f'Who runs, "{i}"?\n', f"The wolf; café {'and ' * (i % 5)}moon\u2028{i}.") for i in range(24)]
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
NEW = {"tokenizer": "bpe:280", "context": 64, "steps": 3, "warmup": 1}


def json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("Prompt", "COMPLETION"), *PAIRS])
    return text.getvalue()


def write(path, contents):
    path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return path


def test_every_form_of_the_rows_trains_the_same_model(whelp, new_run, tmp_path):
    clean = new_run("clean", write(tmp_path / "clean.jsonl", json_lines(ROWS)), **NEW)
    assert 0 < whelp.json(*clean.args())["padding"] < 1
    forms = {
        "loose.jsonl": json_lines(ROWS).replace("}\n", "}\r\n\r\n").strip().encode("utf-16"),
        "array.json.gz": gzip.compress(json.dumps(ROWS, indent=2).encode()),
        "sheet.csv": ("Export;\r\n" + table(";")).encode("utf-8-sig"),
        "sheet.tsv": table("\t"),
    }
    for name, contents in forms.items():
        run = new_run(f"run of {name}", write(tmp_path / name, contents), **NEW)
        whelp(*run.args())
        assert run.metrics() == clean.metrics(), name
    piped = new_run("piped", "-", **NEW)
    whelp(*piped.args(), input=json_lines(ROWS))
    assert piped.metrics() == clean.metrics()


def test_a_run_on_rows_resumes_within_an_epoch_and_only_on_its_rows(whelp, new_run, tmp_path):
    data = write(tmp_path / "rows.jsonl", json_lines(ROWS))
    settings = {**NEW, "schedule": "constant", "batch_size": 2, "keep": "last"}
    whole, broken = new_run("whole", data, **settings), new_run("broken", data, **settings)
    whelp(*whole.args(steps=12))
    whelp(*broken.args(steps=2))
    whelp(*broken.args(steps=12, resume=True))
    assert (broken.out / "model.safetensors").read_bytes() == (whole.out / "model.safetensors").read_bytes()
    write(data, json_lines([{"text": prompt + completion} for prompt, completion in PAIRS]))
    assert "other data" in whelp.refusal(*broken.args(steps=13, resume=True))


def test_a_refusal_comes_before_any_training(whelp, new_run, tmp_path):
    run = new_run(data=write(tmp_path / "rows.jsonl", json_lines([*ROWS, {"question": "q"}])), **NEW)
    assert "rows.jsonl', line 25: the row has 'question'" in whelp.refusal(*run.args())
    write(run.data, json_lines(ROWS))
    assert "no row is left of 24 rows" in whelp.refusal(*run.args(context=2))
    assert not run.metrics()


def test_token_files_score_as_their_text_does(whelp, new_run, verse, tmp_path):
    run = new_run(**NEW)
    whelp(*run.args())
    ids = whelp.json("tokenize", run.out, verse)["ids"]

    def llm_c(magic, version, kind, part):
        return struct.pack(f"<3i1012x{len(part)}{kind}", magic, version, len(part), *part)

    bare = write(tmp_path / "train.bin", struct.pack(f"<{len(ids)}H", *ids))
    (tmp_path / "shards").mkdir()
    write(tmp_path / "shards/0.bin", llm_c(20240520, 1, "H", ids[:1001]))
    write(tmp_path / "shards/1.bin", llm_c(20240801, 7, "I", ids[1001:]))
    expected = whelp.json("eval", run.out, verse)
    assert whelp.json("eval", run.out, bare) == expected
    assert whelp.json("eval", run.out, tmp_path / "shards") == expected
    assert "outside the vocabulary" in whelp.refusal("eval", run.out, write(bare, struct.pack("<2H", 1, 280)))


def test_a_large_text_is_cached_and_a_pipe_is_not(whelp, new_run, verse, tmp_path):
    text = verse.read_text(encoding="utf-8") * 1000
    assert len(text) > 16 << 20
    (tmp_path / "tmp").mkdir()
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache"), "TMPDIR": str(tmp_path / "tmp")}
    runs = [new_run(name, data, eval_tokens=100) for name, data in [("piped", "-"), ("first", tmp_path / "a.txt")]]
    write(tmp_path / "a.txt", text)
    whelp(*runs[0].args(), input=text, env=env)
    assert not list(tmp_path.glob("cache/whelp/tokens/*")) + list(tmp_path.glob("tmp/whelp-*"))
    whelp(*runs[1].args(), env=env)
    assert len(list(tmp_path.glob("cache/whelp/tokens/*"))) == 1
    assert runs[0].metrics() == runs[1].metrics()


@pytest.fixture(scope="module")
def instruct(tmp_path_factory):
    """A tiny random model with a real tokenizer and chat template, whose padding is its end token."""
    tokenizer = AutoTokenizer.from_pretrained(downloaded("HuggingFaceTB/SmolLM2-135M-Instruct", TOKENIZER))
    assert tokenizer.pad_token_id == tokenizer.eos_token_id
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=256, initializer_range=0.3, **sizes)
    folder = tmp_path_factory.mktemp("instruct")
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def test_packed_rows_score_as_transformers_scores_each_alone(whelp, instruct, tmp_path):
    tokenizer, model = AutoTokenizer.from_pretrained(instruct), AutoModelForCausalLM.from_pretrained(instruct)
    end = tokenizer.eos_token_id

    def chat_ids(messages, **options):
        return tokenizer.apply_chat_template(messages, return_dict=True, **options)["input_ids"]

    rows, samples = [], []
    for first in range(6):
        turns = [text for pair in PAIRS[first : first + 1 + first % 2] for text in pair]
        messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]
        ids = chat_ids(messages)
        starts = [len(chat_ids(messages[:i], add_generation_prompt=True)) for i in range(1, len(messages), 2)]
        rows.append({"messages": messages})
        samples.append((ids, [i for start in starts for i in range(start, ids.index(end, start) + 1)]))
    for prompt, completion in PAIRS[:3]:
        ids = [*tokenizer.encode(prompt + completion), end]
        rows += [{"prompt": prompt, "completion": completion}, {"text": prompt + completion}]
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
        chat, start = chat_ids(messages), len(chat_ids(messages[:1], add_generation_prompt=True))
        samples += [(chat, range(start, chat.index(end, start) + 1)), (ids, range(1, len(ids)))]

    losses = []
    with torch.no_grad():
        for ids, scored in samples:
            log_chances = model(torch.tensor([ids])).logits[0].log_softmax(-1)
            losses += [-log_chances[i - 1, ids[i]].item() for i in scored]
    data = write(tmp_path / "rows.jsonl", json_lines(rows))
    result = whelp.json("eval", instruct, data, "--device", "cpu", "--precision", "f32")
    assert result["tokens"] == len(losses)
    assert result["loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-5)


def test_the_locale_changes_nothing(whelp, new_run, tmp_path):
    data = tmp_path / "d\u00e9j\u00e0 vu.txt"
    data.write_text("\u00c7a va? \u0130yi, 1.5 \u20ac.\n" * 200, encoding="utf-8")
    models = set()
    for index, locale in enumerate(["C", "C.UTF-8", "tr_TR.ISO-8859-9"]):
        run = new_run(f"run{index}", data=data, steps=3)
        whelp(*run.args(), env=os.environ | {"LC_ALL": locale})
        models.add((run.files()["tokenizer.json"], run.files()["model.safetensors"]))
    assert len(models) == 1
