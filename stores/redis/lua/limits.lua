-- A queue's limits, as in limits.py. On a Cluster only its home lane has these:
--   bucket:<queue>\t<tenant>         its recent starts, oldest first: each a START
--   running:<queue>\t<id><tenant>    its leases, each as a fence and a key, sorted by when they end
local WHOLE_QUEUE, UNLIMITED = '\t', 2 ^ 40
local START, START_SIZE, MOST_STARTS = '>dI', 12, 64  -- when, and how many tasks

local function limits_of(queue, tenant)
  local settings = queue.settings
  if tenant == WHOLE_QUEUE then return settings.rate, settings.running end
  local own = settings.tenants and settings.tenants[tenant]
  return own and own.rate or settings.tenant_rate, own and own.running or settings.tenant_running
end

local function counts_leases(queue)
  return queue.settings.running_id or queue.settings.tenant_running_id
end

-- False if its leases are not counted. If any tenant's are, then all tenants' are.
local function running_set(queue, tenant)
  local id = queue.settings[tenant == WHOLE_QUEUE and 'running_id' or 'tenant_running_id']
  return id and part(queue, 'running', id .. tenant)
end

local function span_of(rate)
  local is_high = rate.tasks >= 1000 and rate.tasks * 1000 >= rate.period
  return rate.period + (is_high and math.min(math.floor(rate.period / 10), 100000) or 0)
end

-- Their times, and their counts.
local function recent_starts(queue, tenant, rate)
  local stored, times, counts = call('GET', part(queue, 'bucket', tenant)) or '', {}, {}
  local first = now - span_of(rate)
  for i = 1, #stored, START_SIZE do
    local at, tasks = unpack_struct(START, stored, i)
    if at > first then times[#times + 1], counts[#counts + 1] = at, tasks end
  end
  return times, counts
end

local function allowance(queue, tenant)
  local rate, most = limits_of(queue, tenant)
  local tasks, keys, wait = UNLIMITED, UNLIMITED, 0
  if rate then
    local free, times, counts = rate.tasks, recent_starts(queue, tenant, rate)
    for i = 1, #counts do free = free - counts[i] end
    tasks = math.max(free, 0)
    for i = 1, #counts do
      if free > 0 then break end
      free, wait = free + counts[i], times[i] + span_of(rate) - now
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

local function merge_nearest(times, counts)
  local first = 1
  for i = 2, #times - 1 do
    if times[i + 1] - times[i] < times[first + 1] - times[first] then first = i end
  end
  table.remove(times, first)
  local earlier = table.remove(counts, first)
  counts[first] = counts[first] + earlier
end

-- `tasks` has how many have started, by tenant and for the whole queue.
local function spend(queue, tasks)
  for tenant, started in pairs(tasks) do
    local rate = limits_of(queue, tenant)
    if rate then
      local key, starts, times, counts = part(queue, 'bucket', tenant), {}, recent_starts(queue, tenant, rate)
      local last = times[#times]
      times[#times + 1], counts[#counts + 1] = math.max(now, last or now), started
      if #times > MOST_STARTS or (last and last >= now) then merge_nearest(times, counts) end
      for i = 1, #times do starts[i] = pack(START, times[i], counts[i]) end
      call('SET', key, table.concat(starts))
      expire_at(key, times[#times] + span_of(rate))
    end
  end
end

-- Each lease is its key, its fence, and how long it lasts from now, or 0 if it has ended. For one
-- that may have been revoked, that time is negative: it goes on only if it still counts.
local function count_leases(queue, leases)
  local last_ends, freed = {}, false
  for _, lease in ipairs(leases) do
    local name, fence, lasts = unpack(lease)
    for _, tenant in ipairs({WHOLE_QUEUE, tenant_of(name)}) do
      local set, member = running_set(queue, tenant), pack('>d', fence) .. name
      if set then
        if lasts > 0 or (lasts < 0 and (tonumber(call('ZSCORE', set, member)) or 0) > now) then
          call('ZADD', set, format('%d', now + math.abs(lasts)), member)
          last_ends[set] = math.max(last_ends[set] or 0, now + math.abs(lasts))
        elseif lasts == 0 then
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
