#!lua flags=allow-oom
-- Single tasks, history, and what expires. Arguments: the action, the queue, then the action's own.
--use prelude
--use keys
local queue, actions, rows, looked = queue_of(ARGV[5]), {}, {}, 0
local LOOK = 1000  -- ROWS_A_PAGE in tasks.py

local function is_full(limit)
  return #rows >= tonumber(limit) or looked >= LOOK or room <= 0
end

local function position_of(entry)
  return #entry >= 8 and unpack_struct('>d', entry) or math.huge
end

-- The index of the key's first entry that is past that position.
local function index_after(queue, key, position)
  local low, high = 0, position > 0 and key.size or 0
  while low < high do
    local middle = math.floor((low + high) / 2)
    local entry = call('LINDEX', queue.lists .. key.name, middle) or ''
    if position_of(entry) > position then high = middle else low = middle + 1 end
  end
  return low
end

-- Returns the position of the last that it looked at, if the page was full before the key's end.
local function add_entries(key, after, only_leased, id, limit)
  local index = index_after(queue, key, after)
  local last = only_leased and key.held or key.size
  while index < last do
    if is_full(limit) then return after end
    local some = read_list(queue.lists .. key.name, index, math.min(last - index, id == '' and limit - #rows or LOOK))
    if not some[1] then break end
    for _, entry in ipairs(some) do
      local whole, its_id = with_id(entry)
      if (id == '' or its_id == id) and not note_of(queue, key, ENDED, entry) then
        rows[#rows + 1] = {key.name, whole, note_of(queue, key, ERROR, entry), note_of(queue, key, PROGRESS, entry), index,
          note_of(queue, key, UNTRIED, entry), key.attempt, key.held, key.singly, key.fence > 0 and key.ends > now}
      end
      index, looked, after = index + 1, looked + 1, math.min(position_of(entry), 2 ^ 53)
    end
  end
end

-- The next three return where to go on, or false, and their rows. `prefix` is a tenant and a tab.

-- Keys have no order, so it goes by the buckets of a scan, each of which has a few. To go on within
-- one, it needs the scan's cursors before and after, the key, and a position.
function actions.queued(only, prefix, id, limit, only_leased, cursor, next_cursor, name, after)
  only_leased, after = only_leased == '1', tonumber(after)
  if only ~= '' then
    after = add_entries(load(queue, {only})[1], after, only_leased, id, limit)
    return {after and {'0', '0', only, after} or false, rows}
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
      local stopped = not passing and add_entries(key, key.name == name and after or 0, only_leased, id, limit)
      if stopped then return {{cursor, scan[1], key.name, stopped}, rows} end
    end
    cursor, next_cursor, name, looked = scan[1], '', '', looked + 1
  until cursor == '0' or is_full(limit)
  return {cursor ~= '0' and {cursor, '', '', 0}, rows}
end

-- Calls `add` for the members that begin with `prefix`. `name_of` gives what sets each apart.
local function walk(set, prefix, after, limit, name_of, add)
  local below = prefix == '' and '+' or '(' .. sub(prefix, 1, -2) .. '\n'
  while not is_full(limit) do
    local member = call('ZRANGEBYLEX', set, after == '' and '[' .. prefix or '(' .. after .. '\255', below, 'LIMIT', 0, 1)[1]
    if not member then return {false, rows} end
    after, looked = name_of(member), looked + 1
    rows[#rows + 1] = add(member) or nil
    room = room - #(rows[#rows] or '')
  end
  return {after, rows}
end

function actions.kept(prefix, limit, after)
  return walk(part(queue, 'kept'), prefix, after, limit, name_of_kept, function(record)
    return unpack_struct('>d', sub(name_of_kept(record), -8)) > now and record
  end)
end

-- Where the index is of no use, it goes by reference, and the caller picks from what it gives.
function actions.dead(prefix, limit, after)
  local index = part(queue, 'dead-ids')
  if not tonumber(after) and (after ~= '' or call('ZCARD', index) == call('ZCARD', queue.dead)) then
    return walk(index, prefix, after, limit, tostring, function(member)
      local ref = format('%d', unpack_struct('>d', sub(member, -8)))
      return call('ZRANGEBYSCORE', queue.dead, ref, ref)[1]
    end)
  end
  local skip = call('ZCOUNT', queue.dead, '-inf', after == '' and '0' or after)
  rows = read_some(tonumber(limit), function(first, last) return call('ZRANGE', queue.dead, skip + first - 1, skip + last - 1) end)
  return {rows[1] and format('%d', unpack_struct('>d', rows[#rows])) or false, rows}
end

-- Returns a `Cancelled`. This follows `cancelled` in backlog_model.py.
local function end_entry(name, position, state, result)
  local key = load(queue, {name})[1]
  local list, index = queue.lists .. name, index_after(queue, key, position_of(position) - 1)
  local entry = call('LINDEX', list, index) or ''
  if sub(entry, 1, 8) ~= position or note_of(queue, key, ENDED, entry) then return 0 end
  local was_tried = index < key.singly and not note_of(queue, key, UNTRIED, entry)
  keep(queue, key, entry, state, index < math.max(key.held, 1) and key.attempt or was_tried and 1 or 0, result)
  changed(queue, key)
  if index < key.held then
    put_note(queue, key, ENDED, entry, '1')
    call('HSET', part(queue, 'cancelled'), name, format('%d', key.fence))
    key.crashed = ABANDONED + math.min(key.crashed % ABANDONED, 1)
    wake('r' .. queue.name, 0)
    return 2
  end
  call('LREM', list, index > key.size / 2 and -1 or 1, entry)
  drop_notes(queue, key, entry)
  if index == 0 and key.attempt > 0 then  -- its backoff goes with it
    key.held = 1
    removed(queue, key, 1)
  else
    key.size, key.singly, queue.added = key.size - 1, key.singly - (index < key.singly and 1 or 0), -1
  end
  return 1
end

function actions.cancel(name, position)
  return end_entry(name, position, 'c')
end

-- Returns whether it was a dead letter, which is now done.
local function revive(name, position, id, result)
  local index, prefix = part(queue, 'dead-ids'), name .. '\t' .. sub(id, 1, 10240)
  for _, member in ipairs(call('ZRANGEBYLEX', index, '[' .. prefix .. '\t', '(' .. prefix .. '\n')) do
    local ref = digits(unpack_struct('>d', sub(member, -8)))
    local record = call('ZRANGEBYSCORE', queue.dead, ref, ref)[1] or ''
    local entry = string.match(sub(record, 21), '^.-\t\t\n.-\t\t\n(.*)$') or ''
    if sub(entry, 1, 8) == position then
      keep(queue, {name = name}, entry, 'd', unpack_struct('>I', record, 17), result)
      call('ZREM', index, member)
      call('ZREM', queue.dead, record)
      queue.emptied = true
      return true
    end
  end
end

function actions.finish(name, position, id, result)
  local is_done = end_entry(name, position, 'd', result) > 0 or revive(name, position, id, result)
  if is_done then count(queue, 'd') end
  return is_done
end

function actions.cancelled()
  return call('HGETALL', part(queue, 'cancelled'))
end

function actions.history(first)
  for hour = math.floor(first / 60), math.floor(now / MINUTE / 60) do
    rows[#rows + 1] = call('HGETALL', part(queue, 'meta:history', format('%d', hour)))
  end
  return rows
end

-- Returns how long until more can go.
function actions.tidy()
  local expiring, until_now = root .. 'meta:expiring', format('%d', now)
  local kept, noted = root .. 'kept-until:', root .. 'noted:'
  for _, name in ipairs(call('ZRANGEBYSCORE', expiring, '-inf', until_now, 'LIMIT', 0, LOOK)) do
    if looked >= LOOK then break end
    local next_time
    if sub(name, 1, #kept) == kept then
      local its_queue, names = queue_of(sub(name, #kept + 1)), call('ZRANGEBYSCORE', name, '-inf', until_now, 'LIMIT', 0, LOOK)
      forget_kept(its_queue, names)
      next_time, its_queue.emptied, looked = first_score(name), true, looked + #names
    elseif sub(name, 1, #noted) == noted then  -- a format-1 process leaves the notes of what it ends
      local its_queue = queue_of(sub(name, #noted + 1))
      for _, key in ipairs(load(its_queue, call('SRANDMEMBER', name, LOOK))) do
        if key.size == 0 then drop_notes(its_queue, key) end
        looked = looked + 1
      end
      next_time = call('EXISTS', name) == 1 and now + 60 * MINUTE
    else
      call('UNLINK', name)
    end
    if next_time then call('ZADD', expiring, format('%d', next_time), name) else call('ZREM', expiring, name) end
  end
  local first = first_score(expiring)
  return first and first - now
end

-- Returns whether there were any.
function actions.purge(prefix)
  local records = call('ZRANGEBYLEX', part(queue, 'kept'), '[' .. prefix, '(' .. sub(prefix, 1, -2) .. '\n', 'LIMIT', 0, 16)
  for i, record in ipairs(records) do rows[i] = name_of_kept(record) end
  forget_kept(queue, rows)
  queue.emptied = #rows > 0
  return #rows > 0
end

local result = actions[ARGV[4]](unpack(ARGV, 6))
save()
return {woken, result or false}
