#!lua flags=allow-oom
-- Moves timers to the backlog. Arguments: a limit, or 0 to flush one timer; that timer's id; then
-- pairs of a cron and its next time.
-- An error rolls nothing back, so tasks are written before their timers are removed.
--use prelude
--use shard
--use keys
--use new_keys
local DELAYED = 'tickwright.task:'  -- see contract/calls.py
local shard = shard_at(KEYS[3])
local limit, plans, ids = tonumber(ARGV[4]), {}, {ARGV[5]}
if limit > 0 then ids = call('ZRANGEBYSCORE', shard.due, '-inf', now, 'LIMIT', 0, math.min(limit, STEP_BYTES / ROW_BYTES)) end
for i = 6, #ARGV, 2 do plans[ARGV[i]] = tonumber(ARGV[i + 1]) end
local records = read_fields(shard.timers, ids)
if limit == 0 and not records[1] then return {woken, {0, false, now, 0, {}}} end
for i = #ids, #records + 1, -1 do ids[i] = nil end

local queue_at, key_at, name_at, wanted = {}, {}, {}, {}
for i = 1, #ids do
  local name, key, timer = string.match(ids[i], '^([^\t]*)\t([^\t]*\t[^\t]*)\t(.*)$')
  local queue = queue_of(name or '')
  queue_at[i], key_at[i], name_at[i] = queue, key or '\t', timer or ids[i]
  local names = wanted[queue] or {}
  names[#names + 1], wanted[queue] = key_at[i], names
end
for queue, names in pairs(wanted) do look_at_keys(queue, names) end

-- Whether the task that was fired at that position still waits, outside the key's running batch.
local function still_waits(queue, key, position)
  return position > 0 and (index_of(queue, key, id_at(position)) or -1) >= key.held
end

local fired, gone, new_dues, new_records, unplanned, asked = 0, {}, {}, {}, {}, {}
for i = 1, #ids do
  local id, record, queue = ids[i], records[i] or '', queue_at[i]
  local _, payload_at, every, cron = string.find(record, '^(%d*)\t([^\t]*)\t', RECORD_SIZE + 1)
  local due, set_at, last, priority, content = now, now, 0, 0, nil
  if payload_at then
    due, set_at, _, last, priority = unpack_struct(RECORD, record)
    content = name_at[i] .. '\t\t' .. sub(record, payload_at + 1)
  else  -- damaged: it goes on as a task that won't decode, and so to the dead letters
    every, cron, content = '', '', '\n' .. record
  end
  if not (due >= 0 and set_at >= 0 and set_at < 2 ^ 53) then due, set_at, content = now, now, '\n' .. record end
  local due_at, position = due < now and due or now, next_number()
  local is_call = every == '' and cron == '' and sub(name_at[i], 1, #DELAYED) == DELAYED
  local task_id = is_call and sub(name_at[i], #DELAYED + 1) or id_at(position)
  local line = format('%d\t%d\t%d\t', priority, set_at, due_at) .. task_id ..  '\t' .. content
  if every == '' and cron == '' then
    if string.find(content, '\0', 1, true) then key_of(queue, key_at[i], false) end  -- for the long way
    add_task(queue, key_at[i], priority, line, due_at)
    fired, gone[#gone + 1] = fired + 1, id
  else
    local key = key_of(queue, key_at[i], false)
    local next_due = plans[cron]
    if due > now then
      next_due = due
    elseif every ~= '' then
      next_due = due + (math.floor((now - due) / every) + 1) * every
    end
    if next_due and next_due > now then
      if not still_waits(queue, key, last) then
        add_task(queue, key.name, priority, line, due_at)
        last, fired = position, fired + 1
      end
      local n = #new_dues
      new_dues[n + 1], new_dues[n + 2], new_records[n + 1] = next_due, id, id
      new_records[n + 2] = pack(RECORD, next_due, set_at, set_at, last, priority) .. sub(record, RECORD_SIZE + 1)
    elseif not asked[cron] then
      asked[cron], unplanned[#unplanned + 1] = true, cron
    end
  end
end
for queue in pairs(wanted) do save_new_keys(queue) end
save()
remove_timers(shard, gone)
put_timers(shard, new_dues, new_records)
if limit == 0 then fired = 1 - #unplanned end
local first = first_score(shard.due)
return {woken, {fired, first and first - now or false, now, room <= 0 and limit - #ids or 0, unplanned}}
