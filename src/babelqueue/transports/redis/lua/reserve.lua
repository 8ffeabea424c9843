-- ARGV: as for `migrate` in due.lua, then the limit, the deadline and a token prefix.
-- Returns how many due messages are left to move; the values; what the layout says of their members
-- in the lease set; their counts of lease expiries, if the queue has any; and, if there are no
-- values, when the next delayed message is due.

local queue = queue_keys()
local limit, deadline, prefix = tonumber(ARGV[5]), ARGV[6], ARGV[7]
local _, left = migrate(queue)

local count = math.min(limit, redis.call('LLEN', queue.ready))
local values = read_entries('LRANGE', queue.ready, 0, count, tonumber(ARGV[3]))
local has_counts = redis.call('HLEN', queue.lapses) > 0

if #values == 0 then
  -- Another SDK leaves the counts behind when it settles a message, so clear them once drained.
  if has_counts and redis.call('EXISTS', queue.leases, queue.delayed) == 0 then
    redis.call('DEL', queue.lapses)
  end
  return {left, {}, {}, {}, redis.call('ZRANGE', queue.delayed, 0, 0, 'WITHSCORES')[2] or false}
end

redis.call('ZCARD', queue.leases) -- a key of the wrong type must fail before anything is written
local members = layout.lease(queue, values, deadline, prefix)
redis.call('LTRIM', queue.ready, #values, -1)

local function lapses_of(fingerprint)
  local listed = tonumber(redis.call('HGET', queue.lapses, fingerprint)) or 0
  if listed < MAX_LISTED_LAPSES then return listed end
  local excess = listed - MAX_LISTED_LAPSES
  local more = redis.call('HINCRBY', queue.lapses, MORE_PREFIX .. fingerprint, excess)
  return more + redis.call('HINCRBY', queue.lapses, fingerprint, MAX_LISTED_LAPSES - listed)
end

local lapses = {}
if has_counts then
  for i, value in ipairs(values) do lapses[i] = lapses_of(layout.fingerprint(value)) end
end
return {left, values, members, lapses, false}
