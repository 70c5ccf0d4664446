"""Downloads from mock hubs on the loopback interface, and once from the real one."""

import hashlib
import json
import os
import random
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import filelock
import pytest
from huggingface_hub import hf_hub_download, scan_cache_dir, try_to_load_from_cache

NAME = "den/wolf"
COMMIT = "c0ffee" * 6 + "0123"
WEIGHTS = "model.safetensors"
FILES = {"config.json": b"{}", "tokenizer.json": b'{"a": 1}', WEIGHTS: random.Random(0).randbytes(700_001)}
DIGEST = hashlib.sha256(FILES[WEIGHTS]).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def answer(self):
        hub = self.server
        name = "listing" if self.path.startswith("/api/models/") else self.path.rsplit("/", 1)[-1]
        hub.requests.append({"method": self.command, "path": unquote(self.path), "name": name, **self.headers})
        reply = hub.reply(name, self.headers.get("Range"))
        hub.tamper(self.command, name, reply)
        status, body, sent = reply.pop("status"), reply.pop("body"), reply.pop("cut", None)
        self.send_response(status)
        for header, value in {"Content-Length": len(body), **reply}.items():
            self.send_header(header, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent])

    do_GET = do_HEAD = answer  # noqa: N815


class Hub(ThreadingHTTPServer):
    """`tamper` may change each reply: its status, its body, its headers, or after how many bytes it is cut."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.commit, self.requests = dict(FILES), COMMIT, []
        self.tamper = lambda method, name, reply: None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *args):
        self.shutdown()
        self.server_close()

    def handle_error(self, *args):
        """Clients hang up on purpose."""

    def reply(self, name, wanted):
        if name == "listing":
            listing = {"sha": self.commit, "siblings": [{"rfilename": file} for file in self.files]}
            return {"status": 200, "body": json.dumps(listing).encode()}
        name = next((file for file in self.files if file.endswith(f"/{name}")), name)
        if name not in self.files:
            return {"status": 404, "body": b"no", "X-Repo-Commit": self.commit, "X-Error-Code": "EntryNotFound"}
        body = self.files[name]
        digest = (hashlib.sha256 if name.endswith((".safetensors", ".gguf")) else hashlib.sha1)(body).hexdigest()
        reply = {"status": 200, "body": body, "X-Repo-Commit": self.commit, "ETag": f'"{digest}"'}
        if wanted:
            start = int(wanted.removeprefix("bytes=").rstrip("-"))
            reply |= {
                "status": 206,
                "body": body[start:],
                "Content-Range": f"bytes {start}-{len(body) - 1}/{len(body)}",
            }
        return reply

    def change(self, method, name, **changes):
        self.tamper = lambda m, n, reply: reply.update(changes) if method in (m, None) and name in (n, None) else None

    def gets(self, name=None):
        return [r for r in self.requests if r["method"] == "GET" and name in (r["name"], None)]


@pytest.fixture
def hub():
    with Hub() as server:
        yield server


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "home é" / ".cache" / "huggingface" / "hub"


@pytest.fixture
def locate(whelp, hub, tmp_path):
    """Runs the probe with nothing of the user's environment, so that it knows no server but the mock."""

    def run(model=NAME, wanted="all", *more, status=0, wait=True, **variables):
        kept = {name: value for name, value in os.environ.items() if "SAN_OPTIONS" in name}
        env = {**kept, "HOME": str(tmp_path / "home é"), "HF_ENDPOINT": hub.url, **variables}
        command = [whelp.program.with_name("whelp_text_probe"), "hub", model, wanted, *more]
        process = subprocess.Popen(
            command, env=env, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8"
        )
        if not wait:
            return process
        folder, run.said = process.communicate(timeout=60)
        assert process.returncode == status, run.said
        return Path(folder) if status == 0 else run.said

    return run


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_multimodal_model_comes_with_its_processor(hub, locate):
    hub.files |= {"config.json": b'{"text_config": {}}', "chat_template.json": b"{ }", "processor_config.json": b"{  }"}
    assert contents(locate()) == hub.files


def test_huggingface_hub_reuses_whelps_downloads(hub, locate, cache):
    hub.files |= {"pytorch_model.bin": b"pickle", "README.md": b"hello"}
    folder = locate()
    assert folder == cache / "models--den--wolf" / "snapshots" / COMMIT
    assert contents(folder) == FILES
    assert (folder / WEIGHTS).readlink() == Path("../../blobs", DIGEST)
    assert f"got {WEIGHTS}: 700001 bytes" in locate.said
    assert hf_hub_download(NAME, WEIGHTS, cache_dir=cache, local_files_only=True) == str(folder / WEIGHTS)
    assert try_to_load_from_cache(NAME, "chat_template.jinja", cache) is not None  # known not to exist
    assert scan_cache_dir(cache).warnings == []
    hub.requests.clear()
    assert locate() == folder
    assert len(hub.requests) == 1


