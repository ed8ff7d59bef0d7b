#!lua flags=allow-oom
-- Arguments: "count". Or "entries", queue, a cursor. Or "list", queue, key, start.
-- Or "purge", queue, a key or empty, what other keys begin with, a cursor.
--use prelude
--use keys
local function oldest_age(queue)
  local oldest, above = now, '-inf'
  for _ = 1, 100 do  -- the head of each priority
    local head = call('ZRANGEBYSCORE', queue.ready, above, '+inf', 'WITHSCORES', 'LIMIT', 0, 1)
    if not head[1] then break end
    oldest, above = math.min(oldest, (unpack_struct('>d', head[1]))), '(' .. head[2]
  end
  return now - oldest
end

if ARGV[4] == 'count' then
  local depths, rows = call('HGETALL', root .. 'queues'), {}
  for i = 1, #depths, 2 do
    local queue = queue_of(depths[i])
    rows[#rows + 1] = {queue.name, tonumber(depths[i + 1]), call('ZCARD', queue.leased),
      call('ZCARD', queue.dead), oldest_age(queue)}
  end
  return {woken, rows}
end

if ARGV[4] == 'list' then
  return {woken, call('LRANGE', queue_of(ARGV[5]).lists .. ARGV[6], ARGV[7], ARGV[7] + 99)}
end

if ARGV[4] == 'entries' then  -- each key with its first entry, and how many it has
  local queue, rows = queue_of(ARGV[5]), {}
  local scan = call('HSCAN', queue.states, ARGV[6], 'COUNT', 200)
  for i = 1, #scan[2], 2 do
    local list = queue.lists .. scan[2][i]
    rows[#rows + 1] = {scan[2][i], call('LRANGE', list, 0, 0), call('LLEN', list)}
  end
  return {woken, {scan[1], rows}}
end

local queue, cursor, names, count = queue_of(ARGV[5]), '0', {ARGV[6]}, 0
if ARGV[6] == '' then
  local scan = call('HSCAN', queue.states, ARGV[8], 'COUNT', 1000)
  cursor, names = scan[1], {}
  for i = 1, #scan[2], 2 do
    if sub(scan[2][i], 1, #ARGV[7]) == ARGV[7] then names[#names + 1] = scan[2][i] end
  end
end
for _, key in ipairs(load(queue, names)) do
  call('UNLINK', queue.lists .. key.name)
  count, queue.added, key.size = count + key.size, queue.added - key.size, 0
  changed(queue, key)
end
save()
return {woken, {cursor, count}}
