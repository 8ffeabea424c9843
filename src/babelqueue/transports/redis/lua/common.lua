-- Every script starts with this file. scripts.py lists what follows it.
--
-- Lua has no rollback, so a message is always written to its new place before it leaves the old.
-- Callers pass at most 1,000 messages, well within what `unpack` can spread.

-- The :lapses hash counts a message's lease expiries under its fingerprint, and its crashes under
-- this prefix and its fingerprint.
local CRASHES_PREFIX = 'crashes:'
-- A worker of 0.1.0 takes each expiry after the second for a crash, and may dead-letter for it. So
-- a reservation moves those under this prefix.
local MORE_PREFIX, MAX_LISTED_LAPSES = 'more:', 2
local COUNTS_KEPT_SECONDS = 7 * 24 * 3600

-- Lua hashes every byte of each string that it makes, which is most of what a message of this size
-- costs. So the scripts make as few copies of one as they can, even if that takes more commands.
local LARGE_BYTES = 2048

-- `companion` is :processing in the list layout and :notify in Laravel's.
local function queue_keys()
  return {
    ready = KEYS[1], leases = KEYS[2], delayed = KEYS[3], companion = KEYS[4], lapses = KEYS[5],
    delayed_notify = KEYS[6],
  }
end

-- A server that is out of memory checks only a script's first write. This write changes nothing and
-- is always allowed, so the later ones pass and workers can still drain the queue. It also fails
-- early on a replica, or on a key of the wrong type.
local function begin_writing(queue)
  redis.call('LTRIM', queue.ready, 0, -1)
end

-- 32 hex characters: the caller's 26, which are unique to this call, and a position.
local function token_at(prefix, position)
  return prefix .. string.format('%06x', position)
end

-- `count` entries of a list or sorted set, which must exist, or fewer once they reach `max_bytes`.
-- An entry's size is unknown until it is read, so this reads in small steps, and smaller ones after
-- a large entry. Steps grow with `start`, since Redis walks the list to that index for each read.
local function read_entries(range_command, key, start, count, max_bytes)
  local found, size, bytes, step = {}, 0, 0, 1
  local longest_step = 16 + math.floor(start / 250)
  while size < count do
    local last = start + math.min(size + step, count) - 1
    for _, entry in ipairs(redis.call(range_command, key, start + size, last)) do
      size, bytes = size + 1, bytes + #entry
      found[size] = entry
      if bytes >= max_bytes then return found end
    end
    step = math.min(longest_step, math.ceil((max_bytes - bytes) / (#found[size] + 1)))
  end
  return found
end

-- `scores` has a score for each member, or a single score for them all. Returns the members.
local function add_scored(set, members, scores)
  local scored = {}
  for i, member in ipairs(members) do
    scored[2 * i - 1], scored[2 * i] = scores[i] or scores[1], member
  end
  redis.call('ZADD', set, unpack(scored))
  return members
end

-- `notify` is given only in Laravel's layout, which keeps a token there for each ready job.
local function push(command, list, notify, values)
  if #values == 0 then return end
  if not notify then return redis.call(command, list, unpack(values)) end
  local tokens = {}
  for i = 1, #values do tokens[i] = '1' end
  redis.call('LLEN', notify) -- a key of the wrong type must fail before the jobs are written
  redis.call(command, list, unpack(values))
  redis.call('RPUSH', notify, unpack(tokens))
end
