-- The Lua implementation of FixedWindow, Ban and Quota.
-- limit: amount, period, capacity and, for a Quota, the four boundaries of three calendar periods
-- state: window_start, window_end, used

local function get_window_end(limit, window_start)
  if not limit[4] then return window_start + limit[2] end
  for index = 5, 7 do
    if limit[index - 1] <= window_start and window_start < limit[index] then return limit[index] end
  end
  error('the clocks of Redis and the application differ by more than the period of a quota')
end

local function take(limit, state, now, cost)
  state = state or { now, get_window_end(limit, now), 0 }
  local amount, window_start, window_end, used = limit[1], state[1], state[2], state[3] + cost
  local wait = never_admits(amount, cost) and NEVER or used > amount and window_end - now or 0
  local expires = used > 0 and window_end or now
  return wait, max(amount - used, 0), window_end - now, expires, max(now, window_start), 0,
    { window_start, window_end, used }
end

local function refund(limit, state, now, cost, entry, receipt)
  if state then
    local window_start, window_end, used = state[1], state[2], state[3]
    if receipt >= window_start then state = { window_start, window_end, max(used - cost, 0) } end
  end
  return take(limit, state, now, 0)
end

return { take = take, refund = refund }
