#!lua
-- Arguments: the shards' numbers as bytes, then for each timer its id and its settings.
--use prelude
--use shard
local REPLACE, EARLIER = 0, 2
local shards, stored = {}, 0
for i = 5, #ARGV, 2 do
  local id = ARGV[i]
  local place, if_exists, relative, due, max_wait, priority, rest = struct.unpack('>BBBddh', ARGV[i + 1])
  local shard = shards[place]
  if not shard then
    local base = KEYS[place + 3]
    shard = {timers = base .. 'timers', due = base .. 'due', dues = {}, records = {}, new = {}}
    shards[place] = shard
  end
  if relative == 1 then due = due + now end
  local old = shard.new[id] or call('HGET', shard.timers, id)
  local first, last, wins = now, 0, true
  if old and #old >= RECORD_SIZE then
    local old_due, _
    old_due, _, first, last = struct.unpack(RECORD, old)
    wins = if_exists == REPLACE or (if_exists == EARLIER and due < old_due)
    if max_wait >= 0 and first + max_wait < due then due = first + max_wait end
  end
  if wins then
    local record = struct.pack(RECORD, due, now, first, last, priority) .. string.sub(ARGV[i + 1], rest)
    local n = #shard.dues
    shard.new[id] = record
    shard.dues[n + 1], shard.dues[n + 2] = due, id
    shard.records[n + 1], shard.records[n + 2] = id, record
    if not shard.soonest or due < shard.soonest then shard.soonest = due end
    stored = stored + 1
  end
end
for place, shard in pairs(shards) do
  if shard.soonest then
    call_all('ZADD', shard.due, shard.dues)
    call_all('HSET', shard.timers, shard.records)
    -- A scanner already means to wake for an earlier timer, and will then see these.
    if shard.new[call('ZRANGE', shard.due, 0, 0)[1]] then
      wake('t' .. string.byte(ARGV[4], place + 1), math.max(shard.soonest - now, 0))
    end
  end
end
return {woken, stored}
