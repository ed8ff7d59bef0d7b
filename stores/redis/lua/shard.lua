-- A shard has, under its root:
--   timer-records   hash from id to record
--   timer-order     the ids, sorted by due time
--   due:<tenant>    the same of one tenant, for each but the default tenant
-- An id is queue, tenant, key and name, joined by tabs. A record is this header (due, set at, first
-- set at, position of its last task, priority), then period, cron and payload, joined by tabs.
local RECORD, RECORD_SIZE = '>ddddh', 34

local function shard_at(shard_root)
  return {root = shard_root, timers = shard_root .. 'timer-records', due = shard_root .. 'timer-order'}
end

-- Repeats a ZADD or a ZREM in the tenants' sets. `args` has an id at each `stride`.
local function change_tenants(shard, command, args, stride)
  local by_tenant = {}
  for i = stride, #args, stride do
    local tenant = string.match(args[i], '^[^\t]*\t([^\t]+)')
    if tenant then
      local list = by_tenant[tenant] or {}
      for j = i - stride + 1, i do list[#list + 1] = args[j] end
      by_tenant[tenant] = list
    end
  end
  for tenant, list in pairs(by_tenant) do call_all(command, shard.root .. 'due:' .. tenant, list) end
end

-- `dues` has pairs of a due time and an id, and `records` pairs of an id and a record.
local function put_timers(shard, dues, records)
  call_all('ZADD', shard.due, dues)
  call_all('HSET', shard.timers, records)
  change_tenants(shard, 'ZADD', dues, 2)
end

local function remove_timers(shard, ids)
  call_all('ZREM', shard.due, ids)
  call_all('HDEL', shard.timers, ids)
  change_tenants(shard, 'ZREM', ids, 1)
end
