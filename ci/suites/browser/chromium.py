"""Starts the Chromium that is on PATH."""

import shutil

from playwright.sync_api import Browser, Playwright

# Chromium's own services must not use the network. Only the tests' server resolves.
ARGUMENTS = ["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


def launch(playwright: Playwright) -> Browser:
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        raise RuntimeError("there is no chromium on PATH")
    return playwright.chromium.launch(executable_path=path, args=ARGUMENTS)
