"""The public interface of a request's context."""

from starlette.requests import HTTPConnection

from ratelimit_asgi.algorithms.rates import require_cost
from ratelimit_asgi.core.decision import Decision, build_decision
from ratelimit_asgi.errors import ConfigError

CONTEXT_KEY = "ratelimit_asgi.context"
"""The scope key of the request's `RequestContext`, which is its `Charge`."""


class Charge:
    """What a request has been charged by all the rules that applied to it.

    This class is the charge of a request that no rule limits. `RequestContext` extends it.
    """

    __slots__ = ("__dict__",)  # Created only if an attribute such as the next is set.
    _actual_cost: int | None = None

    @staticmethod
    def of(connection: HTTPConnection) -> Charge:
        """Return the charge of `connection`'s request. It is empty if no rule has applied."""
        charge: Charge = connection.scope.get(CONTEXT_KEY) or Charge()
        return charge

    @property
    def decision(self) -> Decision:
        """The combined decision of the request's checks."""
        return build_decision(())

    def settle(self, actual_cost: int) -> None:
        """When the response ends, correct the rules that set `cost` to `actual_cost` units.

        The difference is refunded, or becomes a debt that delays later requests. Call it once.
        """
        cost = require_cost(actual_cost)
        if self._actual_cost is not None:
            raise ConfigError(
                f"this request was already settled at {self._actual_cost}; sum the cost and "
                "call settle() once, in a `finally` block if the response is a stream"
            )
        self._actual_cost = cost

    def reset(self) -> None:
        """When the response ends, clear this client's counters under the `count_if` rules.

        If none applied, clear those of the request's last check: the route's, if it has rules.
        """
