#!lua flags=allow-oom
-- Upgrades a lane of format 1 or 2: see redis.py. Arguments: the action, then its own.
-- The lane's META has the `stage` that it is at, where in that (`at`), and a `step` that each change
-- raises. So of several processes that have taken the same step, only one puts it.
--use prelude
--use keys
--use shard
local actions, OLD_QUEUES, OLD_META, STEP = {}, root .. 'old:queues', root .. 'meta', 500
local stage, at, step = unpack(call('HMGET', META, 'stage', 'at', 'step'))

local function rename(old, new)
  if call('EXISTS', old) == 1 then call('RENAME', old, new) end
end

-- A script of an older process fails on a key of the wrong type, before it has written anything.
local function leave_tombstone(key)
  call('SET', key, 'this store has format 3 or later')
end

local function retire(old, new)
  rename(old, new)
  leave_tombstone(old)
end

local function go_to(next_stage, place)
  call('HSET', META, 'stage', next_stage, 'at', place or 0)
  call('HINCRBY', META, 'step', 1)
end

-- Arguments: the format, and whether any process of format 1 may have opened the store.
-- Returns that, and the names of the live nodes with the ends of their leases. With any, it does nothing.
function actions.begin(new_format, may_have_format_1)
  if stage then return {call('HGET', META, 'upgrading') == 'from 1', {}} end
  local live = call('ZRANGEBYSCORE', root .. 'leases', digits(now + 1), '+inf', 'WITHSCORES')
  if live[1] then return {false, live} end
  local old_format, shards, lanes, counter, epoch, shared = unpack(call('HMGET', OLD_META, 'format', 'shards', 'lanes', 'counter', 'epoch', 'shared_until'))
  local is_from_1 = old_format == '1' or shared or may_have_format_1 == '1'
  for i = 3, #KEYS do
    local names, shard = KEYS[i] .. (call('HEXISTS', OLD_META, 'filled:' .. KEYS[i]) == 1 and 'sealed:' or ''), shard_at(KEYS[i])
    rename(names .. 'timers', shard.timers)
    rename(names .. 'due', shard.due)
    for _, name in ipairs({'timers', 'due', 'sealed:timers', 'sealed:due'}) do leave_tombstone(KEYS[i] .. name) end
  end
  retire(root .. 'settings', SETTINGS)
  retire(root .. 'queues', OLD_QUEUES)
  retire(root .. 'spots', root .. 'spot-ids')
  leave_tombstone(root .. 'leases')
  call('DEL', root .. 'nodes')
  call('HSET', META, 'counter', counter or 0, 'epoch', epoch or 0)
  if old_format then call('HSET', META, 'format', new_format, 'shards', shards, 'lanes', lanes, 'upgrading', is_from_1 and 'from 1' or 'from 2') end
  -- Format 1 reads no settings before it publishes, but its counter, which is in `meta`.
  if is_from_1 then leave_tombstone(OLD_META) elseif old_format then call('HSET', OLD_META, 'format', new_format) end
  go_to('spots')
  return {is_from_1 and true or false, {}}
end

-- Each of these does a step by itself, or returns a kind and what `put` needs to have converted.
local stages = {}

-- A process of format 1 knew nothing of alarms, when it wrote to a spot that was asleep or adopted it.
function stages.spots()
  local ids = call('ZRANGE', root .. 'spot-ids', at, at + STEP - 1)
  for _, id in ipairs(ids) do
    rename(root .. 'spot:' .. id, root .. 'spot-record:' .. id)
    local type, owner = unpack(call('HMGET', root .. 'spot-record:' .. id, 'type', 'owner'))
    if type and owner ~= '~' then call('ZREM', root .. 'alarms:' .. type, id) end
    if owner == '~' and call('EXISTS', root .. 'letters:' .. id) == 1 then call('ZADD', root .. 'alarms:' .. type, 0, id) end
  end
  if ids[1] then go_to('spots', at + STEP) else go_to('buckets') end
end

