"""An app instance that records the outages of its store."""

from ratelimit_asgi import Decided, Limiter, RateLimitMiddleware
from tests.support.asgi import minimal_app


class AppInstance:
    """A `limiter` on `store`, and an `app` that applies `limit` to every path except `/free`."""

    def __init__(self, store, limit="3/minute", **limiter_options):
        self.limiter = Limiter(store, **limiter_options)
        self.events = events = []
        """The limiter's events, except `Decided`."""
        self.limiter.observe(lambda event: isinstance(event, Decided) or events.append(event))
        self.app = RateLimitMiddleware(
            minimal_app, limiter=self.limiter, limit=limit, exempt=["/free"]
        )

    @property
    def event_names(self):
        return [type(event).__name__ for event in self.events]

    @property
    def has_recovered(self):
        """Whether the latest event is a `Recovery`."""
        return self.event_names[-1:] == ["Recovery"]
