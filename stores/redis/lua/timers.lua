#!lua flags=allow-oom
-- Reads, loads and removes timers. Arguments: the action, then its own.
--use prelude
local timers, due = KEYS[3] .. 'timers', KEYS[3] .. 'due'
local actions = {}

local function matches(id, queue, rest)
  local after = (string.find(id, '\t', 1, true) or 0) + 1
  return string.sub(id, 1, #queue) == queue and string.sub(id, after, after + #rest - 1) == rest
end

-- Lua's own comparison follows the server's locale, and a sorted set's doesn't.
local function is_after(a, b)
  for i = 1, math.min(#a, #b) do
    local x, y = string.byte(a, i), string.byte(b, i)
    if x ~= y then return x > y end
  end
  return #a > #b
end

function actions.get(id)
  local score = call('ZSCORE', due, id)
  return score and {id, tonumber(score), call('HGET', timers, id)}
end

function actions.cancel(id)
  call('ZREM', due, id)
  return call('HDEL', timers, id)
end

function actions.page(queue, rest, score, last, limit)
  local low = 0
  if score ~= '' then
    local high = call('ZCOUNT', due, '-inf', score)
    low = call('ZCOUNT', due, '-inf', '(' .. score)
    while low < high do
      local middle = math.floor((low + high) / 2)
      if is_after(call('ZRANGE', due, middle, middle)[1], last) then high = middle else low = middle + 1 end
    end
  end
  local span = queue .. rest == '' and tonumber(limit) or 2000
  local seen, rows = call('ZRANGE', due, low, low + span - 1, 'WITHSCORES'), {}
  for i = 1, #seen, 2 do
    if matches(seen[i], queue, rest) then
      rows[#rows + 1] = {seen[i], tonumber(seen[i + 1]), call('HGET', timers, seen[i])}
      if #rows == tonumber(limit) then return {false, rows} end
    end
  end
  return {#seen == 2 * span and {seen[#seen], seen[#seen - 1]}, rows}
end

function actions.purge(queue, rest, cursor)
  local scan, ids = call('ZSCAN', due, cursor, 'COUNT', 2000), {}
  for i = 1, #scan[2], 2 do
    if matches(scan[2][i], queue, rest) then ids[#ids + 1] = scan[2][i] end
  end
  call_all('ZREM', due, ids)
  call_all('HDEL', timers, ids)
  return {scan[1], #ids}
end

function actions.load(shard)
  for i = 6, #ARGV, 3 do
    call('ZADD', due, ARGV[i + 1], ARGV[i])
    call('HSET', timers, ARGV[i], ARGV[i + 2])
  end
  wake('t' .. shard, 0)
  return 0
end

function actions.count()
  local waiting, overdue, oldest = 0, 0, now
  for i = 3, #KEYS do
    local key = KEYS[i] .. 'due'
    waiting, overdue = waiting + call('ZCARD', key), overdue + call('ZCOUNT', key, '-inf', now)
    oldest = math.min(oldest, first_score(key) or now)
  end
  return {waiting, overdue, now - oldest}
end

return {woken, actions[ARGV[4]](unpack(ARGV, 5))}
