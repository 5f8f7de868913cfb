-- The Lua implementation of Concurrency. _SemaphoreState in concurrency.py describes the state.
-- limit: amount, lease, queue
-- state: updated_at, current_slots, previous_slots, head, tail, waiter_count
local ESTIMATED_WAIT = 1000000

-- The arguments and state of the running step. Every step first calls load_state to set them.
local amount, lease, queue, step_time, read_entry, writes
local updated_at, current_slots, previous_slots, head, tail, waiter_count

local function remove_waiter(ticket)
  writes[ticket], waiter_count = false, waiter_count - 1
end

local function load_state(limit, state, now, entry)
  amount, lease, queue = limit[1], limit[2], limit[3]
  step_time, read_entry, writes = now, entry, {}
  updated_at, current_slots, previous_slots, head, tail, waiter_count =
    unpack(state or { now, 0, 0, now, now, 0 })
  local elapsed_periods = floor(now / lease) - floor(updated_at / lease)
  if elapsed_periods > 0 then
    previous_slots, current_slots = elapsed_periods == 1 and current_slots or 0, 0
  end
  updated_at = max(now, updated_at)
  -- Remove expired waiters, and gaps, from the head of the queue.
  while head < tail do
    local waiter = entry(head)
    if waiter then
      local refreshed_at = waiter[1]
      if refreshed_at + lease > updated_at then break end
      remove_waiter(head)
    end
    head = head + 1
  end
end

local function count_free_slots()
  return max(amount - current_slots - previous_slots, 0)
end

local function has_waiter(ticket)
  return head <= ticket and ticket < tail and read_entry(ticket)
end

local function build_result(wait, ticket)
  local in_use = current_slots + previous_slots + waiter_count > 0
  local expires = in_use and updated_at - updated_at % lease + 2 * lease or step_time
  local receipt, delay = ticket or updated_at, ticket and ESTIMATED_WAIT or 0
  return wait, max(count_free_slots() - waiter_count, 0), ESTIMATED_WAIT, expires, receipt, delay,
    { updated_at, current_slots, previous_slots, head, tail, waiter_count },
    next(writes) and writes
end

local function refresh_waiter(ticket)
  writes[ticket] = { updated_at }
  return build_result(0, ticket)
end

local function acquire_or_enqueue()
  if waiter_count < count_free_slots() then
    current_slots = current_slots + 1
    return build_result(0)
  end
  if waiter_count - count_free_slots() >= queue then return build_result(ESTIMATED_WAIT) end
  tail, waiter_count = tail + 1, waiter_count + 1
  return refresh_waiter(tail - 1)
end

local function release_slot(receipt)
  local elapsed_periods = floor(updated_at / lease) - floor(receipt / lease)
  if elapsed_periods == 0 and current_slots > 0 then
    current_slots = current_slots - 1
  elseif elapsed_periods == 1 and previous_slots > 0 then
    previous_slots = previous_slots - 1
  end
end

local function take(limit, state, now, cost, entry)
  load_state(limit, state, now, entry)
  if amount == 0 then return build_result(NEVER) end
  if cost > 0 then return acquire_or_enqueue() end
  return build_result(0)
end

local function renew(limit, state, now, cost, entry, receipt)
  load_state(limit, state, now, entry)
  if cost > 0 then
    release_slot(receipt)
  elseif not has_waiter(receipt) then
    return acquire_or_enqueue()
  elseif receipt - head >= count_free_slots() then
    return refresh_waiter(receipt)
  else
    remove_waiter(receipt)
  end
  current_slots = current_slots + 1
  return build_result(0)
end

local function keep(limit, state, now, cost, entry, receipt)
  load_state(limit, state, now, entry)
  if cost == 0 and has_waiter(receipt) then return refresh_waiter(receipt) end
  return build_result(0)
end

local function refund(limit, state, now, cost, entry, receipt)
  load_state(limit, state, now, entry)
  if cost > 0 then
    release_slot(receipt)
  elseif has_waiter(receipt) then
    remove_waiter(receipt)
  end
  return build_result(0)
end

return { take = take, renew = renew, keep = keep, refund = refund }
