"""Times writing, loading and searching a large page. ci/suites/browser/bench runs it."""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import chromium
from playwright.sync_api import Browser, sync_playwright
from projects import status, write_large
from records import Event, failed, harness, report, result, write_run

TESTS = 100_000
REPEATS = 5
EARLIER_RUNS = 5

# A task that is queued in a frame's callback runs after that frame is drawn.
DRAWN = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"
LOAD = f"async () => {{ await {DRAWN}; return performance.now(); }}"
CHANGE = f"""async (control, value) => {{
  const start = performance.now();
  control.value = value;
  control.dispatchEvent(new Event(control.matches("input") ? "input" : "change"));
  await {DRAWN};
  return performance.now() - start;
}}"""


def results(failing_every: int, causes: int) -> Iterable[Event]:
    """Ten suites on eight workers."""
    for number in range(TESTS):
        # In letters, since a signature masks numbers.
        digits = f"{number // failing_every % causes:05}"
        message = "RuntimeError: cause " + "".join(chr(ord("g") + int(one)) for one in digits)
        trace = f'  File "test_ring.py", line {number}, in check\n' * 20
        yield result(
            f"test_all_reduce_float32_case_{number:06}",
            failed(message, trace + message) if number % failing_every == 0 else "passed",
            suite=f"suite-{number * 10 // TESTS}",
            classname=f"distributed.test_ring.Ring{number // 200}",
            seconds=(1 + number * 7919 % 997) / 1000,
            limit=120.0,
            started=number // 8 * 1000,
        )


def use(browser: Browser, path: Path) -> list[float]:
    """Milliseconds to load, of the CPU for that, to search, to search again and to sort."""
    page = browser.new_page()
    tools = page.context.new_cdp_session(page)
    tools.send("Performance.enable")
    page.goto(path.as_uri())
    times = [page.evaluate(LOAD)]
    # The main thread's own time depends less on what else the node does.
    metrics = tools.send("Performance.getMetrics")["metrics"]
    times += [1000 * metric["value"] for metric in metrics if metric["name"] == "ThreadTime"]
    search, count = page.locator("#search"), page.locator("#range")
    search.scroll_into_view_if_needed()
    for words, found in [("case_0421", "of 100"), ("ring float32", f"of {TESTS:,}")]:
        times.append(search.evaluate(CHANGE, words))
        if not count.inner_text().endswith(found):
            sys.exit(f"the search for {words!r} found {count.inner_text()}")
    times.append(page.get_by_label("Order").evaluate(CHANGE, "time"))
    page.close()
    return times


def write_list(directory: Path, events: list[Event]) -> None:
    """Lists each failure, in one of 50 categories."""
    failures = [event["name"] for event in events if event["outcome"] != "passed"]
    tests = {name: f"cause_{at % 50}" for at, name in enumerate(failures)}
    category = {"description": "A cause. " * 20, "owner": "ada", "issue": "https://a.invalid/1"}
    known = {"tests": tests, "categories": dict.fromkeys(tests.values(), category)}
    (directory / "known_failures.json").write_text(json.dumps(known))


def row(
    binary: Path, browser: Browser, events: Iterable[Event], earlier: int, listed: bool
) -> list[str]:
    with tempfile.TemporaryDirectory() as name:
        directory, events = Path(name), list(events)
        if listed:
            write_list(directory, events)
        for day in range(1, earlier + 1):
            old = write_run(directory / "old", events, day)
            harness(binary, directory, "history", "import", old)
        run = write_run(directory / "run", events)
        start = time.perf_counter()
        path = report(binary, directory, run)
        seconds = time.perf_counter() - start
        times = zip(*(use(browser, path) for _ in range(REPEATS)), strict=True)
        medians = [f"{statistics.median(each):.0f}" for each in times]
        return [f"{path.stat().st_size / 1e6:.1f}", f"{seconds:.1f}", *medians]


def status_line(binary: Path, browser: Browser) -> str:
    def use(path: Path) -> tuple[float, float]:
        page = browser.new_page()
        page.goto(path.as_uri())
        times = page.evaluate(LOAD), page.get_by_label("Search entries").evaluate(CHANGE, "team-7")
        page.close()
        return times

    with tempfile.TemporaryDirectory() as name:
        write_large(binary, Path(name))
        path = status(binary, Path(name))
        times = zip(*(use(path) for _ in range(REPEATS)), strict=True)
        load, search = map(statistics.median, times)
        return f"{path.stat().st_size / 1e6:.1f} MB, load {load:.0f} ms, search {search:.0f} ms"


def main(binary: Path) -> None:
    with sync_playwright() as playwright:
        browser = chromium.launch(playwright)
        print(f"{TESTS:,} tests, Chromium {browser.version}, medians of {REPEATS}, in ms\n")
        print("| Run | MB | Write, s | Load | Its CPU | First search | Next search | Sort |")
        print("|---|--:|--:|--:|--:|--:|--:|--:|")
        for title, events, earlier, listed in [
            ("1% fail, of 50 causes", results(100, 50), 0, False),
            (f"The same, with {EARLIER_RUNS} earlier runs", results(100, 50), EARLIER_RUNS, False),
            ("10% fail, all listed", results(10, 50), 0, True),
            ("All fail, each of its own cause", results(1, TESTS), 0, False),
        ]:
            cells = row(binary, browser, events, earlier, listed)
            print("|", " | ".join([title, *cells]), "|", flush=True)
        print("\nThe status of 10,000 entries and 1,000 runs:", status_line(binary, browser))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
