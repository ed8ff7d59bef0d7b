#!lua flags=no-writes
-- For choosing among lanes. Returns the wait, and of what is next: priority, since when, how many.
--use prelude
--use keys
local queue = queue_of(ARGV[4])
local function head()
  local expired = call('ZCOUNT', queue.leased, '-inf', now)
  if expired > 0 then return 65536, 0, expired end
  local first = call('ZRANGE', queue.ready, 0, 0, 'WITHSCORES')
  local rested = call('ZCOUNT', queue.delayed, '-inf', now)
  if not first[1] then return 0, first_score(queue.delayed) or 0, rested end
  local alike = call('ZCOUNT', queue.ready, first[2], first[2])
  return -first[2], unpack_struct('>d', first[1]) + 0, alike + rested
end
return {woken, {wait_of(queue), head()}}
