-- The part of keys.lua for a key's tasks, unless its only one lies in its state. Under the root:
--   order:<queue>\t<key>     their ids, sorted by position
--   queued:<queue>\t<key>    hash from a letter and an id to the task's TIMES (priority, set at and
--                            due at, joined by tabs), its CONTENT, and any NOTES
-- A task's line is its times, its id and its content, joined by tabs.
local TIMES, CONTENT, NOTES = 't', 'c', 'n'

local function times_of(priority, set_at, due_at)
  return format('%d\t%d\t%d', priority, set_at, due_at)
end

local function split_line(line)
  local _, last, times, id = string.find(line, '^([^\t]*\t[^\t]*\t[^\t]*)\t([^\t]*)\t')
  if not last then return '0\t0\t0', 'damaged', '\n' .. line end
  return times, id, sub(line, last + 1)
end

-- From a task's times or its line.
local function due_of(times)
  return tonumber(string.match(times or '', '^[^\t]*\t[^\t]*\t(%d+)')) or now
end

-- That of a fired timer's task.
local function id_at(position)
  return format('%08x%08x-', unpack_struct('>II', pack('>d', position))) .. ARGV[3]
end

local function put_notes(queue, key, id, notes)
  local fields = part(queue, 'queued', key.name)
  if notes == '' then call('HDEL', fields, NOTES .. id) else call('HSET', fields, NOTES .. id, notes) end
end

local function put_task(queue, key, position, line, notes)
  local times, id, content = split_line(line)
  call('HSET', part(queue, 'queued', key.name), TIMES .. id, times, CONTENT .. id, content)
  call('ZADD', part(queue, 'order', key.name), digits(position), id)
  if notes and notes ~= '' then put_notes(queue, key, id, notes) end
end

local function remove_tasks(queue, key, ids)
  local fields = {}
  for i, id in ipairs(ids) do fields[3 * i - 2], fields[3 * i - 1], fields[3 * i] = TIMES .. id, CONTENT .. id, NOTES .. id end
  call_all('ZREM', part(queue, 'order', key.name), ids)
  call_all('HDEL', part(queue, 'queued', key.name), fields)
end

local function remove_all_tasks(queue, key)
  if not key.line then call('UNLINK', part(queue, 'order', key.name), part(queue, 'queued', key.name)) end
  queue.added, key.size, key.flags = queue.added - key.size, 0, 0
  changed(queue, key)
end

local function move_out(queue, key)
  if not key.line then return end
  key.version, key.first_due = next_number(), due_of(key.line)
  put_task(queue, key, key.version, key.line)
  key.line, key.flags = false, key.priority ~= 0 and HAS_PRIORITIES or 0
  changed(queue, key)
end

-- The task's line and its notes, which count against the room.
local function read_task(queue, key, id)
  local times, content, notes = unpack(call('HMGET', part(queue, 'queued', key.name), TIMES .. id, CONTENT .. id, NOTES .. id))
  content, notes = content or '\n', notes or ''
  room = room - ROW_BYTES - #content - #notes
  return (times or '0\t0\t0') .. '\t' .. id .. '\t' .. content, notes
end

-- Its index among the key's tasks, or false.
local function index_of(queue, key, id)
  if key.line then return select(2, split_line(key.line)) == id and 0 end
  return key.size > 0 and call('ZRANK', part(queue, 'order', key.name), id)
end

local function first_due_of(queue, key)
  if key.line then return due_of(key.line) end
  local id = call('ZRANGE', part(queue, 'order', key.name), '0', '0')[1]
  return id and due_of(call('HGET', part(queue, 'queued', key.name), TIMES .. id))
end

local function put_due_at(queue, key, id, due_at)
  local fields = part(queue, 'queued', key.name)
  local before = string.match(call('HGET', fields, TIMES .. id) or '', '^[^\t]*\t[^\t]*\t') or '0\t0\t'
  call('HSET', fields, TIMES .. id, before .. digits(due_at))
  key.first_due = first_due_of(queue, key)
end

-- As `published` in rules/backlog.py. `since` is when the task was due, unless that is now.
local function append(queue, key, priority, line, since, notes)
  move_out(queue, key)
  local position, is_first = next_number(), is_gone(key)
  if is_first then
    key.since, key.priority, queue.news = since or position, priority, queue.news or not queue.sorted
  elseif priority > key.priority then
    key.priority = priority
  end
  if is_first and #line <= LONGEST_LINE and (notes or '') == '' and not string.find(line, '\0', 1, true) then
    key.line, key.version = line, 0
  else
    put_task(queue, key, position, line, notes)
    if is_first then key.version = position end
    if priority ~= 0 then key.flags = bit.bor(key.flags, HAS_PRIORITIES) end
  end
  if key.size == 0 and (queue.sorted or not key.line) then key.first_due = due_of(line) end
  key.size, queue.added = key.size + 1, queue.added + 1
  changed(queue, key)
end
