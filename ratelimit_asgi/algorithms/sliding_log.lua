-- The Lua implementation of SlidingLog. sliding_log.py describes the state.
-- limit: amount, period, resolution
-- state: first, last, oldest_at, oldest_offset, newest_at, newest_offset, total
-- entry: timestamp, offset
local TOTAL_MODULUS = 2 ^ 52

local function take(limit, state, now, cost, entry)
  local amount, period, resolution = limit[1], limit[2], limit[3]
  local first, last, oldest_at, oldest_offset, newest_at, newest_offset, total =
    0, 0, now, 0, now, 0, 0
  if state then
    first, last, oldest_at, oldest_offset, newest_at, newest_offset, total = unpack(state)
  end
  local timestamp = now > newest_at and now or newest_at
  local writes
  while oldest_at + period <= timestamp do
    first = first + 1
    if first == last then
      oldest_at, oldest_offset = newest_at, newest_offset
    else
      oldest_at, oldest_offset = unpack(entry(first))
      writes = writes or {}
      writes[first] = false
    end
  end

  local wait, remaining = 0, amount - (total - oldest_offset) % TOTAL_MODULUS - cost
  if remaining <= 0 and never_admits(amount, cost) then
    wait = NEVER
  elseif remaining < 0 then
    -- Binary search for the last entry that must expire. Each holds at least one unit.
    local low, high, blocking_at = first, min(last, first - remaining - 1), oldest_at
    while low < high do
      local middle = ceil((low + high) / 2)
      local middle_at, middle_offset = newest_at, newest_offset
      if middle < last then middle_at, middle_offset = unpack(entry(middle)) end
      if (total - middle_offset) % TOTAL_MODULUS + cost > amount then
        low, blocking_at = middle, middle_at
      else
        high = middle - 1
      end
    end
    wait = blocking_at + period - now
  end

  if cost > 0 then
    -- Append an entry if the newest is from an earlier interval; otherwise add to it.
    if timestamp - timestamp % resolution > newest_at then
      if first < last then
        writes = writes or {}
        writes[last] = { newest_at, newest_offset }
      end
      last, newest_offset = last + 1, total
    elseif first == last then
      oldest_at = timestamp
    end
    newest_at, total = timestamp, (total + cost) % TOTAL_MODULUS
  end
  local expires = (state or cost > 0) and newest_at + period or now
  local refill = oldest_at + period - now
  return wait, remaining > 0 and remaining or 0, refill, expires, timestamp, 0,
    { first, last, oldest_at, oldest_offset, newest_at, newest_offset, total }, writes
end

local function refund(limit, state, now, cost, entry, receipt)
  if not state then return take(limit, nil, now, 0) end
  local amount, period, resolution = limit[1], limit[2], limit[3]
  local first, last, oldest_at, oldest_offset, newest_at, newest_offset, total = unpack(state)
  local log = { [first] = { oldest_at, oldest_offset }, [last] = { newest_at, newest_offset } }
  -- Scan backwards for the earliest entry that is not older than the receipt.
  local charged_index, charged_at, charged_offset, next_offset = last + 1, 0, total, total
  for index = last, first, -1 do
    log[index] = log[index] or entry(index)
    local timestamp, offset = unpack(log[index])
    if timestamp < receipt then break end
    next_offset = charged_offset
    charged_index, charged_at, charged_offset = index, timestamp, offset
  end
  if charged_index > last or floor(charged_at / resolution) ~= floor(receipt / resolution) then
    return take(limit, state, now, 0, entry)
  end

  local entry_units = (next_offset - charged_offset) % TOTAL_MODULUS
  cost = min(cost, entry_units)
  -- Remove an entry that becomes empty, or refunded hits could grow the log without bound.
  local removed_count = cost == entry_units and 1 or 0
  for index = charged_index + 1, last do
    local timestamp, offset = unpack(log[index])
    log[index - removed_count] = { timestamp, (offset - cost) % TOTAL_MODULUS }
  end
  last, total = last - removed_count, (total - cost) % TOTAL_MODULUS
  if last < first then return take(limit, nil, now, 0) end
  oldest_at, oldest_offset = unpack(log[first])
  newest_at, newest_offset = unpack(log[last])
  local writes = {}
  for index, fields in pairs(log) do writes[index] = first < index and index < last and fields end
  local remaining = max(amount - (total - oldest_offset) % TOTAL_MODULUS, 0)
  return 0, remaining, 0, newest_at + period, receipt, 0,
    { first, last, oldest_at, oldest_offset, newest_at, newest_offset, total }, writes
end

return { take = take, refund = refund }
