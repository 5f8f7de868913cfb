"""retry-gate.js in Chromium, against mock responses."""

import re
from datetime import UTC, datetime

import pytest
from playwright.sync_api import expect

from ratelimit_asgi.client import parse_retry_after
from tests.demo.clocks import pause_page_clock
from tests.support.browser import open_page
from tests.support.servers import ROOT

NOW = datetime(2027, 1, 15, 8, tzinfo=UTC)
QUOTA_BODY = {"error": {"type": "quota_exceeded"}}

SECONDS_BY_RETRY_AFTER = {
    "30": 30,
    " 30 ": 30,
    30: 30,
    "0": 0,
    "1.5": 1.5,
    "604800": 3600,
    "9" * 400: 3600,
    "Fri, 15 Jan 2027 08:00:45 GMT": 45,
    "Friday, 15-Jan-27 08:00:45 GMT": 45,
    "Fri Jan 15 08:00:45 2027": 45,
    "Fri, 15 Jan 2027 09:00:45 +0100": 45,
    "Sun Nov  6 08:49:37 1994": 0,
    "Sunday, 06-Nov-94 08:49:37 GMT": 0,
    "Fri, 22 Jan 2027 08:00:00 GMT": 3600,
    "Fri, 45 Jan 2027 08:00:45 GMT": None,
    None: None,
    "": None,
    "-5": None,
    "soon": None,
    "May 5": None,
    "1e3": None,
    "0x10": None,
    "Infinity": None,
}
REMAINING_BY_HEADER = {
    '"api";a=7;w=12': 7,
    '"api";r=7;t=12': 7,
    '"day";a=90;w=600, "sec";a=2;w=12': 2,
    '"x,y;a=0";a=7;w=12': 7,
    "nonsense": None,
}


def test_parse_retry_after_matches_python_client(browser, url):
    # Outside UTC, reading a date without a time zone as local time gives a wrong result.
    with open_page(browser, timezone_id="Asia/Tokyo") as page:
        page.goto(url)
        parsed = page.evaluate(
            """async ([values, now]) => {
                const { parseRetryAfter } = await import("/static/retry-gate.js");
                return values.map((value) => parseRetryAfter(value, now));
            }""",
            [list(SECONDS_BY_RETRY_AFTER), NOW.timestamp() * 1000],
        )
    assert dict(zip(SECONDS_BY_RETRY_AFTER, parsed, strict=True)) == SECONDS_BY_RETRY_AFTER
    assert {
        value: parse_retry_after(value, NOW) for value in SECONDS_BY_RETRY_AFTER
    } == SECONDS_BY_RETRY_AFTER


class GateProxy:
    """Creates a `RetryGate` in `page`. Indexing reads one of the gate's properties."""

    def __init__(self, page):
        self.page = page
        page.evaluate("""async () => {
            const { RetryGate } = await import("/static/retry-gate.js");
            const messages = (window.announcements = []);
            window.gate = new RetryGate((gate, announce) => {
                if (announce) messages.push(gate.message);
            });
        }""")

    def fetch_response(self, status, headers=None, json=None):
        """Fetch a mock response. Return its status, or `None` if the gate sent nothing."""
        self.page.route(
            "**/mock", lambda route: route.fulfill(status=status, headers=headers, json=json)
        )
        return self.page.evaluate("async () => (await gate.fetch('/mock'))?.status")

    def __getitem__(self, name):
        return self.page.evaluate("(name) => gate[name]", name)

    @property
    def announcements(self):
        return self.page.evaluate("announcements")


def open_html(page, url, html):
    """Navigate to a mock document in the server's `/static` directory."""
    page.route("**/document", lambda route: route.fulfill(body=html, content_type="text/html"))
    page.goto(f"{url}/static/document")


@pytest.fixture
def paused_page(page, url):
    """An empty document with a paused clock. It loads faster than the demo page."""
    open_html(page, url, '<link rel="icon" href="icon.svg">')
    pause_page_clock(page)
    return page


@pytest.fixture
def gate(paused_page):
    return GateProxy(paused_page)


