"""The page of `whelp serve`, as a user drives it. test_page_values.py checks the figures that it shows."""

import json
import re
import shutil

import pytest
import torch
from browsing import answered, chromium, number_in, read, visit
from conftest import REPOSITORY
from families import new_model
from playwright.sync_api import expect
from serving import serve
from tokenizers import Tokenizer

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>&amp;<b>"
PLANTED = "main img, main script, main b, h1 *"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Of a model with markup in its name, whose every token is MARKUP."""
    folder = tmp_path_factory.mktemp("page") / "<b>cub"
    model = new_model("gpt2-untied", folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([MARKUP])
    tokenizer.save(str(folder / "tokenizer.json"))
    with torch.no_grad():
        model.transformer.ln_f.weight.zero_()
        model.transformer.ln_f.bias.fill_(1)
        model.lm_head.weight[tokenizer.token_to_id(MARKUP)] = 1
    model.save_pretrained(folder)
    with serve(folder) as server:
        yield server


@pytest.fixture
def run_folder(whelp, new_run):
    run = new_run(eval_every=10)
    whelp(*run.args())
    return run.out


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def figure(page, name):
    return page.locator("#figures div", has_text=re.compile(f"^{name}")).locator("dd")


def points_of(page, curve):
    return len(re.findall("[ML]", page.locator(f"#chart path.{curve}").get_attribute("d")))


def test_markup_in_prompts_and_completions_is_text(browser, server):
    with visit(browser, server) as page:
        page.get_by_label("Max tokens").fill("3")
        page.get_by_role("textbox", name="Prompt").fill(f"é{MARKUP}")
        button(page, "Generate").click()
        expect(button(page, "Look inside")).to_be_enabled()
        expect(page.locator("#completion span")).to_have_text([f"é{MARKUP}", 3 * MARKUP])
        expect(page.locator("#speed")).to_contain_text(re.compile(r"^3 tokens · [\d.K]+ tokens/s"))
        expect(page.get_by_role("heading", level=1)).to_have_text("<b>cub")

        with answered(page, "surprise"):
            button(page, "Look inside").click()
        # The two tokens of é are one character.
        expect(page.get_by_role("option")).to_have_text(["<s>", "é", *4 * [MARKUP]])
        page.get_by_role("option", name="é").hover()
        expect(page.locator("#odds h2")).to_have_text(["‹C3›", "‹A9›"])
        expect(page.locator("#odds th").first).to_have_text(MARKUP.replace(" ", "·"))
        with answered(page, "layer"):
            page.get_by_role("tab", name="Attention").click()
        expect(page.locator("#attention-readout")).to_contain_text("<script>")
        expect(page.locator(PLANTED)).to_have_count(0)


def test_the_playground_starts_at_the_models_own_settings(browser, tmp_path):
    new_model("llama", tmp_path)
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.6, "top_k": 20}')
    with serve(tmp_path, "--context", 64) as server, visit(browser, server) as page:
        for name, value in {"temperature": "0.6", "top_k": "20", "top_p": ""}.items():
            expect(page.locator(f"[name={name}]")).to_have_value(value)


def test_a_chat_sends_its_turns_and_settings_and_shows_markup_as_text(browser, server):
    settings = {"max_tokens": 2, "temperature": 0.5, "top_k": 7, "top_p": 0.9, "min_p": 0.1, "seed": 4}
    settings |= {"repetition_penalty": 1.1}
    with visit(browser, server) as page:
        page.get_by_role("radio", name="Chat").check()
        for name, value in settings.items():
            page.locator(f"[name={name}]").fill(str(value))
        page.get_by_label("Stop at").fill(r"\n\n")
        page.get_by_label("System message").fill("Be brief.")
        for turns, message in enumerate([MARKUP, "And?"], 1):
            page.get_by_role("textbox", name="Message", exact=True).fill(message)
            with page.expect_request("**/v1/chat/completions") as sent:
                page.keyboard.press("Enter")
            expect(page.get_by_role("article")).to_have_count(2 * turns)
            expect(button(page, "Send")).to_be_visible()
        shown = [MARKUP, 2 * MARKUP, "And?", 2 * MARKUP]
        expect(page.get_by_role("article")).to_have_text(shown)
        expect(page.locator(PLANTED)).to_have_count(0)

        body = sent.value.post_data_json
        assert {name: body[name] for name in [*settings, "stop"]} == settings | {"stop": "\n\n"}
        assert [message["role"] for message in body["messages"]] == ["system", "user", "assistant", "user"]
        assert [message["content"] for message in body["messages"]] == ["Be brief.", *shown[:3]]
        button(page, "Clear").click()
        expect(page.get_by_role("article")).to_have_count(0)


def test_text_shows_as_it_comes_and_can_be_stopped(browser, server):
    # A tiny model would finish first, so the reply is held after its first event, which arrives a byte at a time.
    hold = """() => {
      const fetchAll = fetch;
      fetch = async (path, options) => {
        const events = (await (await fetchAll(path, options)).text()).split("\\n\\n");
        const bytes = new TextEncoder().encode(`${events.find((event) => event.includes("script"))}\\n\\n`);
        return new Response(new ReadableStream({ start(stream) {
          for (const byte of bytes) stream.enqueue(Uint8Array.of(byte));
          options.signal.onabort = () => stream.error(options.signal.reason);
        } }));
      };
    }"""
    with visit(browser, server) as page:
        page.get_by_label("Max tokens").fill("3")
        expect(button(page, "Generate")).to_be_visible()
        page.evaluate(hold)
        for stop in (button(page, "Stop").click, lambda: page.keyboard.press("Escape")):
            button(page, "Generate").click()
            expect(page.locator(".written.writing")).to_have_text(MARKUP)
            stop()
            expect(button(page, "Generate")).to_be_visible()
            expect(page.locator(".written:not(.writing)")).to_have_text(MARKUP)
            expect(page.get_by_role("alert", include_hidden=True)).to_be_empty()


def test_a_refusal_is_shown_and_the_next_request_clears_it(browser, server):
    with visit(browser, server) as page:
        page.get_by_label("Max tokens").fill("999999999")
        button(page, "Generate").click()
        expect(page.get_by_role("alert")).to_contain_text("max_tokens")
        page.get_by_label("Max tokens").fill("1")
        button(page, "Generate").click()
        expect(page.locator(".written")).to_have_text(MARKUP)
        expect(page.get_by_role("alert", include_hidden=True)).to_be_empty()


def test_the_keyboard_reaches_every_view(browser, server):
    def press(*keys):
        for key in keys:
            page.keyboard.press(key)
        assert page.locator(":focus").evaluate("node => node.matches(':focus-visible')")

    with visit(browser, server) as page:
        expect(page.get_by_role("tab")).to_have_text(["Playground", "Surprise", "Attention"])
        press("Tab", "Tab", "Tab", "Control+Enter")
        expect(page.locator(".written")).to_contain_text(MARKUP)

        page.get_by_role("tab", name="Playground").focus()
        with answered(page, "surprise"):
            press("ArrowRight")
        expect(page.get_by_role("tab", selected=True)).to_have_text("Surprise")
        press("Tab", "Tab", "Tab", "Home", "ArrowRight", "ArrowRight")
        expect(page.get_by_role("option", selected=True)).to_be_focused()
        expect(page.locator("#odds h2")).to_have_text("h")
        expect(page.locator("#odds tr")).to_have_count(5)

        with answered(page, "layer"):
            press("Shift+Tab", "Shift+Tab", "Shift+Tab", "End")
        for keys, layer, head in [(("Tab", "Tab", "Tab", "ArrowRight"), 1, 0), (("Tab", "ArrowRight"), 1, 1)]:
            with answered(page, "layer"), page.expect_request("**/inspect/layer") as sent:
                press(*keys)
            assert (sent.value.post_data_json["layer"], sent.value.post_data_json["head"]) == (layer, head)
        press("Tab", "Home", "Tab", "ArrowDown", "ArrowDown", "ArrowRight")
        expect(page.get_by_role("application", name="Attention map")).to_be_focused()
        expect(page.locator("#attention-readout")).to_contain_text("“\u2068h\u2069” gives “\u2068T\u2069”")

        page.reload()
        expect(page.get_by_role("tab", selected=True)).to_have_text("Attention")


def test_it_fits_a_phone_and_follows_the_colour_scheme(browser, server):
    with visit(browser, server, viewport={"width": 320, "height": 640}, color_scheme="dark") as page:
        for view in ("surprise", "attention"):
            read(page, view, f"{view}{200 * 'w'}{MARKUP}")
            assert page.evaluate("document.documentElement.scrollWidth") <= 320
        expect(page.locator("html")).to_have_css("background-color", "rgb(23, 22, 20)")
        page.emulate_media(color_scheme="light")
        expect(page.locator("html")).to_have_css("background-color", "rgb(248, 245, 239)")


def test_it_asks_for_a_key_and_keeps_it_for_the_tab_alone(browser):
    stored = REPOSITORY / "tests" / "stored" / "model-v1"
    with serve(stored, "--api-key", "sesame") as server, visit(browser, server) as page:
        page.get_by_label("API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_role("dialog")).to_contain_text("refused")
        page.get_by_label("API key").fill("sesame")
        page.keyboard.press("Enter")
        expect(page.get_by_role("heading", level=1)).to_have_text("model-v1")
        page.reload()
        expect(page.get_by_role("heading", level=1)).to_have_text("model-v1")
        assert page.context.storage_state() == {"cookies": [], "origins": []}


def test_curves_grow_while_the_run_trains(browser, whelp, new_run):
    run = new_run(eval_every=10)
    whelp(*run.args())
    with serve(run.out) as server, visit(browser, server, "training") as page:
        for steps in (20, 50):
            if steps > 20:
                whelp(*run.args(steps=steps, resume=True))
            expect(figure(page, "Step")).to_have_text(str(steps))
            expect(page.locator("#chart circle")).to_have_count(len(run.metrics("val_loss")))
            assert points_of(page, "training") == steps
        best = min(record["val_loss"] for record in run.metrics("val_loss"))
        assert number_in(figure(page, "Best"), "#") == pytest.approx(best, rel=5e-4)

        page.get_by_role("application", name="Loss curves").press("Home")
        page.keyboard.press("ArrowRight")
        shown = number_in(page.locator("#chart-readout"), "Step 2: training loss #")
        assert shown == pytest.approx(run.metrics("loss")[1]["loss"], rel=5e-4)


def test_a_long_or_damaged_log_is_thinned_and_a_newer_one_refused(browser, run_folder):
    def line(step, **figures):
        return json.dumps({"version": 1, "step": step, **figures}, separators=(",", ":")) + "\n"

    lines = [line(step, loss=None if step == 1 else 1 / step) for step in range(1, 100_001)]
    lines[777:777] = [line(777, val_loss=0.5, best=True), "\0 not JSON\n", line(1, loss=9, note=20_000 * "x")]
    log = run_folder / "metrics.jsonl"
    log.write_text("".join(lines) + line(100_001, loss=7)[:-1])
    with serve(run_folder) as server, visit(browser, server, "training") as page:
        expect(figure(page, "Step")).to_have_text("100,000")
        curves = page.request.get(f"{server.url}/inspect/curves").json()
        assert curves["training"] == [[1, None], *([step, 1 / step] for step in [*range(129, 100_000, 128), 100_000])]
        assert curves["validation"] == [[777, 0.5]]

        with log.open("a") as file:
            file.write("\n")
        expect(figure(page, "Step")).to_have_text("100,001")
        log.write_text(line(1, loss=1, version=2))
        expect(page.get_by_role("alert")).to_contain_text("metrics.jsonl has version 2")
        shutil.copy(REPOSITORY / "tests" / "stored" / "run-v1" / "metrics.jsonl", log)
        expect(figure(page, "Training loss")).to_have_text("1.804")
        expect(page.get_by_role("alert", include_hidden=True)).to_be_empty()


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("surprise", {}, '"text" must be a string'),
        ("surprise", {"text": ""}, '"text" must be a string'),
        ("layer", {"text": 1}, '"text" must be a string'),
        ("layer", {"text": "a", "layer": 2}, '"layer" must be a whole number from 0 to 1'),
        ("layer", {"text": "a", "layer": 2**64 - 1}, '"layer" must be a whole number from 0 to 1'),
        ("layer", {"text": "a", "head": "0"}, '"head" must be a whole number from 0 to 3'),
        ("curves", None, "no metrics.jsonl"),
    ],
)
def test_wrong_requests_are_refused(browser, server, route, body, message):
    with browser.new_context() as context:
        reply = context.request.fetch(
            f"{server.url}/inspect/{route}", method="GET" if body is None else "POST", data=body
        )
        assert reply.status == 400
        assert message in reply.json()["error"]["message"]


def test_the_attention_view_of_a_hybrid_opens_at_a_layer_that_attends(browser, tmp_path):
    new_model("qwen3_5_text", tmp_path)
    with serve(tmp_path) as server, visit(browser, server) as page:
        assert "attention" in read(page, "attention", "a wolf")
        expect(page.locator("#layer-number")).to_have_text("1")
        expect(page.locator("#facts")).to_contain_text("2 layers")
