-- Returns the ready, delayed, reserved and overdue counts. A delay that is over counts as ready.
-- Then, for the oldest age: the first few ready messages, when the first delay ended, and
-- whether a worker is busy.
-- ARGV: now, and the time before which a delayed message should have been moved.

local queue = queue_keys()
local length = redis.call('LLEN', queue.ready)
local due = redis.call('ZCOUNT', queue.delayed, '-inf', ARGV[1])
-- Nothing is overdue while a worker holds a lease, since its next reservation moves what is due.
local has_worker = redis.call('ZCOUNT', queue.leases, '(' .. ARGV[1], '+inf') > 0
return {
  length + due,
  redis.call('ZCARD', queue.delayed) - due,
  layout.count_reserved(queue),
  has_worker and 0 or redis.call('ZCOUNT', queue.delayed, '-inf', ARGV[2]),
  read_entries('LRANGE', queue.ready, 0, math.min(length, 16), 2 ^ 16),
  due > 0 and redis.call('ZRANGE', queue.delayed, 0, 0, 'WITHSCORES')[2] or '',
  has_worker and 1 or 0,
}
