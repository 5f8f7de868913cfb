"""The demo page's experiments, layout and keyboard support, in Chromium."""

import itertools

import pytest
from playwright.sync_api import expect

from tests.demo.ask_form import AskForm
from tests.demo.clocks import START_TIME
from tests.support.browser import DESKTOP_VIEWPORT, PHONE_VIEWPORT, open_page

ALGORITHM_COUNT = 5


def count_outcomes(page):
    """Return each algorithm's number of admitted, delayed and refused marks."""
    counts = page.locator(".lane").evaluate_all("""(lanes) => lanes.map((lane) => [
        lane.dataset.algorithm,
        ...["admitted", "delayed", "refused"]
            .map((outcome) => lane.querySelectorAll(`.track .${outcome}`).length),
    ])""")
    return {algorithm: tuple(outcome_counts) for algorithm, *outcome_counts in counts}


@pytest.fixture
def send_pattern(paused_page, demo_server, clock, advance_clocks):
    """Send a pattern, step through its `(delay, request_count)` timeline, and count outcomes."""

    def send_and_count(label, timeline, after_start=lambda: None):
        paused_page.get_by_label(label).check()
        paused_page.get_by_role("button", name="Send to all five").click()
        after_start()
        total_count = 0
        for delay, request_count in timeline:
            advance_clocks(delay)
            total_count += request_count * ALGORITHM_COUNT
            demo_server.wait_for_requests("/api/algorithms/", total_count)
        clock.advance(2)  # releases the leaky bucket's queue
        marks = paused_page.locator(".track :is(.admitted, .delayed, .refused)")
        expect(marks).to_have_count(total_count)
        return count_outcomes(paused_page)

    return send_and_count


def test_sixth_ping_shows_raw_refusal(page, url):
    page.goto(url)
    for count in range(1, 7):
        page.get_by_role("button", name="Send a request").click()
        expect(page.locator(".history .badge")).to_have_count(count)
    expect(page.locator(".history .badge")).to_have_text(["200"] * 5 + ["429"])
    expect(page.locator("#ping .response")).to_contain_text("retry-after: 10")


def test_burst_is_delayed_only_by_leaky_bucket(paused_page, send_pattern):
    assert send_pattern("A burst", [(0, 5), (0.12, 5)]) == {
        "fixed-window": (5, 0, 5),
        "sliding-window": (5, 0, 5),
        "sliding-log": (5, 0, 5),
        "token-bucket": (5, 0, 5),
        "leaky-bucket": (1, 4, 5),
    }
    lane = paused_page.locator("[data-algorithm=leaky-bucket]")
    expect(lane.locator(".counts li")).to_have_text(["1 admitted", "4 delayed", "5 refused"])
    pixels_per_second = paused_page.locator(".axis").evaluate("(axis) => axis.clientWidth") / 2
    lines = lane.locator(".request:has(.delayed)").all()
    delays = sorted(line.bounding_box()["width"] / pixels_per_second for line in lines)
    assert delays == pytest.approx([0.4, 0.8, 1.2, 1.6], abs=0.01)
    expect(paused_page.locator("#algorithms [aria-live]")).to_contain_text(
        "Leaky bucket: 1 admitted, 4 delayed, 5 refused."
    )


def test_steady_traffic_plots_each_outcome(send_pattern):
    # The first millisecond absorbs floating-point error in the page's timer delays.
    assert send_pattern("Steady traffic", [(0.001, 1)] + [(0.27, 1)] * 8) == {
        "fixed-window": (6, 0, 3),
        "sliding-window": (5, 0, 4),
        "sliding-log": (6, 0, 3),
        "token-bucket": (9, 0, 0),
        "leaky-bucket": (1, 8, 0),
    }


