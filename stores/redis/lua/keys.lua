-- A lane's backlog. For each queue, under the lane's root:
--   keys:<queue>            hash from key to its STATE
--   list:<queue>\t<key>     its entries, oldest first: the ENTRY header, then the body
--   ready:<queue>           sorted by priority, then by member: since when, and the key
--   leased:, delayed:       sorted by when the lease or the backoff ends
--   begun:<queue>           the keys that have had a claim, by when their first entry was due
--   dead:<queue>            sorted by time of death
-- and `queues`, a hash from each queue in use to its number of entries.
-- A script loads keys, changes them as tables, and calls `save`, which writes in bulk.
local ENTRY, ENTRY_SIZE = '>dddh', 26  -- position, set at, due at, priority
local STATE, STATE_SIZE = '>dddIIIIhB', 43
local LOOKAHEAD = 64  -- PRIORITY_LOOKAHEAD of the contract
local pack, unpack_struct, sub = struct.pack, struct.unpack, string.sub

-- Positions and fences. The clock is its floor, so it rises even if a failover lost writes.
local counter, counter_moved
local function next_number()
  counter = math.max((counter or tonumber(call('HGET', root .. 'meta', 'counter')) or 0) + 1, now)
  counter_moved = true
  return counter
end

local queues, queue_order = {}, {}
local function queue_of(name)
  local queue = queues[name]
  if not queue then
    queue = {name = name, states = root .. 'keys:' .. name, lists = root .. 'list:' .. name .. '\t',
      ready = root .. 'ready:' .. name, leased = root .. 'leased:' .. name,
      delayed = root .. 'delayed:' .. name, dead = root .. 'dead:' .. name,
      begun = root .. 'begun:' .. name, loaded = {}, changed = {}, added = 0}
    queues[name], queue_order[#queue_order + 1] = queue, queue
  end
  return queue
end

-- Which sorted set the key belongs in, its score, and its member there.
local function place(queue, key)
  if key.size == 0 then return nil end
  if key.fence > 0 then return queue.leased, key.ends, key.name end
  if key.ends > 0 then return queue.delayed, key.ends, key.name end
  return queue.ready, -key.priority, pack('>d', key.since) .. key.name
end

-- `held` entries are the batch. The first `singly` are claimed one at a time.
-- `crashed` is 1 after a lease ran out, and 2 while the entry runs alone in its process.
-- It has ABANDONED added once a graceful stop has left the batch.
local ALONE, ABANDONED = 2, 4
local function load(queue, names)
  local records, keys = read_all(queue.states, names), {}
  for i = 1, #names do
    local name, record = names[i], records[i]
    local key = queue.loaded[name]
    if not key then
      key = {name = name, fence = 0, ends = 0, since = now, size = 0, held = 0, attempt = 0,
        singly = 0, priority = 0, crashed = 0, set = false, member = false, changed = false,
        first_due = false}
      if record and #record == STATE_SIZE then
        key.fence, key.ends, key.since, key.size, key.held, key.attempt, key.singly, key.priority,
          key.crashed = unpack_struct(STATE, record)
        local set, _, member = place(queue, key)
        key.set, key.member = set, member
      elseif record then  -- damaged: the entries are what counts
        key.size = call('LLEN', queue.lists .. name)
      end
      queue.loaded[name] = key
    end
    keys[i] = key
  end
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
    key.since, key.priority, queue.news = since or position, priority, true
  elseif priority > key.priority then
    key.priority = priority
  end
  key.size, queue.added = size, queue.added + 1
  changed(queue, key)
  return position
end

local function bury(queue, key, entry, reason, died_at)
  if sub(entry, ENTRY_SIZE + 1, ENTRY_SIZE + 1) == '\t' then  -- a timer's id is its position
    local id = string.gsub(sub(entry, 1, 8), '.', function(c) return string.format('%02x', string.byte(c)) end)
    entry = sub(entry, 1, ENTRY_SIZE) .. id .. '-' .. ARGV[3] .. sub(entry, ENTRY_SIZE + 1)
  end
  local ref = next_number()
  call('ZADD', queue.dead, ref, pack('>ddI', ref, died_at or now, key.attempt) .. key.name .. '\t\t\n' .. reason .. '\t\t\n' .. entry)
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
    for _, entry in ipairs(ahead) do
      priority = math.max(priority, #entry >= ENTRY_SIZE and unpack_struct('>h', entry, 25) or 0)
    end
    key.since, key.priority, queue.news = next_number(), priority, true
  end
end

local function save_keys(queue)
  local adds = {[queue.ready] = {}, [queue.leased] = {}, [queue.delayed] = {}}
  local drops = {[queue.ready] = {}, [queue.leased] = {}, [queue.delayed] = {}}
  local records, gone, begun = {}, {}, {}
  for _, key in ipairs(queue.changed) do
    local set, score, member = place(queue, key)
    if key.set and (key.set ~= set or key.member ~= member) then
      local list = drops[key.set]
      list[#list + 1] = key.member
    end
    if set then
      local list, n = adds[set], #records
      list[#list + 1], list[#list + 2] = score, member
      records[n + 1], records[n + 2] = key.name, pack(STATE, key.fence, key.ends, key.since,
        key.size, key.held, key.attempt, key.singly, key.priority, key.crashed)
      if key.first_due then
        begun[#begun + 1], begun[#begun + 2] = string.format('%d', key.first_due), key.name
      end
    else
      gone[#gone + 1] = key.name
    end
    key.set, key.member, key.changed = set, member, false
  end
  -- Workers sleep only once they have found nothing ready.
  if queue.news and call('EXISTS', queue.ready) == 0 then wake('q' .. queue.name, 0) end
  call_all('HSET', queue.states, records)
  for set, list in pairs(adds) do call_all('ZADD', set, list) end
  for set, list in pairs(drops) do call_all('ZREM', set, list) end
  call_all('HDEL', queue.states, gone)
  call_all('ZADD', queue.begun, begun)
  call_all('ZREM', queue.begun, gone)
  queue.changed, queue.news = {}, false
end

local function save()
  for _, queue in ipairs(queue_order) do
    if #queue.changed > 0 then save_keys(queue) end
    if queue.added ~= 0 or queue.emptied then
      if call('HINCRBY', root .. 'queues', queue.name, queue.added) <= 0
        and call('EXISTS', queue.dead, queue.states) == 0 then
        call('HDEL', root .. 'queues', queue.name)
        call('UNLINK', queue.begun)  -- a format-1 process may have left keys in it
      end
      queue.added = 0
    end
  end
  if counter_moved then call('HSET', root .. 'meta', 'counter', counter) end
  counter_moved = false
end

-- How long until a claim could find something, or false.
local function wait_of(queue)
  if call('EXISTS', queue.ready) == 1 then return 0 end
  local first = math.min(first_score(queue.leased) or math.huge, first_score(queue.delayed) or math.huge)
  return first < math.huge and first - now
end
