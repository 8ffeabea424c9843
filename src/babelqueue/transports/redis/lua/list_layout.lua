-- The list layout. Sorted sets hold `<token>:<value>`, so identical values stay distinct.

local layout = {}

local TOKEN = '^' .. string.rep('[0-9a-f]', 32) .. ':'
local SETTLED = '\0settled'
local BYTES_A_STEP = 16 -- Lua reads about so many while LREM passes one entry.

function layout.notify() return nil end

-- Counts :processing rather than the leases, since other SDKs reserve without a lease.
function layout.count_reserved(queue) return redis.call('LLEN', queue.companion) end

function layout.add_distinct(set, values, scores, prefix)
  local members = {}
  for i, value in ipairs(values) do members[i] = token_at(prefix, i) .. ':' .. value end
  return add_scored(set, members, scores)
end

function layout.value_of(member)
  return string.sub(member, 34)
end

function layout.fingerprint(value)
  return redis.sha1hex(value)
end

-- Returns nothing of the members, since the caller can make them from the prefix and the values.
function layout.lease(queue, values, deadline, prefix)
  redis.call('RPUSH', queue.companion, unpack(values))
  layout.add_distinct(queue.leases, values, {deadline}, prefix)
  return {}
end

-- Puts expired reservations back, except malformed and orphaned ones, and returns their values.
function layout.recover(queue, members)
  local values = {}
  for _, member in ipairs(members) do
    local value = layout.value_of(member)
    if string.find(member, TOKEN) and redis.call('LPOS', queue.companion, value) then
      redis.call('RPUSH', queue.ready, value)
      redis.call('LREM', queue.companion, 1, value)
      values[#values + 1] = value
    end
  end
  return values
end

-- Looks at `size` entries from `start`, and removes each value as often as `wanted[value]` says.
-- Returns how many entries it removed.
local function remove_near(list, start, size, wanted)
  local hits = {}
  for i, value in ipairs(redis.call('LRANGE', list, start, start + size - 1)) do
    if (wanted[value] or 0) > 0 then
      wanted[value] = wanted[value] - 1
      hits[#hits + 1] = start + i - 1
    end
  end
  if hits[#hits] == #hits - 1 then
    redis.call('LTRIM', list, #hits, -1)
  else
    for _, index in ipairs(hits) do redis.call('LSET', list, index, SETTLED) end
    redis.call('LREM', list, #hits, SETTLED)
  end
  return #hits
end

-- An LREM for each value would walk past every other worker's reservations each time. Values
-- that were reserved together lie together, so find one and remove its neighbours with it.
-- For a large value, a short walk costs less than reading it a second time.
function layout.remove_reserved(queue, members)
  local values, wanted, left, depth = {}, {}, 0, nil
  for _, member in ipairs(members) do
    local value = layout.value_of(member)
    local is_large = #value >= LARGE_BYTES
    if is_large then depth = depth or redis.call('LPOS', queue.companion, value) end
    if is_large and depth and depth * BYTES_A_STEP < #value then
      redis.call('LREM', queue.companion, 1, value)
    else
      left = left + 1
      values[left], wanted[value] = value, (wanted[value] or 0) + 1
    end
  end
  for _, value in ipairs(values) do
    local start = wanted[value] > 0 and redis.call('LPOS', queue.companion, value)
    if start then left = left - remove_near(queue.companion, start, left, wanted) end
  end
end
