"""Debian's Chromium, driven by Playwright."""

import shutil
from contextlib import closing, contextmanager

from playwright.sync_api import sync_playwright


@contextmanager
def chromium():
    program = shutil.which("chromium-headless-shell")
    assert program, "Chromium is not installed. Run make test-monitoring."
    with sync_playwright() as playwright, closing(playwright.chromium.launch(executable_path=program)) as browser:
        yield browser
