#!lua flags=allow-oom
-- Reads, loads and removes timers. Arguments: the action, then its own.
--use prelude
--use shard
local shard, actions = shard_at(KEYS[3]), {}
local WALK = 2000  -- ids that one call looks at

-- The smallest set that has all ids whose part after the queue begins with `rest`.
local function set_for(rest)
  local tenant = string.match(rest, '^[^\t]+')
  return tenant and shard.root .. 'due:' .. tenant or shard.due
end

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
  local score = call('ZSCORE', shard.due, id)
  return score and {id, tonumber(score), call('HGET', shard.timers, id)}
end

function actions.cancel(id)
  local found = call('HEXISTS', shard.timers, id)
  remove_timers(shard, {id})
  return found
end

function actions.move(id, from, to)
  local record = call('HGET', shard.timers, id) or ''
  if #record < RECORD_SIZE or struct.unpack('>d', record) ~= tonumber(from) then return 0 end
  put_timers(shard, {to, id}, {id, struct.pack('>d', to) .. string.sub(record, 9)})
  return 1
end

-- Returns where to go on, or false at the end, and the rows.
function actions.page(queue, rest, score, last, limit)
  local due = set_for(rest)
  local low = 0
  if score ~= '' then
    local high = call('ZCOUNT', due, '-inf', score)
    low = call('ZCOUNT', due, '-inf', '(' .. score)
    while low < high do
      local middle = math.floor((low + high) / 2)
      if is_after(call('ZRANGE', due, middle, middle)[1], last) then high = middle else low = middle + 1 end
    end
  end
  local span = queue .. rest == '' and tonumber(limit) or WALK
  local seen, rows = call('ZRANGE', due, low, low + span - 1, 'WITHSCORES'), {}
  for i = 1, #seen, 2 do
    if matches(seen[i], queue, rest) then
      rows[#rows + 1] = {seen[i], tonumber(seen[i + 1]), call('HGET', shard.timers, seen[i])}
      room = room - ROW_BYTES - #(rows[#rows][3] or '')
      if #rows == tonumber(limit) or room <= 0 then return {{seen[i + 1], seen[i]}, rows} end
    end
  end
  return {#seen == 2 * span and {seen[#seen], seen[#seen - 1]}, rows}
end

-- Returns where to go on, or false at the end, and how many went.
function actions.purge(queue, rest, cursor)
  local pattern = '*\t' .. string.gsub(rest, '[%*%?%[%]\\]', '\\%0') .. '*'
  local scan, ids = call('ZSCAN', set_for(rest), cursor, 'MATCH', pattern, 'COUNT', WALK), {}
  for i = 1, #scan[2], 2 do
    if room <= 0 then break end
    if matches(scan[2][i], queue, rest) then
      ids[#ids + 1], room = scan[2][i], room - ROW_BYTES - call('HSTRLEN', shard.timers, scan[2][i])
    end
  end
  remove_timers(shard, ids)
  return {room <= 0 and cursor or scan[1] ~= '0' and scan[1], #ids}
end

function actions.load(number)
  for i = 6, #ARGV, 3 do put_timers(shard, {ARGV[i + 1], ARGV[i]}, {ARGV[i], ARGV[i + 2]}) end
  wake('t' .. number, 0)
  return 0
end

function actions.count()
  local waiting, overdue, oldest = 0, 0, now
  for i = 3, #KEYS do
    local key = shard_at(KEYS[i]).due
    waiting, overdue = waiting + call('ZCARD', key), overdue + call('ZCOUNT', key, '-inf', now)
    oldest = math.min(oldest, first_score(key) or now)
  end
  return {waiting, overdue, now - oldest}
end

return {woken, actions[ARGV[4]](unpack(ARGV, 5))}