def test_zero_retry_after_announces_without_locking(gate):
    assert gate.fetch_response(429, {"Retry-After": "0"}) == 429
    assert gate.announcements == ["You can try again now."]
    assert gate.fetch_response(200) == 200
    assert gate["message"] == ""


def test_gate_unlocks_at_deadline_before_timer_fires(gate, paused_page):
    gate.fetch_response(429, {"Retry-After": "30"})
    paused_page.clock.set_system_time(NOW.timestamp() + 29.999)
    assert gate["secondsLeft"] == 1
    assert gate.fetch_response(200) is None
    paused_page.clock.set_system_time(NOW.timestamp() + 30)
    assert len(gate.announcements) == 1
    assert gate.fetch_response(200) == 200


def test_hidden_tab_uses_single_timer(gate, paused_page):
    gate.fetch_response(429, {"Retry-After": "600"})
    paused_page.evaluate("""() => {
        const original = setTimeout;
        window.delays = [];
        window.setTimeout = (callback, delay) => (delays.push(delay), original(callback, delay));
        Object.defineProperty(document, "hidden", { value: true });
        document.dispatchEvent(new Event("visibilitychange"));
    }""")
    paused_page.clock.run_for(600_000)
    assert paused_page.evaluate("delays") == [600_000]
    assert gate.announcements == [
        "Too many requests. Please try again in 10 minutes.",
        "You can try again now.",
    ]


def test_retry_after_date_is_compared_with_server_clock(gate):
    headers = {
        "Date": "Mon, 01 Jan 2024 00:00:00 GMT",
        "Retry-After": "Mon, 01 Jan 2024 00:00:45 GMT",
    }
    gate.fetch_response(429, headers)
    assert gate["secondsLeft"] == 45


def test_excessive_delay_is_capped_and_malformed_delay_uses_fallback(paused_page):
    for value, expected_seconds in [("604800", 3600), ("soon", 5)]:
        gate = GateProxy(paused_page)
        gate.fetch_response(429, {"Retry-After": value})
        assert gate["secondsLeft"] == expected_seconds, value


def test_monthly_quota_reports_days_and_unlocks_on_reset(gate, paused_page):
    gate.fetch_response(429, {"Retry-After": str(30 * 86_400)}, QUOTA_BODY)
    paused_page.clock.run_for(29 * 86_400_000)
    assert gate["locked"]
    paused_page.clock.run_for(86_400_000)
    assert gate.announcements == [
        "Your allowance is used up. Please come back in 30 days.",
        "You can try again now.",
    ]


def test_concurrent_refusals_start_one_wait_with_longest_delay(gate, paused_page):
    responses = [(429, "5"), (429, "9"), (429, "2"), (200, "0")]

    def fulfill_request(route):
        status, retry_after = responses.pop(0)
        route.fulfill(status=status, headers={"Retry-After": retry_after})

    paused_page.route("**/mock/*", fulfill_request)
    paused_page.evaluate("Promise.all([1, 2, 3, 4].map((n) => gate.fetch(`/mock/${n}`)))")
    assert gate["secondsLeft"] == 9
    assert len(gate.announcements) == 1


def test_remaining_reports_most_restrictive_limit_until_reset(gate, paused_page):
    for value, expected_remaining in REMAINING_BY_HEADER.items():
        gate.fetch_response(200, {"RateLimit": value})
        paused_page.clock.run_for(11_999)
        assert gate["remaining"] == expected_remaining, value
        paused_page.clock.run_for(1)
        assert gate["remaining"] is None, value


def test_documented_example_locks_and_unlocks_button(paused_page, advance_clocks, url):
    example = re.search(r"```html\n(.*?)```", (ROOT / "docs/demo.md").read_text(), re.DOTALL)[1]
    open_html(paused_page, url, example)
    paused_page.get_by_label("Your question").fill("Do I need Redis?")
    button = paused_page.get_by_role("button")
    for _ in range(4):
        with paused_page.expect_response("**/api/ask?*"):
            button.click()
    expect(paused_page.locator("#answer")).to_contain_text("several hosts")
    expect(button).to_be_disabled()
    expect(button).to_have_text("Wait 10 s")
    advance_clocks(10)
    expect(button).to_be_enabled()
    expect(paused_page.get_by_role("status")).to_have_text("You can try again now.")
