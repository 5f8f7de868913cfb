from copy import deepcopy

import pytest
from fastapi import APIRouter, FastAPI
from fastapi.openapi.models import OpenAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient

from ratelimit_asgi import ConfigError, Limiter, RateLimitMiddleware, Rule
from ratelimit_asgi.asgi.headers import HEADER_NAMES


@pytest.fixture
def app():
    return FastAPI()


def add_route(router, path, method="GET", **options):
    router.add_api_route(path, lambda: None, methods=[method], **options)


def list_operations_with_429(schema):
    return {
        f"{method.upper()} {path}"
        for path, path_item in schema["paths"].items()
        for method, operation in path_item.items()
        if "429" in operation["responses"]
    }


def get_responses(app, path="/"):
    return app.openapi()["paths"][path]["get"]["responses"]


def test_only_refusable_routes_document_429(app, limiter):
    rules = [Rule("1/hour", path="/api/*"), Rule("1/hour", path="/form", methods="POST")]
    app.add_middleware(RateLimitMiddleware, limiter=limiter, rules=rules, exempt="/api/health")
    app.get("/decorated")(limiter.limit("1/hour")(lambda: None))
    add_route(app, "/depends", dependencies=[limiter.depends("1/hour")])
    add_route(app, "/shadow", dependencies=[limiter.depends("1/hour", shadow=True)])
    for path in "/unlimited", "/form", "/api/health", "/api/files/{name:path}":
        add_route(app, path)
    add_route(app, "/form", "POST")
    add_route(app, "/api/head", "HEAD")
    limiter.document(app)
    assert list_operations_with_429(app.openapi()) == {
        "GET /decorated",
        "GET /depends",
        "POST /form",
        "GET /api/files/{name}",
        "HEAD /api/head",
    }
    assert get_responses(app, "/unlimited") == get_responses(app, "/shadow")
    assert "headers" not in get_responses(app, "/unlimited")["200"]
    OpenAPI.model_validate(app.openapi())


def test_schema_matches_actual_responses(app):
    limiter = Limiter("memory://", documentation="https://example.com/limits")
    add_route(app, "/", dependencies=[limiter.depends("1/hour")])
    limiter.document(app)
    client = TestClient(app)
    for status, names in ("200", HEADER_NAMES), ("429", ("Retry-After", *HEADER_NAMES)):
        response = client.get("/")
        documented_headers = get_responses(app)[str(response.status_code)]["headers"]
        assert (str(response.status_code), set(documented_headers)) == (status, set(names))
        for name, header in documented_headers.items():
            assert response.headers[name].isdigit() is (header["schema"]["type"] == "integer")
    content = get_responses(app)["429"]["content"][response.headers["content-type"]]
    reference = content["schema"]["$ref"]
    body = app.openapi()["components"]["schemas"][reference.rpartition("/")[2]]
    fields = body["properties"]["error"]["properties"]
    assert set(response.json()["error"]) == set(fields)
    assert response.json()["error"]["type"] in fields["type"]["enum"]


def test_router_included_twice_is_documented_per_prefix(app, limiter):
    router = APIRouter()
    add_route(router, "/items")
    app.include_router(router, prefix="/v1", dependencies=[limiter.depends("1/hour")])
    app.include_router(router, prefix="/v2")
    limiter.document(app)
    assert list_operations_with_429(app.openapi()) == {"GET /v1/items"}


def test_routes_and_middleware_added_later_are_documented(app, limiter):
    limiter.document(app)
    add_route(app, "/early")
    assert list_operations_with_429(app.openapi()) == set()
    app.add_middleware(RateLimitMiddleware, limit="9/hour")
    assert list_operations_with_429(app.openapi()) == {"GET /early"}
    client = TestClient(app)
    client.get("/openapi.json")
    add_route(app, "/late")
    assert list_operations_with_429(client.get("/openapi.json").json()) == {
        "GET /early",
        "GET /late",
    }


