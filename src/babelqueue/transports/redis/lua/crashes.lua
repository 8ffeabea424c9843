-- Returns a reserved message's crash count, after setting it if a new one is given.
-- ARGV: the message's member in the lease set, and optionally the new count.

local queue = queue_keys()
local field = CRASHES_PREFIX .. layout.fingerprint(layout.value_of(ARGV[1]))
local count = tonumber(redis.call('HGET', queue.lapses, field)) or 0
local wanted = tonumber(ARGV[2]) or count

if wanted == count then return count end
begin_writing(queue)
if wanted == 0 then
  redis.call('HDEL', queue.lapses, field)
else
  redis.call('HINCRBY', queue.lapses, field, wanted - count) -- the documented user has no HSET
  redis.call('EXPIRE', queue.lapses, COUNTS_KEPT_SECONDS)
end
return wanted
