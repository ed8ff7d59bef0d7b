-- A queue in one lane: its settings, its history, and what is kept only for a time. Under the root:
--   queue-settings                   hash from a queue to its settings as JSON, and from the queue
--                                    and a tab to "sorted", while its ready keys are: see fairness.lua
--   meta:history:<queue>\t<hour>     hash from a minute and a letter to a count
local pack, unpack_struct, sub, format = struct.pack, struct.unpack, string.sub, string.format
local MINUTE, HISTORY = 60000000, 604800000000  -- see tasks.py
local SETTINGS, DEPTHS = root .. 'queue-settings', root .. 'depths'

-- Positions, fences and turns. The clock is its floor, so it rises even if a failover lost writes.
local counter, counter_moved
local function next_number()
  counter = counter and counter + 1 or math.max((tonumber(call('HGET', META, 'counter')) or 0) + 1, now)
  counter_moved = true
  return counter
end

local queues, queue_order = {}, {}
local function queue_of(name)
  local queue = queues[name]
  if not queue then
    local stored = call('HMGET', SETTINGS, name, name .. '\t')
    queue = {name = name, states = root .. 'task-keys:' .. name, ready = root .. 'ready-keys:' .. name,
      leased = root .. 'leased-keys:' .. name, delayed = root .. 'delayed-keys:' .. name,
      begun = root .. 'begun:' .. name, loaded = {}, changed = {}, added = 0, counts = {},
      settings = stored[1] and cjson.decode(stored[1]) or {}, sorted = stored[2]}
    queues[name], queue_order[#queue_order + 1] = queue, queue
  end
  return queue
end

-- One of the queue's other keys.
local function part(queue, kind, rest)
  return root .. kind .. ':' .. queue.name .. (rest and '\t' .. rest or '')
end

-- `letter` is that of published, done, failed or buried.
local function count(queue, letter, more)
  queue.counts[letter] = (queue.counts[letter] or 0) + (more or 1)
end

local function save_history(queue)
  for letter, more in pairs(queue.counts) do
    local minute = math.floor(now / MINUTE)
    local hour = math.floor(minute / 60)
    local key = part(queue, 'meta:history', format('%d', hour))
    if call('HINCRBY', key, format('%d', minute) .. letter, format('%d', more)) == more then
      expire_at(key, (hour + 1) * 60 * MINUTE + HISTORY)
    end
    queue.counts[letter] = nil
  end
end

local function tenant_of(key_name)
  return string.match(key_name, '^[^\t]*')
end
