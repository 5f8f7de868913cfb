-- Definitions in scope for every algorithm. Lua's numbers are doubles: integers are exact
-- below 2^53.
--
-- An algorithm's chunk returns a table of steps that must match its Python methods. Each is called
-- as step(limit, state, now, cost, entry, receipt), where `limit` is the algorithm's lua_arguments.
-- A step returns the six fields of an outcome, the new state, and optionally the entries to write
-- by index (false deletes the entry).
local floor, ceil, min, max = math.floor, math.ceil, math.min, math.max
local NEVER = -1

local function never_admits(capacity, cost)
  return cost > capacity or capacity == 0
end

-- Returns the quotient and remainder of a * b / c, exactly, even if a * b exceeds 2^53.
local function muldiv(a, b, c)
  local product = a * b
  if product < 2 ^ 53 then
    return floor(product / c), product % c
  end
  -- Binary long multiplication: the term is a * 2^bit, held as a quotient and remainder of c.
  local quotient, remainder = 0, 0
  local term_quotient, term_remainder = floor(a / c), a % c
  while b > 0 do
    if b % 2 == 1 then
      quotient, remainder = quotient + term_quotient, remainder + term_remainder
      if remainder >= c then quotient, remainder = quotient + 1, remainder - c end
    end
    term_quotient, term_remainder, b = term_quotient * 2, term_remainder * 2, floor(b / 2)
    if term_remainder >= c then
      term_quotient, term_remainder = term_quotient + 1, term_remainder - c
    end
  end
  return quotient, remainder
end
