-- Publishes in Laravel's layout. KEYS: the ready list and its tokens. ARGV: the jobs.

push('RPUSH', KEYS[1], KEYS[2], ARGV)
