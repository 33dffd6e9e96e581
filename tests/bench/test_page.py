"""The report in a real browser."""

import shutil
from dataclasses import replace

from playwright.sync_api import sync_playwright

from firstword.bench import Results
from firstword.tools.bench.output.page import as_html
from firstword.tools.bench.plan import Point
from tests.bench.made_up import run_of

NAME = '<a href="x">a</a></script><img src=x>'
INK = "getComputedStyle(document.querySelector('.legendtext')).fill"


def test_every_chart_is_drawn_from_the_file_alone_in_light_and_dark(tmp_path):
    runs = [run_of(NAME, [10 * rate, 20, None, 40]) for rate in (1, 2)]
    for rate, run in enumerate(runs, 1):
        run.start = replace(run.start, load=Point(rate=rate, arrivals="poisson"))
    (path := tmp_path / "report.html").write_text(as_html(Results(runs)), "utf-8")
    faults, offline = [], ["--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=offline)
        page = browser.new_page(color_scheme="light")
        page.on("pageerror", faults.append)
        page.on("request", lambda sent: sent.url == path.as_uri() or faults.append(sent))
        page.goto(path.as_uri(), timeout=120_000)
        assert page.locator(".chart:has(.trace)").count() == page.locator("figure").count() >= 5
        assert page.locator(".legendtext").first.text_content() == f"{NAME} p50"
        assert page.locator("a, img").count() == 0
        light = page.evaluate(INK)
        page.emulate_media(color_scheme="dark")
        page.wait_for_function(f"light => {INK} != light", arg=light, timeout=120_000)
    assert faults == []
