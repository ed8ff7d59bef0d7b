#!lua flags=allow-oom
-- Reads keys for the rules, and writes back what those have made of them: see ../edits.py.
-- Arguments: the action, the queue, and the action's own as JSON.
--use prelude
--use keys
--use journal
local queue, actions = queue_of(ARGV[5]), {}
local LOOKAHEAD = 64  -- PRIORITY_LOOKAHEAD in rules/backlog.py
local NEXT_TURN, UNCHANGED = -1, -2  -- in place of `since`

-- Four values for each of these pairs of an id and a position: those two, its times and its notes.
local function read_queued(key, placed)
  local fields, tasks = {}, {}
  for i = 1, #placed, 2 do fields[i], fields[i + 1] = TIMES .. placed[i], NOTES .. placed[i] end
  local values = read_all(part(queue, 'queued', key.name), fields)
  for i = 1, #placed, 2 do
    tasks[2 * i - 1], tasks[2 * i], tasks[2 * i + 1], tasks[2 * i + 2] = placed[i], tonumber(placed[i + 1]), values[i] or '', values[i + 1] or ''
  end
  return tasks
end

-- Its state, its first tasks as `tasks_to_read` counts them with any of these ids, and the dead of those.
local function read_key(key, ids)
  move_out(queue, key)
  local order, dead = part(queue, 'order', key.name), {}
  local count = math.max(key.held, 1, ids[1] and key.singly or 0) + (has_flag(key, HAS_PRIORITIES) and LOOKAHEAD or 1)
  local placed = call('ZRANGE', order, '0', digits(count - 1), 'WITHSCORES')
  for _, id in ipairs(ids) do
    local name = key.name .. '\t' .. id
    if (index_of(queue, key, id) or 0) >= count then placed[#placed + 1], placed[#placed + 2] = id, call('ZSCORE', order, id) end
    local record = find_ended(dead_of(queue), name)
    if record then
      local ending, notes, line = split_record(record)
      dead[#dead + 1] = {id, tonumber(call('ZSCORE', dead_of(queue).order, name)) or 0, (split_line(line)), notes, ending}
    end
  end
  return {state_of(key), read_queued(key, placed), dead}
end

function actions.read(wanted)
  local names, rows = {}, {}
  for i, each in ipairs(wanted) do names[i] = each[1] end
  for i, key in ipairs(load(queue, names)) do rows[i] = read_key(key, wanted[i][2]) end
  return {now, call('HGET', SETTINGS, queue.name), rows}
end

function actions.reserve(wanted)
  for _, each in ipairs(wanted) do call('SET', part(queue, 'reserved', each[1]), '', 'PX', '1000') end
  return actions.read(wanted)
end

-- Tasks that were published since the read don't matter: they count as published after the write.
local function is_as_read(key, new, read_at)
  local is_renewed_late = new.fence > 0 and key.ends <= now and key.ends > read_at and counts_leases(queue)
  return key.version == new.version and key.fence == new.old_fence and not key.line and not is_renewed_late
end

-- A dead letter keeps its number while its notes change, as when it hears of its children.
local function is_dead_as_read(name, number, digest)
  local record = find_ended(dead_of(queue), name)
  if not record or (tonumber(call('ZSCORE', dead_of(queue).order, name)) or 0) ~= number then return false end
  return redis.sha1hex(select(2, split_record(record)) or '') == digest
end

local function line_of(key_name, id)
  local record = find_ended(dead_of(queue), key_name .. '\t' .. id)
  return record and select(3, split_record(record)) or (read_task(queue, {name = key_name}, id))
end

local function priority_of_last(key, count)
  if not has_flag(key, HAS_PRIORITIES) then return 0 end
  local highest = -32768
  for _, id in ipairs(call('ZRANGE', part(queue, 'order', key.name), -count, math.min(LOOKAHEAD - count, 0) - 1)) do
    local times = call('HGET', part(queue, 'queued', key.name), TIMES .. id) or ''
    highest = math.max(highest, tonumber(string.match(times, '^[^\t]*')) or 0)
  end
  return highest
end

local function write_key(key, new)
  local published, priority = key.size - new.old_size, new.priority
  if published > 0 then
    priority = math.max(priority_of_last(key, published), new.size > 0 and priority or -32768)
    queue.news = queue.news or new.fence == 0
  end
  remove_tasks(queue, key, new.gone)
  for _, task in ipairs(new.changed) do
    call('ZADD', part(queue, 'order', key.name), digits(task.position), task.id)
    put_notes(queue, key, task.id, task.notes)
    if task.due_at > 0 then put_due_at(queue, key, task.id, task.due_at) end
  end
  for _, task in ipairs(new.revived) do put_task(queue, key, task.position, line_of(key.name, task.id), task.notes) end
  for _, field in ipairs({'fence', 'ends', 'claimed_at', 'held', 'attempt', 'singly', 'blocked', 'node'}) do key[field] = new[field] end
  queue.added = queue.added + new.size - new.old_size
  key.size, key.priority, key.version = new.size + published, priority, next_number()
  key.flags = bit.bor(new.flags, bit.band(key.flags, HAS_PRIORITIES))
  key.since = new.since == NEXT_TURN and key.version or new.since == UNCHANGED and key.since or new.since
  if key.size > 0 and (new.gone[1] or new.revived[1]) then key.first_due = first_due_of(queue, key) end
  changed(queue, key)
end

local function write_notes_of_dead(name, notes)
  local dead = dead_of(queue)
  local ending, _, line = split_record(find_ended(dead, name))
  call('ZREMRANGEBYLEX', dead.records, beginning_with(name))
  call('ZADD', dead.records, '0', name .. '\t' .. ending .. '\t' .. notes .. '\t' .. line)
end

-- A payload may look like the terms of an awaited call. Whoever takes its outcome then drops that.
local function write_endings(edit)
  local journaled, has_outcomes = {}, false
  for _, each in ipairs(edit.journal_ends) do
    journaled[each[1] .. '\t' .. each[2]] = end_journal(owner_of(queue.name, each[1], each[2]), each[3])
  end
  for _, task in ipairs(edit.ended) do
    local line = line_of(task.key, task.id)
    local record = put_ended(queue, task, line)
    if string.find(line, '"reply":[', 1, true) or (task.state == 'cancelled' and journaled[task.key .. '\t' .. task.id]) then
      local number = digits(next_number())
      call('HSET', OUTCOMES, number, queue.name .. '\t' .. record)
      call('ZADD', OUTCOMES_FREE, digits(now), number)
      has_outcomes = true
    end
  end
  if has_outcomes then wake('q\toutcomes', 0) end
end

-- Returns the leases for a Cluster's home lane; or false, if another call has come between.
function actions.write(edit)
  local names = {}
  for i, new in ipairs(edit.keys) do names[i] = new.name end
  local keys = load(queue, names)
  for i, new in ipairs(edit.keys) do
    if not is_as_read(keys[i], new, edit.now) then return false end
  end
  for name, death in pairs(edit.dead) do
    if not is_dead_as_read(name, unpack(death)) then return false end
  end
  for _, name in ipairs(edit.reserved) do call('DEL', part(queue, 'reserved', name)) end
  write_endings(edit)
  for _, entry in ipairs(edit.for_journals) do add_entry(owner_of(queue.name, entry[1], entry[2]), now, entry[3]) end
  for i, new in ipairs(edit.keys) do write_key(keys[i], new) end
  for name, notes in pairs(edit.renoted) do write_notes_of_dead(name, notes) end
  if edit.removed[1] then forget_ended(queue, dead_of(queue), edit.removed) end
  report_leases(queue, edit.revoked)
  for _, lease in ipairs(queue.settings.remote and {} or edit.revoked) do place_tenant(queue, tenant_of(lease[1]), {}) end
  for letter, more in pairs(edit.counts) do count(queue, letter, more) end
  if edit.revokes_leases then wake('r' .. queue.name, 0) end
  queue.news = queue.news or edit.frees_work
  return lease_changes
end

local result = actions[ARGV[4]](cjson.decode(ARGV[6]))
save()
return {woken, result}
