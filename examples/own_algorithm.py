"""A custom algorithm: a counter that resets only after a full period without an admitted hit.

    await limiter.hit(Cooldown("5/hour"), key=email)

The memory and shared stores run the Python methods, and Redis runs the Lua implementation. To check
that they agree: `await check_store(RedisStore.from_url(url), Cooldown("5/hour"))`.
"""

from ratelimit_asgi.algorithms import NEVER, Algorithm


class Cooldown(Algorithm):
    """The state is three integers: (time of the first hit, time of the last hit, units used)."""

    kind = "cooldown"

    def take(self, state, now, cost, entry):
        """Charge `cost` units at `now`, which restarts the cooldown unless `cost` is 0."""
        first, last, used = state or (now, now, 0)
        wait = 0
        if self.never_admits(cost):
            wait = NEVER
        elif used + cost > self.amount:
            wait = last + self.period - now
        # Charge the cost even if wait is not 0: the store discards a refused hit's state.
        if cost:
            last, used = max(last, now), used + cost
        expires = last + self.period if used else now
        outcome = wait, max(self.amount - used, 0), expires - now, expires, max(last, now), 0
        return outcome, (first, last, used), None

    def refund(self, state, now, cost, entry, receipt):
        """Refund `cost` units, unless the counter has reset since the charge at `receipt`."""
        if state and receipt >= state[0]:
            state = state[0], state[1], max(state[2] - cost, 0)
        return self.take(state, now, 0, entry)

    lua = """
        local function take(limit, state, now, cost)
          local amount, period = limit[1], limit[2]
          local first, last, used = unpack(state or { now, now, 0 })
          local wait = 0
          if never_admits(amount, cost) then
            wait = NEVER
          elseif used + cost > amount then
            wait = last + period - now
          end
          if cost > 0 then last, used = max(last, now), used + cost end
          local expires = used > 0 and last + period or now
          return wait, max(amount - used, 0), expires - now, expires, max(last, now), 0,
            { first, last, used }
        end

        local function refund(limit, state, now, cost, entry, receipt)
          if state and receipt >= state[1] then
            state = { state[1], state[2], max(state[3] - cost, 0) }
          end
          return take(limit, state, now, 0)
        end

        return { take = take, refund = refund }
    """
