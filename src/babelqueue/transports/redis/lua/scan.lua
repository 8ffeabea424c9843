-- The steps of a scan. ARGV: the step's name, then its arguments.

local queue = queue_keys()
local steps = {}
local REMOVED = '\0removed by a scan'

function steps.length()
  return redis.call('LLEN', queue.ready)
end

function steps.read(start, count, max_bytes)
  count = math.min(count, steps.length() - start)
  return read_entries('LRANGE', queue.ready, start, count, max_bytes)
end

-- Moves `count` entries from the head to the tail, or fewer if they are large. Returns how many.
function steps.rotate(count, max_bytes)
  begin_writing(queue)
  local bytes = 0
  for moved = 1, count do
    bytes = bytes + #(redis.call('LMOVE', queue.ready, queue.ready, 'LEFT', 'RIGHT') or '')
    if bytes >= max_bytes then return moved end
  end
  return count
end

-- Removes the values from ARGV[3] on, if they are among the first `depth`. Returns how many were.
function steps.remove(depth)
  begin_writing(queue)
  local wanted, removed = {}, 0
  for i = 3, #ARGV do wanted[ARGV[i]] = (wanted[ARGV[i]] or 0) + 1 end
  for index = depth - 1, 0, -1 do
    if removed == #ARGV - 2 then break end
    local value = redis.call('LINDEX', queue.ready, index)
    if (wanted[value] or 0) > 0 then
      wanted[value], removed = wanted[value] - 1, removed + 1
      redis.call('LSET', queue.ready, index, REMOVED)
    end
  end
  if removed > 0 then redis.call('LREM', queue.ready, removed, REMOVED) end
  if layout.notify(queue) then redis.call('LTRIM', queue.companion, removed, -1) end
  return removed
end

return steps[ARGV[1]](tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4]))
