-- The steps of the browser. ARGV: the step's name, a part of the queue, a score, then the step's own.
-- In a sorted set, an offset counts from the first member that has at least that score.

local queue = queue_keys()
local MAX_ENTRIES, MAX_BYTES = 4000, 2 ^ 21
local REMOVED = '\0removed by a browser'

local part, score = ARGV[2], ARGV[3]
local key = ({ready = queue.ready, processing = queue.companion, leases = queue.leases})[part]
  or queue.delayed
local is_set = part == 'delayed' or part == 'leases'
local range = is_set and 'ZRANGE' or 'LRANGE'
local size = redis.call(is_set and 'ZCARD' or 'LLEN', key)
local base = is_set and redis.call('ZCOUNT', key, '-inf', '(' .. score) or 0

local function digest(entry)
  return #entry .. '-' .. string.sub(redis.sha1hex(entry), 1, 12)
end

-- A lease has the digest of its message, so that it can be matched with the :processing list.
local function subject(entry)
  return part == 'leases' and layout.value_of(entry) or entry
end

local function remove(index, entry)
  if is_set then return redis.call('ZREM', key, entry) end
  redis.call('LSET', key, index, REMOVED)
  redis.call('LREM', key, index < size / 2 and 1 or -1, REMOVED)
  if part == 'ready' and layout.notify(queue) then redis.call('LTRIM', queue.companion, 1, -1) end
end

local steps = {}

-- Up to `count` entries from `offset`, whose scores are above `after` and at most `up_to`. Returns
-- their values, digests and scores, the first one's offset, and the digest of the entry after them.
function steps.read(offset, count, after, up_to)
  local start, stop = base + offset, size
  if is_set then
    start = math.max(start, redis.call('ZCOUNT', key, '-inf', after))
    stop = redis.call('ZCOUNT', key, '-inf', up_to)
  end
  local entries = read_entries(range, key, start, math.min(tonumber(count), stop - start), MAX_BYTES)
  if #entries == 0 then return {{}, {}, {}, 0, ''} end
  local values, digests, scores, next_at = {}, {}, {}, start + #entries
  for i, entry in ipairs(entries) do
    values[i], digests[i] = is_set and layout.value_of(entry) or entry, digest(subject(entry))
  end
  if is_set then scores = redis.call('ZMSCORE', key, unpack(entries)) end
  if part == 'delayed' then start = start - redis.call('ZCOUNT', key, '-inf', '(' .. scores[1]) end
  local following = next_at < stop and redis.call(range, key, next_at, next_at)[1]
  return {values, digests, scores, start, following and digest(subject(following)) or ''}
end

-- Searches from `offset` down to `lowest`, as entries move towards the head. `action` is 'read',
-- 'delete' or 'make_ready'. Returns the entry's offset, value and score; or else only the offset
-- from which to go on.
function steps.find(offset, lowest, wanted, action)
  local length = tonumber(string.match(wanted, '^%d+'))
  local last, first = math.min(base + offset, size - 1), base + lowest
  local seen, bytes, step = 0, 0, 1
  while last >= first and seen < MAX_ENTRIES and bytes < MAX_BYTES do
    local start = math.max(first, last - step + 1)
    local entries = redis.call(range, key, start, last)
    for i = #entries, 1, -1 do
      local entry, index = entries[i], start + i - 1
      if #subject(entry) == length and digest(subject(entry)) == wanted then
        local value = is_set and layout.value_of(entry) or entry
        local found = {index - base, value, is_set and redis.call('ZMSCORE', key, entry)[1] or ''}
        if action ~= 'read' then
          begin_writing(queue)
          if action == 'make_ready' then push('RPUSH', queue.ready, layout.notify(queue), {value}) end
          remove(index, entry)
        end
        return found
      end
      bytes = bytes + #entry
    end
    seen, last = seen + #entries, start - 1
    step = math.min(16 + math.floor(start / 250), math.ceil(MAX_BYTES / (#entries[1] + 1)))
  end
  return {last - base}
end

-- A step of ZSCAN, which unlike paging misses no lease that is renewed meanwhile.
function steps.digests(cursor)
  local reply, digests = redis.call('ZSCAN', key, cursor, 'COUNT', 50), {}
  for i = 1, #reply[2], 2 do digests[#digests + 1] = digest(subject(reply[2][i])) end
  return {reply[1], digests}
end

return steps[ARGV[1]](unpack(ARGV, 4))
