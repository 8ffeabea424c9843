-- Acts on the reservations that are still ours, and returns the positions, from 0, of the others.
-- KEYS: the queue's, then the destination's if there is one.
-- ARGV: the operation (renew, finish, release or leave); the new deadline or the place to write to;
-- a token prefix; a count; a count of deadlines, which is 1 if all are the same; those deadlines;
-- then columns of members, values and scores.

local queue = queue_keys()
local operation, prefix, count = ARGV[1], ARGV[3], tonumber(ARGV[4])
local deadlines, columns_at = column(6, ARGV[5], 1), 6 + ARGV[5]
local members = column(columns_at, count, 1)
for i, deadline in ipairs(deadlines) do deadlines[i] = tonumber(deadline) end

-- In Laravel's layout the next holder can have the same member, but its deadline is later.
local ours, stale, seen = {}, {}, {}
for i, score in ipairs(redis.call('ZMSCORE', queue.leases, unpack(members))) do
  if score and not seen[members[i]] and tonumber(score) <= (deadlines[i] or deadlines[1]) then
    ours[#ours + 1], seen[members[i]] = i, true
  else
    stale[#stale + 1] = i - 1
  end
end
if #ours == 0 or operation == 'leave' then return stale end

local function only_ours(cells)
  if #stale == 0 then return cells end
  local kept = {}
  for i, row in ipairs(ours) do kept[i] = cells[row] end
  return kept
end
members = only_ours(members)

if operation == 'renew' then
  begin_writing(queue)
  add_scored(queue.leases, members, {ARGV[2]})
  return stale
end

if KEYS[7] then
  -- A retry or release takes no more memory. Refusing it would stop a full server from draining.
  if KEYS[7] == queue.ready or KEYS[7] == queue.delayed then begin_writing(queue) end
  local values = only_ours(column(columns_at, count, 2))
  local scores = only_ours(column(columns_at, count, 3))
  write(ARGV[2], KEYS[7], KEYS[8], values, scores, prefix)
end
redis.call('ZREM', queue.leases, unpack(members))
layout.remove_reserved(queue, members)
if operation == 'finish' and redis.call('HLEN', queue.lapses) > 0 then
  for _, member in ipairs(members) do
    local fingerprint = layout.fingerprint(layout.value_of(member))
    redis.call('HDEL', queue.lapses, fingerprint, CRASHES_PREFIX .. fingerprint,
      MORE_PREFIX .. fingerprint)
  end
end
return stale
