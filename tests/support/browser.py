"""Headless Chromium, behind the `browser` and `page` fixtures."""

import re
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.servers import find_program

DESKTOP_VIEWPORT = {"width": 1280, "height": 900}
PHONE_VIEWPORT = {"width": 375, "height": 740}

# Chromium logs every 429 response as a console error, even if the page handles it.
_REFUSAL_LOG_PATTERN = re.compile(r"Failed to load resource: .* status of 429\b")

expect.set_options(timeout=20_000)


@contextmanager
def launch_chromium():
    """Launch the Chromium on PATH with background networking disabled, and yield it."""
    path = find_program("chromium")
    flags = ["--disable-background-networking", "--disable-component-update"]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path, args=flags) as browser,
    ):
        yield browser


@contextmanager
def open_page(browser, *, expected_errors=None, **context_options):
    """Yield a page in a new profile. Fail on an uncaught exception or a console error.

    `expected_errors` is a regular expression for console errors to ignore. `context_options`,
    such as `viewport`, are passed to `Browser.new_context`.
    """
    errors = []

    def record_console_error(message):
        is_expected = _REFUSAL_LOG_PATTERN.match(message.text) or (
            expected_errors and re.search(expected_errors, message.text)
        )
        if message.type == "error" and not is_expected:
            errors.append(f"{message.text} ({message.location['url']})")

    with browser.new_context(**{"viewport": DESKTOP_VIEWPORT} | context_options) as context:
        page = context.new_page()
        page.on("console", record_console_error)
        page.on("pageerror", lambda error: errors.append(str(error)))
        yield page
    assert not errors, f"the page reported errors: {errors}"