def test_fixed_window_admits_bursts_on_both_sides_of_edge(paused_page, send_pattern, clock):
    # The run starts at the server's next window edge, which is 0.5 s away.
    clock.advance(1.5)
    paused_page.route("**/api/time", lambda route: route.fulfill(json={"now": START_TIME + 1.5}))
    paused_page.evaluate("""() => {
        const original = setTimeout;
        window.firstTimeout = new Promise((resolve) => {
            window.setTimeout = (callback, delay) => (resolve(delay), original(callback, delay));
        });
    }""")

    def wait_for_edge_timer():
        assert paused_page.evaluate("firstTimeout") == 500

    timeline = [(0.501, 1), (1.7, 5), (0.6, 5)]
    assert send_pattern("Across an edge", timeline, wait_for_edge_timer) == {
        "fixed-window": (10, 0, 1),
        "sliding-window": (5, 0, 6),
        "sliding-log": (6, 0, 5),
        "token-bucket": (7, 0, 4),
        "leaky-bucket": (2, 5, 4),
    }
    lines = paused_page.locator(".request:has(.delayed)").all()
    assert len({line.bounding_box()["y"] for line in lines}) == 5


def test_polite_users_send_6_requests_and_impatient_users_44(paused_page, advance_clocks):
    strategies = []
    paused_page.on("response", lambda response: strategies.append(response.url.rpartition("-")[2]))
    polite, impatient = paused_page.locator("[data-strategy] strong").all()
    paused_page.get_by_role("button", name="Start both").click()
    expect(polite).to_have_text("4")
    for retry_count in range(20):
        expect(impatient).to_have_text(str(4 + 2 * retry_count))
        advance_clocks(0.1)
    expect(paused_page.locator("#callers .state")).to_have_text(["Admitted"] * 8)
    expect(paused_page.locator("#callers .result")).to_contain_text(
        "The polite users sent 6 requests, and the impatient ones 44"
    )
    assert (strategies.count("polite"), strategies.count("impatient")) == (6, 44)


@pytest.mark.parametrize("queue_size", [0, 5])
def test_queue_delays_up_to_its_size_and_refuses_rest(page, url, demo_server, clock, queue_size):
    page.goto(url)
    page.get_by_label("Queue size").fill(str(queue_size))
    waiting, admitted, refused = page.locator("[data-state]").all()
    expect(waiting.locator(".free")).to_have_count(queue_size)
    page.get_by_role("button", name="Send 8 requests").click()
    demo_server.wait_for_requests("/api/queue", 8)
    if queue_size:
        expect(waiting).to_contain_text("queued")
    positions = range(1, queue_size + 1)
    for position in positions:
        clock.advance(1)
        expect(admitted.locator("li").nth(position)).to_be_visible()
    expect(page.locator("#queue .result")).to_have_text(
        f"1 admitted at once, {queue_size} after a delay, {7 - queue_size} refused."
    )
    labels = ["at once", *(f"{position}.0 s" for position in positions)]
    expect(admitted.locator("span")).to_have_text(labels)
    expect(refused.locator("li")).to_have_count(7 - queue_size)
    expect(waiting.locator(".free")).to_have_count(queue_size)


def test_running_experiment_blocks_other_experiments(paused_page):
    paused_page.get_by_role("button", name="Start both").click()
    queue_button = paused_page.get_by_role("button", name="Send 8 requests")
    expect(queue_button).to_be_disabled()
    queue_button.press("Enter")
    expect(paused_page.get_by_label("Queue size")).to_be_enabled()


@pytest.mark.parametrize("section", ["ping", "algorithms", "ask", "callers", "queue"])
def test_network_error_shows_alert_until_next_attempt(browser, url, section):
    with open_page(browser, expected_errors="ERR_CONNECTION_REFUSED") as page:
        page.goto(url)
        page.route("**/api/**", lambda route: route.abort("connectionrefused"))
        button, alert = (page.locator(f"#{section} {part}") for part in ("button", "[role=alert]"))
        button.click()
        expect(alert).to_contain_text("Is it still running?")
        page.unroute("**/api/**")
        button.click()
        expect(alert).to_be_hidden()


