-- Executes a batch of checks. CheckExecutor in records.py is the Python implementation.
--
-- KEYS   one for each step of each check, in order
-- ARGV   one for each check: a JSON list of steps, with times in microseconds
-- step   [algorithm index, limit, TTL granularity,
--         cost = 1, mode = CHARGE, action = "take", receipt = 0, manual time = the server's]
-- reply  the six numbers of each step's outcome; then the index and message of each failed check
--
-- A record is a hash: field "s" holds [expires, ...state], and numbered fields hold the entries.
-- script.py defines `algorithms`, a list of functions that each load one algorithm.
--
-- Redis allocates every function, upvalue and table again on each call, at about 1% of a check
-- each. So there are few of them, and `run_check` takes arguments instead of upvalues.
local call, decode = redis.call, cjson.decode
local key -- The key of the current step's record.
local state_length, record_format -- The format string of the last record that was saved.

local function read_entry(index)
  local text = call('HGET', key, string.format('%d', index))
  return text and decode(text) or nil
end

-- Evaluates every step, then saves those that their modes and the other outcomes permit.
-- `key_offset` is the number of KEYS that belong to earlier checks.
local function run_check(steps, key_offset, server_time, algorithms, reply)
  local CHARGE, PEEK, FORCE = 0, 1, 3
  -- The current step's evaluation. The others are on `stack`, so a single step needs no table.
  local algorithm, limit, mode, now, state, stored_expires
  local wait, remaining, refill, expires, receipt, delay, new_state, writes
  local stack, refused

  for index = #steps, 1, -1 do
    local step = steps[index]
    local cost, action, charge_receipt = step[4] or 1, step[6] or 'take', step[7] or 0
    algorithm, limit = algorithms[step[1]], step[2]
    mode, now = step[5] or CHARGE, step[8] or server_time
    if type(algorithm) == 'function' then
      algorithm = algorithm()
      algorithms[step[1]] = algorithm
    end

    key = KEYS[key_offset + index]
    state, stored_expires = call('HGET', key, 's'), nil
    if state then
      state = decode(state)
      stored_expires = table.remove(state, 1)
    end
    if not state or stored_expires <= now then state = nil end

    local apply = algorithm[action]
    if apply then
      wait, remaining, refill, expires, receipt, delay, new_state, writes =
        apply(limit, state, now, cost, read_entry, charge_receipt)
    else -- "clear" replaces the state with that of a new key.
      wait, remaining, refill, expires, receipt, delay, new_state =
        algorithm.take(limit, nil, now, 0, read_entry)
      writes = nil
    end
    if wait ~= 0 and mode <= PEEK then refused = true end
    if index > 1 then
      stack = { stack, key, algorithm, limit, mode, now, state, stored_expires,
        wait, remaining, refill, expires, receipt, delay, new_state, writes }
    end
  end

  for index = 1, #steps do
    if index > 1 then
      stack, key, algorithm, limit, mode, now, state, stored_expires,
        wait, remaining, refill, expires, receipt, delay, new_state, writes = unpack(stack, 1, 16)
    end

    local should_save = mode == FORCE or not (refused or wait ~= 0 or mode == PEEK)
    if not should_save then
      -- The step is not charged, so it reports the usage without its cost.
      local _
      _, remaining, refill, expires, receipt, delay, new_state, writes =
        algorithm.take(limit, state, now, 0, read_entry)
      -- Saving deletes expired entries, and extends the expiry of a bucket whose rate was lowered.
      should_save = state and refused and (writes or mode == CHARGE and expires > stored_expires)
    end
    local last = (key_offset + index) * 6
    reply[last - 5], reply[last - 4], reply[last - 3] = wait, remaining, refill
    reply[last - 2], reply[last - 1], reply[last] = expires, receipt, delay

    if should_save and stored_expires and (stored_expires <= now or expires <= now) then
      -- Clears the record without DEL: after that, a server at maxmemory would accept all of the
      -- script's writes, and a migrating slot would reject any further use of the key.
      call('HSET', key, 's', '[0]')
      for _, field in ipairs(call('HKEYS', key)) do
        if field ~= 's' then call('HDEL', key, field) end
      end
      if expires <= now then call('PEXPIRE', key, 1) end
      stored_expires = nil
    end

    if should_save and expires > now then
      local format = string.format -- cjson.encode would round to 14 digits.
      if #new_state ~= state_length then
        state_length, record_format = #new_state, '[%d' .. string.rep(',%d', #new_state) .. ']'
      end
      local record, is_record_written = format(record_format, expires, unpack(new_state)), false
      if writes then
        for entry_index, entry in next, writes do
          if entry then
            local text = format('[%d' .. string.rep(',%d', #entry - 1) .. ']', unpack(entry))
            call('HSET', key, 's', record, format('%d', entry_index), text)
            is_record_written = true
          end
        end
      end
      if not is_record_written then call('HSET', key, 's', record) end
      if writes then
        for entry_index, entry in next, writes do
          if not entry then call('HDEL', key, format('%d', entry_index)) end
        end
      end

      -- The TTL only frees memory, so it is rounded up, and set only if the rounded value changes.
      local granularity, manual_time = steps[index][3], steps[index][8]
      local ttl_start = expires - expires % granularity
      local ttl_end = ttl_start + granularity
      if manual_time then -- A manual clock may stop, so allow an extra hour.
        call('PEXPIRE', key, format('%d', (expires - now) / 1000 + 3600000))
      elseif not stored_expires or stored_expires < ttl_start or stored_expires >= ttl_end then
        call('PEXPIRE', key, format('%d', (ttl_end - now) / 1000 + 1))
      end
    end
  end
end

local time = call('TIME')
local server_time = time[1] * 1000000 + time[2]
local reply = { 0, 0, 0, 0, 0, 0 }
local arguments, key_offset, failures = ARGV, 0, nil
local steps_by_argument = #arguments > 1 and {}
for position = 1, #arguments do
  local argument = arguments[position]
  local steps = steps_by_argument and steps_by_argument[argument]
  if not steps then
    steps = decode(argument)
    if steps_by_argument then steps_by_argument[argument] = steps end
  end
  local succeeded, failure = pcall(run_check, steps, key_offset, server_time, algorithms, reply)
  if not succeeded then
    for index = key_offset * 6 + 1, (key_offset + #steps) * 6 do reply[index] = 0 end
    failures = failures or {}
    failures[#failures + 1] = position - 1
    failures[#failures + 1] = type(failure) == 'table' and failure.err or tostring(failure)
  end
  key_offset = key_offset + #steps
end
if failures then
  for index = 1, #failures do reply[key_offset * 6 + index] = failures[index] end
end
return reply
