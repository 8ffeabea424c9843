-- Edits a job's top-level `attempts` in place. Encoding with cjson would ruin long numbers and [].

local INT64_MAX, MINUS_INT64_MIN = '9223372036854775807', '9223372036854775808'
-- Parsing 16 MiB of brackets would hold Redis up for seconds, and take it a gigabyte.
local LARGEST_PARSED = 2 ^ 20

local function is_json(text)
  -- cjson refuses escaped lone surrogates, which envelopes may hold.
  return pcall(cjson.decode, text) or pcall(cjson.decode, (string.gsub(text, '\\u[dD]', '\\u0')))
end

local function closing_quote(job, at)
  while true do
    at = string.find(job, '["\\]', at + 1)
    if not at or string.byte(job, at) == 34 then return at or #job end
    at = at + 1
  end
end

local function names_attempts(quoted)
  if not string.find(quoted, '\\', 1, true) then return quoted == '"attempts"' end
  return select(2, pcall(cjson.decode, quoted)) == 'attempts'
end

-- Where the value of the last top-level `attempts` starts.
local function scan_for_attempts(job)
  local depth, at, found = 0, 0, nil
  while true do
    at = string.find(job, '["{}]', at + 1)
    if not at then return found end
    local mark = string.byte(job, at)
    if mark == 34 then
      local close = closing_quote(job, at)
      local value = depth == 1 and string.match(job, '^%s*:%s*()', close + 1)
      if value and names_attempts(string.sub(job, at, close)) then found = value end
      at = close
    else
      depth = depth + (mark == 123 and 1 or -1)
    end
  end
end

-- As `scan_for_attempts`, but with a shortcut for the usual job, whose last member is `attempts`.
local function find_attempts(job)
  if #job > LARGEST_PARSED then
    return string.match(job, ',%s*"attempts"%s*:%s*()%d+%s*}%s*$', -64)
  end
  if not string.find(job, '^%s*{') then return end
  local usual = string.match(job, '^,"attempts":()%d}$', -14)
  -- Parsing would double what a large job costs. If it is not JSON, it is poison with any count.
  if usual and #job >= LARGE_BYTES then return usual end
  if is_json(job) then return usual or scan_for_attempts(job) end
end

-- cjson takes 09 and integers of any length. Rewriting one could make an invalid job valid.
local function is_int64(count)
  local sign, digits = string.match(count, '^(%-?)(.*)')
  local limit = sign == '' and INT64_MAX or MINUS_INT64_MIN
  local fits = #digits < #limit or (#digits == #limit and digits <= limit)
  return fits and not string.find(digits, '^0.')
end

-- The text before the count, the count and the text after it; nothing unless it is an integer.
local function split_at_attempts(job)
  local start = find_attempts(job)
  if not start then return end
  local count, rest = string.match(job, '^(%-?%d+)()[%s,}]', start)
  if count and (#count == 1 or is_int64(count)) then
    return string.sub(job, 1, start - 1), count, string.sub(job, rest)
  end
end

-- In decimal, since Lua's numbers are exact only to 2^53. A negative count is taken as 0, and the
-- largest 64-bit count stays as it is.
local function plus_one(count)
  if count == '0' or string.byte(count) == 45 then return '1' end
  if count == INT64_MAX then return count end
  local head, digit, nines = string.match(count, '^(%d-)([0-8]?)(9*)$')
  return head .. string.char((string.byte(digit) or 48) + 1) .. string.rep('0', #nines)
end

-- Also returns how many bytes at its start are unchanged.
local function with_another_attempt(job)
  local before, count, after = split_at_attempts(job)
  if not before then return job, #job end
  return before .. plus_one(count) .. after, #before
end
