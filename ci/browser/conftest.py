import os
from pathlib import Path

import chromium
import pytest
import sample
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="session")
def binary():
    return Path(os.environ["HARNESS"])


@pytest.fixture(scope="session")
def browser():
    with sync_playwright() as playwright:
        yield chromium.launch(playwright)


@pytest.fixture(scope="session")
def context(browser):
    """Shared, since a new one costs more than most tests. The page stores nothing."""
    return browser.new_context()


@pytest.fixture
def visit(context):
    """Opens a page. Afterwards, none may have complained or asked for anything but itself."""
    page, own, trouble = context.new_page(), set(), []
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("request", lambda it: it.url.partition("#")[0] in own or trouble.append(it.url))

    def visit(path, fragment=""):
        own.add(path.as_uri())
        page.goto(path.as_uri() + fragment)
        return page

    yield visit
    page.close()
    assert trouble == []


@pytest.fixture(scope="session")
def full(binary, tmp_path_factory):
    return sample.write_page(binary, tmp_path_factory.mktemp("full"))


@pytest.fixture
def page(visit, full):
    return visit(full)
