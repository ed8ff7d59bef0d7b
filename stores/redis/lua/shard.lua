-- A shard has, under its root:
--   timers          hash from id to record
--   due             the ids, sorted by due time
--   due:<tenant>    the same of one tenant, for each but the default tenant
-- An id is queue, tenant, key and name, joined by tabs. A record is this header (due, set at, first
-- set at, position of its last entry, priority), then period, cron and payload, joined by tabs.
local RECORD, RECORD_SIZE = '>ddddh', 34

-- A format-1 process would not keep the tenants' sets. So in an upgraded store, whose lanes' `meta`
-- has `shared_until`, a shard has none until it is sealed: see `actions.index` in timers.lua.
local shared_until = tonumber(call('HGET', root .. 'meta', 'shared_until'))

local function shard_at(shard_root)
  local filled = shared_until and call('HGET', root .. 'meta', 'filled:' .. shard_root)
  local names = filled and shard_root .. 'sealed:' or shard_root
  return {root = shard_root, timers = names .. 'timers', due = names .. 'due',
    shared = shared_until and not filled, filled = filled or (not shared_until and 'all')}
end

-- Repeats a ZADD or a ZREM in the tenants' sets. `args` has an id at each `stride`.
local function change_tenants(shard, command, args, stride)
  if shard.shared then return end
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
