"""The lifecycle of one request: wait, send, record the response, retry."""

import itertools
import logging
import math
import random
from functools import partial

from ratelimit_asgi.client import bodies
from ratelimit_asgi.client.capacity_tracker import Attempt
from ratelimit_asgi.client.fair_semaphore import FairSemaphore
from ratelimit_asgi.client.headers import (
    MAX_DELAY,
    extract_limit_headers,
    read_capacity,
    read_retry_after,
)
from ratelimit_asgi.client.hosts import Host, HostRegistry
from ratelimit_asgi.client.pacing import Pacer
from ratelimit_asgi.client.protocols import Request, Response, Transport
from ratelimit_asgi.client.runtime import Runtime

logger = logging.getLogger("ratelimit_asgi.client")

IDEMPOTENT_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE", "QUERY"})


def generate_jitter(delay: float) -> float:
    """Return random seconds to add to `delay`, so that refused clients do not retry together."""
    return random.uniform(0, min(0.1 + delay / 10, 1.0))


class RetryHandler:
    """Throttles and retries the requests of one transport.

    `max_wait` is in seconds, and `math.inf` accepts any delay. `concurrency=None` does not limit
    the requests in flight, and `pacer=None` does not pace them.
    """

    def __init__(
        self,
        runtime: Runtime,
        max_retries: int,
        max_wait: float,
        concurrency: int | None,
        pacer: Pacer | None,
    ) -> None:
        self._runtime = runtime
        self._max_retries = max_retries
        self._max_wait = max_wait
        self._pacer = pacer
        self._semaphore = FairSemaphore(concurrency, runtime) if concurrency else None
        # Even without a `max_wait`, one bad header must not block a host indefinitely.
        self._delay_cap = MAX_DELAY if max_wait == math.inf else math.inf
        self._hosts = HostRegistry(min(max_wait, self._delay_cap), runtime)
        self._request_ids = itertools.count()

    async def send_request(self, transport: Transport, request: Request) -> Response:
        """Send `request` through `transport`, and return the first response that is not retried."""
        max_retries = self._max_retries if bodies.is_replayable(request) else 0
        request_id = next(self._request_ids)
        retry_count = 0
        attempt = response = None
        host = self._hosts.acquire(request.url.netloc.decode())
        try:
            while True:
                attempt = None if self._pacer else self._try_start_attempt(host, request_id)
                if attempt is None:
                    attempt, scheduled_at = await self._wait_in_queue(
                        host, request_id, is_retry=retry_count > 0
                    )
                was_cold = host.is_cold
                response = await self._runtime.send_request(transport, request)
                host.is_cold = False
                if self._pacer and was_cold:
                    # Connecting delays a request, and the server counts it only on arrival.
                    await self._runtime.run_coroutine(
                        self._pacer.compensate_for_latency(host.name, scheduled_at)
                    )
                if not await self._record_response(
                    host, attempt, request, response, retry_count, max_retries
                ):
                    break
                await self._runtime.close_response(response)
                self._release_permit(request_id)
                retry_count += 1
            if self._semaphore:
                release_permit = partial(self._semaphore.release, request_id)
                bodies.add_end_callback(request, response, release_permit)
            return response
        except BaseException:
            self._release_permit(request_id)
            if attempt is not None:
                host.record_failure(attempt)
            if response is not None:
                await self._runtime.close_response(response)
            raise
        finally:
            self._hosts.release(host)

    async def _record_response(
        self,
        host: Host,
        attempt: Attempt,
        request: Request,
        response: Response,
        retry_count: int,
        max_retries: int,
    ) -> bool:
        """Update `host` from `response`, and return whether to retry `request`."""
        status = response.status_code
        headers = extract_limit_headers(response.headers.raw)
        capacity = read_capacity(headers)
        delay = read_retry_after(headers) if status in (429, 503) else None
        if status != 429 and delay is None:
            host.record_admission(attempt, capacity)
            return False

        should_retry = retry_count < max_retries and (
            status == 429 or request.method in IDEMPOTENT_METHODS
        )
        if delay is None:
            reset_after = capacity.reset_after if capacity and not capacity.remaining else 0
            delay = max(min(2**retry_count, MAX_DELAY) if should_retry else 1, reset_after)
        delay = min(delay, self._delay_cap)
        if delay > self._max_wait or await bodies.is_permanent_refusal(
            request, response, self._runtime
        ):
            should_retry, pause = False, 0.0  # without a pause, later requests also fail fast
        else:
            pause = delay + generate_jitter(delay)
        host.last_retry_after = headers.get("retry-after")
        host.record_refusal(attempt, pause, capacity)
        if should_retry:
            logger.warning(
                "%s answered %d (Retry-After: %.40r); retry %d of %d in %.1f s",
                *(host.name, status, host.last_retry_after, retry_count + 1, max_retries, pause),
            )
        return should_retry

    def _try_start_attempt(self, host: Host, request_id: int) -> Attempt | None:
        """Acquire a permit and start an attempt, or return `None` if either requires a wait."""
        if self._semaphore and not self._semaphore.try_acquire(request_id):
            return None
        if (attempt := host.try_start_attempt(request_id)) is None:
            self._release_permit(request_id)
        return attempt

    async def _wait_in_queue(
        self, host: Host, request_id: int, *, is_retry: bool
    ) -> tuple[Attempt, float]:
        """Wait for the host, a permit and the pacer. In this order, a paused host uses no permit.

        Return the attempt, and the monotonic time for which the pacer scheduled it (0 if none).
        """
        scheduled_at = 0.0
        if not is_retry and (blocked_seconds := host.blocked_seconds) > 0:
            logger.info(
                "%s is rate limited (latest Retry-After: %.40r); delaying a request by %.1f s",
                *(host.name, host.last_retry_after, blocked_seconds),
            )
        host.enqueue(request_id)
        try:
            while True:
                await host.wait_until_ready(request_id)
                if self._semaphore:
                    await self._semaphore.acquire(request_id)
                if self._pacer:
                    scheduled_at = await self._runtime.run_coroutine(
                        self._pacer.wait_for_send_time(host.name)
                    )
                if attempt := host.try_start_attempt(request_id):
                    return attempt, scheduled_at
                self._release_permit(request_id)  # a refusal arrived during the wait
        finally:
            host.dequeue(request_id)

    def _release_permit(self, request_id: int) -> None:
        if self._semaphore:
            self._semaphore.release(request_id)
