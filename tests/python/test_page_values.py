"""The surprise, attention and firing that the page shows are those of transformers and of the PyTorch BDH.

Replies are compared whole, and what is on the screen to its last digit.
"""

import math

import pytest
import torch
from browsing import answered, chromium, number_in, read, visit
from families import new_model
from playwright.sync_api import expect
from serving import serve
from test_bdh_pytorch import PEER, SIZES, logits_of, write_folder
from tokenizers import Tokenizer

TEXT = "The whelp sat by the river,\nand the moon sat in it."


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module", params=["gpt2", "llama"])
def transformer(request, tmp_path_factory):
    """A server, the ids of TEXT, and what transformers makes of them. The Llama's heads share keys in pairs."""
    folder = tmp_path_factory.mktemp(request.param)
    model = new_model(request.param, folder)
    model.set_attn_implementation("eager")
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids
    with torch.no_grad():
        output = model(torch.tensor([ids]), output_attentions=True)
    with serve(folder, "--precision", "f32") as server:
        yield server, ids, output


def square(rows):
    return torch.tensor([row + [0] * (len(rows) - len(row)) for row in rows], dtype=torch.float32)


def choose(page, layer, head):
    """Both must differ from the last choice. Returns the reply."""
    with answered(page, "layer"):
        page.get_by_role("slider", name="Layer").fill(str(layer))
    with answered(page, "layer") as reply:
        page.get_by_role("radio", name=f"Head {head}").check()
    return reply


def walk_row(page, row, pattern):
    """The numbers that the attention map shows along one of its rows."""
    page.get_by_role("option").nth(row).focus()
    page.get_by_role("application", name="Attention map").press("Home")
    shown = []
    for _ in range(row + 1):
        shown.append(number_in(page.locator("#attention-readout"), pattern))
        page.keyboard.press("ArrowRight")
    return shown


def test_surprise_matches_transformers(browser, transformer):
    server, ids, output = transformer
    expected = output.logits[0, :-1].log_softmax(-1)
    actual = expected[range(len(ids) - 1), ids[1:]]
    # The model has more entries than its tokenizer, and those have no text to show.
    likeliest = expected[:, :259].topk(5)
    with visit(browser, server) as page:
        first, *tokens = read(page, "surprise", TEXT)["tokens"]
        assert [token["id"] for token in [first, *tokens]] == ids
        assert first["logprob"] is None
        assert [token["logprob"] for token in tokens] == pytest.approx(actual.tolist(), abs=1e-4)
        assert [[other["id"] for other in token["alternatives"]] for token in tokens] == likeliest.indices.tolist()

        assert page.locator("#surprise-text").text_content() == f"<s>{TEXT}"
        bits = (-actual / math.log(2)).tolist()
        mean = number_in(page.locator("#surprise-summary"), "# bits a token")
        assert mean == pytest.approx(sum(bits) / len(bits), abs=0.0051)
        for place, reach in [(0, "hover"), (17, "focus"), (33, "hover"), (len(bits) - 1, "focus")]:
            token = page.get_by_role("option").nth(place + 1)
            getattr(token, reach)()
            assert number_in(page.locator("#odds p"), "# bits") == pytest.approx(bits[place], abs=0.0051)
            shown = [number_in(cell, "#%") for cell in page.locator("#odds td").all()]
            assert shown == pytest.approx((100 * likeliest.values[place].exp()).tolist(), abs=0.0051)
            heat = token.evaluate("node => Number(node.style.getPropertyValue('--heat'))")
            assert heat == pytest.approx(min(bits[place] / 16, 1), abs=1e-3)


def test_attention_matches_transformers(browser, transformer):
    server, ids, output = transformer
    with visit(browser, server) as page:
        read(page, "attention", TEXT)
        for layer, head in [(1, 1), (0, 2), (1, 3), (0, 0)]:
            expected = output.attentions[layer][0, head]
            reply = choose(page, layer, head)
            assert [token["id"] for token in reply["tokens"]] == ids
            torch.testing.assert_close(square(reply["attention"]), expected, atol=1e-5, rtol=1e-4)
            assert square(reply["previews"][head])[-1].max() == pytest.approx(expected[-1].max(), abs=1e-5)
            assert walk_row(page, 4, "#%") == pytest.approx((100 * expected[4, :5]).tolist(), abs=0.0051)


def test_a_long_text_is_cut_and_says_so(browser, transformer):
    with visit(browser, transformer[0]) as page:
        read(page, "attention", 300 * "a")
        expect(page.locator("#attention-note")).to_contain_text("the first 256 of 301 tokens")
        tokens = read(page, "surprise", 5000 * "a")["tokens"]
        expect(page.locator("#surprise-summary")).to_contain_text("the first 4,096 of 5,001 tokens")
        assert all(token["logprob"] < 0 for token in tokens[1:])


def test_firing_and_scores_match_pytorch(browser, tmp_path):
    sizes = SIZES["narrow"]
    torch.manual_seed(0)
    model = PEER["Bdh"](sizes).eval()
    write_folder(tmp_path, model, sizes, "float")
    layers = []

    def watched(x, weight):
        if weight is model.encoder:
            layers.append((x @ weight).relu()[0])
        return x @ weight

    with torch.no_grad():
        logits_of(model, torch.tensor([list(TEXT[: sizes.context].encode())]), watched)

    # Shorter than the pass, which is padded.
    length = 21
    with serve(tmp_path, "--precision", "f32") as server, visit(browser, server) as page:
        read(page, "neurons", TEXT[:length])
        for layer, head in [(1, 1), (0, 0)]:
            reply = choose(page, layer, head)
            fired, keys = layers[layer][head, :length], model.rotate(layers[layer])[head, :length]
            scores = (keys @ keys.T).tril(-1)
            torch.testing.assert_close(square(reply["attention"]), scores, atol=1e-5, rtol=1e-4)
            assert reply["firing"]["counts"] == (fired > 0).sum(1).tolist()
            telling = reply["firing"]["telling"]
            order = [neuron for neuron in fired.var(0).argsort(descending=True).tolist() if fired[:, neuron].any()]
            assert [row["neuron"] for row in telling] == order
            strengths = torch.tensor([row["strengths"] for row in telling])
            torch.testing.assert_close(strengths, fired.T[order], atol=1e-5, rtol=1e-4)

        readout = page.locator("#neurons-readout")
        page.get_by_role("option").nth(5).focus()
        assert number_in(readout, "fires # of 32 neurons") == (fired[5] > 0).sum()
        page.keyboard.press("Tab")
        for _ in range(8):
            page.keyboard.press("ArrowDown")
            expected = fired[5, int(number_in(readout, "Neuron #"))].item()
            shown = 0 if "silent" in readout.text_content() else number_in(readout, "fires at #")
            assert shown == pytest.approx(expected, rel=1e-3)

        page.get_by_role("tab", name="Attention").click()
        assert walk_row(page, 6, "score of #") == pytest.approx(scores[6, :7].tolist(), rel=1e-3)
        read(page, "attention", TEXT)
        expect(page.locator("#attention-note")).to_contain_text(f"the first 32 of {len(TEXT)} tokens")
