-- Returns the microseconds of the current second, and the positions, from 0, of the queues that
-- are worth reserving from.
-- KEYS: for each queue, its ready list, its lease set and its delayed set.
-- ARGV: the time, or '' for Redis's own; how many seconds ahead to look for delayed messages; and
-- 1 if expired leases count.

begin_writing(queue_keys()) -- a primary that has been replaced must fail, not report stale data
local clock = redis.call('TIME')
local now = tonumber(ARGV[1]) or clock[1] + clock[2] / 1e6

local found = {}
for first = 1, #KEYS, 3 do
  local ready, leases, delayed = unpack(KEYS, first, first + 2)
  if redis.call('EXISTS', ready, leases, delayed) > 0 and (
    redis.call('LLEN', ready) > 0
    or redis.call('ZCOUNT', delayed, '-inf', now + ARGV[2]) > 0
    or ARGV[3] == '1' and redis.call('ZCOUNT', leases, '-inf', now) > 0
  ) then
    found[#found + 1] = (first - 1) / 3
  end
end
return {clock[2], found}
