-- A lane's keys. For each queue, under the lane's root:
--   task-keys:<queue>        hash from key to its STATE, which ../states.py reads too
--   ready-keys:<queue>       sorted by priority, then by member: since when, and the key
--   leased-keys:<queue>      sorted by when the lease ends
--   delayed-keys:<queue>     sorted by when the backoff ends
--   begun:<queue>            the keys whose place among the ready doesn't tell the age of their first
--                            task, sorted by when that was due
--   cancelled:<queue>        hash from a key to the fence of its batch that has a cancelled task
--   reserved:<queue>\t<key>  exists for up to a second, while claims pass over it: see ../edits.py
-- and `depths`, a hash from each queue in use to its number of tasks.
-- A script loads keys, changes them as tables, and calls `save`, which writes in bulk.
--
-- Most keys have one small task, which is done at the first attempt. So a new key's first task lies
-- behind its STATE, as a line of priority, set at, due at, id and content, joined by tabs. Its
-- `version` is then 0. The task moves out when anything else happens to the key: see queued.lua.
-- new_keys.lua, claim.lua and acknowledge.lua handle such keys without making a table for each.
--use queue
--use limits
--use fairness
-- Fence, version, size, ends, claimed at, held, attempt, singly, blocked, flags and node (as JSON),
-- and then priority and since. `ends` is that of the lease or the backoff, or 0.
local HEAD, RANK = '>ddIddIIIIBs', '>hd'
local STATE = HEAD .. 'hd'
local NEW_HEAD = pack(HEAD, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, '')
local CRASHED, CANCELLED, HAS_PRIORITIES = 1, 8, 16  -- flags
local LONGEST_LINE = 4000

local function has_flag(key, flag)
  return bit.band(key.flags, flag) ~= 0
end

-- Which sorted set the key belongs in, its score, and its member there.
local function place(queue, key)
  if key.size == 0 then return nil end
  if key.fence > 0 then return queue.leased, key.ends, key.name end
  if key.blocked > 0 then return nil end
  if key.ends > 0 then return queue.delayed, key.ends, key.name end
  return queue.sorted and part(queue, 'ready', tenant_of(key.name)) or queue.ready, -key.priority, pack('>d', key.since) .. key.name
end

local function is_gone(key)
  return key.size == 0 and key.blocked == 0
end

local function state_of(key)
  return pack(STATE, key.fence, key.version, key.size, key.ends, key.claimed_at, key.held, key.attempt,
    key.singly, key.blocked, key.flags, key.node, key.priority, key.since)
end

local function key_of(queue, name, record)
  local key = queue.loaded[name]
  if key then return key end
  local is_whole, fence, version, size, ends, claimed_at, held, attempt, singly, blocked, flags, node, priority, since, at
  if record then
    is_whole, fence, version, size, ends, claimed_at, held, attempt, singly, blocked, flags, node, priority, since, at =
      pcall(unpack_struct, STATE, record)
  end
  if is_whole then
    key = {name = name, fence = fence, version = version, size = size, ends = ends, claimed_at = claimed_at,
      held = held, attempt = attempt, singly = singly, blocked = blocked, flags = flags, node = node,
      priority = priority, since = since, line = version == 0 and sub(record, at), saved_fence = fence,
      saved_flags = flags, set = false, member = false, changed = false}
    local set, _, member = place(queue, key)
    key.set, key.member = set, member
  else
    key = {name = name, fence = 0, version = 0, size = 0, ends = 0, claimed_at = 0, held = 0, attempt = 0,
      singly = 0, blocked = 0, flags = 0, node = '', priority = 0, since = now, line = false, saved_fence = 0,
      saved_flags = 0, set = false, member = false, changed = false}
    if record then  -- damaged: its tasks are what counts
      key.size, key.version = call('ZCARD', part(queue, 'order', name)), 1
    end
  end
  queue.loaded[name] = key
  return key
end

local function load(queue, names)
  local keys = read_all(queue.states, names)
  for i = 1, #names do keys[i] = key_of(queue, names[i], keys[i]) end
  return keys
end

