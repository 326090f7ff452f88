import json
import os
from pathlib import Path

import chromium
import pytest
from playwright.sync_api import sync_playwright
from records import failed, harness, point, report, result, write_run


@pytest.fixture(scope="session")
def binary():
    return Path(os.environ["HARNESS"])


@pytest.fixture(scope="session")
def browser():
    with sync_playwright() as playwright:
        yield chromium.launch(playwright)


@pytest.fixture
def visit(browser):
    """Opens a page. Afterwards, none may have complained or asked for anything but itself."""
    pages, trouble = [], []

    def visit(path, fragment="", **options):
        page = browser.new_page(**options)
        pages.append(page)
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda it: it.url.startswith(path.as_uri()) or trouble.append(it.url))
        page.goto(path.as_uri() + fragment)
        return page

    yield visit
    for page in pages:
        page.close()
    assert trouble == []


@pytest.fixture(scope="session")
def full(binary, tmp_path_factory):
    return write_full(binary, tmp_path_factory.mktemp("full"))


def write_full(binary, folder):
    """A page with every status and every section."""
    late = failed("RuntimeError: rank 3 is late", "in wait\nRuntimeError: rank 3 is late")
    tests = [
        result("test_late", late, log="logs/unit/late.log", seconds=4.0),
        *(result(f"test_late_{letter}", late) for letter in "abcde"),
        result("test_hang", failed("no end", kind="timeout"), seconds=10.0),
        result("test_listed", failed("no float8")),
        result("test_mended"),
        result("test_unsteady", failed("port in use", how="flaky")),
        result("test_eight_gpus", {"skipped": "needs eight"}),
        result("test_unreached", "not_run"),
        result("test_slow", seconds=8.0),
        *(result(f"test_fine_{number}", suite="more") for number in range(40)),
    ]
    events = [test | {"limit": 10.0, "started": at * 600} for at, test in enumerate(tests)]
    libraries = {"library": "comm-lib", "library_version": "0.2"}
    libraries |= {"baseline": "nccl", "baseline_version": "2.28"}
    events.append({"event": "facts", "suite": "perf", "facts": libraries})
    for step in range(8):
        size = 1024 * 4**step
        ratio, finding = {5: (1.4, "slower"), 2: (1.05, "noisy")}.get(step, (0.9, "within"))
        points = point("all_reduce.float32", size, 0.7 + step / 30, "within", "graph")
        points += point("all_reduce.float32", size, ratio, finding)
        events += [event | {"started": 33_000} for event in points]
    run = write_run(folder / "run", events, gpu="H100", torch="2.16")
    (run / "logs/unit").mkdir(parents=True)
    (run / "logs/unit/late.log").write_text("\x1b[31mrank 3 waits\x1b[0m\r\n")
    for day in range(1, 7):
        outcome = late if day > 4 else "passed"
        earlier = [result("test_late", outcome, seconds=day), result("test_slow")]
        write_run(folder / f"old/{day}", earlier, day, gpu="H100", torch=f"2.{15 + (day > 4)}")
    harness(binary, folder, "history", "import", "old", "run")
    known = {name: {"category": "float8"} for name in ["test_listed", "test_mended"]}
    (folder / "known_failures.json").write_text(
        json.dumps({"tests": known, "categories": {"float8": "not supported"}})
    )
    return report(binary, folder, "run")
