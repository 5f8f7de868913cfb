-- The Lua implementation of Bucket, whose docstring describes the state.
-- limit: amount, period, capacity, delays_hits (0 or 1)
-- state: started_at, updated_at, used, progress
local MAX_DRAIN_TIME = 2 ^ 52

-- Returns the Unix time at which `units` more units will have drained.
local function get_drained_at(limit, units, updated_at, progress)
  local amount, period = max(limit[1], 1), limit[2]
  local drain_time, remainder = muldiv(units, period, amount)
  return updated_at + min(drain_time + ceil((remainder - progress) / amount), MAX_DRAIN_TIME)
end

local function take(limit, state, now, cost)
  local amount, period, capacity, delays_hits = limit[1], limit[2], limit[3], limit[4] == 1
  local started_at, updated_at, used, progress = now, now, 0, 0
  if state then started_at, updated_at, used, progress = state[1], state[2], state[3], state[4] end
  if now > updated_at then
    local units, remainder = muldiv(now - updated_at, amount, period)
    progress = progress + remainder
    updated_at, used, progress = now, used - units - floor(progress / period), progress % period
  end
  if used <= 0 then started_at, used, progress = updated_at, 0, 0 end
  local delay = 0
  if used > 0 and delays_hits then
    delay = get_drained_at(limit, used, updated_at, progress) - now
  end
  used = used + cost
  local wait, remaining = 0, capacity - used
  if never_admits(capacity, cost) then
    wait = NEVER
  elseif remaining < 0 then
    wait = get_drained_at(limit, -remaining, updated_at, progress) - now
  end
  local refill = get_drained_at(limit, 1, updated_at, progress) - now
  local expires = used > 0 and get_drained_at(limit, used, updated_at, progress) or now
  return wait, max(remaining, 0), refill, expires, updated_at, delay,
    { started_at, updated_at, used, progress }
end

local function refund(limit, state, now, cost, entry, receipt)
  if state then
    local started_at, updated_at, used, progress = unpack(state)
    if receipt >= started_at then state = { started_at, updated_at, used - cost, progress } end
  end
  return take(limit, state, now, 0)
end

return { take = take, refund = refund }
