#!lua flags=allow-oom
-- Counts, reads and purges queues. Arguments: the action, then its own.
--use prelude
--use keys
local actions = {}

local function first_due(queue, name)
  return first_due_of(queue, load(queue, {name})[1])
end

-- Since when the key that has waited longest is ready, and its name.
local function longest_ready(set)
  local oldest, name, above = math.huge, nil, '-inf'
  for _ = 1, 100 do  -- the head of each priority
    local head = call('ZRANGEBYSCORE', set, above, '+inf', 'WITHSCORES', 'LIMIT', 0, 1)
    if not head[1] then break end
    local since = unpack_struct('>d', head[1])
    if since < oldest then oldest, name = since, sub(head[1], 9) end
    above = '(' .. head[2]
  end
  return oldest, name
end

-- A key's score in `begun` may be behind its tasks, and is put right here.
local function oldest_begun(queue)
  for _ = 1, 100 do
    local head = call('ZRANGE', queue.begun, 0, 0, 'WITHSCORES')
    if not head[1] then break end
    local due = first_due(queue, head[1])
    if not due then
      call('ZREM', queue.begun, head[1])
    elseif due > tonumber(head[2]) + 1 then
      call('ZADD', queue.begun, due, head[1])
    else
      return due
    end
  end
  return first_score(queue.begun)
end

function actions.names()
  return call('HKEYS', DEPTHS)
end

function actions.count(...)
  local rows = {}
  for i, name in ipairs({...}) do
    local queue = queue_of(name)
    local since, key = longest_ready(queue.ready)
    -- Of a sorted queue, only as far as a hundred of its tenants show.
    for _, tenant in ipairs(queue.sorted and call('HRANDFIELD', part(queue, 'tenants'), 100) or {}) do
      since = math.min(since, (longest_ready(part(queue, 'ready', tenant))))
    end
    for _, tenant in ipairs(queue.sorted and call('SRANDMEMBER', part(queue, 'paused'), 100) or {}) do
      since = math.min(since, (longest_ready(part(queue, 'ready', tenant))))
    end
    -- Only a claim makes the keys ready whose waits or leases have ended.
    since = math.min(since, first_score(queue.delayed) or since, first_score(queue.leased) or since)
    local oldest = math.min(key and first_due(queue, key) or now, oldest_begun(queue) or now, since)
    for _, leased in ipairs(call('ZRANGE', queue.leased, 0, 7)) do  -- which may not be in `begun` yet
      oldest = math.min(oldest, first_due(queue, leased) or now)
    end
    rows[i] = {tonumber(call('HGET', DEPTHS, name)) or 0, call('ZCARD', queue.leased),
      call('ZCARD', dead_of(queue).order), math.max(now - since, 0), now - oldest}
  end
  return rows
end

local function scan_keys(name, cursor)
  local scan, keys = call('HSCAN', queue_of(name).states, cursor, 'COUNT', 1000), {}
  for i = 1, #scan[2], 2 do keys[#keys + 1] = scan[2][i] end
  return {scan[1], keys}
end

-- Where to go on, and for some keys, how many tasks each tenant has in them.
function actions.tenants(name, cursor)
  local scan, depths, rows = call('HSCAN', queue_of(name).states, cursor, 'COUNT', 500), {}, {}
  for i = 1, #scan[2], 2 do
    local tenant, record = tenant_of(scan[2][i]), scan[2][i + 1]
    local size = #record > #NEW_HEAD and select(3, unpack_struct('>ddI', record)) or 0
    depths[tenant] = (depths[tenant] or 0) + size
  end
  for tenant, depth in pairs(depths) do rows[#rows + 1] = depth > 0 and {tenant, depth} or nil end
  return {scan[1], rows}
end

-- One key or, with that empty, those of a tenant. Returns where to go on, how many tasks went,
-- how long ago the newest lease among them was taken, and the leases for a Cluster's home lane.
function actions.purge(name, only, tenant, cursor)
  local queue, names, total, claimed_at = queue_of(name), {only}, 0, false
  if only == '' then
    local all
    cursor, all = unpack(scan_keys(name, cursor))
    names = {}
    for _, key in ipairs(all) do
      if sub(key, 1, #tenant) == tenant then names[#names + 1] = key end
    end
  end
  for _, key in ipairs(load(queue, names)) do
    if key.fence > 0 then claimed_at = math.max(claimed_at or 0, key.claimed_at) end
    total, key.blocked, key.saved_fence = total + key.size, 0, 0  -- so that a running limit still counts it
    remove_all_tasks(queue, key)
  end
  save()
  end_sorting(queue)
  if claimed_at then wake('r' .. name, 0) end
  return {cursor, total, claimed_at and now - claimed_at, lease_changes}
end

return {woken, actions[ARGV[4]](unpack(ARGV, 5))}
