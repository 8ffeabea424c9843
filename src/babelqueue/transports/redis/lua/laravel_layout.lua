-- Laravel's layout. Sorted sets hold the jobs themselves, so identical jobs would merge. A second
-- copy therefore gets a tag: a token spelt in trailing JSON whitespace, which Laravel's decoders
-- skip and we remove again.

local layout = {}

local TAG_LENGTH = 130

local function as_whitespace(hex_digit)
  local number, blanks = tonumber(hex_digit, 16), ''
  for shift = 3, 0, -1 do
    blanks = blanks .. (bit.band(bit.rshift(number, shift), 1) == 1 and ' ' or '\t')
  end
  return blanks
end

function layout.notify(queue) return queue.companion end

function layout.count_reserved(queue) return redis.call('ZCARD', queue.leases) end

function layout.add_distinct(set, jobs, scores, prefix)
  local members, seen = {}, {}
  for i, present in ipairs(redis.call('ZMSCORE', set, unpack(jobs))) do
    local job = jobs[i]
    local tag = (present or seen[job]) and string.gsub(token_at(prefix, i), '.', as_whitespace)
    members[i], seen[job] = tag and job .. '\r' .. tag .. '\r' or job, true
  end
  return add_scored(set, members, scores)
end

function layout.value_of(member)
  local tagged = #member >= TAG_LENGTH and string.find(member, '^\r[ \t]+\r$', -TAG_LENGTH)
  return tagged and string.sub(member, 1, -TAG_LENGTH - 1) or member
end

-- A digest of the job without its `attempts`, which every reservation changes.
function layout.fingerprint(job)
  local before, _, after = split_at_attempts(job)
  return redis.sha1hex(before and before .. after or job)
end

-- Returns the members. For a large job, it gives how many bytes the member shares with the start of
-- the job, and the rest of the member.
function layout.lease(queue, jobs, deadline, prefix)
  local counted, shared = {}, {}
  for i, job in ipairs(jobs) do
    jobs[i] = layout.value_of(job) -- Laravel leaves the tag on the jobs that it moves
    counted[i], shared[i] = with_another_attempt(jobs[i])
  end
  redis.call('LTRIM', queue.companion, #jobs, -1)
  local members = layout.add_distinct(queue.leases, counted, {deadline}, prefix)
  for i, bytes in ipairs(shared) do
    if bytes >= LARGE_BYTES then members[i] = {bytes, string.sub(members[i], bytes + 1)} end
  end
  return members
end

function layout.recover(queue, members)
  local jobs = {}
  for i, member in ipairs(members) do jobs[i] = layout.value_of(member) end
  push('RPUSH', queue.ready, queue.companion, jobs)
  return jobs
end

function layout.remove_reserved() end
