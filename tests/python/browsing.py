"""Opens the page of `whelp serve` in the system's headless Chromium."""

import os
import re
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

BROWSERS = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable", "chrome")
PATIENCE_MS = 60_000


@contextmanager
def chromium():
    program = next(filter(None, map(shutil.which, BROWSERS)), None)
    if program is None:
        (pytest.fail if "CI" in os.environ else pytest.skip)("no Chromium or Chrome is on PATH")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program) as browser:
        yield browser


@contextmanager
def visit(browser, server, view="playground", **options):
    """Yields the page, and then checks that it threw nothing, broke no policy, and asked no other origin."""
    urls, faults = [], []
    with browser.new_context(**options) as context:
        context.set_default_timeout(PATIENCE_MS)
        context.on("request", lambda request: urls.append(request.url))
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.goto(f"{server.url}/#/{view}")
        yield page
    assert faults == []
    assert f"{server.url}/main.js" in urls
    assert [url for url in urls if not url.startswith(f"{server.url}/")] == []


@contextmanager
def answered(page, route):
    """Waits until the page shows the reply to what the block does. The dict that it yields then holds that reply."""
    reply = {}
    with page.expect_response(f"**/inspect/{route}") as response:
        yield reply
    reply |= response.value.json()
    expect(page.locator(f"#{route}")).to_have_attribute("aria-busy", "false")


def read(page, view, text):
    """Gives a text to one of the views that look inside the model, and returns the server's reply."""
    route = "surprise" if view == "surprise" else "layer"
    page.get_by_role("tab", name=view).click()
    expect(page.locator(f"#{route}")).to_have_attribute("aria-busy", "false")
    page.get_by_role("textbox", name="Text").fill(text)
    with answered(page, route) as reply:
        page.get_by_role("button", name="Read").click()
    return reply


def number_in(locator, pattern):
    """The number that an element shows where the pattern has a #."""
    text = locator.text_content()
    found = re.search(pattern.replace("#", r"(−?[\d,]+(?:\.\d+)?)"), text)
    assert found, text
    return float(found[1].replace("−", "-").replace(",", ""))
