-- ARGV: as for `migrate` in due.lua, then the limit, the deadline and a token stem.
-- Returns how many messages are left to move; the values; their members in the lease set; their
-- lapse counts, if any message has one; and, if there are no values, when the next one is due.

local queue = queue_keys()
local limit, deadline, stem = tonumber(ARGV[5]), ARGV[6], ARGV[7]
local _, left = migrate(queue)

local count = math.min(limit, redis.call('LLEN', queue.ready))
local values = read_entries('LRANGE', queue.ready, 0, count, tonumber(ARGV[3]))
local any_lapsed = redis.call('HLEN', queue.lapses) > 0

if #values == 0 then
  -- Counts outlive the messages that another SDK settles.
  if any_lapsed and redis.call('EXISTS', queue.leases, queue.delayed) == 0 then
    redis.call('DEL', queue.lapses)
  end
  return {left, {}, {}, {}, redis.call('ZRANGE', queue.delayed, 0, 0, 'WITHSCORES')[2] or false}
end

redis.call('ZCARD', queue.leases) -- a key of the wrong type must fail before anything is written
local members = layout.lease(queue, values, deadline, stem)
redis.call('LTRIM', queue.ready, #values, -1)

local lapses = {}
if any_lapsed then
  for i, value in ipairs(values) do
    lapses[i] = tonumber(redis.call('HGET', queue.lapses, layout.fingerprint(value))) or 0
  end
end
return {left, values, members, lapses, false}
