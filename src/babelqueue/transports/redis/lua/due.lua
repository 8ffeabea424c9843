-- Moves what has fallen due to the ready list, one bounded batch at a time.

-- The first members that are due, and how many more are.
local function due_members(set, now, limit, max_bytes)
  local due = redis.call('ZCOUNT', set, '-inf', now)
  local members = read_entries('ZRANGE', set, 0, math.min(due, limit), max_bytes)
  return members, due - #members
end

local function move_delayed(queue, now, limit, max_bytes)
  local members, left = due_members(queue.delayed, now, limit, max_bytes)
  if #members == 0 then return 0, 0 end
  local values = {}
  for i, member in ipairs(members) do values[i] = layout.value_of(member) end
  push('RPUSH', queue.ready, layout.notify(queue), values)
  redis.call('ZREM', queue.delayed, unpack(members))
  return #members, left
end

local function recover_expired(queue, now, limit, max_bytes)
  local members, left = due_members(queue.leases, now, limit, max_bytes)
  if #members == 0 then return 0 end
  local values = layout.recover(queue, members)
  redis.call('ZREM', queue.leases, unpack(members))
  local expired = {} -- identical messages share a count, and one crash must add only one to it
  for _, value in ipairs(values) do expired[layout.fingerprint(value)] = true end
  for fingerprint in pairs(expired) do redis.call('HINCRBY', queue.lapses, fingerprint, 1) end
  redis.call('EXPIRE', queue.lapses, COUNTS_KEPT_SECONDS)
  return left
end

-- ARGV starts with: now, the batch size, the byte limit, and 1 to recover expired leases too.
-- Returns how many delayed messages moved, and how many of either kind are left to move.
local function migrate(queue)
  local now, limit, max_bytes = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])
  begin_writing(queue)
  redis.call('DEL', queue.delayed_notify) -- every consumer that was blocked on it has been woken
  local moved, left = move_delayed(queue, now, limit, max_bytes)
  if ARGV[4] == '1' then left = left + recover_expired(queue, now, limit, max_bytes) end
  return moved, left
end
