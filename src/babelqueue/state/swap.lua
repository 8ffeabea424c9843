-- As commit.lua, for groups that are each one put or delete of a record with no partition.
-- ARGV: for each key, its condition, its new string (empty to delete it) and its ttl.
-- The reply has the position and the stored string of each write that was refused.
local VERSION_BYTES = 8
local call, refused = redis.call, {}
for i = 1, #KEYS do
  local key, condition, new, ttl = KEYS[i], ARGV[3 * i - 2], ARGV[3 * i - 1], ARGV[3 * i]
  local is_allowed, stored = true, false
  if condition == '=' and new ~= '' then
    is_allowed = call('SET', key, new, 'PX', ttl, 'NX')
    stored = not is_allowed and call('GET', key)
  else
    if condition ~= '' then
      stored = call('GET', key)
      is_allowed = condition == '=' .. (stored or ''):sub(1, VERSION_BYTES)
    end
    if is_allowed and new == '' then
      call('DEL', key)
    elseif is_allowed then
      call('SET', key, new, 'PX', ttl)
    end
  end
  if not is_allowed then
    refused[#refused + 1] = i - 1
    refused[#refused + 1] = stored
  end
end
return refused
