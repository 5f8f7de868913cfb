import re

import httpx2
import pytest
from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from playwright.sync_api import expect

from ratelimit_asgi import Limiter, Rule
from tests.support.browser import PHONE_VIEWPORT, open_page
from tests.support.dashboard import build_dashboard_app, respond_ok
from tests.support.servers import RedisServer, run_uvicorn_process, run_uvicorn_thread

MARKUP = "<script>window.ran=1</script><img src=x onerror=window.ran=1>"
LONG_USER_NAME = "long" * 30


def get_user(request):
    return request.query_params.get("user")


def send_requests(url, user, request_count=1, path="/"):
    with httpx2.Client(base_url=url, params={"user": user}, timeout=30) as client:
        return [client.get(path).status_code for _ in range(request_count)]


def trigger_poll(page):
    """Make `page` poll at once instead of after its interval."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


@pytest.fixture
def url(memory_limiter):
    app = build_dashboard_app(
        memory_limiter,
        Rule("2/hour", key=get_user, path="/", name="site"),
        Rule("1/hour", key=get_user, path="/", name=f"{MARKUP} trial", shadow=True),
        Rule("1/second", key=get_user, path="/login", name="login", ban="1 day"),
    )
    app.get("/login")(respond_ok)
    app.add_middleware(CORSMiddleware, allow_origins="*", allow_methods="*", allow_headers="*")
    with run_uvicorn_thread(app) as base_url:
        yield base_url


def test_page_polls_and_resets_client_refused_by_another_worker(page, redis_server, clock):
    apps = [
        build_dashboard_app(
            Limiter(redis_server.url, prefix="page", clock=clock, timeout=10), *rules
        )
        for rules in ([Rule("2/hour", key=get_user, name="site")], [])
    ]
    with run_uvicorn_thread(apps[0]) as worker, run_uvicorn_thread(apps[1]) as viewer:
        page.goto(f"{viewer}/ops")
        expect(page.get_by_text("No client was refused.")).to_be_visible()
        assert send_requests(worker, "user-a", 3) == [200, 200, 429]

        page.locator("#offenders").get_by_role("button", name="key:user-a").click()
        expect(page.locator("#admitted")).to_have_text("2")
        expect(page.locator("#refused")).to_have_text("1")
        expect(page.locator(".usage")).to_contain_text("0 of 2 remaining, retry in 60 min")
        page.get_by_role("button", name="Reset all").click()
        expect(page.locator("#client .message")).to_have_text("Reset site.")
        expect(page.locator(".usage")).to_have_count(0)
        clock.advance(1)
        assert send_requests(worker, "user-a") == [200]


def test_markup_and_bidi_controls_render_as_text(page, url):
    send_requests(url, MARKUP, 4)
    send_requests(url, "user-\u202ea", 3)
    page.goto(f"{url}/ops/")
    offenders = page.locator("#offenders button")
    expect(offenders).to_have_text([f"key:{MARKUP}", "key:user-%E2%80%AEa"])
    offenders.first.click()
    expect(page.locator("#client h3")).to_have_text(f"key:{MARKUP}")
    expect(page.locator(".usage", has_text="shadow only")).to_contain_text("trial")
    expect(page.locator("#shadow-rules")).to_contain_text(f"{MARKUP} trial")
    page.get_by_role("button", name="Reset all").click()
    expect(page.locator("#client .message")).to_contain_text(MARKUP)
    assert page.locator("main script, main img").count() == 0
    assert send_requests(url, MARKUP) == [200]


def test_unban_works_with_keyboard_only(page, url, clock):
    assert send_requests(url, "user-a", 2, "/login") == [200, 429]
    clock.advance(1)
    page.goto(f"{url}/ops/")
    expect(page.locator("#refused")).to_have_text("1")

    def focus_with_tab(locator):
        for _ in range(12):
            page.keyboard.press("Tab")
            if locator.evaluate("element => element === document.activeElement"):
                return
        pytest.fail(f"{locator} is not focused after 12 Tab presses")

    focus_with_tab(page.get_by_role("slider"))
    page.keyboard.press("ArrowLeft")
    expect(page.locator("figcaption")).to_contain_text("0 admitted, 0 refused")
    focus_with_tab(page.get_by_role("textbox"))
    page.keyboard.type("user-a\n")
    focus_with_tab(unban := page.get_by_role("button", name="Unban"))
    expect(page.locator(".usage")).to_contain_text("Banned for another 24 h")
    clock.advance(3600)
    trigger_poll(page)
    expect(page.locator(".usage")).to_contain_text("Banned for another 23 h")
    expect(unban).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("#client .message")).to_contain_text("Unbanned in login.")
    assert send_requests(url, "user-a", 1, "/login") == [200]


def test_time_range_filters_statistics(page, url, clock):
    send_requests(url, "user-a", 3)
    clock.advance(600)
    page.goto(f"{url}/ops/")
    expect(page.locator("#refused")).to_have_text("1")
    page.get_by_label("5 min", exact=True).check()
    expect(page.locator("#refused")).to_have_text("0")


def test_long_key_does_not_overflow_phone_viewport(browser, url):
    send_requests(url, LONG_USER_NAME, 3)
    with open_page(browser, viewport=PHONE_VIEWPORT, color_scheme="dark") as page:
        page.goto(f"{url}/ops/")
        page.locator("#offenders button").click()
        expect(page.locator(".usage")).to_have_count(2)
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE_VIEWPORT["width"]


def test_cross_origin_reset_is_forbidden_despite_permissive_cors(browser, url):
    send_requests(url, "user-a", 3)
    other_app = FastAPI()
    other_app.get("/")(respond_ok)
    script = """url => fetch(url, {
        method: "POST", headers: {"content-type": "application/json"}, body: '{"key": "key:user-a"}'
    }).then(response => response.status)"""
    with (
        run_uvicorn_thread(other_app) as other_url,
        open_page(browser, expected_errors="40[34]") as page,
    ):
        page.goto(other_url)
        assert page.evaluate(script, f"{url}/ops/api/reset") == 403
    assert send_requests(url, "user-a") == [429]


def test_example_app_requires_password_and_reports_outages(browser):
    credentials = {"username": "ops", "password": "hunter2"}
    with (
        RedisServer() as redis,
        open_page(browser, expected_errors="Failed to load", http_credentials=credentials) as page,
    ):
        env = {"OPS_PASSWORD": "hunter2", "REDIS_URL": redis.url}
        with run_uvicorn_process("examples.operations:app", env=env) as url:
            assert httpx2.get(f"{url}/dashboard/", auth=("ops", "wrong")).status_code == 401
            page.goto(f"{url}/dashboard/")
            expect(page.locator("#status")).to_have_text("Store healthy")
            redis.kill()
            assert send_requests(url, "", 11, "/search") == [200] * 10 + [429]
            trigger_poll(page)
            expect(page.locator("#status")).to_have_text("Store down")
            expect(page.locator("#refused")).to_have_text("1")
            assert re.search(r"ratelimit_store_outage 1", httpx2.get(f"{url}/metrics").text)
        trigger_poll(page)
        expect(page.get_by_text("The server is not responding.")).to_be_visible()
