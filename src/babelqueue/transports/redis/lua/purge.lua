-- Deletes the ready and delayed messages, and returns how many there were.

local queue = queue_keys()
local count = redis.call('LLEN', queue.ready) + redis.call('ZCARD', queue.delayed)
redis.call('UNLINK', queue.ready, queue.delayed, queue.delayed_notify)
if layout.notify(queue) then redis.call('UNLINK', queue.companion) end
return count