local function changed(queue, key)
  if not key.changed then
    key.changed, queue.changed[#queue.changed + 1] = true, key
  end
end

--use queued
--use ended

-- The leases that limits count, and that this script has changed. A Cluster's home lane needs them.
local lease_changes = {}

local function report_leases(queue, leases)
  if not queue.settings.remote then return count_leases(queue, leases) end
  for _, lease in ipairs(leases) do lease_changes[#lease_changes + 1] = lease end
end

local function save_limits(queue)
  local tenants, order, leases, is_counted = {}, {}, {}, counts_leases(queue)
  for _, key in ipairs(queue.changed) do
    local tenant = tenant_of(key.name)
    if not tenants[tenant] then tenants[tenant], order[#order + 1] = true, tenant end
    if is_counted then
      local fence = key.size > 0 and key.fence or 0
      if key.saved_fence > 0 and key.saved_fence ~= fence then leases[#leases + 1] = {key.name, key.saved_fence, 0} end
      if fence > 0 then leases[#leases + 1] = {key.name, fence, math.max(key.ends - now, 0)} end
      key.saved_fence = fence
    end
  end
  report_leases(queue, leases)
  for _, tenant in ipairs(order) do
    place_tenant(queue, tenant, {to_the_back = queue.served and queue.served[tenant]})
  end
end

-- Redis is slow to turn a number into text, and many keys share their score.
local score_texts = setmetatable({}, {__index = function(texts, score)
  texts[score] = format('%d', score)
  return texts[score]
end})

local function save_cancelled(queue, key)
  if has_flag(key, CANCELLED) then
    call('HSET', part(queue, 'cancelled'), key.name, digits(key.fence))
  elseif bit.band(key.saved_flags, CANCELLED) ~= 0 then
    call('HDEL', part(queue, 'cancelled'), key.name)
  end
  key.saved_flags = key.flags
end

local function save_keys(queue)
  local adds, drops, records, gone, begun = {}, {}, {}, {}, {}
  for _, key in ipairs(queue.changed) do
    local set, score, member = place(queue, key)
    if key.set and (key.set ~= set or key.member ~= member) then
      local list = drops[key.set] or {}
      list[#list + 1], drops[key.set] = key.member, list
    end
    if set then
      local list = adds[set] or {}
      list[#list + 1], list[#list + 2], adds[set] = score_texts[score], member, list
    end
    if is_gone(key) then
      gone[#gone + 1] = key.name
    else
      records[#records + 1], records[#records + 2] = key.name, state_of(key) .. (key.line or '')
      if key.first_due then begun[#begun + 1], begun[#begun + 2] = score_texts[key.first_due], key.name end
    end
    if key.flags ~= key.saved_flags then save_cancelled(queue, key) end
    key.set, key.member, key.changed = set, member, false
  end
  -- Workers sleep only once they have found nothing ready.
  local was_idle = (queue.news or queue.sorted) and call('EXISTS', queue.ready, part(queue, 'turns')) == 0
  call_all('HSET', queue.states, records)
  for set, list in pairs(adds) do call_all('ZADD', set, list) end
  for set, list in pairs(drops) do call_all('ZREM', set, list) end
  call_all('HDEL', queue.states, gone)
  call_all('ZADD', queue.begun, begun)
  call_all('ZREM', queue.begun, gone)
  if queue.sorted then save_limits(queue) end
  if queue.news and was_idle and not queue.settings.paused then wake('q' .. queue.name, 0) end
  queue.changed, queue.news, queue.served = {}, false, nil
end

-- A queue with no keys has no tasks, whatever its count says. That can be too high once Redis has
-- replayed half of a script from a torn append-only file.
local function save_depth(queue)
  local depth = call('HINCRBY', DEPTHS, queue.name, digits(queue.added))
  if (depth <= 0 or queue.added < 0) and call('EXISTS', queue.states) == 0 then
    if call('EXISTS', dead_of(queue).records, kept_of(queue).records) == 0 then
      call('HDEL', DEPTHS, queue.name)
    elseif depth ~= 0 then
      call('HSET', DEPTHS, queue.name, '0')
    end
  end
  queue.added = 0
end

local function save()
  for _, queue in ipairs(queue_order) do
    if #queue.changed > 0 then save_keys(queue) end
    save_history(queue)
    if queue.added ~= 0 or queue.ended_changed then save_depth(queue) end
  end
  if counter_moved then call('HSET', META, 'counter', digits(counter)) end
  counter_moved = false
end

-- Calls `action` for the keys of these `members` of `set`, whose names begin after `skip` bytes.
-- A key whose state doesn't agree that it is such a member is put where it belongs.
local function visit(queue, set, members, skip, action)
  local names = {}
  for i = 1, #members do names[i] = sub(members[i], skip + 1) end
  for i, key in ipairs(load(queue, names)) do
    if key.set == set and key.member == members[i] then
      action(key)
    else
      call('ZREM', set, members[i])
      changed(queue, key)
    end
  end
end

-- A queue that needs no turns any more stays sorted until its sorted keys have been claimed.
local function end_sorting(queue)
  if queue.sorted and not queue.settings.needs_turns and call('EXISTS', part(queue, 'tenants'), part(queue, 'paused')) == 0 then
    call('HDEL', SETTINGS, queue.name .. '\t')
    queue.sorted = false
  end
end

-- Move some keys from the queue's own `ready` to their tenants'. Returns whether more are left.
local function sort_some(queue)
  local members, begun = call('ZRANGE', queue.ready, '0', '999'), {'NX'}
  for i, member in ipairs(members) do  -- for the queue's oldest task, which `ready` no longer shows
    begun[2 * i], begun[2 * i + 1] = digits(unpack_struct('>d', member)), sub(member, 9)
  end
  if members[1] then call('ZADD', queue.begun, unpack(begun)) end
  visit(queue, queue.ready, members, 8)
  return #members == 1000
end