def test_every_section_is_operable_by_keyboard(page, url, demo_server, clock):
    def focus_with_tab(control):
        for _ in range(10):
            page.keyboard.press("Tab")
            if control.evaluate("(control) => control.matches(':focus-visible')"):
                return
        pytest.fail(f"Tab does not reach {control}")

    page.goto(url)
    focus_with_tab(page.get_by_role("button", name="Send a request"))
    page.keyboard.press("Space")
    expect(page.locator("#ping .response")).to_contain_text("pong")

    focus_with_tab(page.get_by_label("A burst"))
    page.keyboard.press("ArrowRight")
    expect(page.locator(".caption")).to_contain_text("too fast")
    page.keyboard.press("ArrowLeft")
    page.keyboard.press("Enter")
    demo_server.wait_for_requests("/api/algorithms/", 10 * ALGORITHM_COUNT)
    clock.advance(2)
    expect(page.locator("#algorithms [aria-live]")).to_contain_text("Fixed window: 5 admitted")
    expect(page.get_by_label("A burst")).to_be_focused()

    focus_with_tab(page.get_by_label("User A"))
    page.keyboard.press("ArrowRight")
    focus_with_tab(page.get_by_label("Your question"))
    page.keyboard.type("Do I need Redis?\n")
    expect(page.locator(".question")).to_have_text("User B: Do I need Redis?")

    focus_with_tab(page.get_by_role("button", name="Start both"))
    focus_with_tab(page.get_by_label("Queue size"))
    page.keyboard.press("Home")
    focus_with_tab(page.get_by_role("button", name="Send 8 requests"))
    page.keyboard.press("Enter")
    expect(page.locator("#queue .result")).to_contain_text("7 refused")


def test_dashboard_lists_rule_used_by_page(page, url):
    page.goto(url)
    AskForm(page).exceed_limit()
    page.get_by_role("link", name="Dashboard").click()
    expect(page.get_by_role("row", name="ask").first).to_be_visible()


def test_each_outcome_has_distinct_shape(page, url):
    page.goto(url)
    shapes = page.locator(".legend .mark").evaluate_all("""(marks) => marks.map((mark) => {
        const { clipPath, borderRadius, borderWidth } = getComputedStyle(mark);
        return [clipPath, borderRadius, borderWidth].join();
    })""")
    assert len(set(shapes)) == 4


def test_page_fits_viewport_and_loads_only_same_origin_resources(page, url):
    request_urls = []
    page.on("request", lambda request: request_urls.append(request.url))
    page.goto(url)
    AskForm(page).exceed_limit()
    for viewport in [DESKTOP_VIEWPORT, PHONE_VIEWPORT, {"width": 320, "height": 600}]:
        page.set_viewport_size(viewport)
        assert page.evaluate("document.documentElement.scrollWidth") == viewport["width"]
    assert {request_url.startswith(url) for request_url in request_urls} == {True}


def test_text_colours_meet_wcag_contrast_ratio(page, url):
    colours = ["accent", "admitted", "delayed", "refused"]
    pairs = [
        *itertools.product(["text", "muted", *colours], ["surface", "sunken"]),
        *((colour, f"{colour}-soft") for colour in colours),
        ("on-accent", "accent"),
    ]
    page.goto(url)
    for scheme in ["light", "dark"]:
        page.emulate_media(color_scheme=scheme)
        luminance_pairs = page.evaluate(
            """(pairs) => pairs.map((pair) => pair.map((variable) => {
                document.body.style.color = `color(from var(--${variable}) xyz x y z)`;
                return Number(getComputedStyle(document.body).color.split(" ")[2]);
            }))""",
            pairs,
        )
        for pair, luminances in zip(pairs, luminance_pairs, strict=True):
            dark, light = sorted(luminances)
            assert (light + 0.05) / (dark + 0.05) >= 4.5, (scheme, pair)
