-- The Lua implementation of SlidingWindow.
-- limit: amount, period
-- state: updated_at, previous, current

-- Returns the Unix time at which the weighted count, which exceeds `target`, falls to it.
local function get_decayed_at(period, target, previous, current, window_end)
  if current <= target then return window_end - muldiv(target - current, period, previous) end
  return window_end + period - muldiv(target, period, current)
end

local function take(limit, state, now, cost)
  local amount, period = limit[1], limit[2]
  local updated_at, previous, current = now, 0, 0
  if state then updated_at, previous, current = state[1], state[2], state[3] end
  if now > updated_at then
    local elapsed_periods = floor(now / period) - floor(updated_at / period)
    if elapsed_periods > 0 then previous, current = elapsed_periods == 1 and current or 0, 0 end
    updated_at = now
  end
  local window_end = updated_at - updated_at % period + period
  local weighted, fraction = muldiv(previous, window_end - updated_at, period)
  local used = weighted + (fraction > 0 and 1 or 0) + current + cost
  local wait = 0
  if never_admits(amount, cost) then
    wait = NEVER
  elseif used > amount then
    wait = get_decayed_at(period, amount - cost, previous, current, window_end) - now
  end
  current = current + cost
  local refill = 0
  if used > 0 then
    refill = get_decayed_at(period, used - 1, previous, current, window_end) - now
  end
  local expires = current > 0 and window_end + period or previous > 0 and window_end or now
  return wait, max(amount - used, 0), refill, expires, updated_at, 0,
    { updated_at, previous, current }
end

local function refund(limit, state, now, cost, entry, receipt)
  if state then
    local updated_at, previous, current = state[1], state[2], state[3]
    local period = limit[2]
    local elapsed_periods = floor(updated_at / period) - floor(receipt / period)
    if elapsed_periods == 0 then
      state = { updated_at, previous, max(current - cost, 0) }
    elseif elapsed_periods == 1 then
      state = { updated_at, max(previous - cost, 0), current }
    end
  end
  return take(limit, state, now, 0)
end

return { take = take, refund = refund }
