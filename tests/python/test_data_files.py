"""Data sets as the hub lays them out, in a folder or on a mock hub; tables with stray quotes; token files."""

import datetime
import gzip
import hashlib
import json
import os
import random
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import Run
from huggingface_hub import hf_hub_download, scan_cache_dir

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content or '' }}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}"
    "{% if m.role == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
CARD = b"---\nlicense: mit\n---\n# Wolves\n\nChats about wolves.\n"
COMMIT = "c0ffee" * 6 + "0123"
NAME = "hf://datasets/den/wolves"


def chat(i):
    arguments = {"count": i, "loud": True} if i % 2 else {"weight": 2.0, "where": ["den", "wood"]}
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "howl", "arguments": arguments}}]}
    answer = {"role": "assistant", "content": f'The "wolf"\\ {i}\n\tcafé 😀'}
    return {"messages": [{"role": "user", "content": f"Who is {i}?"}, answer if i % 3 else call]}


def texts(word, count=3):
    return [{"text": f"{word} {i} runs under the moon"} for i in range(count)]


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def parquet(rows, **options):
    sink = pa.BufferOutputStream()
    pq.write_table(rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows), sink, **options)
    return sink.getvalue().to_pybytes()


def write(folder, files):
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents)
    return folder


@pytest.fixture(scope="module")
def model(whelp, verse, tmp_path_factory):
    run = Run(
        verse, tmp_path_factory.mktemp("model") / "run", {"tokenizer": "bpe:280", "context": 256, "device": "cpu"}
    )
    whelp(*run.args(steps=1, warmup=0))
    (run.out / "chat_template.jinja").write_text(TEMPLATE)
    return run.out


@pytest.fixture
def shown(whelp, model):
    """The ids and labels of every row."""

    def show(*args, **options):
        rows = whelp.json("data", *args, "--model", model, "--limit", 1000, **options)["rows"]
        return [(row["ids"], row["labels"]) for row in rows]

    return show


@pytest.fixture
def refusal(whelp, model):
    return lambda *args, **options: whelp.refusal("eval", model, *args, "--device", "cpu", **options)


def test_json_lines_parquet_and_zstd_give_the_same_ids(shown, tmp_path):
    rows = [chat(i) for i in range(150)]
    lines = json_lines(rows)
    clean = shown(write(tmp_path, {"clean.jsonl": lines}) / "clean.jsonl")
    assert len(clean) == len(rows)
    table = pa.Table.from_pylist(rows)
    assert table["messages"][0][1]["content"].as_py() is None

    def shards(codec):
        parts = [parquet(table.slice(50 * i, 50), compression=codec, row_group_size=20) for i in range(3)]
        return {f"data/train-0000{i}-of-00003.parquet": part for i, part in enumerate(parts)}

    forms = {
        "snappy": shards("snappy"),
        "zstd": shards("zstd"),
        "frames": {"train.jsonl.zst": zstd(lines[:999]) + zstd(lines[999:])},
    }
    for name, files in forms.items():
        assert shown(write(tmp_path / name, {"README.md": CARD, **files})) == clean, name
    assert shown("-", input=parquet(table).decode(errors="surrogateescape")) == clean


def test_parquets_other_types_are_read_or_named(whelp, model, shown, refusal, tmp_path):
    words = pa.array([row["text"] for row in texts("wolf")])
    clean = shown(write(tmp_path, {"clean.jsonl": json_lines(texts("wolf"))}) / "clean.jsonl")
    others = {
        "day": [datetime.date(2020, 1, 1)] * 3,
        "image": [{"bytes": b"\x89PNG\xff"}] * 3,
        "score": [float("nan"), 1.5, None],
        "tags": pa.array([[("a", 1)], [], None], pa.map_(pa.string(), pa.int8())),
    }
    path = tmp_path / "rows.parquet"
    for column in (words.dictionary_encode(), words.cast(pa.large_string()), words.cast(pa.binary())):
        path.write_bytes(parquet(pa.table({"text": column, **others})))
        assert shown(path) == clean
    assert "'day', 'image', 'score', 'tags'" in whelp("data", path, "--model", model).stderr
    path.write_bytes(parquet(pa.table({"body": words})))
    assert shown(path, "--columns", "text=body") == clean
    path.write_bytes(parquet(pa.table({"text": [b"fine", b"\xff\xfe"]})))
    assert "rows.parquet', row 2: 'text'" in refusal(path)


