"""A folder that whelp saves is the same model in transformers, and still is after transformers has saved it."""

import math
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer, GPT2LMHeadModel

CONTEXT = 32
LINES = [
    "The café's cat  sat , then ran .\n",
    "\tIt isn't <|endoftext|> yet: 猫 🐕\n",
    '  e\u0301 ½ \u00a0Ġ▁\u2028"end"\\ \n\n',
]
TEXT = " " + "".join(LINES[(i * i + i // 2) % 3] for i in range(9)) + " "
DEVICE = ("--device", "cpu", "--precision", "f32")


@pytest.fixture(scope="module", params=["char", "byte"])
def folder(whelp, request, tmp_path_factory):
    scratch = tmp_path_factory.mktemp(request.param)
    (scratch / "train.txt").write_text(TEXT * 10, encoding="utf-8")
    sizes = ("--layers", 2, "--heads", 2, "--width", 32, "--context", CONTEXT, "--dropout", 0.1)
    recipe = ("--steps", 200, "--warmup", 10, "--lr", 0.01, "--tokenizer", request.param)
    whelp("train", scratch / "train.txt", "--model", "gpt2-tiny", "--out", scratch / "run", *sizes, *recipe, *DEVICE)
    return scratch / "run"


@pytest.fixture(scope="module")
def model(folder):
    model, report = GPT2LMHeadModel.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model.eval()


@pytest.fixture(scope="module")
def tokenizer(folder):
    return AutoTokenizer.from_pretrained(folder)


@torch.no_grad()
def mean_loss(model, ids, context):
    total = 0.0
    for first in range(0, len(ids) - 1, context):
        window = torch.tensor(ids[first : first + context + 1])
        logits = model(window[None, :-1]).logits[0]
        total += torch.nn.functional.cross_entropy(logits, window[1:], reduction="sum").item()
    return total / (len(ids) - 1)


def test_ids_are_code_point_ranks_or_bytes_and_round_trip(tokenizer):
    characters = sorted(set(TEXT))
    expected = list(TEXT.encode()) if len(tokenizer) == 256 else [characters.index(letter) for letter in TEXT]
    assert len(tokenizer) in (256, len(characters))
    assert tokenizer.all_special_ids == []
    assert tokenizer(TEXT).input_ids == expected
    assert tokenizer.decode(expected) == TEXT


@pytest.mark.parametrize("context", [CONTEXT, 7])
def test_eval_gives_the_loss_of_transformers(whelp, folder, model, tokenizer, context):
    ids = tokenizer(TEXT).input_ids
    loss = mean_loss(model, ids, context)
    result = whelp.json("eval", folder, "-", "--context", context, *DEVICE, input=TEXT)
    assert result["tokens"] == len(ids) - 1
    assert result["loss"] == pytest.approx(loss, abs=1e-5)
    bits = loss * (len(ids) - 1) / math.log(2)
    assert result["bits_per_byte"] == pytest.approx(bits / (len(TEXT.encode()) - 1), abs=1e-4)


@pytest.mark.parametrize("prompt", ["The caf", "t: 猫", "\n"])
def test_greedy_text_is_the_same(whelp, folder, model, tokenizer, prompt):
    inputs = tokenizer(prompt, return_tensors="pt")
    length = inputs.input_ids.shape[1]
    expected = model.generate(**inputs, max_length=CONTEXT, do_sample=False)[0, length:].tolist()
    options = ("--prompt", prompt, "--max-tokens", CONTEXT - length, "--temperature", 0)
    result = whelp.json("generate", folder, *options, *DEVICE)
    assert result["ids"] == expected
    assert result["text"] == tokenizer.decode(expected)


@pytest.mark.parametrize("with_head", [True, False])
def test_a_folder_that_transformers_saved_loads(whelp, folder, model, tokenizer, with_head, tmp_path):
    (model if with_head else model.transformer).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    resaved, original = (whelp.json("eval", path, "-", *DEVICE, input=TEXT) for path in (tmp_path, folder))
    assert resaved == original


def test_the_stored_model_is_the_same_in_both(whelp):
    stored = Path(__file__).parents[1] / "stored" / "model-v1"
    text = "the cat sat on é\n"
    ids = AutoTokenizer.from_pretrained(stored)(text).input_ids
    loss = mean_loss(GPT2LMHeadModel.from_pretrained(stored).eval(), ids, 16)
    assert whelp.json("eval", stored, "-", *DEVICE, input=text)["loss"] == pytest.approx(loss, abs=1e-5)
