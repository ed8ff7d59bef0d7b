-- The part of keys.lua for the tasks that have ended. Under the lane's root:
--   dead-tasks:<queue>, kept-tasks:<queue>    their records, in the order of their bytes
--   dead-order:<queue>                        their names, sorted by a number that rises with each death
--   kept-order:<queue>                        their names, sorted by until when they are kept
-- A name is the key and the id. A record is its name, state, ended at, kept until, attempts, notes,
-- and then its line, all joined by tabs.
local function dead_of(queue)
  return {records = part(queue, 'dead-tasks'), order = part(queue, 'dead-order')}
end

local function kept_of(queue)
  return {records = part(queue, 'kept-tasks'), order = part(queue, 'kept-order')}
end

-- The bounds of the records that begin with these fields.
local function beginning_with(fields)
  return '[' .. fields .. '\t', '(' .. fields .. '\n'
end

local function find_ended(ended, name)
  local low, high = beginning_with(name)
  return call('ZRANGEBYLEX', ended.records, low, high, 'LIMIT', '0', '1')[1]
end

local function name_of(record)
  return string.match(record, '^[^\t]*\t[^\t]*\t[^\t]*') or record
end

-- What lies between its name and its notes, its notes, and its line.
local function split_record(record)
  local _, last, ending, notes = string.find(record, '^\t([^\t]*\t[^\t]*\t[^\t]*\t[^\t]*)\t([^\t]*)\t', #name_of(record) + 1)
  return ending, notes, sub(record, (last or 0) + 1)
end

local function forget_ended(queue, ended, names)
  for _, name in ipairs(names) do call('ZREMRANGEBYLEX', ended.records, beginning_with(name)) end
  call_all('ZREM', ended.order, names)
  queue.ended_changed = true
end

local function ending_of(state, ended_at, kept_until, attempts)
  return format('%s\t%d\t%d\t%d', state, ended_at, kept_until, attempts)
end

local function tidy_kept_at(queue, time)
  call('ZADD', root .. 'meta:expiring', 'LT', digits(time), kept_of(queue).order)
end

-- `task` has the fields of a `TaskRecord`, with 0 and "" for None. Returns its record.
local function put_ended(queue, task, line)
  local name, is_dead = task.key .. '\t' .. task.id, task.state == 'dead'
  local ended = is_dead and dead_of(queue) or kept_of(queue)
  local ending = ending_of(task.state, task.ended_at, task.kept_until, task.attempts)
  forget_ended(queue, dead_of(queue), {name})
  forget_ended(queue, kept_of(queue), {name})
  local record = name .. '\t' .. ending .. '\t' .. task.notes .. '\t' .. line
  call('ZADD', ended.records, '0', record)
  call('ZADD', ended.order, digits(is_dead and next_number() or task.kept_until), name)
  if not is_dead then tidy_kept_at(queue, task.kept_until) end
  return record
end

-- Whether the key has a task of that id, queued or ended. `key` is false if it has none queued.
local function has_id(queue, key_name, key, id)
  local name = key_name .. '\t' .. id
  if (key and index_of(queue, key, id)) or call('ZSCORE', dead_of(queue).order, name) then return true end
  local kept_until = tonumber(call('ZSCORE', kept_of(queue).order, name))
  if kept_until and kept_until <= now then forget_ended(queue, kept_of(queue), {name}) end
  return kept_until and kept_until > now
end

-- The same, or whether it was published less than `span` ago. If neither, it is now.
local function is_repeat(queue, key_name, key, id, span)
  local seen = part(queue, 'seen', key_name .. '\t' .. id)
  if (tonumber(call('GET', seen)) or 0) > now or has_id(queue, key_name, key, id) then return true end
  call('SET', seen, digits(now + span))
  expire_at(seen, now + span)
end
