"""What a model generates with when nothing is said, and that its exports do the same."""

import json
import re
import shutil
import struct
from pathlib import Path

import peft
import pytest
import torch
from conftest import DEVICE, REPOSITORY
from families import BOS, END, EOS, F32, TEMPLATE, edit, load, new_model, save_tokenizer
from serving import error_of, serve

STORED = REPOSITORY / "tests" / "stored"
OWN = {"temperature": 1.5, "top_k": 7, "top_p": 0.75, "min_p": 0.125, "repetition_penalty": 1.25}
NEUTRAL = {"temperature": 0.8, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
CHAT = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "sat"}]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    new_model("llama", folder)
    return folder


def configured(source, folder, **settings):
    shutil.copytree(source, folder)
    edit(folder / "generation_config.json", **settings)
    return folder


@pytest.fixture(scope="module")
def opinionated(plain, tmp_path_factory):
    return configured(plain, tmp_path_factory.mktemp("opinionated") / "model", do_sample=True, **OWN)


def flags(settings):
    return [f"--{name}={value}" for name, value in settings.items()]


def ids_of(whelp, model, *more):
    return whelp.json("generate", model, "--prompt", "the cat", "--max-tokens", 30, "--seed", 1, *F32, *more)["ids"]


def gguf_number(path, key):
    data = path.read_bytes()
    at = data.index(struct.pack("<Q", len(key)) + key.encode()) + 8 + len(key)
    return struct.unpack_from({4: "<I", 6: "<f"}[data[at]], data, at + 4)[0]


def test_the_seed_is_fresh_and_reported(whelp, plain):
    args = ("generate", plain, "--prompt", "a", "--max-tokens", 30, "--temperature", 50, *F32)
    results = [whelp.json(*args), *whelp.json(*args, "--prompt", "a")["results"]]
    assert len({result["seed"] for result in results}) == 3
    assert len({tuple(result["ids"]) for result in results}) > 1
    for result in results:
        assert whelp.json(*args, "--seed", result["seed"])["ids"] == result["ids"]


def test_the_models_own_settings_are_the_defaults(whelp, plain, opinionated):
    assert ids_of(whelp, opinionated) == ids_of(whelp, plain, *flags(OWN)) != ids_of(whelp, plain)
    assert ids_of(whelp, opinionated, *flags(NEUTRAL)) == ids_of(whelp, plain)
    assert ids_of(whelp, opinionated, "--top-k", 2) == ids_of(whelp, plain, *flags(OWN | {"top_k": 2}))


def test_do_sample_false_is_greedy(whelp, plain, tmp_path):
    folder = configured(plain, tmp_path / "model", do_sample=False, temperature=5)
    assert ids_of(whelp, folder) == ids_of(whelp, plain, "--temperature", 0)
    assert ids_of(whelp, folder, "--temperature", 0.8) == ids_of(whelp, plain)


def test_a_setting_that_cannot_be_followed_is_named(whelp, plain, tmp_path):
    folder = configured(plain, tmp_path / "model", top_p="all", num_beams=4, typical_p=1.0, top_k=-1, min_p=None)
    errors = whelp("generate", folder, "--max-tokens", 1, *F32).stderr
    assert re.findall(r"generation_config.json sets (\w+)", errors) == ["top_p", "num_beams"]


def test_the_server_takes_the_models_own_settings(whelp, opinionated):
    expected = whelp.json("generate", opinionated, "--prompt", "a", "--max-tokens", 30, "--seed", 1, *flags(OWN), *F32)
    with serve(opinionated, *F32, "--context", 64) as server:
        reply = json.loads(server.ask("/v1/completions", {"prompt": "a", "max_tokens": 30, "seed": 1}).text)
        assert reply["choices"][0]["text"] == expected["text"]
        assert json.loads(server.ask("/inspect/model").text)["sampling"] == OWN


@pytest.mark.parametrize("tuning", [(), ("--lora", 2)], ids=["full", "lora"])
def test_the_settings_survive_fine_tuning_and_export(whelp, opinionated, verse, tmp_path, tuning):
    run, merged, gguf = tmp_path / "run", tmp_path / "merged", tmp_path / "model.gguf"
    brief = ("--steps", 2, "--context", 16, "--batch-size", 2, "--sample-every", 0, "--device", DEVICE)
    whelp("train", verse, "--model", opinionated, "--out", run, *brief, *tuning)
    whelp("export", run, "--format", "hf", "--out", merged)
    whelp("export", run, "--format", "gguf", "--out", gguf)
    for folder in (run, merged):
        assert ids_of(whelp, folder) == ids_of(whelp, folder, *flags(OWN))
    keys = ["temp", "top_k", "top_p", "min_p", "penalty_repeat"]
    assert [gguf_number(gguf, f"general.sampling.{key}") for key in keys] == list(OWN.values())