@pytest.mark.parametrize(
    "names",
    [
        (
            "data/train-00000-of-00001.parquet",
            "data/validation-00000-of-00001.parquet",
            "data/test-00000-of-00001.parquet",
        ),
        ("train/0.jsonl.zst", "dev/0.jsonl.zst", "test/0.jsonl.zst"),
        ("wolves_Train.jsonl", "wolves_test.jsonl", "all.jsonl"),
    ],
)
def test_a_folder_trains_on_train_and_validates_on_what_is_held_out(whelp, new_run, model, tmp_path, names):
    splits = [texts("wolf", 20), texts("river", 5), texts("moon", 7)]
    encode = {".parquet": parquet, ".zst": lambda rows: zstd(json_lines(rows)), ".jsonl": json_lines}
    files = {name: encode[Path(name).suffix](rows) for name, rows in zip(names, splits, strict=True)}
    folder = write(tmp_path / "set", {"README.md": CARD, "load.py": b"print(1)\n", **files})
    write(tmp_path, {"a.jsonl": json_lines(splits[0]), "b.jsonl": json_lines(splits[1])})

    settings = {"tokenizer": "byte", "context": 64, "steps": 2, "warmup": 1}
    named, found = new_run("named", tmp_path / "a.jsonl", **settings), new_run("found", folder, **settings)
    whelp(*named.args(val=tmp_path / "b.jsonl"))
    assert "1 about the data" in whelp(*found.args()).stderr
    assert found.metrics() == named.metrics()
    scores = [whelp.json("eval", model, data, "--device", "cpu")["loss"] for data in (folder, tmp_path / "b.jsonl")]
    assert scores[0] == scores[1]


def test_a_folder_without_training_data_is_refused(whelp, new_run, tmp_path):
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
    for i, (files, cause) in enumerate(
        [
            ({"data.arrow": b"ARROW1\0\0"}, "there is no text"),
            ({"test.jsonl": json_lines(texts("wolf"))}, "no train split"),
            ({"train-0.parquet": parquet(texts("wolf")), "train-1.parquet": pointer}, "train-1.parquet' is a Git LFS"),
            (
                {"train-0.parquet": parquet(texts("wolf")), "train-1.parquet": bytes(99)},
                "train-1.parquet' is a damaged",
            ),
        ]
    ):
        folder = write(tmp_path / f"set{i}", {"README.md": CARD * 50, **files})
        assert cause in whelp.refusal(*new_run(f"run{i}", folder).args())


def test_plain_text_has_splits_only_if_every_file_names_one(whelp, model, verse, tmp_path):
    def notices():
        return whelp("eval", model, tmp_path, "--device", "cpu").stderr

    write(tmp_path, {f"wiki.{split}.txt": verse.read_bytes()[:600].rpartition(b" ")[0] for split in ("train", "test")})
    assert "read 1 file of the test split" in notices()
    write(tmp_path, {"main.py": b"print(1)\n"})
    assert "read 3 files" in notices()


def test_a_missing_shard_is_told(whelp, model, tmp_path):
    write(tmp_path, {f"train-0000{i}-of-00003.parquet": parquet(texts("wolf")) for i in (0, 2)})
    assert "has only 2 of its 3 shards" in whelp("eval", model, tmp_path, "--device", "cpu").stderr


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 0x40]) + data[at + 1 :]


def nested(depth):
    value = 1
    for _ in range(depth):
        value = {"a": value}
    return value


