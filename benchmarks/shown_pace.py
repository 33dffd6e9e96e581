"""The rate at which tokens really appear, in a terminal and on the Pace page.

python benchmarks/shown_pace.py
"""

import bisect
import itertools
import os
import pty
import shutil
import statistics
import subprocess
import sys
from time import perf_counter

from clients import show
from playwright.sync_api import Page, sync_playwright

from firstword.tools.explain.pace import Pace, play

RATES = (5, 50, 800)
FIRSTWORD = [sys.executable, "-m", "firstword"]
WATCH = """seconds => new Promise((resolve) => {
  const screen = document.querySelector(".screen"), seen = [];
  new MutationObserver(() => {
    if (screen.children.length) seen.push([performance.now() / 1000, screen.children.length]);
    if (seen.length && seen.at(-1)[0] - seen[0][0] > seconds) resolve(seen);
  }).observe(screen, { childList: true });
  document.getElementById("play").click();
})"""
WATCHED_S = 2


def in_terminal(rate: int) -> list[tuple[float, int]]:
    tokens = WATCHED_S * rate
    pieces = play("prose", Pace.steady(rate, 0), tokens).pieces
    ends = list(itertools.accumulate(len(piece.text) for piece in pieces))
    ours, theirs = pty.openpty()
    seen, characters = [], 0
    with subprocess.Popen([*FIRSTWORD, "pace", str(rate), "--tokens", str(tokens)], stdout=theirs):
        while characters < ends[-1]:
            characters += len(os.read(ours, 1 << 16).replace(b"\r", b""))
            seen.append((perf_counter(), bisect.bisect(ends, characters)))
    return seen


def on_page(page: Page, rate: int) -> list[tuple[float, int]]:
    page.reload()
    page.select_option("#length", "4000")
    page.locator(".rate").first.fill(str(rate))
    return page.evaluate(WATCH, WATCHED_S)


def main() -> None:
    command = [*FIRSTWORD, "web", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            with sync_playwright() as playwright:
                page = playwright.chromium.launch(
                    executable_path=shutil.which("chromium")
                ).new_page()
                page.goto(server.stdout.readline().split()[2].rstrip(".") + "/#pace")
                for rate in RATES:
                    for place, seen in (
                        ("page", on_page(page, rate)),
                        ("terminal", in_terminal(rate)),
                    ):
                        shown = statistics.linear_regression(*zip(*seen, strict=True)).slope
                        show(place, rate=rate, shown=shown, error_percent=100 * (shown / rate - 1))
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
