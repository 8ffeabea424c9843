-- Writes values to a list's 'tail' or 'head', or to a 'delayed' set with one score each.
-- For a delayed set, `notify` is the list that wakes idle consumers, if they must be woken.

local function write(place, key, notify, values, scores, prefix)
  if place == 'delayed' then
    if notify and redis.call('RPUSH', notify, 1) == 1 then redis.call('EXPIRE', notify, 2) end
    layout.add_distinct(key, values, scores, prefix)
  elseif place == 'tail' then
    push('RPUSH', key, notify, values)
  else
    local reversed = {}
    for i, value in ipairs(values) do reversed[#values + 1 - i] = value end
    push('LPUSH', key, notify, reversed)
  end
end

-- The caller passes a table one column after another, from ARGV[first] on.
local function column(first, rows, number)
  local start = first + (number - 1) * rows
  return {unpack(ARGV, start, math.min(start + rows - 1, #ARGV))}
end
