-- Dead letters and kept tasks. Under the lane's root:
--   dead:<queue>        sorted by a reference, which rises with the time of death
--   dead-ids:<queue>    each one's key, id and reference, in the order of their bytes. It is of use
--                       only while it is as big as `dead`, as a format-1 process doesn't keep it.
--   kept:<queue>        in the order of their bytes: key, id, time of expiry, and then the record
--   kept-until:<queue>  the first three of those, sorted by that time
local ENTRY, ENTRY_SIZE = '>dddh', 26  -- position, set at, due at, priority

-- A fired timer's id is its position. Returns the entry with its id, and that.
local function with_id(entry)
  local id = string.match(entry, '^[^\t]*', ENTRY_SIZE + 1) or ''
  if id ~= '' or #entry <= ENTRY_SIZE then return entry, sub(id, 1, 10240) end
  id = format('%08x%08x', unpack_struct('>II', entry)) .. '-' .. ARGV[3]
  return sub(entry, 1, ENTRY_SIZE) .. id .. sub(entry, ENTRY_SIZE + 1), id
end

local function dead_id(key_name, entry, ref)
  return key_name .. '\t' .. select(2, with_id(entry)) .. '\t' .. pack('>d', ref)
end

local function bury(queue, key, entry, reason, died_at)
  local ref = next_number()
  entry = with_id(entry)
  call('ZADD', queue.dead, ref, pack('>ddI', ref, died_at or now, key.attempt) .. key.name .. '\t\t\n' .. reason .. '\t\t\n' .. entry)
  call('ZADD', part(queue, 'dead-ids'), '0', dead_id(key.name, entry, ref))
  if not died_at then count(queue, 'b') end
end

-- `state` is "d" for done or "c" for cancelled.
local function keep(queue, key, entry, state, attempts, result)
  if not queue.settings.keep_done then return end
  local kept = queue.kept or {records = {}, names = {}, time = format('%d', now + queue.settings.keep_done)}
  local progress, whole, id = note_of(queue, key, PROGRESS, entry) or '', with_id(entry)
  local name, n = key.name .. '\t' .. id .. '\t' .. pack('>d', now + queue.settings.keep_done), #kept.names
  kept.names[n + 1], kept.names[n + 2], kept.records[n + 1] = kept.time, name, '0'
  kept.records[n + 2] = name .. state .. pack('>I', attempts) .. progress .. '\n' .. (result or '') .. '\n' .. whole
  queue.kept = kept
end

local function save_kept(queue)
  call_all('ZADD', part(queue, 'kept'), queue.kept.records)
  call_all('ZADD', part(queue, 'kept-until'), queue.kept.names)
  call('ZADD', root .. 'meta:expiring', 'LT', queue.kept.time, part(queue, 'kept-until'))
  queue.kept = nil
end

local function forget_kept(queue, names)
  for _, name in ipairs(names) do
    call('ZREMRANGEBYLEX', part(queue, 'kept'), '[' .. name, '(' .. name .. '\255')
  end
  call_all('ZREM', part(queue, 'kept-until'), names)
end

-- The key, id and time that a kept record begins with.
local function name_of_kept(record)
  return sub(record, 1, select(2, string.find(record, '^[^\t]*\t[^\t]*\t[^\t]*\t')) + 8)
end
