"""The review app in headless Chromium. The next item is the median of 15 keys."""

import shutil
import statistics
import time
from functools import partial
from itertools import cycle, islice
from pathlib import Path

from browsing import PAUSE_MS, Person, Server
from helpers import chromium
from playwright.sync_api import Browser, sync_playwright

from benchmarks.measuring import SMALL_CLOUDS, Bench, seconds
from m40clean.reviewing.decisions import KEEP, Decision
from m40clean.reviewing.run import Run

KEYS = {"duplicates": "s", "labels": "?", "alignment": "k", "outliers": "k"}
# From the key to the frame that shows the next screen, on the browser's own clock.
STOPWATCH = """board => {
  const token = board.dataset.token;
  window.took = new Promise(done => {
    let start;
    addEventListener("keyup", event => start = event.timeStamp, {once: true});
    const watch = () => board.dataset.token === token ? requestAnimationFrame(watch) : setTimeout(() => done(performance.now() - start));
    watch();
  });
}"""


_BARE_PAGE = "import streamlit as st; st.text(st.button('next', shortcut='Enter'))"
_DECISIONS = 2000


def run(bench: Bench) -> None:
    for count in (SMALL_CLOUDS, bench.large):
        measure(bench, bench.audited(bench.clouds(count))[0], f"{count:,} clouds")


def measure(bench: Bench, run: Path, size: str) -> None:
    """On a copy of the run, with decisions made already."""
    copy = shutil.copytree(run, bench.fresh("reviewed"))
    opened = Run(copy)
    for object_id, checksum in islice(cycle(opened.checksums.items()), _DECISIONS):
        opened.log.add("timer", [Decision("flat", (object_id,), (checksum,), KEEP)])
    with sync_playwright() as playwright:
        browser, against = chromium(playwright), "a bare Streamlit page"
        first, step = bare_page(browser, bench.folder)
        start = time.perf_counter()
        with Server(str(copy)) as server:
            person = Person(browser, server, "timer")
            person.visit("", board=False)
            person.page.get_by_text("screens decided").first.wait_for()
            bench.row(f"command to first page, {size}", time.perf_counter() - start, first, against)
            for queue, key in KEYS.items():
                opening, times = seconds(partial(person.visit, queue)), []
                while len(times) < 15 and person.board.locator(".count").inner_text():
                    person.page.wait_for_timeout(PAUSE_MS)
                    person.board.evaluate(STOPWATCH)
                    person.page.keyboard.press(key)
                    times.append(person.page.evaluate("window.took") / 1000)
                if times:
                    what = f"next in {queue} (opens in {opening:.1f} s), {size}"
                    bench.row(what, statistics.median(times), step, against)


def bare_page(browser: Browser, folder: Path) -> tuple[float, float]:
    """The seconds from the command to a page with one button, and from its key to the answer."""
    (script := folder / "bare.py").write_text(_BARE_PAGE)
    options = ["--server.address=127.0.0.1", "--server.headless=true"]
    program = ["streamlit", "run", str(script), *options, "--browser.gatherUsageStats=false"]
    start = time.perf_counter()
    with Server("", [*program, "--server.port"]) as server:
        page = Person(browser, server, "").page
        page.goto(server.url)
        page.get_by_text("False").wait_for()
        first, start = time.perf_counter() - start, time.perf_counter()
        page.keyboard.press("Enter")
        page.wait_for_function("document.body.innerText.includes('True')")
        return first, time.perf_counter() - start
