"""Headless Chromium on the page of a service on loopback."""

import re
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

CHROMIUM_PATH = shutil.which("chromium") or shutil.which("chromium-browser")
needs_chromium = pytest.mark.skipif(not CHROMIUM_PATH, reason="Chromium is not installed")


@contextmanager
def launch_browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=CHROMIUM_PATH, args=["--disable-gpu", "--disable-quic"]
        )


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def tap_map(page, x, y):
    """Tap or click at a position in pixels from the map's top left corner."""
    locator = page.locator("#map")
    press = locator.tap if page.evaluate("navigator.maxTouchPoints") else locator.click
    press(position={"x": x, "y": y})


def capture_response(page, path, action):
    """Call `action`, and return the first response from /v1/`path` that follows."""
    with page.expect_response(f"**/v1/{path}") as response_info:
        action()
    assert response_info.value.ok, response_info.value.text()
    return response_info.value


def capture_request(page, path, action):
    """Like `capture_response`, but return the body of the request."""
    return capture_response(page, path, action).request.post_data_json


def copy_to_clipboard(page, button):
    click_button(page, button)
    return page.evaluate("navigator.clipboard.readText()")


def evaluate_on_map(page, expression, argument=None):
    """Return a JavaScript expression of `map`, `resultLayer` and `argument`."""
    script = f"""async (argument) => {{
        const {{ map, resultLayer }} = await import("./page/map.js");
        return {expression};
    }}"""
    return page.evaluate(script, argument)


def open_monitored_page(chromium, base_url, width=1280, height=800, *, has_touch=False):
    """Return a page, and a list that collects its errors and its requests outside `base_url`.

    Such requests are blocked.
    """
    context = chromium.new_context(
        viewport={"width": width, "height": height},
        has_touch=has_touch,
        permissions=["clipboard-read", "clipboard-write"],
    )
    page = context.new_page()
    errors = []

    def record_console_error(message):
        if message.type == "error":
            errors.append(message.text)

    def block_request(route):
        errors.append(route.request.url)
        route.abort()

    page.on("console", record_console_error)
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.route(re.compile(f"^(?!{re.escape(base_url)}|data:)"), block_request)
    return page, errors
