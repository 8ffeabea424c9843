-- Returns the ready, delayed, reserved and overdue counts. A delay that is over counts as ready.
-- ARGV: now, and the time before which a delayed message should have been moved.

local queue = queue_keys()
local due = redis.call('ZCOUNT', queue.delayed, '-inf', ARGV[1])
-- Nothing is overdue while a worker holds a lease, since its next reservation moves what is due.
local has_worker = redis.call('ZCOUNT', queue.leases, '(' .. ARGV[1], '+inf') > 0
return {
  redis.call('LLEN', queue.ready) + due,
  redis.call('ZCARD', queue.delayed) - due,
  layout.count_reserved(queue),
  has_worker and 0 or redis.call('ZCOUNT', queue.delayed, '-inf', ARGV[2]),
}
