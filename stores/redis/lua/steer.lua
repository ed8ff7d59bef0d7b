#!lua flags=allow-oom
-- A queue's settings, and what a Cluster's home lane does for its limits.
-- Arguments: the action, the queue, then the action's own.
--use prelude
--use keys
local queue, actions = queue_of(ARGV[5]), {}

function actions.overview()
  local rows = {}
  for i, field in ipairs(call('HKEYS', SETTINGS)) do
    local name = string.match(field, '^[^\t]*')
    rows[i] = {name, call('HGET', SETTINGS, name) or '', call('SCARD', part({name = name}, 'paused'))}
  end
  return rows
end

function actions.read()
  return call('HGET', SETTINGS, queue.name)
end

function actions.paused(cursor)
  return call('SSCAN', part(queue, 'paused'), cursor, 'COUNT', 1000)
end

-- Returns whether any key is under lease.
local function tell_workers()
  local leased = call('EXISTS', queue.leased)
  if leased == 1 then wake('r' .. queue.name, 0) end
  wake('q' .. queue.name, 0)
  return leased
end

-- Returns false, and changes nothing, if the settings are no longer `old`.
function actions.write(old, new)
  if (actions.read() or '') ~= old then return false end
  if new == '' then call('HDEL', SETTINGS, queue.name) else call('HSET', SETTINGS, queue.name, new) end
  if new ~= '' and cjson.decode(new).needs_turns then call('HSET', SETTINGS, queue.name .. '\t', 'sorted') end
  return old == new and 0 or tell_workers()
end

function actions.pause(tenant, paused)
  if call(paused == '1' and 'SADD' or 'SREM', part(queue, 'paused'), tenant) == 0 then return 0 end
  call('HSET', SETTINGS, queue.name .. '\t', 'sorted')
  place_tenant(queue, tenant, {})
  return tell_workers()
end

function actions.sort()
  end_sorting(queue)
  return queue.sorted and sort_some(queue)
end

-- These two go by a cursor, and return the next.
function actions.place(cursor)
  local scan = call('HSCAN', part(queue, 'tenants'), cursor, 'COUNT', 500)
  for i = 1, #scan[2], 2 do place_tenant(queue, scan[2][i], {anew = true}) end
  wake('q' .. queue.name, 0)
  return {scan[1], {}}
end

function actions.recount(cursor)
  local scan, names = call('ZSCAN', queue.leased, cursor, 'COUNT', 500), {}
  for i = 1, #scan[2], 2 do names[#names + 1] = scan[2][i] end
  for _, key in ipairs(load(queue, names)) do changed(queue, key) end
  save()
  return {scan[1], lease_changes}
end

-- The rest is for a Cluster: see home.py. At home, `waiting:<queue>\t<tenant>` is the set of lanes
-- in which that tenant rests at its limit.

function actions.allow(tenants)
  local rows = {}
  for i, tenant in ipairs(cjson.decode(tenants)) do
    local allowed = allowance(queue, tenant)
    rows[i] = {allowed.tasks, allowed.keys, allowed.wait}
  end
  return rows
end

-- Each batch is a key and its size. Returns which may start, and which `resting` need not.
function actions.admit(lane, fence, lease, batches, resting)
  local allowances, started, leases, verdicts, open = {}, {}, {}, {}, {}
  for i, batch in ipairs(cjson.decode(batches)) do
    local name, size = unpack(batch)
    local tenants, fits = {WHOLE_QUEUE, tenant_of(name)}, true
    for _, tenant in ipairs(tenants) do
      allowances[tenant] = allowances[tenant] or allowance(queue, tenant)
      fits = fits and allowances[tenant].tasks >= size and allowances[tenant].keys > 0
    end
    for _, tenant in ipairs(fits and tenants or {}) do
      local allowed = allowances[tenant]
      allowed.tasks, allowed.keys, started[tenant] = allowed.tasks - size, allowed.keys - 1, (started[tenant] or 0) + size
    end
    if fits then leases[#leases + 1] = {name, tonumber(fence), tonumber(lease)} end
    verdicts[i] = fits and 1 or 0
  end
  spend(queue, started)
  count_leases(queue, leases)
  for _, tenant in ipairs(cjson.decode(resting)) do
    local allowed = allowance(queue, tenant)
    if allowed.keys == 0 then
      call('SADD', part(queue, 'waiting', tenant), lane)
      expire_at(part(queue, 'waiting', tenant), now + allowed.wait)
    elseif is_open(allowed) then
      open[#open + 1] = tenant
    end
  end
  return {verdicts, open}
end

-- Returns the tenants that a lease's end has freed, each with the lanes in which it rests.
function actions.count(given)
  local leases, freed = cjson.decode(given), {}
  count_leases(queue, leases)
  for _, lease in ipairs(queue.settings.tenant_running_id and leases or {}) do
    local tenant = tenant_of(lease[1])
    local lanes = lease[3] == 0 and call('SPOP', part(queue, 'waiting', tenant), 1000) or {}
    if lanes[1] then freed[#freed + 1] = {tenant, lanes} end
  end
  return freed
end

function actions.open(tenants)
  for _, tenant in ipairs(cjson.decode(tenants)) do place_tenant(queue, tenant, {anew = true}) end
  wake('q' .. queue.name, 0)
  return 0
end

local result = actions[ARGV[4]](unpack(ARGV, 6))
save()
return {woken, result or false}
