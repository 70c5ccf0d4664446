"""`whelp eval --against`, beside what transformers' logits give."""

import shutil

import families
import pytest
import torch
import whelp as package
from families import DEVICES, F32
from tokenizers import Tokenizer
from tuning import ANSWERS, write_chats

TEXT = "the wolf runs under the café and a whelp sleeps over the river\n" * 5
WINDOW = 128


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Two families with one tokenizer, of which the first caps its logits, and a text."""
    folder = tmp_path_factory.mktemp("pair")
    models = [families.new_model(kind, folder / name) for kind, name in (("gemma3_text-scaled", "a"), ("gpt2", "b"))]
    (folder / "text.txt").write_text(TEXT)
    return folder, *models


def expected(folder, model, reference):
    ids = torch.tensor(
        Tokenizer.from_file(str(folder / "a" / "tokenizer.json")).encode(TEXT, add_special_tokens=False).ids
    )
    with torch.no_grad():
        q, p = (
            torch.cat([each(window[None]).logits[0] for window in ids[:-1].split(WINDOW)]).double().log_softmax(-1)
            for each in (model, reference)
        )
    divergences = (p.exp() * (p - q)).sum(-1)
    figures = {
        "kl_divergence": divergences.mean(),
        "kl_stderr": divergences.std() / len(divergences) ** 0.5,
        "top_agreement": (p.argmax(-1) == q.argmax(-1)).double().mean(),
        "loss": torch.nn.functional.nll_loss(q, ids[1:]),
        "reference_loss": torch.nn.functional.nll_loss(p, ids[1:]),
    }
    return {name: figure.item() for name, figure in figures.items()} | {"tokens": len(divergences)}


@pytest.mark.parametrize("device", DEVICES)
def test_figures_are_those_of_transformers(whelp, pair, device):
    folder, a, b = pair
    flags = ("--context", WINDOW, "--batch-size", 2, "--device", device, "--precision", "f32")
    result = whelp.json("eval", folder / "a", folder / "text.txt", "--against", folder / "b", *flags)
    wanted = expected(folder, a, b)
    assert {name: result[name] for name in wanted} == pytest.approx(wanted, rel=1e-4)


def test_python_gives_them_too(pair):
    folder, a, b = pair
    with package.load(folder / "b", device=families.DEVICE, precision="f32") as model:
        assert model.eval(folder / "text.txt").divergence is None
        result = model.eval(folder / "text.txt", context=WINDOW, against=folder / "a")
    assert vars(result.divergence) == pytest.approx(expected(folder, b, a), rel=1e-4)


def test_a_model_agrees_with_itself_on_the_answers_alone(whelp, pair, tmp_path):
    model, chats = pair[0] / "a", write_chats(tmp_path / "chats.jsonl")
    result = whelp.json("eval", model, chats, "--against", model, *F32)
    assert result["kl_divergence"] < 1e-6
    assert result["top_agreement"] == 1
    assert result["tokens"] == sum(len(answer) + 1 for answer in ANSWERS.values())
    assert result["loss"] == pytest.approx(whelp.json("eval", model, chats, *F32)["loss"], rel=1e-5)


def test_quant_rounds_only_the_first_model(whelp, pair):
    folder = pair[0]
    result = whelp.json("eval", folder / "b", folder / "text.txt", "--against", folder / "b", "--quant", "int8", *F32)
    assert 1e-6 < result["kl_divergence"] < 1e-2
    assert 0.8 < result["top_agreement"] <= 1


def test_refuses_what_cannot_be_compared(whelp, pair, tmp_path):
    folder = pair[0]
    command = ("eval", folder / "a", folder / "text.txt", *F32, "--against")
    assert "--context must be from 1 to the 1024 of" in whelp.refusal(*command, folder / "b", "--context", 1025)

    swapped = shutil.copytree(folder / "b", tmp_path / "swapped") / "tokenizer.json"
    swapped.write_text(swapped.read_text().replace('"A":', '"b_":').replace('"B":', '"A":').replace('"b_":', '"B":'))
    assert "vocabularies differ: token 32 of" in whelp.refusal(*command, swapped.parent)

    small = tmp_path / "small"
    whelp("train", folder / "text.txt", "--out", small, "--context", 8, "--layers", 1, "--steps", 1, *F32)
    assert "tokens, not 259" in whelp.refusal(*command, small)
