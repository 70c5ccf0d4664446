"""whelp.load, and what its model does."""

import math
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import whelp
from conftest import DEVICE, TINY
from transformers import AutoModelForCausalLM, AutoTokenizer

TEXT = "the wolf runs under the café and a whelp sleeps over the river\n" * 8
ENDLESS = {"max_tokens": 10**9, "ignore_end": True}


def trained(verse, out, **settings):
    settings = {**TINY, "context": 100, "sample_every": 0, "device": DEVICE, **settings}
    return whelp.train(verse, out=out, progress=False, **settings).out


@pytest.fixture(scope="module")
def folder(verse, tmp_path_factory):
    return trained(verse, tmp_path_factory.mktemp("model"), model="llama-tiny", tokenizer="bpe:270")


@pytest.fixture(scope="module")
def model(folder):
    with whelp.load(folder, device=DEVICE, precision="f32") as model:
        yield model


@pytest.fixture(scope="module")
def peer(folder):
    return AutoModelForCausalLM.from_pretrained(folder).eval().requires_grad_(False)


def test_the_tokenizer_is_that_of_transformers(folder, model):
    theirs = AutoTokenizer.from_pretrained(folder)
    text = TEXT + "猫<|endoftext|>"
    ids = model.tokenizer.encode(text)
    assert ids == theirs(text).input_ids
    assert model.tokenizer.decode(np.array(ids)) == text
    assert model.tokenizer.size == len(theirs) == 270
    assert ids[-1] not in model.tokenizer.encode(text, split_special_tokens=True)
    assert model.tokenizer.decode(model.tokenizer.encode("猫")[:1]) == "\ufffd"


@pytest.mark.parametrize("length", [100, 1, 65])
def test_logits_are_those_of_transformers(model, peer, length):
    ids = torch.tensor(model.tokenizer.encode(TEXT)[:length])
    logits = model.logits(ids)
    assert (logits.dtype, logits.shape) == (np.float32, (length, 270))
    np.testing.assert_allclose(logits, peer(ids[None]).logits[0], atol=1e-4, rtol=0)


def test_a_recurrent_models_logits_give_the_loss_of_eval(verse, tmp_path):
    model = whelp.load(trained(verse, tmp_path / "run", model="bdh-tiny", neurons=32), device=DEVICE, precision="f32")
    text = TEXT[:90]
    (tmp_path / "text.txt").write_text(text, encoding="utf-8")
    model.logits("a state that must not linger")
    targets = torch.tensor(model.tokenizer.encode(text)[1:])
    loss = torch.nn.functional.cross_entropy(torch.from_numpy(model.logits(text))[:-1], targets).item()
    assert model.eval(tmp_path / "text.txt").loss == pytest.approx(loss, abs=1e-4)


def test_eval_takes_items(model, peer):
    ids = torch.tensor([model.tokenizer.encode("the wolf runs<|endoftext|>")])
    result = model.eval(iter(["the wolf runs"]))
    assert result.tokens == ids.shape[1] - 1
    assert result.loss == pytest.approx(peer(ids, labels=ids).loss.item(), abs=1e-4)
    assert math.isfinite(result.bits_per_byte)


def test_greedy_text_is_that_of_transformers(model, peer):
    ids = model.tokenizer.encode("the wolf")
    drawn = peer.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=12)[0, len(ids) :]
    for prompt in ("the wolf", ids):
        assert model.generate(prompt, temperature=0, max_tokens=12) == model.tokenizer.decode(drawn)


def test_a_batch_streams_and_threads_give_what_each_prompt_does_alone(model):
    prompts = ["the", "a whelp", [{"role": "user", "content": "moon"}], [5, 6]] * 3
    options = {"seed": 3, "max_tokens": 20}
    alone = [model.generate(prompt, **options) for prompt in prompts]
    assert len(set(alone)) > 1
    assert model.generate(prompts, **options) == alone
    assert ["".join(model.generate(prompt, stream=True, **options)) for prompt in prompts] == alone
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: model.generate(prompt, **options), prompts)) == alone
    assert model.generate("the", stop=alone[0][5:8], **options) == alone[0].partition(alone[0][5:8])[0]
    assert model.generate([]) == []


def test_without_a_seed_each_text_is_new(model):
    assert len(set(model.generate(["the"] * 3, max_tokens=40, ignore_end=True))) == 3