def test_whelp_reuses_huggingface_hubs_downloads(hub, locate, cache):
    for name in FILES:
        hf_hub_download(NAME, name, cache_dir=cache, endpoint=hub.url, token=False)
    hub.requests.clear()
    assert contents(locate(HF_HUB_OFFLINE="1")) == FILES
    assert hub.requests == []
    assert contents(locate()) == FILES
    assert hub.gets() == []


def test_only_wanted_files_are_fetched(hub, locate):
    assert set(contents(locate(NAME, "tokenizer"))) == {"config.json", "tokenizer.json"}
    index = json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors", "c": "1.safetensors"}}).encode()
    wanted = {"config.json": b"{}", "vocab.json": b"v", "merges.txt": b"", f"{WEIGHTS}.index.json": index}
    wanted |= {"1.safetensors": b"1", "2.safetensors": b"2"}
    hub.files = {**wanted, "stray.safetensors": b"3"}
    assert contents(locate("shards")) == wanted
    del hub.files["2.safetensors"]
    assert "has no '2.safetensors'" in locate("fewer", status=2)
    hub.files = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"a"}
    assert contents(locate("adapter")) == hub.files


SHARDS = [f"Q8_0/wolf-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
GGUFS = ["wolf-Q4_K_M.gguf", "wolf-UD-Q4_K_M.gguf", "wolf.f16.gguf", "wolf-BF16.gguf", "mmproj-F16.gguf", *SHARDS]


def test_a_tag_chooses_a_gguf_file_or_its_shards(hub, locate, cache):
    hub.files = {name: name.encode() for name in [*GGUFS, "../up-Q2_K.gguf", "MTP/mtp-wolf-Q8_0.gguf"]}
    snapshot = cache / "models--den--wolf" / "snapshots" / COMMIT
    assert locate(f"{NAME}:q4_k_m") == snapshot / GGUFS[0]
    assert list(contents(snapshot)) == GGUFS[:1]
    assert locate(f"{NAME}:UD-Q4_K_M@{COMMIT}") == snapshot / GGUFS[1]
    assert locate(f"{NAME}@main:F16") == snapshot / GGUFS[2]
    assert locate(f"{NAME}:Q8_0") == snapshot / SHARDS[0]
    assert (snapshot / SHARDS[1]).read_text() == SHARDS[1]
    assert "no GGUF file for 'Q2_K'; it has wolf-BF16.gguf, " in locate(f"{NAME}:Q2_K", status=2)
    assert "as in 'org/name:Q4_K_M'" in locate(NAME, status=2)

    hub.change(None, "listing", status=503)
    assert locate(f"{NAME}:Q8_0") == snapshot / SHARDS[0]
    assert "using the cached copy" in locate.said
    assert locate(f"{NAME}:Q4_K_M", HF_HUB_OFFLINE="1") == snapshot / GGUFS[0]
    (snapshot / SHARDS[1]).unlink()
    assert f"lacks {SHARDS[1]}" in locate(f"{NAME}:Q8_0", status=2, HF_HUB_OFFLINE="1")


def test_a_tag_that_fits_two_models_is_refused(hub, locate):
    hub.files = {"pup-Q4_0.gguf": b"small", "wolf-Q4_0.gguf": b"large"}
    assert "both 'pup-Q4_0.gguf' and 'wolf-Q4_0.gguf'" in locate(f"{NAME}:Q4_0", status=2)
    assert locate(f"{NAME}:wolf-Q4_0.gguf").read_bytes() == b"large"


def test_a_run_pins_the_commit_of_its_gguf_file(whelp, hub, new_run, tmp_path):
    base, run = new_run("base", steps=6), new_run(layers=None, heads=None, width=None, steps=6)
    whelp(*base.args())
    whelp("export", base.out, "--format", "gguf", "--quant", "q8_0", "--out", tmp_path / "a.gguf")
    hub.files = {"wolf-Q8_0.gguf": (tmp_path / "a.gguf").read_bytes()}
    env = {"HOME": str(tmp_path), "HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0"}
    whelp(*run.args(model=f"{NAME}:Q8_0", lora=2, device="cpu"), env=env)
    config = json.loads((run.out / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == (f"{NAME}:Q8_0", COMMIT)
    flags = ("--prompt", "the", "--device", "cpu")
    assert whelp.json("generate", run.out, *flags, env=env | {"HF_HUB_OFFLINE": "1"})["ids"]


def test_pickles_are_refused_by_name(hub, locate):
    hub.files["pytorch_model.bin"] = hub.files.pop(WEIGHTS)
    assert "only as a pickle (pytorch_model.bin)" in locate(status=2)
    assert hub.gets("pytorch_model.bin") == []


def test_revisions_and_updates(hub, locate, cache):
    locate(f"{NAME}@refs/pr/1")
    assert hub.requests[0]["path"] == f"/{NAME}/resolve/refs/pr/1/config.json"
    assert (cache / "models--den--wolf/refs/refs/pr/1").read_text() == COMMIT
    old = locate()
    hub.commit, hub.files[WEIGHTS] = "1" * 40, b"newer"
    hub.change("GET", WEIGHTS, status=503)
    assert locate() == old
    assert "using the cached copy" in locate.said
    hub.change(None, None)
    assert contents(locate())[WEIGHTS] == b"newer"
    assert len(hub.gets("config.json")) == 1
    assert locate(f"{NAME}@{COMMIT}", HF_HUB_OFFLINE="True") == old


@pytest.mark.parametrize(
    ("variable", "below"), [("HF_HUB_CACHE", ""), ("HF_HOME", "hub"), ("XDG_CACHE_HOME", "huggingface/hub")]
)
def test_the_cache_can_move(locate, tmp_path, variable, below):
    assert locate(**{variable: str(tmp_path / "there")}).parents[2] == tmp_path / "there" / below


def test_cut_connections_resume(hub, locate):
    hub.change("GET", WEIGHTS, cut=100_000)
    assert contents(locate()) == FILES
    assert [r.get("Range") for r in hub.gets(WEIGHTS)] == [None] + [f"bytes={i}00000-" for i in range(1, 8)]


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_cancelled_download_resumes(hub, locate, cache, honours_ranges):
    hub.change("GET", WEIGHTS, cut=1000)
    assert "resumes" in locate(NAME, "all", "1000", status=1)
    assert "lacks" in locate(status=2, HF_HUB_OFFLINE="1")
    hub.change("GET", WEIGHTS, **({} if honours_ranges else {"status": 200, "body": FILES[WEIGHTS]}))
    assert contents(locate()) == FILES
    assert hub.gets(WEIGHTS)[-1]["Range"] == "bytes=1000-"
    assert list(cache.rglob("*.incomplete")) == []


def test_a_damaged_part_is_fetched_again(locate, cache):
    (cache / "models--den--wolf/blobs").mkdir(parents=True)
    (cache / f"models--den--wolf/blobs/{DIGEST}.incomplete").write_bytes(b"damage")
    assert contents(locate()) == FILES


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"body": bytes(700_001)}, "wrong SHA-256"),
        ({"body": bytes(700_002)}, "more than the 700001 bytes"),
        ({"body": bytes(5), "status": 200}, "ends after 5 of its 700001 bytes"),
        ({"status": 206, "Content-Range": "bytes 7-9/10"}, "wrong part"),
        ({"status": 500}, "HTTP 500"),
        ({"status": 302, "Location": WEIGHTS}, "more than 10 times"),
    ],
)
def test_bad_files_never_reach_the_cache(hub, locate, cache, changes, message):
    hub.change("GET", WEIGHTS, **changes)
    assert message in locate(status=2)
    assert list(cache.rglob(DIGEST)) == list(cache.rglob(WEIGHTS)) == []


