-- Applies groups of writes, each whole or not at all.
-- ARGV: for each group, its size, and for each of its writes: kind, condition, string, ttl, name.
-- KEYS: each write's record. One that has a name is followed by its partition's two indexes.
-- A group's reply is 1 and each write's new count, or 0 and each key's stored string.
local VERSION_BYTES = 8

-- A partition has two sorted sets of its names: one in order, for `scan`, and one by expiry.
-- Redis removes an expired record by itself, but its name must be removed here.
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
-- A name outlives its record by this many milliseconds, since the script takes time.
local MARGIN = 1000
local indexes = {}

local function index(k, kind, name, ttl)
  local names, expiries = KEYS[k + 1], KEYS[k + 2]
  if kind == 'delete' then
    redis.call('ZREM', names, name)
    redis.call('ZREM', expiries, name)
  else
    redis.call('ZADD', names, 0, name)
    redis.call('ZADD', expiries, now + ttl + MARGIN, name)
  end
  indexes[names] = indexes[names] or {expiries = expiries, writes = 0}
  indexes[names].writes = indexes[names].writes + 1
end

-- Removes more expired names than were added, and lets the sets expire with their last record.
local function trim_indexes()
  for names, each in pairs(indexes) do
    local limit = math.min(100 + 2 * each.writes, 4000)
    local expired = redis.call('ZRANGE', each.expiries, 0, now, 'BYSCORE', 'LIMIT', 0, limit)
    if #expired > 0 then
      redis.call('ZREM', names, unpack(expired))
      redis.call('ZREM', each.expiries, unpack(expired))
    end
    local last = redis.call('ZRANGE', each.expiries, -1, -1, 'WITHSCORES')[2]
    if last then
      local ttl = ('%.0f'):format(math.max(last - now, 1))
      redis.call('PEXPIRE', names, ttl)
      redis.call('PEXPIRE', each.expiries, ttl)
    end
  end
end

local k, a, replies = 1, 1, {}
while a <= #ARGV do
  local size, keys, reply = tonumber(ARGV[a]), {}, {1}
  -- Check every write before making any.
  for i = 1, size do
    local at = a + 5 * i - 4
    local kind, condition = ARGV[at], ARGV[at + 1]
    keys[i], reply[i + 1] = k, false
    if condition ~= '' or kind == 'add' then
      local stored = redis.call('GET', KEYS[k])
      local version = (stored or ''):sub(1, VERSION_BYTES)
      if condition ~= '' and condition ~= '=' .. version then reply[1] = 0 end
      if kind == 'add' then
        local count = stored and stored:sub(VERSION_BYTES + 1) or '0'
        local digits = count:match('^%-?(%d+)$')
        if digits and #digits <= 15 then
          reply[i + 1] = ('%.0f'):format(count + ARGV[at + 2]:sub(VERSION_BYTES + 1))
        else
          reply[1] = 0
        end
      end
    end
    k = k + (ARGV[at + 4] == '' and 1 or 3)
  end
  for i = 1, size do
    local at, key = a + 5 * i - 4, KEYS[keys[i]]
    if reply[1] == 0 then
      reply[i + 1] = redis.call('GET', key)
    else
      local kind, stored, ttl, name = ARGV[at], ARGV[at + 2], ARGV[at + 3], ARGV[at + 4]
      if name ~= '' then index(keys[i], kind, name, ttl) end
      if kind == 'add' then stored = stored:sub(1, VERSION_BYTES) .. reply[i + 1] end
      if kind == 'delete' then
        redis.call('DEL', key)
      else
        redis.call('SET', key, stored, 'PX', ttl)
      end
    end
  end
  a, replies[#replies + 1] = a + 1 + 5 * size, reply
end
trim_indexes()
return replies