def test_a_generation_joins_one_that_never_ends(model):
    with model.generate("the", stream=True, **ENDLESS) as endless:
        assert next(endless)
        assert model.generate("a", max_tokens=5, ignore_end=True)
    assert list(endless) == []


def test_a_chat_is_read_as_in_training_and_its_last_answer_is_continued(folder, tmp_path):
    template = "{{ tools | tojson if tools }}{{ mood }}{% for m in messages %}{{ m.role }}: {{ m.content }}"
    template += "{{ eos_token }}{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    (shutil.copytree(folder, tmp_path / "model") / "chat_template.jinja").write_text(template)
    chat = [
        {"role": "developer", "content": [{"type": "text", "text": "moon"}]},
        {"role": "user", "content": "wolf"},
        {"role": "assistant", "content": "the river"},
    ]
    spelled = '[{"name": "a"}]calmsystem: moon<|endoftext|>user: wolf<|endoftext|>assistant: the river'
    options = {"seed": 1, "temperature": 2, "max_tokens": 12, "ignore_end": True}
    with whelp.load(tmp_path / "model", device=DEVICE, precision="f32") as model:
        answer = model.generate(chat, tools=[{"name": "a"}], chat_template_kwargs={"mood": "calm"}, **options)
        assert answer == model.generate(spelled, cache_salt="other", **options)
        assert len(model.generate(chat, **ENDLESS)) < 2000
        with pytest.raises(whelp.InputError, match="the context holds 100"):
            model.generate([{"role": "user", "content": TEXT}])


def test_closing_or_dropping_a_stream_frees_its_place(folder):
    model = whelp.load(folder, device=DEVICE, batch_size=1)
    first = model.generate("the", stream=True, **ENDLESS)
    second = model.generate("the", stream=True, **ENDLESS)
    third = model.generate("the", stream=True, max_tokens=5, ignore_end=True)
    next(first)
    threading.Timer(0.05, first.close).start()
    next(second)
    del second
    model.close()
    assert "".join(third)
    with pytest.raises(whelp.InputError, match="the model is closed"):
        model.generate("the")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.generate("a", max_new_tokens=5), "did you mean 'max_tokens'"),
        (lambda model: model.generate("a", max_tokens=-1), "^`max_tokens` must be 0 or more, not -1"),
        (lambda model: model.generate("a", top_k="5"), "^top_k must be a whole number"),
        (lambda model: model.generate("a", restart=False), "^restart=False is for a recurrent model"),
        (lambda model: model.generate("\ud800"), "^prompt must be valid text"),
        (lambda model: model.generate([{"role": "user"}]), "^message 0 needs"),
        (lambda model: model.generate(["a", None]), r"prompt\[1\]"),
        (lambda model: model.generate(["a", "b"], stream=True), "takes one prompt"),
        (lambda model: model.logits([1] * 101), "the context of 100, not 101"),
        (lambda model: model.logits([270]), "ids end at 269"),
        (lambda model: model.tokenizer.decode([270]), "no token 270"),
        (lambda model: model.eval(["a b", {"body": "c"}]), r"^data\[1\]: the row has 'body'"),
        (lambda model: model.eval(["a b"], context=101), "^`context` must be from 1 to the model's 100"),
        (lambda model: whelp.load(model.info.path, batch_size=65), "^`batch_size` must be from 1 to 64"),
    ],
)
def test_refusals_speak_python(model, call, message):
    with pytest.raises(whelp.InputError, match=message):
        call(model)


def test_export_writes_the_same_model(folder, model, tmp_path):
    copy = whelp.export(folder, tmp_path / "copy", format="hf")
    np.testing.assert_array_equal(whelp.load(copy, device=DEVICE, precision="f32").logits("a"), model.logits("a"))
    gguf = whelp.export(folder, tmp_path / "model.gguf", format="gguf")
    assert gguf.read_bytes().startswith(b"GGUF")
    assert (gguf, gguf.bytes, gguf.modelfile) == (tmp_path / "model.gguf", gguf.stat().st_size, tmp_path / "Modelfile")
    with pytest.raises(whelp.InputError, match="add force=True"):
        whelp.export(folder, gguf, format="gguf")


def test_devices_has_that_of_the_model(model):
    assert model.info.precision in {device.id: device for device in whelp.devices()}[model.info.device].precisions