def test_a_busy_hub_is_asked_again(hub, locate):
    hub.tamper = lambda method, name, reply: reply.update(status=429) if len(hub.requests) < 4 else None
    assert contents(locate()) == FILES


@pytest.mark.parametrize("header", ["Retry-After", "RateLimit"])
def test_a_busy_hub_is_left_alone_for_as_long_as_it_asks(hub, locate, header):
    def ask_for(seconds):
        hub.requests.clear()
        busy = {"status": 429, header: seconds if header == "Retry-After" else f'"resolvers";r=0;t={seconds}'}
        hub.tamper = lambda method, name, reply: reply.update(busy) if len(hub.requests) == 1 else None

    ask_for(86_400)
    assert "asks for a wait of 86400 s" in locate(status=2)
    assert len(hub.requests) == 1
    ask_for(0)
    assert contents(locate()) == FILES
    assert "again in 1 s, as the server asks" in locate.said


def test_an_expired_token_does_not_block_a_public_model(hub, locate):
    hub.tamper = lambda method, name, reply: reply.update(status=401) if "Authorization" in hub.requests[-1] else None
    assert contents(locate(HF_TOKEN="expired")) == FILES
    assert locate.said.count("rejects your token") == 1
    hub.change(None, None, status=401)
    assert "check that your token is valid" in locate("private", status=2, HF_TOKEN="expired")


