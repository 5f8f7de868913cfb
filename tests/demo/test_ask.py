"""The "Ask a question" form, in Chromium, with manual clocks in the page and the server."""

import httpx2
import pytest
from playwright.sync_api import expect

from tests.demo.ask_form import AskForm


@pytest.fixture
def form(paused_page):
    return AskForm(paused_page)


def test_button_counts_down_and_unlocks_at_retry_after(form, advance_clocks):
    form.exceed_limit()
    expect(form.button).to_have_text("Wait 10 s")
    advance_clocks(3)
    expect(form.button).to_have_text("Wait 7 s")
    advance_clocks(6.999)
    expect(form.countdown).to_have_text("Too many requests. Please try again in 1 second.")
    expect(form.button).to_be_disabled()
    advance_clocks(0.001)
    expect(form.button).to_be_enabled()
    form.submit_admitted()
    expect(form.countdown).to_be_empty()


def test_locked_gate_sends_nothing_if_aria_disabled_is_removed(form, advance_clocks):
    form.exceed_limit()
    request_urls = []
    form.page.on("request", lambda request: request_urls.append(request.url))
    form.button.evaluate("(button) => button.removeAttribute('aria-disabled')")
    form.button.click()
    form.input.press("Enter")
    advance_clocks(10)
    form.submit_admitted()
    assert len(request_urls) == 1


def test_throttled_tab_shows_correct_countdown_on_next_timer(form):
    form.exceed_limit()
    # Like a throttled tab, this fires each timer only once, and late.
    form.page.clock.fast_forward(7500)
    expect(form.button).to_have_text("Wait 3 s")
    form.page.clock.run_for(2499)
    expect(form.button).to_be_disabled()
    form.page.clock.run_for(1)
    expect(form.button).to_be_enabled()


def test_status_announces_only_start_and_end_of_wait(form, advance_clocks):
    form.status.evaluate("""(status) => {
        window.announcements = [];
        new MutationObserver(() => announcements.push(status.textContent))
            .observe(status, { childList: true, characterData: true, subtree: true });
    }""")
    form.exceed_limit()
    for _ in range(12):
        advance_clocks(1)
    assert form.page.evaluate("announcements") == [
        "Too many requests. Please try again in 10 seconds.",
        "You can try again now.",
    ]


def test_refusal_preserves_input_text_and_focus(form, advance_clocks):
    form.submit_admitted(3)
    form.input.fill("A long and careful question")
    form.submit_refused()
    expect(form.button).to_be_focused()
    advance_clocks(10)
    expect(form.button).to_be_enabled()
    expect(form.input).to_have_value("A long and careful question")


def test_warning_appears_near_limit_and_clears_on_reset(form, advance_clocks):
    form.submit_admitted()
    expect(form.warning).to_be_empty()
    form.submit_admitted()
    expect(form.warning).to_have_text("Only 1 question left for now.")
    form.submit_admitted()
    expect(form.warning).to_have_text("That was your last question for now.")
    advance_clocks(10)
    expect(form.warning).to_be_empty()


def test_daily_quota_locks_without_countdown(form, advance_clocks):
    form.select_option("3 a day")
    form.exceed_limit()
    advance_clocks(2 * 3600)
    for message in (form.status, form.countdown):
        expect(message).to_have_text("Your allowance is used up. Please come back tomorrow.")
    expect(form.button).to_have_text("Ask")
    expect(form.button).to_be_disabled()
    advance_clocks(14 * 3600)
    form.submit_admitted()


def test_refusal_without_retry_after_locks_for_five_seconds(form, advance_clocks):
    form.select_option("No Retry-After")
    form.exceed_limit()
    expect(form.status).to_have_text("Too many requests. Please try again in a little while.")
    advance_clocks(4.999)
    expect(form.button).to_be_disabled()
    advance_clocks(0.001)
    form.submit_admitted()


def test_users_have_separate_counters_and_countdowns(form, advance_clocks):
    form.exceed_limit()
    form.select_option("User B")
    expect(form.countdown).to_be_empty()
    advance_clocks(4)
    form.submit_admitted()
    form.select_option("User A")
    expect(form.button).to_have_text("Wait 6 s")
    expect(form.status).to_contain_text("in 6 seconds")


def test_second_refusal_starts_new_countdown(form, advance_clocks, url):
    form.exceed_limit()
    advance_clocks(10)
    for _ in range(3):
        httpx2.get(f"{url}/api/ask", headers={"X-User": "user-a"}).raise_for_status()
    advance_clocks(2)
    form.submit_refused()
    expect(form.status).to_contain_text("in 8 seconds")
    advance_clocks(8)
    expect(form.status).to_have_text("You can try again now.")
    form.submit_admitted()


def test_markup_in_question_is_rendered_as_text(form):
    form.input.fill("<img src=x>")
    form.submit_admitted()
    expect(form.section.locator(".question")).to_have_text("User A: <img src=x>")
