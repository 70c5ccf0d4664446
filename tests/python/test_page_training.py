"""The page's view of a run that holds nothing out."""

import json
import re

from browsing import chromium, visit
from playwright.sync_api import expect
from serving import serve


def test_with_nothing_held_out_the_page_names_no_validation(whelp, new_run, tmp_path):
    data = tmp_path / "rows.jsonl"
    data.write_text(json.dumps({"text": "a whelp runs"}))
    run = new_run(data=data, steps=3)
    whelp(*run.args())
    with chromium() as browser, serve(run.out) as server, visit(browser, server, "training") as page:
        expect(page.locator("#figures dd").first).to_have_text("3")
        expect(page.locator("#training")).not_to_contain_text(re.compile(r"[Vv]alidation"), use_inner_text=True)
