-- KEYS: the destination. ARGV: the place, a token prefix, a count, then columns of values and
-- scores.

local count = tonumber(ARGV[3])
write(ARGV[1], KEYS[1], KEYS[2], column(4, count, 1), column(4, count, 2), ARGV[2])
