import os

import pytest

from scripts.browser import CHROMIUM_MISSING_MESSAGE, find_chromium, open_browser


@pytest.fixture(scope="module")
def browser():
    if not (chromium_path := find_chromium()):
        is_required = os.environ.get("SHARDSCAN_TEST_REQUIRE_BROWSER")
        (pytest.fail if is_required else pytest.skip)(CHROMIUM_MISSING_MESSAGE)
    with open_browser(chromium_path) as browser:
        yield browser
