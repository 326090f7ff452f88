"""Starts the Chromium that is on PATH."""

import shutil

from playwright.sync_api import Browser, Playwright


def launch(playwright: Playwright) -> Browser:
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        raise RuntimeError("there is no chromium on PATH")
    return playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])
