-- A queue's limits, as in limits.py. On a Cluster only its home lane has these:
--   bucket:<queue>\t<tenant>         its tokens, and when it had them
--   running:<queue>\t<id><tenant>    its leases, each as a fence and a key, sorted by when they end
local WHOLE_QUEUE, UNLIMITED = '\t', 2 ^ 40

local function limits_of(queue, tenant)
  local settings = queue.settings
  if tenant == WHOLE_QUEUE then return settings.rate, settings.running end
  return settings.tenant_rate, settings.tenant_running
end

local function running_set(queue, tenant)
  local settings = queue.settings
  return part(queue, 'running', (tenant == WHOLE_QUEUE and settings.running_id or settings.tenant_running_id) .. tenant)
end

local function tokens(queue, tenant, rate)
  local bucket = call('GET', part(queue, 'bucket', tenant))
  if not bucket then return rate.capacity end
  local level, at = unpack_struct('>dd', bucket)
  return math.min(level + math.max(now - at, 0) * rate.tasks / rate.period, rate.capacity)
end

local function allowance(queue, tenant)
  local rate, most = limits_of(queue, tenant)
  local tasks, keys, wait = UNLIMITED, UNLIMITED, 0
  if rate then
    local level = tokens(queue, tenant, rate)
    tasks = math.floor(level + 1e-9)
    if tasks < 1 then
      wait = math.max(math.ceil((1 - level - 1e-9) * rate.period / rate.tasks), rate.least_pause)
    end
  end
  if most then
    local set, later = running_set(queue, tenant), format('(%d', now)
    keys = math.max(most - call('ZCOUNT', set, later, '+inf'), 0)
    if keys == 0 then
      wait = math.max(wait, call('ZRANGEBYSCORE', set, later, '+inf', 'WITHSCORES', 'LIMIT', 0, 1)[2] - now)
    end
  end
  return {tasks = tasks, keys = keys, wait = wait}
end

local function is_open(allowed)
  return allowed.tasks > 0 and allowed.keys > 0
end

-- `tasks` has how many have started, by tenant and for the whole queue.
local function spend(queue, tasks)
  for tenant, started in pairs(tasks) do
    local rate = limits_of(queue, tenant)
    if rate then
      local key = part(queue, 'bucket', tenant)
      call('SET', key, pack('>dd', tokens(queue, tenant, rate) - started, now))
      expire_at(key, now + rate.period)
    end
  end
end

-- Each lease is its key, its fence, and how long it lasts from now, or 0 if it has ended.
local function count_leases(queue, leases)
  local last_ends, freed = {}, false
  for _, lease in ipairs(leases) do
    local name, fence, lasts = unpack(lease)
    for _, tenant in ipairs({WHOLE_QUEUE, tenant_of(name)}) do
      if select(2, limits_of(queue, tenant)) then
        local set, member = running_set(queue, tenant), pack('>d', fence) .. name
        if lasts > 0 then
          call('ZADD', set, format('%d', now + lasts), member)
          last_ends[set] = math.max(last_ends[set] or 0, now + lasts)
        else
          freed = call('ZREM', set, member) == 1 or freed
        end
      end
    end
  end
  for set, last_end in pairs(last_ends) do
    call('ZREMRANGEBYSCORE', set, '-inf', format('%d', now))
    expire_at(set, last_end)
  end
  if freed then wake('q' .. queue.name, 0) end
end
