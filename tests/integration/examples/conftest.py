"""Fixtures that import the apps in examples/."""

from functools import partial
from importlib.util import module_from_spec, spec_from_file_location
from uuid import uuid4

import pytest

import ratelimit_asgi
from tests.support.servers import ROOT


@pytest.fixture
def store_url(redis_server):
    """The examples' `REDIS_URL`. They have no store-specific code, so one store suffices."""
    return redis_server.url


@pytest.fixture
def load_example(store_url, clock, monkeypatch):
    """A function that imports a new copy of an example on `clock`. An outage fails the test."""
    event_types = []

    def import_example(name, **environment):
        spec = spec_from_file_location(name, ROOT / "examples" / f"{name}.py")
        example = module_from_spec(spec)
        limiter_factory = partial(
            ratelimit_asgi.Limiter, prefix=uuid4().hex, clock=clock, timeout=10
        )
        with monkeypatch.context() as patch:
            patch.setattr(ratelimit_asgi, "Limiter", limiter_factory)
            for variable, value in ({"REDIS_URL": store_url} | environment).items():
                patch.setenv(variable, value)
            spec.loader.exec_module(example)
        example.limiter.observe(lambda event: event_types.append(type(event)))
        return example

    yield import_example
    assert ratelimit_asgi.Outage not in event_types
