-- A lane's backlog. For each queue, under the lane's root:
--   keys:<queue>            hash from key to its STATE
--   list:<queue>\t<key>     its entries, oldest first: the ENTRY header, then the body
--   ready:<queue>           sorted by priority, then by member: since when, and the key
--   leased:, delayed:       sorted by when the lease or the backoff ends
--   begun:<queue>           the keys that have had a claim or are sorted, by when their first entry
--                           was due. A claim by the short way leaves that to the first renewal.
-- and `queues`, a hash from each queue in use to its number of entries.
-- A script loads keys, changes them as tables, and calls `save`, which writes in bulk.
-- Most of its time would go into those tables. So new_keys.lua, claim.lua and settle.lua each have a
-- short way for the usual case: a key with a single entry, in a queue with no settings.
--use queue
--use limits
--use turns
--use notes
--use ended
local STATE, STATE_SIZE = '>dddIIIIhB', 43
local LOOKAHEAD = 64  -- PRIORITY_LOOKAHEAD of the contract

-- Which sorted set the key belongs in, its score, and its member there.
local function place(queue, key)
  if key.size == 0 then return nil end
  if key.fence > 0 then return queue.leased, key.ends, key.name end
  if key.ends > 0 then return queue.delayed, key.ends, key.name end
  return queue.sorted and part(queue, 'ready', tenant_of(key.name)) or queue.ready, -key.priority, pack('>d', key.since) .. key.name
end

-- `held` entries are the batch. The first `singly` are claimed one at a time.
-- `crashed` is 1 after a lease ran out, and 2 while the entry runs alone in its process.
-- It has ABANDONED added once a graceful stop has left the batch.
local ALONE, ABANDONED = 2, 4
local function key_of(queue, name, record)
  local key = queue.loaded[name]
  if key then return key end
  key = {name = name, fence = 0, ends = 0, since = now, size = 0, held = 0, attempt = 0,
    singly = 0, priority = 0, crashed = 0, set = false, member = false, changed = false,
    first_due = false, saved_fence = 0}
  if record and #record == STATE_SIZE then
    key.fence, key.ends, key.since, key.size, key.held, key.attempt, key.singly, key.priority,
      key.crashed = unpack_struct(STATE, record)
    local set, _, member = place(queue, key)
    key.set, key.member, key.saved_fence = set, member, key.fence
  elseif record then  -- damaged: the entries are what counts
    key.size = call('LLEN', queue.lists .. name)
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

local function append(queue, key, priority, set_at, due_at, since, body)
  local position = next_number()
  local size = call('RPUSH', queue.lists .. key.name, pack(ENTRY, position, set_at, due_at, priority) .. body)
  if size == 1 then
    key.since, key.priority, queue.news = since or position, priority, queue.news or not queue.sorted
    key.first_due = queue.sorted and due_at
  elseif priority > key.priority then
    key.priority = priority
  end
  key.size, queue.added = size, queue.added + 1
  changed(queue, key)
  return position
end

local function due_of(entry)
  return #entry >= ENTRY_SIZE and unpack_struct('>d', entry, 17) or now
end

-- The lease ends, and its attempt is given back.
local function release(key, delay)
  key.attempt, key.crashed = key.attempt - 1, math.min(key.crashed % ABANDONED, 1)
  key.held, key.fence, key.ends = 0, 0, delay > 0 and now + delay or 0
end