-- A rate had a bucket of tokens. Those that it lacks count as started at its last use.
function stages.buckets()
  local scan, prefix = call('ZSCAN', root .. 'meta:expiring', at, 'COUNT', STEP), root .. 'bucket:'
  for i = 1, #scan[2], 2 do
    local key = scan[2][i]
    if sub(key, 1, #prefix) == prefix and call('STRLEN', key) == 16 then
      local name, tenant = string.match(key, '^([^\t]*)\t(.*)$', #prefix + 1)
      local rate, level, used_at = limits_of(queue_of(name), tenant), unpack_struct('>dd', call('GET', key))
      call('SET', key, pack(START, used_at, math.max((rate and rate.tasks or 0) - math.floor(level), 0)))
    end
  end
  if scan[1] == '0' then go_to('tasks') else go_to('buckets', scan[1]) end
end

-- For each of some keys: its name, its state, the fence of a cancelled batch, whether it has more
-- entries, and then its first entries, each with its error, progress and two marks.
local function take_keys(queue)
  local states, rows = call('HRANDFIELD', part(queue, 'keys'), STEP, 'WITHVALUES'), {}
  for i = 1, #states, 2 do
    local name, list = states[i], part(queue, 'list', states[i])
    local entries, more = read_list(list, 0, call('LLEN', list))
    for j, entry in ipairs(entries) do
      local position = sub(entry, 1, 8)
      entries[j] = {entry, unpack(call('HMGET', part(queue, 'notes', name), 'e' .. position, 'p' .. position, 'u' .. position, 'x' .. position))}
    end
    rows[#rows + 1] = {name, states[i + 1], call('HGET', part(queue, 'cancelled'), name), more, entries}
    if room <= 0 then break end
  end
  return rows
end

function stages.tasks()
  local name = call('HRANDFIELD', OLD_QUEUES)
  if not name then return go_to('timers:3') end
  local queue = queue_of(name)
  if call('EXISTS', part(queue, 'keys')) == 1 then return 'keys', name, take_keys(queue) end
  for _, kind in ipairs({'dead', 'kept'}) do
    local records = read_some(STEP, function(first, last) return call('ZRANGE', part(queue, kind), first - 1, last - 1) end)
    if records[1] then return kind, name, {queue.settings.keep_done or 0, records} end
  end
  for _, kind in ipairs({'ready', 'leased', 'delayed'}) do rename(part(queue, kind), queue[kind]) end
  call('UNLINK', part(queue, 'dead-ids'), part(queue, 'kept-until'))
  call('HDEL', OLD_QUEUES, name)
  go_to('tasks')
end

-- Fills the tenants' sets. Returns how many timers it has read, and those that may have headers.
local function take_timers(place)
  if place > #KEYS then return go_to('done') end
  local shard, ids, dues, rows = shard_at(KEYS[place]), {}, {}, {}
  local found = call('ZRANGE', shard.due, at, at + STEP - 1, 'WITHSCORES')
  if not found[1] then return go_to('timers:' .. place + 1) end
  for i = 1, #found, 2 do ids[#ids + 1], dues[i], dues[i + 1] = found[i], found[i + 1], found[i] end
  change_tenants(shard, 'ZADD', dues, 2)
  local records = read_fields(shard.timers, ids)
  for i, record in ipairs(records) do
    rows[#rows + 1] = record and #record > RECORD_SIZE and string.byte(record, -1) <= 32 and {ids[i], record} or nil
  end
  return 'timers', '', {#records, rows}
end

-- Returns false once the lane is done, or else the step and whatever its stage has returned.
function actions.take()
  if stage == 'done' then return false end
  local place = tonumber(string.match(stage, '^timers:(%d+)'))
  if place then return {step, take_timers(place)} end
  return {step, stages[stage]()}
end

local puts = {}

-- A key could hold an id twice. The first to be moved keeps it.
local function with_unique_id(queue, task)
  local key = {name = task.key, size = 1}
  if has_id(queue, task.key, key, task.id) then
    local times, _, content = split_line(task.line)
    task.id = task.id .. '-' .. task.suffix
    task.line = times .. '\t' .. task.id .. '\t' .. content
  end
  return task
end

-- Its place in the sorted sets stays as it is.
function puts.keys(queue, keys)
  for _, key in ipairs(keys) do
    for _, task in ipairs(key.tasks) do put_task(queue, key, task.position, with_unique_id(queue, task).line, task.notes) end
    call('LTRIM', part(queue, 'list', key.name), #key.tasks, -1)
    queue.added = queue.added + #key.tasks
    if not key.has_more then
      key.size, key.version = call('ZCARD', part(queue, 'order', key.name)), next_number()
      if key.size > 0 then
        call('HSET', queue.states, key.name, state_of(key))
        call('ZADD', queue.begun, digits(first_due_of(queue, key)), key.name)
      end
      call('HDEL', part(queue, 'keys'), key.name)
      call('UNLINK', part(queue, 'notes', key.name))
      call('SREM', part(queue, 'noted'), key.name)
    end
  end
  call('HINCRBY', DEPTHS, queue.name, queue.added)
  queue.added = 0
end

for _, kind in ipairs({'dead', 'kept'}) do
  puts[kind] = function(queue, tasks)
    for _, task in ipairs(tasks) do put_ended(queue, task, with_unique_id(queue, task).line) end
    call('ZREMRANGEBYRANK', part(queue, kind), 0, #tasks - 1)
  end
end

function puts.timers(_, converted)
  local shard = shard_at(KEYS[tonumber(string.match(stage, '%d+'))])
  for _, timer in ipairs(converted.timers) do call('HSET', shard.timers, timer[1], timer[2]) end
  return at + converted.count
end

function actions.put(taken, kind, name, converted)
  if taken == step then go_to(stage, puts[kind](queue_of(name), cjson.decode(converted))) end
  return 0
end

function actions.finish()
  return call('HDEL', META, 'upgrading')
end

local result = actions[ARGV[4]](unpack(ARGV, 5))
save()
return {woken, result}
