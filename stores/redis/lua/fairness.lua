-- Whose turn it is, in a queue whose ready keys are sorted by tenant. Under the lane's root:
--   ready:<queue>\t<tenant>     like the queue's `ready-keys`, which has only those not yet sorted
--   turns:<queue>               the tenants that may start something, sorted as their first keys
--                               are; or in a fair queue, by their place in the round
--   resting:<queue>             those at a limit, sorted by when that may change
--   tenants:<queue>             hash from each of both to how its member in `turns` begins, or ""
--   paused:<queue>              a set of tenants, which are in none of the last three
-- So a claim never looks at a tenant that is paused or at its limit.

-- Put a tenant where it belongs. `how` may have a `wait` that the home lane has given.
local function place_tenant(queue, tenant, how)
  local turns, resting, tenants = part(queue, 'turns'), part(queue, 'resting'), part(queue, 'tenants')
  local head = call('ZRANGE', part(queue, 'ready', tenant), '0', '0', 'WITHSCORES')
  local old, wait = call('HGET', tenants, tenant), how.wait
  local is_out = not head[1] or call('SISMEMBER', part(queue, 'paused'), tenant) == 1
  if not is_out and not wait then
    if queue.settings.remote and old == '' and not how.anew then return end
    wait = queue.settings.remote and 0 or allowance(queue, tenant).wait
  end
  local score, start = head[2], head[1] and sub(head[1], 1, 8)
  if queue.settings.fair and not is_out and wait == 0 then
    local keeps_its_place = old and old ~= '' and not how.to_the_back
    score, start = '0', keeps_its_place and old or pack('>d', next_number())
  end
  if old == '' then call('ZREM', resting, tenant) elseif old then call('ZREM', turns, old .. tenant) end
  if is_out then
    if old then call('HDEL', tenants, tenant) end
    return
  end
  if wait > 0 then
    call('ZADD', resting, format('%d', now + wait), tenant)
  else
    call('ZADD', turns, score, start .. tenant)
  end
  call('HSET', tenants, tenant, wait > 0 and '' or start)
  queue.news = queue.news or not old or (old == '' and wait == 0)
end

-- How long until a claim could find something, or false. On a Cluster the limits may add to that.
local function wait_of(queue)
  if queue.settings.paused then return false end
  local first = now
  if call('EXISTS', queue.ready, part(queue, 'turns')) == 0 then
    first = math.min(first_score(queue.leased) or math.huge, first_score(queue.delayed) or math.huge,
      queue.sorted and first_score(part(queue, 'resting')) or math.huge)
  end
  if first == math.huge then return false end
  local limited = queue.sorted and not queue.settings.remote and allowance(queue, WHOLE_QUEUE).wait or 0
  return limited > 0 and math.max(first - now, limited) or first - now
end