def test_the_token_stays_with_the_hub(hub, locate, cache):
    cache.parent.mkdir(parents=True)
    (cache.parent / "token").write_text("stored\n")
    with Hub() as store:
        linked = {"X-Linked-Etag": f'"{DIGEST}"', "X-Linked-Size": 700_001, "ETag": "other", "body": b""}
        hub.change(None, WEIGHTS, status=302, Location=f"{store.url}/{WEIGHTS}", **linked)
        assert contents(locate()) == FILES
    assert {r["Authorization"] for r in hub.requests} == {"Bearer stored"}
    assert [(r["method"], r.get("Authorization")) for r in store.requests] == [("GET", None)]


def test_the_token_follows_a_redirect_within_the_hub(hub, locate):
    def rename(method, name, reply):
        if hub.requests[-1]["path"].startswith("/wolf/"):
            reply.clear()
            reply.update(status=307, body=b"", Location="/den" + hub.requests[-1]["path"])

    hub.tamper = rename
    assert contents(locate("wolf", HF_TOKEN="secret")) == FILES
    assert {r["Authorization"] for r in hub.requests} == {"Bearer secret"}


def test_a_proxy_is_used(hub, locate):
    with Hub() as proxy:
        assert contents(locate(http_proxy=proxy.url)) == FILES
    assert hub.requests == []


@pytest.mark.parametrize("header", ["ETag", "X-Repo-Commit"])
@pytest.mark.parametrize("value", ["../../../out", "..", ""])
def test_headers_cannot_leave_the_cache(hub, locate, tmp_path, header, value):
    hub.change("HEAD", None, **{header: value})
    assert "does not seem to be a hub" in locate(status=2)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("shard", ["../out.safetensors", "a/b.safetensors", "pytorch_model.bin", 7])
def test_shards_are_safetensors_beside_the_index(hub, locate, shard):
    del hub.files[WEIGHTS]
    hub.files[f"{WEIGHTS}.index.json"] = json.dumps({"weight_map": {"a": shard}}).encode()
    assert "names the shard" in locate(status=2)


@pytest.mark.parametrize(
    "model", ["./run", "a/b/c", "../a", "run/", "a b", "a@../b", "a@", "a--b", "a/m.safetensors", ""]
)
def test_what_can_only_be_a_path_is_not_asked_for(hub, locate, model):
    assert locate(model, status=2).startswith("there is no file or folder")
    assert hub.requests == []


def test_a_path_comes_first(hub, locate, tmp_path):
    (tmp_path / NAME).mkdir(parents=True)
    assert locate() == Path(NAME)
    assert hub.requests == []


@pytest.mark.parametrize(
    ("code", "advice"), [(401, "set HF_TOKEN"), (403, "accept its terms"), (404, "check the spelling")]
)
def test_refusals_give_advice(hub, locate, code, advice):
    hub.change(None, None, status=code, **{"X-Repo-Commit": ""})
    message = locate(status=2)
    assert message.startswith(f"there is no file or folder '{NAME}'")
    assert advice in message


def test_an_unreachable_hub_falls_back_to_the_cache(hub, locate):
    folder = locate()
    hub.__exit__()
    assert locate() == folder
    assert "cannot be reached" in locate.said
    assert "there is no file or folder 'other'" in locate("other", status=2)
    assert "unset HF_HUB_OFFLINE" in locate("other", status=2, HF_HUB_OFFLINE="1")


def test_it_waits_for_huggingface_hubs_lock(locate, cache):
    with filelock.FileLock(cache / ".locks" / "models--den--wolf" / f"{DIGEST}.lock"):
        process = locate(wait=False)
        assert any("waiting for another program" in line for line in process.stderr)
    assert contents(Path(process.communicate(timeout=60)[0])) == FILES


def test_the_real_hub(whelp, tmp_path):
    name = "distilbert/distilgpt2"
    try:
        theirs = Path(hf_hub_download(name, "tokenizer.json", cache_dir=tmp_path / "theirs"))
    except Exception as error:
        pytest.skip(f"needs to download {name}: {error}")
    command = [whelp.program.with_name("whelp_text_probe"), "hub", name, "tokenizer"]
    subprocess.run(command, env={**os.environ, "HF_HUB_CACHE": str(tmp_path / "ours")}, check=True, timeout=600)
    ours = Path(hf_hub_download(name, "tokenizer.json", cache_dir=tmp_path / "ours", local_files_only=True))
    assert (ours.read_bytes(), ours.readlink()) == (theirs.read_bytes(), theirs.readlink())
