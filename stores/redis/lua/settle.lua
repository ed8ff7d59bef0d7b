#!lua flags=allow-oom
-- Arguments: the queue, then for each batch its key; its fence, action, delay and the positions
-- that are done; and an error. After a zero byte, that may go on with progress and results.
-- This follows `outcome` and `settled` in backlog_model.py.
--use prelude
--use keys
local ACK_ALL, BURY, FAIL, RELEASE, TOUCH, ISOLATE, ABANDON, GIVE_UP = 0, 2, 3, 4, 5, 6, 7, 8
local queue, names, left, emptied, all_done = queue_of(ARGV[4]), {}, {}, {}, 0
room = CLAIM_BYTES
for i = 5, #ARGV, 3 do names[#names + 1] = ARGV[i] end

-- The error, and the rest by a letter and a position.
local function read_extras(text)
  local at, extras = string.find(text, '\0', 1, true), {}
  local reason = sub(text, 1, at and at - 1)
  at = at and at + 1
  while at and at <= #text do
    local field, value
    field, value, at = unpack_struct('>c9Ic0', text, at)
    extras[field] = value
  end
  return reason, extras
end

-- Returns the action and the delay that it comes to.
local function settle_entries(key, action, delay, positions, text)
  local reason, extras = read_extras(text)
  local batch, named, gone, rest = call('LRANGE', queue.lists .. key.name, 0, key.held - 1), {}, {}, {}
  local renews = action == TOUCH or action == ISOLATE
  if (action == FAIL or action == BURY or action == GIVE_UP) and has_notes(queue, key)
    and tonumber(call('HGET', part(queue, 'cancelled'), key.name)) == key.fence then
    action, delay, positions = RELEASE, 0, action == BURY and '' or positions
  end
  for i = 1, #positions, 8 do named[sub(positions, i, i + 7)] = true end
  local has_buried = false
  for i, entry in ipairs(batch) do
    local position = sub(entry .. '\0\0\0\0\0\0\0\0', 1, 8)
    local is_named, has_ended = action == ACK_ALL or named[position], note_of(queue, key, ENDED, entry)
    if extras[PROGRESS .. position] then put_note(queue, key, PROGRESS, entry, extras[PROGRESS .. position]) end
    if is_named and not has_ended and action == BURY then
      has_buried = true
      bury(queue, key, entry, reason)
    elseif is_named and not has_ended then
      count(queue, 'd')
      keep(queue, key, entry, 'd', key.attempt, extras['r' .. position])
    end
    gone[i] = is_named or (has_ended and not renews and action ~= ABANDON)
    if not gone[i] then rest[#rest + 1] = i end
  end
  if renews and #rest == 0 and #batch > 0 then
    gone[#batch] = false
    put_note(queue, key, ENDED, batch[#batch], '1')
  elseif action == GIVE_UP and #rest == 1 then
    gone[rest[1]], has_buried = true, true
    bury(queue, key, batch[rest[1]], reason)
  elseif action == GIVE_UP then
    for _, i in ipairs(rest) do put_note(queue, key, UNTRIED, batch[i], '1') end
  elseif action == FAIL and rest[1] then
    put_note(queue, key, ERROR, batch[rest[1]], reason)
  end
  if has_buried or (action == FAIL and rest[1]) then count(queue, 'f') end
  take_out(queue, key, batch, gone)
  return action, delay
end

local function settle_lease(key, action, delay)
  if key.size == 1 and key.attempt == 1 and not call('ZSCORE', queue.begun, key.name) then
    key.first_due = due_of(call('LINDEX', queue.lists .. key.name, '0') or '')
  end
  if action == FAIL then
    key.singly, key.crashed = math.max(key.singly, key.held), 0
    key.held, key.fence, key.ends = 0, 0, now + delay
  elseif action == RELEASE or action == GIVE_UP then
    if action == GIVE_UP then key.singly, delay = math.max(key.singly, key.held), 0 end
    release(key, delay)
    queue.news = true
  elseif action == ABANDON then
    key.crashed = ABANDONED + math.min(key.crashed % ABANDONED, 1)
  elseif action == TOUCH or action == ISOLATE then
    key.ends, key.crashed = now + delay, action == ISOLATE and ALONE or key.crashed
  end
  changed(queue, key)
end

-- A lease that a purge has revoked counts for a running limit until its holder lets go of it.
local function settle_revoked(key, fence, lasts)
  local lease = {key.name, fence, -lasts}
  if queue.settings.remote then return table.insert(lease_changes, lease) end
  count_leases(queue, {lease})
  place_tenant(queue, tenant_of(key.name), {})
end

local function settle(key, head, text)
  local fence, action, delay, rest = unpack_struct('>dBd', head)
  local is_counted, renews = queue.settings.running or queue.settings.tenant_running, action == TOUCH or action == ISOLATE
  if key.fence ~= fence then
    if is_counted and action ~= ABANDON then settle_revoked(key, fence, renews and delay or 0) end
    return false
  end
  if is_counted and key.ends <= now and renews then return false end
  if action == ACK_ALL and text == '' and not has_notes(queue, key) then
    local list = queue.lists .. key.name
    if queue.settings.keep_done then
      for _, entry in ipairs(call('LRANGE', list, '0', key.held == 1 and '0' or key.held - 1)) do keep(queue, key, entry, 'd', key.attempt) end
    end
    if key.held == key.size then emptied[#emptied + 1] = list else call('LTRIM', list, key.held, -1) end
    all_done = all_done + key.held
    removed(queue, key, key.held)
  elseif action ~= TOUCH or rest <= #head or text ~= '' then
    action, delay = settle_entries(key, action, delay, sub(head, rest), text)
  end
  if key.held > 0 then settle_lease(key, action, delay) end
  if key.noted and key.fence == 0 then call('HDEL', part(queue, 'cancelled'), key.name) end
  return key.size
end

-- The short way is for the acknowledgement of a key's only entry.
local function ends_its_key(head, record)
  if not record or #record ~= STATE_SIZE then return false end
  local fence, action = unpack_struct('>dB', head)
  local its_fence, _, _, size, held = unpack_struct('>dddII', record)
  return action == ACK_ALL and fence == its_fence and size == 1 and held == 1
end

local records, gone = read_all(queue.states, names), {}
queue.noted = call('EXISTS', part(queue, 'noted')) == 1
local may_go_short = not (queue.sorted or queue.noted or queue.settings.keep_done)
for n = 1, #names do
  local name, record, head = names[n], records[n], ARGV[3 * n + 3]
  if may_go_short and ends_its_key(head, record) then
    left[n], gone[#gone + 1], emptied[#emptied + 1] = 0, name, queue.lists .. name
  else
    left[n] = settle(key_of(queue, name, record), head, ARGV[3 * n + 4])
  end
end
call_all('HDEL', queue.states, gone)
call_all('ZREM', queue.leased, gone)
call_all('ZREM', queue.begun, gone)
all_done, queue.added = all_done + #gone, queue.added - #gone
if #emptied > 0 then
  local first = table.remove(emptied)
  call('DEL', first)
  call_all('DEL', first, emptied)
end
if all_done > 0 then count(queue, 'd', all_done) end
save()
return {woken, {left, lease_changes}}