BAD_FILES = {
    "cut.parquet": (lambda: parquet(texts("wolf"))[:-9], "is a damaged Parquet file"),
    "empty.parquet": (lambda: b"", "is a damaged Parquet file"),
    "footer.parquet": (lambda: parquet(texts("wolf"))[:-8] + b"\xff\xff\xff\x7fPAR1", "is a damaged Parquet file"),
    "flip.parquet": (lambda: flipped(parquet(texts("wolf"), write_page_checksum=True), 50), "checksum"),
    "deep.parquet": (lambda: parquet([{"text": "a", "a": nested(70)}], store_schema=False), "nested over 64 deep"),
    "deeper.parquet": (lambda: parquet([{"a": nested(200)}], store_schema=False), "a column that is nested over"),
    "groups.parquet": (lambda: parquet(texts("wolf", 20_001), row_group_size=1), "over 20000 row groups"),
    "long.parquet": (lambda: parquet([{"text": "a" * (65 << 20)}], compression="zstd"), "row 1: the row is over 64"),
    "many.parquet": (lambda: parquet(pa.table({"text": pa.nulls(5_000_000, pa.string())})), "decompression bomb"),
    "same.parquet": (
        lambda: parquet([{"text": "a", "x": "a" * (1 << 20)}] * 80, compression="zstd"),
        "decompression bomb",
    ),
    "cut.jsonl.zst": (lambda: zstd(json_lines(texts("wolf")))[:-3], "is a truncated zstd file"),
    "tail.jsonl.zst": (lambda: zstd(json_lines(texts("wolf"))) + b"and more", "is a damaged zstd file"),
    "bomb.jsonl.zst": (lambda: zstd(b"\n" * (16 << 20)) * 10_000, "decompression bomb"),
    "bomb.jsonl.gz": (lambda: gzip.compress(b" " * (4 << 20)) * 100, "decompression bomb"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_damaged_or_oversized_file_is_refused_by_name(refusal, tmp_path, name):
    make, cause = BAD_FILES[name]
    message = refusal(write(tmp_path, {name: make()}) / name)
    assert name in message
    assert cause in message


@pytest.mark.parametrize("delimiter", ["\t", ",", ";"])
def test_a_stray_quote_is_refused_until_the_user_says_what_it_is(shown, refusal, tmp_path, delimiter):
    pairs = [("Greet.", '"Hello'), ("A pet?", "A cat."), ("How wide?", 'About 12"'), ("A fish?", "A cod.")]
    lines = [delimiter.join(pair) for pair in [("prompt", "completion"), *pairs]]
    path = write(tmp_path, {"rows.tsv": "\n".join(lines).encode()}) / "rows.tsv"

    def as_json(pairs):
        rows = [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
        return shown(write(tmp_path, {"rows.jsonl": json_lines(rows)}) / "rows.jsonl")

    message = refusal(path)
    assert "rows.tsv', lines 2 to 4" in message
    assert "--format unquoted" in message
    assert shown(path, "--format", "unquoted") == as_json(pairs)
    swallowed = [("Greet.", "\n".join(["Hello", *lines[2:4]]).removesuffix('"')), pairs[-1]]
    assert shown(path, "--format", "quoted") == as_json(swallowed)

    path.write_text("\n".join([lines[0], f'Say it.{delimiter}"He said ""no""."', *lines[1:]]))
    assert "lines 3 to 5" in refusal(path)
    assert shown(path, "--format", "quoted") == as_json([("Say it.", 'He said "no".'), *swallowed])


def test_one_column_is_believed_if_it_keeps_to_the_rules_of_quoting(whelp, model, shown, refusal, tmp_path):
    joined = b'text\n"Hello\nAbout 12"\n'
    write(tmp_path, dict.fromkeys(("rows.csv", "rows.tsv"), joined))
    assert len(shown(tmp_path / "rows.csv")) == 1
    assert "line 2: a quote joins several lines" in whelp("data", tmp_path / "rows.csv", "--model", model).stderr
    assert "lines 2 to 3" in refusal(tmp_path / "rows.tsv")
    for unquoted in (b"Yes, please\n", b'A 7" nail\n'):
        assert "lines 2 to 3" in refusal(write(tmp_path, {"rows.csv": joined + unquoted}) / "rows.csv")


def test_token_files_that_give_another_tokenizer_away_are_refused(whelp, new_run, model, refusal, verse, tmp_path):
    ids = random.Random(0).choices(range(280), k=600)
    write(tmp_path, {f"{code}.bin": struct.pack(f"<600{code}", *ids) for code in "HIq"})
    whelp("eval", model, tmp_path / "H.bin", "--device", "cpu")
    assert "I.bin' seems to hold ids of 32 bits" in refusal(tmp_path / "I.bin")
    assert "q.bin' seems to hold ids of 32 bits" in refusal(tmp_path / "q.bin")

    other = new_run(tokenizer="char", steps=1, warmup=0)
    whelp(*other.args())
    whelp("tokenize", other.out, verse, "--out", tmp_path / "other.bin")
    assert "other.bin' was written by another tokenizer" in refusal(tmp_path / "other.bin")


def test_a_token_file_that_shrinks_ends_the_run_with_an_error(whelp, model, verse, start, tmp_path):
    tokens = tmp_path / "tokens.bin"
    whelp("tokenize", model, verse, "--out", tokens)
    run = Run(tokens, tmp_path / "run", {"layers": None, "heads": None, "width": None, "steps": 1_000_000})
    process = start(*run.args(model=model))
    run.wait_for_step(10, process)
    os.truncate(tokens, 0)
    message = process.communicate(timeout=60)[1].decode()
    assert process.returncode == 1, message
    assert "tokens.bin' shrank" in message


def test_the_token_cache_is_private_and_sees_an_edit_that_keeps_size_and_time(whelp, model, tmp_path):
    path = write(tmp_path, {"rows.jsonl": json_lines([{"text": "x" * 200}] * 11_000)}) / "rows.jsonl"
    env = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    run = Run(path, tmp_path / "run", {"layers": None, "heads": None, "width": None, "steps": 1, "warmup": 0})
    whelp(*run.args(model=model, dry_run=True), env=env)
    (cached,) = (tmp_path / "cache" / "whelp" / "tokens").iterdir()
    modes = [entry.stat().st_mode & 0o777 for entry in (cached, cached.parent)]
    before = path.stat()
    path.write_bytes(path.read_bytes().replace(b"text", b"txet", 1))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "'txet'" in whelp.refusal(*run.args(model=model, dry_run=True), env=env)
    assert modes == [0o600, 0o700]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def answer(self):
        hub, path = self.server, unquote(self.path)
        hub.requests.append((self.command, path))
        if path == "/api/datasets/den/wolves/revision/main":
            body = json.dumps({"sha": hub.commit, "siblings": [{"rfilename": name} for name in hub.files]}).encode()
        else:
            body = hub.files.get(path.removeprefix(f"/datasets/den/wolves/resolve/{hub.commit}/"))
        self.send_response(404 if body is None else 200)
        self.send_header("X-Repo-Commit", hub.commit)
        self.send_header("ETag", f'"{hashlib.sha256(body or b"").hexdigest()}"')
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body or b"")

    do_GET = do_HEAD = answer  # noqa: N815


@pytest.fixture
def hub(tmp_path):
    """A mock on the loopback interface. Its `env` knows no other server."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.commit, server.requests = COMMIT, []
        server.files = {
            ".gitattributes": b"*.parquet filter=lfs\n",
            "README.md": CARD,
            "data/train-00000-of-00002.parquet": parquet(texts("wolf", 10)),
            "data/train-00001-of-00002.parquet": parquet(texts("café", 10)),
            "data/validation é #1.parquet": parquet(texts("river")),
            "data/test.parquet": parquet(texts("moon")),
        }
        server.env = {name: value for name, value in os.environ.items() if "SAN_OPTIONS" in name}
        server.env |= {"HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "0"}
        server.env["HF_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_data_set_on_the_hub_trains_as_its_folder_does(whelp, new_run, hub, tmp_path):
    settings = {"tokenizer": "byte", "context": 64, "steps": 2, "warmup": 1, "schedule": "constant", "device": "cpu"}
    local, remote = new_run("local", write(tmp_path / "set", hub.files), **settings), new_run("hub", NAME, **settings)
    whelp(*local.args())
    whelp(*remote.args(), env=hub.env)
    assert remote.metrics() == local.metrics()
    fetched = [path.split(f"{COMMIT}/")[1] for method, path in hub.requests[1:] if method == "GET"]
    assert fetched == list(hub.files)[2:5]

    cache = tmp_path / "hf" / "hub"
    theirs = hf_hub_download("den/wolves", fetched[0], repo_type="dataset", cache_dir=cache, local_files_only=True)
    assert Path(theirs).read_bytes() == hub.files[fetched[0]]
    assert scan_cache_dir(cache).warnings == []
    hub.requests.clear()
    whelp(*remote.args(steps=3, resume=True), env=hub.env | {"HF_HUB_OFFLINE": "1"})
    assert hub.requests == []


def test_a_data_set_follows_the_hub_and_outlasts_it(shown, hub):
    old = shown(NAME, env=hub.env)
    hub.commit, hub.files = "1" * 40, {"rows.jsonl.zst": zstd(json_lines(texts("new", 2)))}
    new = shown(NAME, env=hub.env)
    assert len(new) == 2
    assert shown(f"{NAME}@{COMMIT}", env=hub.env) == old
    hub.shutdown()
    hub.server_close()
    assert shown(NAME, env=hub.env) == new


def test_a_subset_or_a_file_is_named_by_its_path(shown, refusal, hub):
    hub.files = {"main/train.parquet": parquet(texts("a", 2)), "socratic/train.parquet": parquet(texts("b", 3))}
    assert f"2 subsets, such as 'main' and 'socratic'; name the folder of one, as in '{NAME}/" in refusal(
        NAME, env=hub.env
    )
    assert len(shown(f"{NAME}/main/", env=hub.env)) == 2
    assert len(shown(f"{NAME}@main/socratic/train.parquet", env=hub.env)) == 3


def test_what_the_hub_lacks_or_should_not_list_is_refused(refusal, hub, tmp_path):
    assert "unset HF_HUB_OFFLINE" in refusal(NAME, env=hub.env | {"HF_HUB_OFFLINE": "1"})
    assert "no name of a data set" in refusal("hf://den/wolves", env=hub.env)
    assert "no such data set" in refusal("hf://datasets/den/foxes", env=hub.env)
    assert "has no files" in refusal(f"{NAME}/absent", env=hub.env)
    outside = ("../../../../out.jsonl", "a/../../out.jsonl", str(tmp_path / "out.jsonl"))
    hub.commit, hub.files = "2" * 40, dict.fromkeys(outside, json_lines(texts("out")))
    assert "has no files" in refusal(NAME, env=hub.env)
    assert list(tmp_path.rglob("out.jsonl")) == []
