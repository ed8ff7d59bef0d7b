#!lua flags=allow-oom
-- Single tasks, history, and what expires. Arguments: the action, the queue, then the action's own.
-- A queued task's row is its key, that key's state, its index, its line and its notes.
-- An ended task's row is its record.
--use prelude
--use keys
--use journal
local queue, actions, rows, looked = queue_of(ARGV[5]), {}, {}, 0
local LOOK = 1000  -- keys or tasks in one call

local function is_full(limit)
  return #rows >= tonumber(limit) or looked >= LOOK or room <= 0
end

local function queued_row(key, index, id)
  if key.line then room = room - ROW_BYTES - #key.line end
  return key.line and {key.name, state_of(key), 0, key.line, ''} or {key.name, state_of(key), index, read_task(queue, key, id)}
end

-- Returns the time, and the rows of that name. A placeholder comes before its ended task.
function actions.get(key_name, id)
  local key, name = load(queue, {key_name})[1], key_name .. '\t' .. id
  local index = index_of(queue, key, id)
  rows[1] = index and queued_row(key, index, id) or nil
  rows[#rows + 1] = find_ended(dead_of(queue), name) or find_ended(kept_of(queue), name)
  return {now, rows}
end

-- Returns the position of the last that it looked at, if the page was full before the key's end.
local function add_tasks(key, after, only_leased, limit)
  local order, last = part(queue, 'order', key.name), only_leased and key.held or key.size
  local index = after == 0 and 0 or call('ZCOUNT', order, '-inf', digits(after))
  if index >= last then return end
  local placed = key.line and {'', 0} or call('ZRANGE', order, index, math.min(last - 1, index + limit), 'WITHSCORES')
  for i = 1, #placed, 2 do
    if is_full(limit) then return after end
    rows[#rows + 1] = queued_row(key, index, placed[i])
    index, looked, after = index + 1, looked + 1, tonumber(placed[i + 1])
  end
end

-- The next three return the time, their rows, and where to go on or false.

-- Keys have no order, so it goes by the buckets of a scan, each of which has a few. To go on within
-- one, it needs the scan's cursors before and after, the key, and a position.
-- `prefix` is what the keys begin with.
function actions.queued(only, prefix, limit, only_leased, cursor, next_cursor, name, after)
  only_leased, after = only_leased == '1', tonumber(after)
  if only ~= '' then
    after = add_tasks(load(queue, {only})[1], after, only_leased, limit)
    return {now, rows, after and {'0', '0', only, after} or false}
  end
  repeat
    local scan = call(only_leased and 'ZSCAN' or 'HSCAN', only_leased and queue.leased or queue.states, cursor, 'COUNT', 1)
    local names = {}
    for i = 1, #scan[2], 2 do
      if sub(scan[2][i], 1, #prefix) == prefix then names[#names + 1] = scan[2][i] end
    end
    table.sort(names)
    for _, key in ipairs(load(queue, names)) do
      local passing = scan[1] == next_cursor and key.name < name
      local stopped = not passing and add_tasks(key, key.name == name and after or 0, only_leased, limit)
      if stopped then return {now, rows, {cursor, scan[1], key.name, stopped}} end
    end
    cursor, next_cursor, name, looked = scan[1], '', '', looked + 1
  until cursor == '0' or is_full(limit)
  return {now, rows, cursor ~= '0' and {cursor, '', '', 0}}
end

-- In the order of their names, from `after` one. `prefix` is what those begin with.
function actions.ended(which, prefix, limit, after)
  local set = (which == 'dead' and dead_of or kept_of)(queue).records
  local below = prefix == '' and '+' or '(' .. prefix .. '\255'
  while not is_full(limit) do
    local record = call('ZRANGEBYLEX', set, after == '' and '[' .. prefix or '(' .. after .. '\n', below, 'LIMIT', 0, 1)[1]
    if not record then return {now, rows, false} end
    after, rows[#rows + 1], room = name_of(record), record, room - ROW_BYTES - #record
  end
  return {now, rows, after}
end

-- In the order of their deaths, from `after` a number. Each row is a number and a record.
function actions.dead(prefix, after)
  local dead = dead_of(queue)
  local names = call('ZRANGEBYSCORE', dead.order, '(' .. after, '+inf', 'WITHSCORES', 'LIMIT', 0, LOOK)
  for i = 1, #names, 2 do
    local record = sub(names[i], 1, #prefix) == prefix and find_ended(dead, names[i])
    if record then rows[#rows + 1], room = {tonumber(names[i + 1]), record}, room - ROW_BYTES - #record end
    if room <= 0 or i == 2 * LOOK - 1 then return {now, rows, tonumber(names[i + 1])} end
  end
  return {now, rows, false}
end

-- Among the keys that are put off, from so many on. Also returns where to go on, or false.
function actions.failing(seen, horizon, limit)
  local count = call('ZCOUNT', queue.delayed, '-inf', digits(now + horizon))
  seen = tonumber(seen)
  for _, key in ipairs(load(queue, call('ZRANGE', queue.delayed, seen, seen + 249))) do
    if seen >= count or is_full(limit) then break end
    local place = #rows + 1
    add_tasks(key, 0, false, place)
    local notes = rows[place] and rows[place][5] or ''
    if key.attempt == 0 and not string.find(notes, '"backoff"', 1, true) then rows[place] = nil end
    seen = seen + 1
  end
  return {now, rows, seen < count and seen}
end

function actions.cancelled()
  return call('HGETALL', part(queue, 'cancelled'))
end

function actions.history(first)
  for hour = math.floor(first / 60), math.floor(now / MINUTE / 60) do
    rows[#rows + 1] = call('HGETALL', part(queue, 'meta:history', digits(hour)))
  end
  return rows
end

-- Returns how long until more can go.
function actions.tidy()
  local expiring, kept = root .. 'meta:expiring', kept_of({name = ''}).order
  for _, name in ipairs(call('ZRANGEBYSCORE', expiring, '-inf', digits(now), 'LIMIT', 0, LOOK)) do
    if looked >= LOOK then break end
    local next_time
    if sub(name, 1, #kept) == kept then
      local its_queue, names = queue_of(sub(name, #kept + 1)), call('ZRANGEBYSCORE', name, '-inf', digits(now), 'LIMIT', 0, LOOK)
      forget_ended(its_queue, kept_of(its_queue), names)
      next_time, looked = first_score(name), looked + #names
    else
      call('UNLINK', name)
      if sub(name, 1, #JOURNAL) == JOURNAL then call('ZREM', JOURNALS, sub(name, #JOURNAL + 1)) end
    end
    if next_time then call('ZADD', expiring, digits(next_time), name) else call('ZREM', expiring, name) end
  end
  local first = first_score(expiring)
  return first and first - now
end

-- Returns how many went.
function actions.purge(which, prefix)
  for i, record in ipairs(actions.ended(which, prefix, LOOK, '')[2]) do rows[i] = name_of(record) end
  forget_ended(queue, (which == 'dead' and dead_of or kept_of)(queue), rows)
  return #rows
end

local result = actions[ARGV[4]](unpack(ARGV, 6))
save()
return {woken, result or false}
