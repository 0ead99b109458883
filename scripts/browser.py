"""Headless Chromium, for the report's tests and its screenshot."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Browser, sync_playwright

CHROMIUM_MISSING_MESSAGE = "Chromium is not on the PATH. `make chromium` installs it."
EXECUTABLE_NAMES = ("chromium", "chromium-browser", "google-chrome")
# No host name resolves, so the browser's background services cannot reach the network either.
CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]


def find_chromium() -> str | None:
    """Return the path of a Chromium executable on the PATH, or None."""
    return next(filter(None, map(shutil.which, EXECUTABLE_NAMES)), None)


@contextmanager
def open_browser(executable_path: str) -> Iterator[Browser]:
    """Launch the browser from `find_chromium`, and close it on exit."""
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=executable_path, args=CHROMIUM_FLAGS) as browser,
    ):
        yield browser