def test_other_middleware_is_constructed_once(app, limiter):
    wrapped_apps = []
    app.add_middleware(lambda app: wrapped_apps.append(app) or app)
    limiter.document(app)
    app.openapi()
    TestClient(app).get("/openapi.json")
    assert len(wrapped_apps) == 1


def test_mounted_app_is_documented_with_outer_rules(app, limiter):
    wrapped = RateLimitMiddleware(app, rules=[Rule("9/hour", path="/v1/a")])
    limiter.document(wrapped)
    inner = FastAPI()
    for target, path in (inner, "/a"), (inner, "/b"), (app, "/a"):
        add_route(target, path)
    app.mount("/v1", inner)
    client = TestClient(wrapped)
    assert list_operations_with_429(client.get("/v1/openapi.json").json()) == {"GET /a"}
    assert list_operations_with_429(client.get("/openapi.json").json()) == set()


@pytest.mark.parametrize("order", ["before", "after"])
def test_custom_openapi_function_is_preserved(app, limiter, order):
    add_route(app, "/", dependencies=[limiter.depends("1/hour")])
    if order == "after":
        limiter.document(app)
    app.openapi = lambda: get_openapi(title="Custom", version="2", routes=app.routes)
    if order == "before":
        limiter.document(app)
    schema = TestClient(app).get("/openapi.json").json()
    assert (schema["info"]["title"], list_operations_with_429(schema)) == ("Custom", {"GET /"})


def test_edits_to_cached_schema_are_preserved(app, limiter):
    limiter.document(app)
    app.openapi()["info"]["x-logo"] = "logo.png"
    assert TestClient(app).get("/openapi.json").json()["info"]["x-logo"] == "logo.png"


def test_repeated_document_call_is_idempotent(app, limiter):
    add_route(app, "/", dependencies=[limiter.depends("1/hour")])
    limiter.document(app)
    first_schema = deepcopy(app.openapi())
    limiter.document(app)
    Limiter("memory://").document(app)
    assert TestClient(app).get("/openapi.json").json() == first_schema


def test_existing_responses_headers_and_models_are_preserved(app, limiter):
    class RateLimitRefusal(BaseModel):
        reason: str

    limited = {"dependencies": [limiter.depends("1/hour")]}
    custom_response = {"description": "Slow down", "model": RateLimitRefusal}
    custom_response["headers"] = {"retry-after": {"description": "Custom"}}
    add_route(
        app, "/custom", responses={429: custom_response, 404: {"description": "Gone"}}, **limited
    )
    add_route(app, "/default", **limited)
    original_schema = deepcopy(app.openapi())
    limiter.document(app)
    new_responses = get_responses(app, "/custom")
    original_responses = original_schema["paths"]["/custom"]["get"]["responses"]
    assert set(new_responses["429"]["headers"]) == {"retry-after", *HEADER_NAMES}
    assert new_responses["429"]["headers"]["retry-after"] == {"description": "Custom"}
    for status, response in original_responses.items():
        assert new_responses[status] | {"headers": None} == response | {"headers": None}
    assert app.openapi()["components"] == original_schema["components"]
    default_model = get_responses(app, "/default")["429"]["content"]["application/json"]["schema"]
    assert default_model["required"] == ["error"]


def test_refusal_body_is_omitted_with_on_refusal(app):
    limiter = Limiter("memory://", on_refusal=lambda *_: PlainTextResponse("no", 429))
    add_route(app, "/", dependencies=[limiter.depends("1/hour")])
    limiter.document(app)
    assert set(get_responses(app)["429"]) == {"description", "headers"}


@pytest.mark.parametrize(("policy", "has_503"), [("refuse", True), ("local", False)])
def test_503_is_documented_only_if_outage_refuses(app, policy, has_503):
    limiter = Limiter("memory://", on_outage=policy)
    add_route(app, "/", dependencies=[limiter.depends("1/hour")])
    limiter.document(app)
    assert ("503" in get_responses(app)) is has_503


def test_app_without_schema_raises_config_error(limiter):
    with pytest.raises(ConfigError, match="no FastAPI app in this Starlette"):
        limiter.document(Starlette())
