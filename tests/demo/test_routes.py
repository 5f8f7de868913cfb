"""The demo's routes, without a browser."""

import pytest
from starlette.testclient import TestClient


@pytest.fixture
def client(app):
    with TestClient(app) as client:
        yield client


def get_statuses(client, path, count, **options):
    return [client.get(path, **options).status_code for _ in range(count)]


def test_ping_admits_five_requests_per_ten_seconds(client, clock):
    assert get_statuses(client, "/api/ping", 5) == [200] * 5
    refusal = client.get("/api/ping")
    assert (refusal.status_code, refusal.headers["Retry-After"]) == (429, "10")
    assert refusal.json()["error"]["type"] == "rate_limit_exceeded"
    clock.advance(10)
    assert client.get("/api/ping").headers["X-RateLimit-Remaining"] == "4"


@pytest.mark.parametrize(
    ("name", "admitted_count"),
    [("fixed-window", 0), ("sliding-window", 0), ("sliding-log", 0), ("token-bucket", 2)],
)
def test_algorithm_admits_five_and_refills_at_its_own_rate(client, clock, name, admitted_count):
    path = f"/api/algorithms/{name}"
    assert get_statuses(client, path, 6) == [200] * 5 + [429]
    clock.advance(1)
    assert get_statuses(client, path, 5).count(200) == admitted_count


def test_leaky_bucket_reports_queue_delay(client):
    bodies = [client.get("/api/algorithms/leaky-bucket").json() for _ in range(2)]
    assert bodies == [{"heldFor": 0}, {"heldFor": 0.4}]


def test_each_run_has_separate_counter(client):
    assert get_statuses(client, "/api/shared?run=one", 3) == [200, 200, 429]
    assert get_statuses(client, "/api/shared?run=two", 3) == [200, 200, 429]


@pytest.mark.parametrize("path", ["/api/ask", "/api/ask/daily", "/api/ask/terse"])
def test_questions_are_counted_per_user_or_address(client, path):
    for headers in ({"X-User": "user-a"}, {"X-User": "user-b"}, {}):
        assert get_statuses(client, path, 4, headers=headers) == [200, 200, 200, 429]


def test_question_matching_ignores_case_and_punctuation(client):
    response = client.get("/api/ask", params={"question": "HOW LONG should i wait"})
    assert "Retry-After" in response.json()["answer"]
    assert "only a few things" in client.get("/api/ask?question=zebra").json()["answer"]


@pytest.mark.parametrize("queue_size", ["-1", "6", "many", "1e9", "%ff"])
def test_invalid_queue_size_returns_422(client, queue_size):
    assert client.get(f"/api/queue?room={queue_size}").status_code == 422


@pytest.mark.parametrize("path", ["/api/ask", "/api/ask/terse", "/api/shared", "/api/queue"])
def test_malformed_encoding_and_long_input_return_200(client, path):
    value = "%00%ff%ed%a0%80" * 1000
    response = client.get(
        f"{path}?run={value}&question={value}", headers={"X-User": b"\xff" * 5000}
    )
    assert response.status_code == 200


def test_schema_lists_429_only_for_limited_routes(client):
    paths = client.get("/openapi.json").json()["paths"]
    assert "429" in paths["/api/ping"]["get"]["responses"]
    assert "429" not in paths["/api/time"]["get"]["responses"]


@pytest.mark.parametrize(
    ("address", "status"), [("127.0.0.1", 200), ("::1", 200), ("172.18.0.1", 200), ("8.8.8.8", 403)]
)
def test_dashboard_rejects_public_addresses(app, address, status):
    assert TestClient(app, client=(address, 5000)).get("/dashboard/").status_code == status