def test_an_adapter_with_a_tokenizer_of_its_own_has_its_bases_settings(whelp, opinionated, tmp_path):
    base = new_model("llama", tmp_path / "base")
    peft.get_peft_model(base, peft.LoraConfig(r=2)).save_pretrained(tmp_path / "adapter")
    save_tokenizer(tmp_path / "adapter")
    edit(tmp_path / "adapter" / "adapter_config.json", base_model_name_or_path=str(opinionated))
    assert ids_of(whelp, tmp_path / "adapter") == ids_of(whelp, opinionated, *flags(OWN))


def test_llama_cpp_is_told_of_the_templates_end_of_turn(whelp, plain, tmp_path):
    whelp("export", plain, "--format", "gguf", "--out", tmp_path / "model.gguf")
    ends = [gguf_number(tmp_path / "model.gguf", f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot")]
    assert ends == [EOS, END]


@pytest.fixture(scope="module")
def chatty_bdh(tmp_path_factory):
    """The stored BDH, with an EOS token, a template and settings. packed-v2.safetensors was exported from it."""
    folder = shutil.copytree(STORED / "bdh-v1", tmp_path_factory.mktemp("bdh") / "model")
    template = "{% for m in messages %}{{ m.content }}{{ ' ' if m.role == 'user' else eos_token }}{% endfor %}"
    (folder / "chat_template.jinja").write_text(template)
    (folder / "generation_config.json").write_text('{"eos_token_id": 0, "top_k": 2}')
    return folder


@pytest.mark.parametrize("form", ["packed", "hf", "stored"])
def test_an_exported_bdh_behaves_as_its_source(whelp, chatty_bdh, tmp_path, form):
    out = STORED / "packed-v2.safetensors"
    if form != "stored":
        whelp("export", chatty_bdh, "--format", form, "--out", out := tmp_path / "out")
    rows = tmp_path / "rows.jsonl"
    rows.write_text(json.dumps({"messages": CHAT}))
    assert whelp.json("eval", out, rows, *F32) == whelp.json("eval", chatty_bdh, rows, *F32)
    for more in [(), ("--chat",), ("--temperature", 50)]:
        assert ids_of(whelp, out, *more) == ids_of(whelp, chatty_bdh, *more)
    ids = ids_of(whelp, out, "--temperature", 50, "--top-k", 0, "--max-tokens", 500)
    assert ids.index(0) == len(ids) - 1


def test_the_repetition_penalty_spares_an_eos_token_of_the_prompt(plain, tmp_path):
    model, ids = load(plain), [BOS]
    while (likeliest := int(model(torch.tensor([ids])).logits[0, -1, : END + 1].argmax())) not in ids:
        ids.append(likeliest)
    with serve(configured(plain, tmp_path / "model", eos_token_id=likeliest), *F32, "--context", 512) as server:
        body = {"prompt": ids, "temperature": 0, "max_tokens": 1, "repetition_penalty": 100}
        assert json.loads(server.ask("/v1/completions", body).text)["choices"][0]["finish_reason"] == "stop"


def peak_mib(process):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) >> 10


def test_a_prompt_far_over_the_context_is_refused_in_little_memory(plain):
    word = "a" * 4_000_000
    with serve(plain, *F32, "--context", 64) as server:
        before = peak_mib(server.process)
        for path, body in [
            ("/v1/completions", {"prompt": word}),
            ("/v1/chat/completions", {"messages": [{"role": "user", "content": word}]}),
            ("/v1/chat/completions", {"messages": CHAT * 10_000}),
        ]:
            assert "shorten it" in error_of(server.ask(path, body), 400)["message"]
        is_sanitized = "libasan" in Path(f"/proc/{server.process.pid}/maps").read_text()
        assert is_sanitized or peak_mib(server.process) - before < 64
        assert "65536 tokens" in error_of(server.ask("/inspect/surprise", {"text": word}), 400)["message"]


def test_tools_and_variables_reach_the_template(whelp, plain, tmp_path):
    folder = shutil.copytree(plain, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ tools | tojson }}{{ mood }}" + TEMPLATE)
    tools = json.dumps([{"type": "function", "function": {"name": "howl", "description": "é"}}], ensure_ascii=False)
    (tmp_path / "tools.json").write_text(tools, encoding="utf-8-sig")
    given = ("--tools", tmp_path / "tools.json", "--chat-template-kwargs", '{"mood": "calm"}')
    spelled = f"{tools}calm<s>user: the cat<|end|>assistant: "
    answer = whelp.json("chat", folder, *given, "--max-tokens", 8, "--temperature", 0, *F32, input="the cat")
    assert answer["prompt_tokens"] == len(spelled.encode()) - len("<s><|end|>") + 2
    assert ids_of(whelp, folder, "--chat", *given, "--max-tokens", 8, "--temperature", 0) == answer["ids"]
    assert "add --chat" in whelp.refusal("generate", folder, *given)
    for text, cause in [("[{]", "line 1, column 3"), ("{}", "a list of tools"), ("[" * 10**5, "nested")]:
        (tmp_path / "tools.json").write_text(text)
        assert cause in whelp.refusal("chat", folder, *given)
