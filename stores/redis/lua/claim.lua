#!lua flags=allow-oom
-- Arguments: queue, a key or empty, most keys, most tasks a key, lease, the node as JSON, the keys
-- that have just been recovered as JSON, the allowances that a Cluster's home lane has given, and
-- those of `acknowledge`.
-- Without those keys, it gives no batch while leases have run out, but their keys.
-- Without the allowances, a Cluster's queue with limits gives no batch, but the tenants to ask about.
--use prelude
--use keys
local queue, only = queue_of(ARGV[4]), ARGV[5]
local wanted = math.min(tonumber(ARGV[6]), STEP_BYTES / ROW_BYTES)
local limit, lease, node = tonumber(ARGV[7]), tonumber(ARGV[8]), ARGV[9]
local recovered = ARGV[10] ~= '' and cjson.decode(ARGV[10])
local settings, fence, rows, all_are_lines, to_ask = queue.settings, 0, {}, true, false
local KEYS_AN_EDIT = 250  -- see editing.py
room = CLAIM_BYTES

-- The key, attempt and whether it has crashed, and then the line and notes of each task.
local function read_batch(key, most)
  local row = {key.name, key.attempt + 1, has_flag(key, CRASHED) and 1 or 0}
  for i, id in ipairs(call('ZRANGE', part(queue, 'order', key.name), '0', key.singly > 0 and '0' or digits(most - 1))) do
    if room <= 0 then return #rows == 0 and row end  -- it is cut short only if it has the whole claim
    row[2 * i + 2], row[2 * i + 3] = read_task(queue, key, id)
  end
  if not row[4] then remove_all_tasks(queue, key) end  -- they have gone, and so its state is wrong
  return row[4] and row
end

-- As `claimed` in rules/backlog.py, for up to `most` tasks. Returns its row, if it did.
-- That of a task which lies in its key's state is one string, as Redis is slow to send a table.
local function take(key, most)
  if key.size == 0 or key.fence > 0 or key.blocked > 0 or key.ends > now or #rows == wanted or room <= 0 then return end
  if not key.line and call('EXISTS', part(queue, 'reserved', key.name)) == 1 then return end
  local row = key.line and key.name .. '\t' .. key.line or read_batch(key, most or limit)
  if not row then return end
  if key.line then room = room - ROW_BYTES - #key.line else all_are_lines = false end
  if key.ends > 0 then key.since = key.ends end  -- claimed by name, after a backoff
  if fence == 0 then fence = next_number() end
  key.fence, key.ends, key.claimed_at, key.node = fence, now + lease, now, node
  key.held, key.attempt = key.line and 1 or (#row - 3) / 2, key.attempt + 1
  changed(queue, key)
  rows[#rows + 1] = row
  return row
end

local function due_in(set, most)
  return call('ZRANGEBYSCORE', set, '-inf', digits(now), 'LIMIT', '0', most or '1000')
end

local function end_backoffs()
  visit(queue, queue.delayed, due_in(queue.delayed), 0, function(key)
    key.since, key.ends = key.ends, 0
    changed(queue, key)
  end)
end

local function run_out()
  local names = {}
  local function note(key) names[#names + 1] = key.fence > 0 and key.ends <= now and key.name or nil end
  if only ~= '' then
    note(load(queue, {only})[1])
  else
    visit(queue, queue.leased, due_in(queue.leased, math.min(queue.sorted and math.huge or wanted, KEYS_AN_EDIT)), 0, note)
  end
  return names
end

-- The short way is for a new key, whose task lies in its state.
local function take_ready(members)
  local names, taken, states, leases, n = {}, {}, {}, {}, 0
  for i = 1, #members do names[i] = sub(members[i], 9) end
  if members[1] and fence == 0 then fence = next_number() end
  local records, ends, loaded = read_all(queue.states, names), digits(now + lease), queue.loaded
  local head, rank_at = pack(HEAD, fence, 0, 1, now + lease, now, 1, 1, 0, 0, 0, node), #NEW_HEAD + 1
  local line_at, row_count = rank_at + struct.size(RANK), #rows
  for i = 1, #members do
    if room <= 0 then break end
    local name, record = names[i], records[i]
    if record and sub(record, 1, rank_at - 1) == NEW_HEAD and not loaded[name] then
      n = n + 1
      states[2 * n - 1], states[2 * n] = name, head .. sub(record, rank_at)
      leases[2 * n - 1], leases[2 * n], taken[n] = ends, name, members[i]
      row_count = row_count + 1
      rows[row_count], room = name .. '\t' .. sub(record, line_at), room - ROW_BYTES - #record
    else
      visit(queue, queue.ready, {members[i]}, 8, take)
      row_count = #rows
    end
  end
  call_all('HSET', queue.states, states)
  call_all('ZADD', queue.leased, leases)
  if n > 0 and n == #members then call('ZREMRANGEBYRANK', queue.ready, '0', n - 1) else call_all('ZREM', queue.ready, taken) end
end

local function claim_in_order()
  if only ~= '' then return take(load(queue, {only})[1]) end
  end_backoffs()
  for _, key in ipairs(load(queue, recovered or {})) do take(key) end
  save()
  if #rows < wanted then take_ready(call('ZRANGE', queue.ready, 0, wanted - #rows - 1)) end
end

--use claim_sorted
--use acknowledging

if ARGV[13] then
  acknowledge(12)
  save()
  queue.loaded = {}  -- as some of those have gone the short way
end

local to_recover = (settings.paused or recovered) and {} or run_out()
if not (settings.paused or to_recover[1]) then
  if queue.sorted then claim_sorted() else claim_in_order() end
end
save()
end_sorting(queue)
if all_are_lines then rows = table.concat(rows, '\0') end
return {woken, {fence, wait_of(queue), rows, settings.start_within or false, to_recover, to_ask, left}}
