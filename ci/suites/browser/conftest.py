import itertools
import os
from pathlib import Path

import chromium
import pytest
import sample
from playwright.sync_api import sync_playwright

VISITS = itertools.count()


@pytest.fixture(scope="session")
def binary():
    return Path(os.environ["HARNESS"])


@pytest.fixture(scope="session")
def browser():
    with sync_playwright() as playwright:
        yield chromium.launch(playwright)


@pytest.fixture(scope="session")
def tab(browser):
    """Shared, since a new one costs more than most tests. The page stores nothing."""
    return browser.new_page()


@pytest.fixture
def visit(tab):
    """Opens a page. The test fails if a page logs, throws, or requests anything but itself."""
    own, problems = set(), []
    listeners = {
        "console": lambda message: problems.append(message.text),
        "pageerror": lambda error: problems.append(error),
        "request": lambda it: it.url.startswith(tuple(own)) or problems.append(it.url),
    }

    def visit(path, fragment=""):
        own.add(path.as_uri())
        # Closing a test starts a step back in the history, which would abort this navigation.
        tab.wait_for_function("() => !history.state || document.querySelector('dialog[open]')")
        # With a new query it loads anew, and does not only follow the fragment.
        tab.goto(f"{path.as_uri()}?{next(VISITS)}{fragment}")
        return tab

    tab.set_viewport_size({"width": 1280, "height": 720})
    for event, listener in listeners.items():
        tab.on(event, listener)
    yield visit
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert problems == []


@pytest.fixture(scope="session")
def full(binary, tmp_path_factory):
    return sample.write_page(binary, tmp_path_factory.mktemp("full"))


@pytest.fixture
def page(visit, full):
    return visit(full)
