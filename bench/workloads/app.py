"""`triode app` in Chromium: opening it, typing beside many threads, and large things to show."""

import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median, quantiles
from typing import TYPE_CHECKING

from bench.harness import Harness, timed
from bench.script import ANSWER, WORD, stream
from bench.workload import Row, Workload, check
from bench.workloads.endurance import LONG_THREAD_STEPS, home_with_a_long_thread

if TYPE_CHECKING:
    from playwright.sync_api import Page

STREAMING_THREADS = 20
KEYS = 100
DIFF_LINES = 5000
# For each key, the time from the system's event until the frame that shows it has been drawn.
TIME_KEYS = """window.delays = [];
addEventListener("keydown", ({ timeStamp }) => requestAnimationFrame(() =>
    setTimeout(() => delays.push(performance.now() - timeStamp))));"""
SHOWN = """([selector, text]) => [...document.querySelectorAll(selector)].some(
    (each) => each.textContent.includes(text))"""
DRAWN = "() => new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


@contextmanager
def _app(harness: Harness, cwd: Path) -> Iterator[tuple["Page", str, float]]:
    """A blank tab, the app's address and when it was launched. The daemon has served a thread."""
    from playwright.sync_api import sync_playwright

    check(shutil.which("chromium"), "it needs chromium")
    launch = partial(harness.launch, ["app", "--no-open", "--trust"], cwd, stdout=subprocess.PIPE)
    # Leaving a launch kills every process, so the browser is closed before that.
    with (
        ExitStack() as launches,
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        first, _ = launches.enter_context(launch())
        with browser.new_page() as page:
            _ms_to_show(page, _address(first), "#model")
        first.terminate()
        first.wait()
        page = browser.new_page()
        second, started = launches.enter_context(launch())
        yield page, _address(second), started


def _address(app: subprocess.Popen[bytes]) -> str:
    check(address := app.stdout.readline().decode().strip(), "the app printed no address")
    return address


def _wait_for(page: "Page", selector: str, text: str = "") -> None:
    page.wait_for_function(SHOWN, arg=[selector, text])
    page.evaluate(DRAWN)


def _ms_to_show(page: "Page", address: str, selector: str, text: str = "") -> float:
    def show() -> None:
        page.goto(address, wait_until="commit")
        _wait_for(page, selector, text)

    return timed(show)[0]


def start(harness: Harness) -> list[float]:
    with harness.in_one_home() as harness, _app(harness, harness.repository()) as opened:
        page, address, launched = opened
        loading = _ms_to_show(page, address, "#model")
        whole = (time.monotonic() - launched) * 1e3
        page.keyboard.type("hi")
        check(page.input_value("#draft") == "hi", "the composer takes no keys")
    return [loading, whole]


def typing(harness: Harness) -> list[float]:
    """Each thread streams 50 deltas a second. All are open in the app, and the last is shown."""
    harness.model.play([stream(20_000, pause=0.02)])
    with harness.in_one_home() as harness, _app(harness, harness.repository()) as opened:
        page, address, _ = opened
        page.goto(address)
        for number in range(STREAMING_THREADS):
            page.click("#new-thread")
            _wait_for(page, "#welcome")
            page.fill("#draft", f"Task {number}")
            page.keyboard.press("Enter")
            _wait_for(page, ".answer", WORD)
        page.evaluate(TIME_KEYS)
        before = len(page.inner_text(".answer"))
        page.keyboard.type("x" * KEYS, delay=30)
        page.wait_for_function("(keys) => delays.length === keys", arg=KEYS)
        check(len(page.inner_text(".answer")) > before + KEYS, "the answer did not grow")
        working = page.locator("#sidebar .mark.working").count()
        check(working == STREAMING_THREADS, f"{working} threads were working")
        delays = page.evaluate("delays")
    return [median(delays), quantiles(delays, n=20)[-1]]


def long_thread(harness: Harness) -> list[float]:
    original = home_with_a_long_thread(harness.agent, harness.model, harness.scratch)
    with harness.in_one_home() as harness:
        shutil.copytree(original, harness.home, symlinks=True, dirs_exist_ok=True)
        [thread] = (path.stem for path in harness.home.glob(".triode/threads/*.jsonl"))
        with _app(harness, harness.repository()) as (page, address, _):
            _ms_to_show(page, address, f"#row-{thread}")
            _wait_for(page, "#model")
            link = f"{address.partition('#')[0]}#/thread/{thread}"
            opening = _ms_to_show(page, link, ".answer", ANSWER)
            last_note = f"Note {LONG_THREAD_STEPS - 1}."
            check(last_note in page.inner_text("#cells"), "the last step is not shown")
    return [opening]


def large_diff(harness: Harness) -> list[float]:
    """Fifty new files of Python, in the review pane."""
    cwd, length = harness.repository(), 100
    files = [cwd / f"module_{number}.py" for number in range(DIFF_LINES // length)]
    try:
        for file in files:
            lines = (f"{file.stem}_{n} = compute({n}, 'text')  # A remark\n" for n in range(length))
            file.write_text("".join(lines))
        with harness.in_one_home() as harness, _app(harness, cwd) as (page, address, _):
            _ms_to_show(page, address, "#model")
            link = page.locator("#opens-review").evaluate("(link) => link.href")
            opening = _ms_to_show(page, link, "#pane .line", "compute")
            for file in files:
                _wait_for(page, "#pane .file", file.name)
    finally:
        for file in files:
            file.unlink(missing_ok=True)
    return [opening]


WORKLOADS = [
    Workload(name, measure, [Row(f"App: {title}", "ms") for title in titles], triode_only=True)
    for name, measure, *titles in (
        ("app-start", start, "address to a usable page", "launch to a usable page"),
        ("app-typing", typing, *(f"key beside 20 streaming threads, {p}" for p in ("p50", "p95"))),
        ("app-thread", long_thread, "opening a thread of 10,000 items"),
        ("app-diff", large_diff, "opening a diff of 5,000 lines"),
    )
]
