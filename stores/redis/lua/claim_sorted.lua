-- The part of claim.lua for a queue whose ready keys are sorted by tenant.
local given = ARGV[11] ~= '' and cjson.decode(ARGV[11])
local allowances, started, round_of = given or {}, {}, {}

-- Nil for a tenant that the home lane has not been asked about.
local function allowed_for(tenant)
  local rate, most = limits_of(queue, tenant)
  if not (settings.remote and (rate or most)) then
    allowances[tenant] = allowances[tenant] or allowance(queue, tenant)
  end
  return allowances[tenant]
end

local function take_if_allowed(key, tenant)
  local whole, own = allowed_for(WHOLE_QUEUE), allowed_for(tenant)
  local row = is_open(whole) and is_open(own) and take(key, math.min(limit, whole.tasks, own.tasks))
  if not row then return end
  for name, allowed in pairs({[WHOLE_QUEUE] = whole, [tenant] = own}) do
    allowed.tasks, allowed.keys, started[name] = allowed.tasks - key.held, allowed.keys - 1, (started[name] or 0) + key.held
  end
  queue.served = queue.served or {}
  queue.served[tenant] = true
  return row
end

-- Up to `share` of the tenant's keys, as far as they go before the `rival`, a member and its score.
local function serve(tenant, share, rival)
  local set, own, members = part(queue, 'ready', tenant), allowed_for(tenant), {}
  if not is_open(own) then return place_tenant(queue, tenant, {wait = own.wait > 0 and own.wait or nil}) end
  local found = call('ZRANGE', set, '0', math.min(share, own.keys, own.tasks) - 1, 'WITHSCORES')
  for i = 1, #found, 2 do
    if i > 1 and rival[1] then
      local behind = found[i + 1] - rival[2]
      if behind == 0 then behind = unpack_struct('>d', found[i]) - unpack_struct('>d', rival[1]) end
      if behind > 0 then break end
    end
    members[#members + 1] = found[i]
  end
  if not members[1] then return place_tenant(queue, tenant, {}) end
  local round = 0
  visit(queue, set, members, 8, function(key)
    local row = take_if_allowed(key, tenant)
    round = round + 1
    if row then round_of[row] = round * 2048 + #rows end
  end)
end

-- In a fair queue, each of the next tenants gets an equal share. Otherwise the first gets all that
-- goes before the second's first key. Returns whether another pass may find more.
local function one_pass()
  local whole, before = allowed_for(WHOLE_QUEUE), #rows
  local left = math.min(wanted - #rows, whole.keys, whole.tasks)
  if left <= 0 or room <= 0 then return false end
  local heads = call('ZRANGE', part(queue, 'turns'), '0', settings.fair and left - 1 or 1, 'WITHSCORES')
  for i = 1, settings.fair and #heads or math.min(#heads, 1), 2 do
    local tenant = sub(heads[i], 9)
    if not allowed_for(tenant) then return false end
    if settings.fair then
      serve(tenant, math.max(math.floor(2 * left / #heads), 1), {})
    else
      serve(tenant, heads[3] and math.min(left, 16) or left, {heads[3], heads[4]})
    end
  end
  return #rows > before
end

-- Count the starts before the tenants are placed, as that looks at what they have left.
local function end_pass(first_row)
  if not settings.remote then spend(queue, started) end
  started = {}
  save()
  if settings.fair then
    local new = {unpack(rows, first_row)}
    table.sort(new, function(one, other) return round_of[one] < round_of[other] end)
    for i, row in ipairs(new) do rows[first_row + i - 1] = row end
  end
end

local function claim_by_name()
  local key, tenant = load(queue, {only})[1], tenant_of(only)
  if call('SISMEMBER', part(queue, 'paused'), tenant) == 1 then return end
  if settings.remote and not given then to_ask = {tenant} else take_if_allowed(key, tenant) end
  if not settings.remote then spend(queue, started) end
end

local function claim_sorted()
  if only ~= '' then return claim_by_name() end
  end_backoffs()
  sort_some(queue)
  save()
  for _, tenant in ipairs(due_in(part(queue, 'resting'))) do place_tenant(queue, tenant, {anew = true}) end
  if settings.remote and not given then
    to_ask = call('ZRANGE', part(queue, 'turns'), '0', wanted - 1)
    for i, member in ipairs(to_ask) do to_ask[i] = sub(member, 9) end
    return
  end
  repeat
    local first_row = #rows + 1
    local more = one_pass()
    end_pass(first_row)
  until not more
end