-- `count` entries of the key's batch are gone from its list. With the last, its lease ends.
local function removed(queue, key, count)
  key.size, key.held, key.singly = key.size - count, key.held - count, math.max(key.singly - count, 0)
  queue.added = queue.added - count
  changed(queue, key)
  if key.held > 0 then return end
  key.fence, key.ends, key.crashed, key.attempt = 0, 0, 0, math.min(key.singly, 1)
  if key.size > 0 then
    -- Where the entries are too big to look at, the key keeps the priority that it has.
    local ahead, cut = read_list(queue.lists .. key.name, 0, math.min(key.size, LOOKAHEAD))
    local priority = cut and key.priority or -32768
    room = room + ROW_BYTES * #ahead  -- only their bytes count
    if ahead[1] then key.first_due = due_of(ahead[1]) end
    if key.singly > 0 and note_of(queue, key, UNTRIED, ahead[1] or call('LINDEX', queue.lists .. key.name, 0) or '') then
      key.attempt = 0
    end
    for _, entry in ipairs(ahead) do
      priority = math.max(priority, #entry >= ENTRY_SIZE and unpack_struct('>h', entry, 25) or 0)
    end
    key.since, key.priority, queue.news = next_number(), priority, true
  end
end

-- Take some entries out of the key's batch. `gone` is a set of indices into it.
local function take_out(queue, key, batch, gone)
  local list, rest = queue.lists .. key.name, {}
  for i = #batch, 1, -1 do
    if gone[i] then drop_notes(queue, key, batch[i]) else rest[#rest + 1] = batch[i] end
  end
  if #rest == key.held then return end
  call('LTRIM', list, #batch, -1)
  call_all('LPUSH', list, rest)
  if rest[1] then key.first_due = due_of(rest[#rest]) end
  removed(queue, key, key.held - #rest)
end

-- The leases that limits count, and that this script has changed. A Cluster's home lane needs them.
local lease_changes = {}

local function save_limits(queue)
  local tenants, order, leases, settings = {}, {}, {}, queue.settings
  for _, key in ipairs(queue.changed) do
    local tenant = tenant_of(key.name)
    if not tenants[tenant] then tenants[tenant], order[#order + 1] = true, tenant end
    if settings.running or settings.tenant_running then
      local fence = key.size > 0 and key.fence or 0
      if key.saved_fence > 0 and key.saved_fence ~= fence then leases[#leases + 1] = {key.name, key.saved_fence, 0} end
      if fence > 0 then leases[#leases + 1] = {key.name, fence, math.max(key.ends - now, 0)} end
      key.saved_fence = fence
    end
  end
  if not settings.remote then count_leases(queue, leases) end
  for _, lease in ipairs(settings.remote and leases or {}) do lease_changes[#lease_changes + 1] = lease end
  for _, tenant in ipairs(order) do
    place_tenant(queue, tenant, {to_the_back = queue.served and queue.served[tenant]})
  end
end

-- Redis is slow to turn a number into text, and many keys share their score.
local score_texts = setmetatable({}, {__index = function(texts, score)
  texts[score] = format('%d', score)
  return texts[score]
end})

local function save_keys(queue)
  local adds, drops, records, gone, begun = {}, {}, {}, {}, {}
  for _, key in ipairs(queue.changed) do
    local set, score, member = place(queue, key)
    if key.set and (key.set ~= set or key.member ~= member) then
      local list = drops[key.set] or {}
      list[#list + 1], drops[key.set] = key.member, list
    end
    if set then
      local list, n = adds[set] or {}, #records
      list[#list + 1], list[#list + 2], adds[set] = score_texts[score], member, list
      records[n + 1], records[n + 2] = key.name, pack(STATE, key.fence, key.ends, key.since,
        key.size, key.held, key.attempt, key.singly, key.priority, key.crashed)
      if key.first_due then
        begun[#begun + 1], begun[#begun + 2] = score_texts[key.first_due], key.name
      end
    else
      gone[#gone + 1] = key.name
      if queue.noted ~= false then drop_notes(queue, key) end
    end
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

-- A queue with no keys has no entries, whatever its count says. That can be too high once Redis has
-- replayed half of a script from a torn append-only file.
local function save_depth(queue)
  local depth = call('HINCRBY', root .. 'queues', queue.name, format('%d', queue.added))
  if (depth <= 0 or queue.added < 0) and call('EXISTS', queue.states) == 0 then
    if call('EXISTS', queue.dead, part(queue, 'kept')) == 0 then
      call('HDEL', root .. 'queues', queue.name)
      call('UNLINK', queue.begun, part(queue, 'dead-ids'))  -- a format-1 process may have left some
    elseif depth ~= 0 then
      call('HSET', root .. 'queues', queue.name, '0')
    end
  end
  queue.added = 0
end

local function save()
  for _, queue in ipairs(queue_order) do
    if #queue.changed > 0 then save_keys(queue) end
    if queue.kept then save_kept(queue) end
    save_history(queue)
    if queue.added ~= 0 or queue.emptied then save_depth(queue) end
  end
  if counter_moved then call('HSET', root .. 'meta', 'counter', format('%d', counter)) end
  counter_moved = false
end

-- Whether the key's state agrees that it is this member. If not, it is put where it belongs.
local function is_member(queue, key, set, member)
  if key.set == set and key.member == member then return true end
  call('ZREM', set, member)
  if not key.set then key.size = call('LLEN', queue.lists .. key.name) end
  changed(queue, key)
end

-- Calls `action` for the keys of these `members` of `set`, whose names begin after `skip` bytes.
local function visit(queue, set, members, skip, action)
  local names = {}
  for i = 1, #members do names[i] = sub(members[i], skip + 1) end
  for i, key in ipairs(load(queue, names)) do
    if is_member(queue, key, set, members[i]) then action(key) end
  end
end

-- A queue that needs no turns any more stays sorted until its sorted keys have been claimed.
local function end_sorting(queue)
  if queue.sorted and not queue.settings.needs_turns and call('EXISTS', part(queue, 'tenants'), part(queue, 'paused')) == 0 then
    call('HDEL', root .. 'settings', queue.name .. '\t')
    queue.sorted = false
  end
end

-- Move some keys from the queue's own `ready` to their tenants'. Returns whether more are left.
local function sort_some(queue)
  local members, begun = call('ZRANGE', queue.ready, '0', '999'), {'NX'}
  for i, member in ipairs(members) do  -- for the queue's oldest task, which `ready` no longer shows
    begun[2 * i], begun[2 * i + 1] = format('%d', unpack_struct('>d', member)), sub(member, 9)
  end
  if members[1] then call('ZADD', queue.begun, unpack(begun)) end
  visit(queue, queue.ready, members, 8)
  return #members == 1000
end
