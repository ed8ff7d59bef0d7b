#!lua flags=no-writes
-- For choosing among lanes. Returns the wait, and of what is next: priority, since when, how many.
--use prelude
--use keys
local queue = queue_of(ARGV[4])
local function head()
  if queue.settings.paused then return 0, 0, 0 end
  if queue.sorted then  -- how many it has is not known
    local first = call('ZRANGE', part(queue, 'turns'), 0, 0, 'WITHSCORES')
    local due = call('ZCOUNT', queue.leased, '-inf', now) + call('ZCOUNT', queue.delayed, '-inf', now)
      + call('ZCOUNT', part(queue, 'resting'), '-inf', now) + call('EXISTS', queue.ready)
    if due > 0 then return 65536, 0, -1 end
    if not first[1] then return 0, 0, 0 end
    return -first[2], unpack_struct('>d', first[1]) + 0, -1
  end
  local expired = call('ZCOUNT', queue.leased, '-inf', now)
  if expired > 0 then return 65536, first_score(queue.leased), expired end
  local priority, since, count = -65536, 0, 0
  local first = call('ZRANGE', queue.ready, 0, 0, 'WITHSCORES')
  if first[1] then
    priority, since = -first[2], unpack_struct('>d', first[1])
    count = call('ZCOUNT', queue.ready, first[2], first[2])
  end
  -- Keys whose backoff has ended become ready only in a claim.
  local rested = call('ZRANGEBYSCORE', queue.delayed, '-inf', now, 'LIMIT', 0, 100)
  if #rested == 0 then return priority, since, count end
  for _, key in ipairs(load(queue, rested)) do
    if key.priority > priority or (key.priority == priority and key.ends < since) then
      priority, since = key.priority, key.ends
    end
  end
  return priority, since, count + call('ZCOUNT', queue.delayed, '-inf', now)
end
return {woken, {wait_of(queue), head()}}
